"""The data loader: gathers, augments and mixes a batch of samples on the network's device.

All its work goes through calls that can be recorded once and replayed for each batch, as in a CUDA graph. A `Batch`
holds no values, only sample indices and the random draws for them. A *vertex* is a node of the network's graph.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from netapix.autograd.tensor import Tensor
from netapix.backends import get_backend, replay
from netapix.backends.reference import Backend
from netapix.backends.types import Array
from netapix.data.crops import Crops
from netapix.data.samples import Samples
from netapix.formats.raw import as_floats
from netapix.model.model import Model
from netapix.nn.graph import Vertex
from netapix.spec import Spec
from netapix.training.batches import Batch


class DeviceRows:
    """A [sample, value] array to gather batches from: on the device where possible, and else through the host."""

    def __init__(self, values: Array, backend: Backend) -> None:
        self._on_host = values
        self._backend = backend
        # None for crops, which are cut from their images on each read, and for an array too large for the device.
        self._on_device = None if isinstance(values, Crops) else backend.make_gatherable(values)

    def gather(self, rows: Array, crop_offsets: Array | None = None) -> Tensor:
        """The samples at the indices `rows`, as floats. `rows` and `crop_offsets` are buffers on the device."""
        backend = self._backend
        out = backend.empty((len(rows), self._on_host.shape[1]))
        if self._on_device is None:
            replay.submit(lambda: self._gather_on_host(rows, crop_offsets, out))
        else:
            backend.gather(self._on_device, rows, out)
        return Tensor.wrap(out, backend)

    def _gather_on_host(self, rows: Array, crop_offsets: Array | None, out: Array) -> None:
        backend = self._backend
        indices = backend.to_numpy(rows)
        if isinstance(self._on_host, Crops):
            offsets = None if crop_offsets is None else backend.to_numpy(crop_offsets)
            batch = as_floats(self._on_host.shifted(indices, offsets))
        else:
            batch = np.empty(out.shape, np.float32)
            get_backend("cpu").gather(self._on_host, indices, batch)
        backend.write(batch, out)


class BatchAugmentation(NamedTuple):
    """The augmentation that was drawn for one batch, which inputs and targets both follow."""

    batch: Batch
    backend: Backend
    image_spec: Spec | None

    def warp(self, images: Tensor, nearest: bool = False, recolour: bool = False) -> Tensor:
        """Apply each image's affine transform and, with `recolour`, its colour jitter and erasing.

        `nearest` turns interpolation off, as masks need.
        """
        if self.batch.augmentations is None:
            return images
        out = self.backend.empty(images.shape)
        self.backend.augment(images.buffer, self.batch.augmentations, recolour, nearest, out)
        return Tensor.wrap(out, self.backend)

    def mix(self, values: Tensor) -> Tensor:
        """Mixup: blend each sample with the one at the mirrored position in the batch."""
        if self.batch.mixup_weights is None:
            return values
        rows = values.flatten()
        weights = Tensor.wrap(self.batch.mixup_weights, self.backend).reshape(-1, 1)
        return (rows + weights * (rows[::-1] - rows)).reshape(values.shape)


class Feed:
    """Turns a `Batch` of indices into the network's input tensors and its targets."""

    def __init__(self, model: Model, samples: Samples) -> None:
        self._network = model.network
        self._backend = model.network.backend
        task = model.task
        self._task = task
        input_vertices = model.network.graph.input_parts(task.input_sizes) or ()
        vertices = dict(zip(task.inputs, input_vertices, strict=True))
        self._image_vertex = vertices[task.image_name] if task.image_name else None
        self._sources = {vertex: DeviceRows(samples.inputs[name], self._backend) for name, vertex in vertices.items()}
        if samples.targets is samples.first_input:  # an auto-encoder
            self._targets = next(iter(self._sources.values()))
        else:
            self._targets = DeviceRows(samples.targets, self._backend)

    def feed_cached_outputs(self, cached: Mapping[Vertex, Array]) -> None:
        """Feed the cached outputs of these layers from now on, so that they and the layers before them do not run."""
        self._sources = {vertex: DeviceRows(values, self._backend) for vertex, values in cached.items()}

    def also_feed(self, vertex: Vertex, values: Array) -> None:
        """Feed these outputs of one layer beside the inputs from now on, so that it does not run."""
        self._sources[vertex] = DeviceRows(values, self._backend)

    def batches(self, indices: Array, size: int | None = None, weights: Array | None = None) -> Iterator[Batch]:
        """The samples at these `indices` in order, without augmentation. `weights` has one for every sample."""
        size = size or self._network.batch_size()
        for start in range(0, len(indices), size):
            rows = indices[start : start + size].astype(np.int32)
            batch_weights = None if weights is None else self._backend.from_numpy(weights[rows])
            yield Batch(self._backend.from_numpy(rows), weights=batch_weights)

    def inputs(self, batch: Batch) -> dict[Vertex, Tensor]:
        """A batch's augmented inputs, by the vertex at which each is fed."""
        # A cache of layer outputs may hold several augmented copies of each sample, and then has its own indices.
        rows = batch.rows if batch.cached_rows is None else batch.cached_rows
        augmentation = BatchAugmentation(batch, self._backend, self._task.image_spec)
        inputs = {}
        for vertex, values in self._sources.items():
            x = values.gather(rows, batch.crop_offsets)
            if vertex is self._image_vertex and augmentation.image_spec:
                x = augmentation.warp(x.reshape(-1, *augmentation.image_spec.shape), recolour=True)
            inputs[vertex] = augmentation.mix(x.reshape(-1, *vertex.shape))
        return inputs

    def targets(self, batch: Batch) -> Tensor:
        """A batch's targets in the form that the loss takes, augmented to match the inputs."""
        target = self._task.target
        values = target.expand(self._targets.gather(batch.rows, batch.crop_offsets))
        return target.augment(values, BatchAugmentation(batch, self._backend, self._task.image_spec))
