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
from netapix.features.tokens import TokenInput
from netapix.formats.raw import as_floats
from netapix.model.model import Model
from netapix.nn.graph import Vertex
from netapix.nn.padding import batches_by_length
from netapix.spec import Spec
from netapix.streams import batch_slices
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


class Ragged(NamedTuple):
    """Sequences that are stored without their padding."""

    vectors: Array  # [token, channel]; the first is zeros, and stands for all padding
    indices: Array  # [sample, position] into `vectors`, as floats


class DeviceSequences:
    """`Ragged` sequences to gather batches from."""

    def __init__(self, sequences: Ragged, backend: Backend) -> None:
        self._vectors = DeviceRows(sequences.vectors, backend)
        self._indices = DeviceRows(sequences.indices, backend)
        self._backend = backend

    def gather(self, rows: Array, length: int | None) -> Tensor:
        """The first `length` positions of the samples at the indices `rows`, as [sample, position, channel]."""
        indices = self._indices.gather(rows)[:, :length]
        vectors = self._vectors.gather(indices.convert(self._backend, np.int32).buffer.reshape(-1))
        return vectors.reshape(*indices.shape, -1)


class BatchAugmentation(NamedTuple):
    """The augmentation that was drawn for one batch, which inputs and targets both follow."""

    batch: Batch
    backend: Backend
    image_spec: Spec | None

    @property
    def parameters(self) -> Tensor | None:
        augmentations = self.batch.augmentations
        return None if augmentations is None else Tensor.wrap(augmentations, self.backend)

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
        self._sequences: dict[Vertex, DeviceSequences] = {}
        self._token_vertex = vertices.get(TokenInput.kind)
        self.lengths = task.token_lengths(samples.inputs)  # each sample's tokens; None if no text encoder runs
        self._batch_size = self._network.batch_size()
        if samples.targets is samples.first_input:  # an auto-encoder
            self._targets = next(iter(self._sources.values()))
        else:
            self._targets = DeviceRows(samples.targets, self._backend)

    def feed_cached_outputs(self, cached: Mapping[Vertex, Array], sequences: Mapping[Vertex, Ragged]) -> None:
        """Feed the cached outputs of these layers from now on, so that they and the layers before them do not run."""
        self._sources = {vertex: DeviceRows(values, self._backend) for vertex, values in cached.items()}
        self._sequences = {vertex: DeviceSequences(values, self._backend) for vertex, values in sequences.items()}
        has_cached_whole_encoder = self.lengths is not None and not sequences and self._token_vertex not in cached
        if has_cached_whole_encoder:
            self.lengths = None
        if self.lengths is None:
            self._batch_size = self._network.batch_size_after(cached)

    def also_feed(self, vertex: Vertex, values: Array) -> None:
        """Feed these outputs of one layer beside the inputs from now on, so that it does not run."""
        self._sources[vertex] = DeviceRows(values, self._backend)

    def order_by_length(self, indices: Array) -> Array:
        """The order in which `batches` of these samples have the least padding."""
        return np.arange(len(indices)) if self.lengths is None else np.argsort(self.lengths[indices], kind="stable")

    def batches(self, indices: Array, size: int | None = None, weights: Array | None = None) -> Iterator[Batch]:
        """The samples at these `indices` in order, without augmentation. `weights` has one for every sample.

        While a text encoder runs, the texts' lengths set the batches' sizes, and not `size`.
        """
        cuts: Iterator[tuple[slice, int | None]]
        if self.lengths is None:
            cuts = ((part, None) for part in batch_slices(len(indices), size or self._batch_size))
        else:
            cuts = batches_by_length(self.lengths[indices], self._network.batch_size_at)
        for part, length in cuts:
            rows = indices[part].astype(np.int32)
            batch_weights = None if weights is None else self._backend.from_numpy(weights[rows])
            yield Batch(self._backend.from_numpy(rows), weights=batch_weights, length=length)

    def inputs(self, batch: Batch) -> dict[Vertex, Tensor]:
        """A batch's augmented inputs, by the vertex at which each is fed."""
        # A cache of layer outputs may hold several augmented copies of each sample, and then has its own indices.
        rows = batch.rows if batch.cached_rows is None else batch.cached_rows
        augmentation = BatchAugmentation(batch, self._backend, self._task.image_spec)
        inputs = {}
        for vertex, values in self._sources.items():
            x = values.gather(rows, batch.crop_offsets)
            if vertex is self._image_vertex and augmentation.image_spec and batch.cached_rows is None:
                x = augmentation.warp(x.reshape(-1, *augmentation.image_spec.shape), recolour=True)
            if vertex is self._token_vertex:
                inputs[vertex] = x[:, : batch.length]
            else:
                inputs[vertex] = augmentation.mix(x.reshape(-1, *vertex.shape))
        for vertex, sequences in self._sequences.items():
            inputs[vertex] = sequences.gather(rows, batch.length)
        return inputs

    def targets(self, batch: Batch) -> Tensor:
        """A batch's targets in the form that the loss takes, augmented to match the inputs."""
        target = self._task.target
        values = target.expand(self._targets.gather(batch.rows, batch.crop_offsets))
        return target.augment(values, BatchAugmentation(batch, self._backend, self._task.image_spec))
