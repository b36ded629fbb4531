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
from netapix.backends.memory import Pool
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Shape

InputShapes: TypeAlias = tuple[Shape, ...]

MAX_RECORDINGS = 4
MAX_PACKED_WEIGHTS = 2**26  # the limit on the copied weights in all of a network's recordings together
MAX_REUSED_BYTES = 2**26  # a larger pool is dropped, so that blocks of sizes that do not recur cannot pile up


class Recording(NamedTuple):
    """A recorded forward pass. Write a batch to `inputs`, call `run(1)`, and read `output`."""

    inputs: list[Array]
    run: replay.Replay
    output: Array
    pool: Pool  # of its activations


class RecordingCache:
    """A least-recently-used cache of recordings, which any write to a weight empties.

    A recording is taken out while it runs, so that threads need no lock: a second thread records its own.
    """

    def __init__(self, weight_count: int) -> None:
        self._capacity = max(1, min(MAX_RECORDINGS, MAX_PACKED_WEIGHTS // max(1, weight_count)))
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

    def put(self, shapes: InputShapes, recording: Recording) -> None:
        """Add a recording, and evict the oldest beyond the limits."""
        self._recordings[shapes] = recording
        if len(self._recordings) > self._capacity:
            for old_shapes in list(self._recordings)[: -self._capacity]:
                self._recordings.pop(old_shapes, None)

    def record(self, forward: Callable[[Sequence[Array]], Tensor], shapes: InputShapes, backend: Backend) -> Recording:
        """Record `forward` on inputs of these shapes, with its weights packed once for all replays."""
        inputs = [backend.from_numpy(np.zeros(shape, np.float32)) for shape in shapes]
        evicted = self._evict_for_reuse()  # its packed weights must outlive this call
        pool = evicted.pool if evicted else backend.new_pool()
        with no_grad(), replay.recording(pool) as tape:
            tape.packed_weights = self._packed_weights
            output = forward(inputs)
        return Recording(inputs, backend.compile(tape), output.buffer, pool)

    def _evict_for_reuse(self) -> Recording | None:
        """Take out the recording that the next one would evict, if its memory is worth having: fresh pages are slow."""
        shapes = list(self._recordings)
        oldest = self._recordings.pop(shapes[0], None) if len(shapes) >= self._capacity else None
        return oldest if oldest and oldest.pool.size <= MAX_REUSED_BYTES else None
