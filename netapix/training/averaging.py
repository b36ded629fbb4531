"""The exponential moving average of a model's weights."""

import contextlib
from collections.abc import Iterator, Mapping

import numpy as np

from netapix.autograd import versioning
from netapix.backends.types import Array
from netapix.model.model import Model


def trained_buffers(model: Model) -> dict[str, Array]:
    """The buffers that training changes, by name: the parameters, and batch norm's running statistics."""
    tensors = {*model.network.parameters(), *model.network.running_statistics()}
    return {name: slot.parameter.buffer for name, slot in model.slots.items() if slot.parameter in tensors}


@contextlib.contextmanager
def restoring_weights(model: Model) -> Iterator[None]:
    """A block in which the model's trained weights may be overwritten. They are put back at its end."""
    backend = model.network.backend
    backups = {name: backend.to_numpy(buffer) for name, buffer in trained_buffers(model).items()}
    try:
        yield
    finally:
        write_weights(model, backups)


def write_weights(model: Model, values: Mapping[str, Array]) -> None:
    """Overwrite the model's trained weights with these arrays, which are on the host."""
    buffers = trained_buffers(model)
    for name, buffer in buffers.items():
        model.network.backend.write(values[name], buffer)
    versioning.bump_trained_version(buffers.values())


class MovingAverage:
    """After each update, average = decay·average + (1 - decay)·weights."""

    def __init__(self, model: Model, decay: float) -> None:
        backend = model.network.backend
        self._backend = backend
        self._model = model
        self._weights = trained_buffers(model)
        self._decay = decay
        self.averages = {name: backend.from_numpy(backend.to_numpy(buffer)) for name, buffer in self._weights.items()}

    def blend_factors(self, update_numbers: Array) -> Array:
        """1 - decay for these updates, counting from 1.

        As a warm-up, the decay of update n is at most (n - 1) / (n + 8), so the first one copies the weights.
        """
        return np.maximum(1 - self._decay, 9 / (8 + update_numbers))

    def update(self, blend_factor: Array) -> None:
        for name, weights in self._weights.items():
            self._backend.blend(weights, blend_factor, self.averages[name])

    @contextlib.contextmanager
    def swapped_in(self) -> Iterator[None]:
        """Give the model the averaged weights for the length of the block."""
        with restoring_weights(self._model):
            for name, buffer in self._weights.items():
                self._backend.unary(self.averages[name], "linear", buffer)  # a copy on the device
            versioning.bump_trained_version(self._weights.values())
            yield
