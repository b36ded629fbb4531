"""Brings a batch of samples to the network: fetched, augmented and mixed on its device."""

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
    """[sample, value] in a place that the backend can gather from, or else on the host."""

    def __init__(self, values: Array, backend: Backend) -> None:
        self._on_host = values
        self._backend = backend
        self._reachable = None if isinstance(values, Crops) else backend.reachable(values)

    def fetch(self, rows: Array, moves: Array | None = None) -> Tensor:
        backend = self._backend
        out = self._backend.empty((len(rows), self._on_host.shape[1]))

        def through_host() -> None:
            numbers = backend.to_numpy(rows)
            if isinstance(self._on_host, Crops):
                batch = as_floats(self._on_host.moved(numbers, None if moves is None else backend.to_numpy(moves)))
            else:
                batch = np.empty(out.shape, np.float32)
                get_backend("cpu").gather(self._on_host, numbers, batch)
            backend.write(batch, out)

        if self._reachable is None:
            replay.submit(through_host)
        else:
            backend.gather(self._reachable, rows, out)
        return Tensor.wrap(out, backend)


class BatchAugmentation(NamedTuple):
    """The changes that were drawn for one batch. Inputs and targets both follow them."""

    batch: Batch
    backend: Backend
    image_spec: Spec | None

    def warp(self, images: Tensor, nearest: bool = False, recolour: bool = False) -> Tensor:
        if self.batch.augmentations is None:
            return images
        out = self.backend.empty(images.shape)
        self.backend.augment(images.buffer, self.batch.augmentations, recolour, nearest, out)
        return Tensor.wrap(out, self.backend)

    def mix(self, values: Tensor) -> Tensor:
        if self.batch.mixes is None:
            return values
        rows = values.flatten()
        shares = Tensor.wrap(self.batch.mixes, self.backend).reshape(-1, 1)
        return (rows + shares * (rows[::-1] - rows)).reshape(values.shape)


class Feed:
    def __init__(self, model: Model, samples: Samples) -> None:
        self._network = model.network
        self._backend = model.network.backend
        self._task = task = model.task
        vertices = dict(zip(task.inputs, model.network.graph.input_parts(task.input_sizes) or (), strict=True))
        self._image = vertices[task.image_name] if task.image_name else None
        self._starts = {vertex: DeviceRows(samples.inputs[name], self._backend) for name, vertex in vertices.items()}
        if samples.targets is samples.first_input:
            self._targets = next(iter(self._starts.values()))
        else:
            self._targets = DeviceRows(samples.targets, self._backend)

    def start_from(self, cached: Mapping[Vertex, Array]) -> None:
        """Feed these layers' outputs in place of the inputs."""
        self._starts = {vertex: DeviceRows(values, self._backend) for vertex, values in cached.items()}

    def batches(self, numbers: Array, size: int | None = None) -> Iterator[Batch]:
        """These samples as they are."""
        size = size or self._network.batch_size()
        rows = numbers.astype(np.int32)
        return (Batch(self._backend.from_numpy(rows[start : start + size])) for start in range(0, len(rows), size))

    def inputs(self, batch: Batch) -> dict[Vertex, Tensor]:
        rows = batch.rows if batch.cached_rows is None else batch.cached_rows
        augmentation = BatchAugmentation(batch, self._backend, self._task.image_spec)
        inputs = {}
        for vertex, values in self._starts.items():
            x = values.fetch(rows, batch.moves)
            if vertex is self._image and augmentation.image_spec:
                x = augmentation.warp(x.reshape(-1, *augmentation.image_spec.shape), recolour=True)
            inputs[vertex] = augmentation.mix(x.reshape(-1, *vertex.shape))
        return inputs

    def targets(self, batch: Batch) -> Tensor:
        target = self._task.target
        values = target.expand(self._targets.fetch(batch.rows, batch.moves))
        return target.augment(values, BatchAugmentation(batch, self._backend, self._task.image_spec))
