"""Brings a batch of samples to the network: fetched, augmented and mixed on its device."""

from collections.abc import Iterator, Mapping

import numpy as np

from netapix.autograd.losses import one_hot
from netapix.autograd.tensor import Tensor
from netapix.backends import get_backend, replay
from netapix.backends.reference import Backend
from netapix.backends.types import Array
from netapix.data.crops import Crops
from netapix.data.samples import Samples
from netapix.features.mask import Mask
from netapix.formats.raw import as_floats
from netapix.model.model import Model
from netapix.nn.graph import Vertex
from netapix.training.batches import Batch


class Rows:
    """[sample, value] in a place that the backend can gather from, or else on the host."""

    def __init__(self, values: Array, backend: Backend) -> None:
        self._on_host, self._backend = values, backend
        self._reachable = None if isinstance(values, Crops) else backend.reachable(values)

    def fetch(self, rows: Array, moves: Array | None = None) -> Tensor:
        backend, out = self._backend, self._backend.empty((len(rows), self._on_host.shape[1]))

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


class Feed:
    def __init__(self, model: Model, samples: Samples) -> None:
        self.samples, self._network, self._backend = samples, model.network, model.network.backend
        inputs, takes, gives = Rows(samples.inputs, self._backend), model.task.input.spec, model.task.target.spec
        self._starts = {model.network.graph.input: inputs}
        self._targets = inputs if samples.targets is samples.inputs else Rows(samples.targets, self._backend)
        # An image target moves with its input, also where a connected layer gives it as a vector.
        self._target = takes if gives.size == takes.size and model.classes is None else gives
        self._is_mask = isinstance(model.task.target, Mask)
        self.target_moves = takes.is_image and self._target.is_image and takes.shape[:2] == self._target.shape[:2]

    def start_from(self, cached: Mapping[Vertex, Array]) -> None:
        """Feed these layers' outputs in place of the input."""
        self._starts = {vertex: Rows(values, self._backend) for vertex, values in cached.items()}

    def batches(self, numbers: Array, size: int | None = None) -> Iterator[Batch]:
        """These samples as they are."""
        size, rows = size or self._network.batch_size(), numbers.astype(np.int32)
        return (Batch(self._backend.from_numpy(rows[start : start + size])) for start in range(0, len(rows), size))

    def inputs(self, batch: Batch) -> dict[Vertex, Tensor]:
        rows = batch.rows if batch.cached_rows is None else batch.cached_rows
        fetched = {
            vertex: values.fetch(rows, batch.moves).reshape(-1, *vertex.shape)
            for vertex, values in self._starts.items()
        }
        return {vertex: self._mixed(self._augmented(x, batch, True), batch) for vertex, x in fetched.items()}

    def targets(self, batch: Batch) -> Tensor:
        targets = self._targets.fetch(batch.rows, batch.moves)
        if self._is_mask:
            return self._augmented(targets.reshape(-1, *self._target.shape[:2], 1), batch, False)
        if self.samples.targets.dtype == np.int32 and self._target.size > 1:
            targets = one_hot(targets.reshape(-1), self._target.size)
        if self.target_moves:
            targets = self._augmented(targets.reshape(-1, *self._target.shape), batch, False)
        return self._mixed(targets, batch)

    def _augmented(self, images: Tensor, batch: Batch, recolour: bool) -> Tensor:
        if batch.augmentations is None:
            return images
        out = self._backend.empty(images.shape)
        self._backend.augment(images.buffer, batch.augmentations, recolour, self._is_mask and not recolour, out)
        return Tensor.wrap(out, self._backend)

    def _mixed(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.mixes is None:
            return x
        rows, shares = x.flatten(), Tensor.wrap(batch.mixes, self._backend).reshape(-1, 1)
        return (rows + shares * (rows[::-1] - rows)).reshape(x.shape)
