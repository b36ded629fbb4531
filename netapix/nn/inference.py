"""Inference as a replay: recorded once for each shape of batch, with the weights packed for as long as they stay."""

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from netapix.autograd import changes
from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.backends import replay
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Shape

MOST_KEPT, MOST_WEIGHTS = 4, 2**26  # recordings; and values of weights in all of them, since each packs its own


class Recording(NamedTuple):
    inputs: list[Array]
    run: replay.Replay
    output: Array


class Recordings:
    """A recording is taken out while it runs, so that threads need no lock: a second one records its own."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Recording] = {}
        self._changes = -1

    def take(self, batch: Hashable) -> Recording | None:
        if self._changes != changes.count:
            self._kept = {}
            self._changes = changes.count
        return self._kept.pop(batch, None)

    def put_back(self, batch: Hashable, recording: Recording, weights: int) -> None:
        self._kept[batch] = recording
        if len(self._kept) > 1:
            for old in list(self._kept)[: -max(1, min(MOST_KEPT, MOST_WEIGHTS // max(1, weights)))]:
                self._kept.pop(old, None)


def recorded(forward: Callable[[Sequence[Array]], Tensor], shapes: Sequence[Shape], backend: Backend) -> Recording:
    inputs = [backend.from_numpy(np.zeros(shape, np.float32)) for shape in shapes]
    with no_grad(), replay.recording(backend.new_pool()) as tape:
        tape.fixed_weights = True
        output = forward(inputs)
    return Recording(inputs, backend.compile(tape), output.buffer)
