"""The weights that a run changes, and their moving average."""

import contextlib
from collections.abc import Iterator

import numpy as np

from netapix.backends.types import Array
from netapix.model.model import Model


def changing_buffers(model: Model) -> dict[str, Array]:
    moving = {*model.network.parameters(), *model.network.running_statistics()}
    return {name: slot.value.buffer for name, slot in model.slots.items() if slot.value in moving}


class Average:
    def __init__(self, model: Model, keep: float) -> None:
        self._backend = model.network.backend
        self._weights = changing_buffers(model)
        self._keep = keep
        self.buffers = {
            name: self._backend.from_numpy(self._backend.to_numpy(own)) for name, own in self._weights.items()
        }

    def shares(self, updates: Array) -> Array:
        """How much of the weights comes in at these updates. It is more at first, to forget the start soon."""
        return np.maximum(1 - self._keep, 9 / (8 + updates))

    def follow(self, share: Array) -> None:
        for name, weights in self._weights.items():
            self._backend.blend(weights, share, self.buffers[name])

    @contextlib.contextmanager
    def in_place_of_the_weights(self) -> Iterator[None]:
        backend = self._backend
        weights = {name: backend.to_numpy(buffer) for name, buffer in self._weights.items()}
        try:
            for name, buffer in self._weights.items():
                backend.unary(self.buffers[name], "linear", buffer)
            yield
        finally:
            for name, buffer in self._weights.items():
                backend.write(weights[name], buffer)
