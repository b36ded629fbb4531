"""Inference by replay, as with a CUDA graph.

A forward pass's kernel calls are recorded once for each batch shape, and the recording is cached until a weight
changes. It holds a copy of the weights, packed into the layout that the kernels read, which recordings of other shapes
share where they can.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from netapix.autograd import versioning
from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.backends import replay
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Shape

InputShapes: TypeAlias = tuple[Shape, ...]

MAX_RECORDINGS = 4
MAX_PACKED_WEIGHTS = 2**26  # the limit on the copied weights in all of a network's recordings together


class Recording(NamedTuple):
    """A recorded forward pass. Write a batch to `inputs`, call `run(1)`, and read `output`."""

    inputs: list[Array]
    run: replay.Replay
    output: Array


class RecordingCache:
    """A least-recently-used cache of recordings, which any write to a weight empties.

    A recording is taken out while it runs, so that threads need no lock: a second thread records its own.
    """

    def __init__(self) -> None:
        self._recordings: dict[InputShapes, Recording] = {}  # the least recently used comes first
        self._packed_weights = replay.PackedWeights()
        self._version = -1

    def pop(self, shapes: InputShapes) -> Recording | None:
        """Take out the recording for these shapes, if there is one and no weight has changed."""
        if self._version != versioning.version:
            self._recordings = {}
            self._packed_weights = replay.PackedWeights()
            self._version = versioning.version
        return self._recordings.pop(shapes, None)

    def put(self, shapes: InputShapes, recording: Recording, weight_count: int) -> None:
        """Add a recording of a network with `weight_count` weights, and evict the oldest beyond the limits."""
        self._recordings[shapes] = recording
        if len(self._recordings) > 1:
            affordable_count = MAX_PACKED_WEIGHTS // max(1, weight_count)
            capacity = max(1, min(MAX_RECORDINGS, affordable_count))
            for old_shapes in list(self._recordings)[:-capacity]:
                self._recordings.pop(old_shapes, None)

    def record(self, forward: Callable[[Sequence[Array]], Tensor], shapes: InputShapes, backend: Backend) -> Recording:
        """Record `forward` on inputs of these shapes, with its weights packed once for all replays."""
        inputs = [backend.from_numpy(np.zeros(shape, np.float32)) for shape in shapes]
        with no_grad(), replay.recording(backend.new_pool()) as tape:
            tape.packed_weights = self._packed_weights
            output = forward(inputs)
        return Recording(inputs, backend.compile(tape), output.buffer)
