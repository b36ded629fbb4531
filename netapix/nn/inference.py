"""Inference by replay, as with a CUDA graph.

A forward pass's kernel calls are recorded once for each batch shape, and the recording is cached until a weight
changes. It has the batch norms folded away, and holds a copy of the weights, packed into the layout that the kernels
read, which recordings of other shapes share where they can.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from netapix.autograd import versioning
from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.backends import replay
from netapix.backends.memory import Pool
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Shape
from netapix.nn.execution import Executor
from netapix.nn.folding import fold_batch_norms
from netapix.nn.graph import Vertex
from netapix.nn.layers.sequences import Bag, Embedding, TokenEmbedding

InputShapes: TypeAlias = tuple[Shape, ...]

MAX_RECORDINGS = 4
MAX_PACKED_WEIGHTS = 2**26  # the limit on the copied weights in all recordings of a pass together
MAX_REUSED_BYTES = 2**26  # a larger pool is dropped, so that blocks of sizes that do not recur cannot pile up

_EMBEDDINGS = Bag | Embedding | TokenEmbedding


class Endpoints(NamedTuple):
    """Where a forward pass starts and ends. `Executor.run` explains the last two."""

    sources: tuple[Vertex, ...]
    outputs: tuple[Vertex, ...]
    logits_vertex: Vertex | None = None
    keep_trimmed: bool = False

    def vertices(self) -> set[Vertex]:
        return {*self.sources, *self.outputs}

    def mapped(self, copies: Mapping[Vertex, Vertex]) -> "Endpoints":
        """The same places in a copy of the graph."""
        return self._replace(
            sources=tuple(copies[vertex] for vertex in self.sources),
            outputs=tuple(copies[vertex] for vertex in self.outputs),
            logits_vertex=None if self.logits_vertex is None else copies[self.logits_vertex],
        )


class Recording(NamedTuple):
    """A recorded forward pass. Write a batch to `inputs`, call `run(1)`, and read `outputs`."""

    inputs: list[Array]
    run: replay.Replay
    outputs: list[Array]
    pool: Pool  # of its activations


class _FoldedPass(NamedTuple):
    """What the recordings of one version of the weights share."""

    executor: Executor
    endpoints: Endpoints
    packed_weights: replay.PackedWeights


class InferencePass:
    """One forward pass in inference, from arrays to arrays, with a least-recently-used cache of its recordings.

    A recording is taken out while it runs, so that threads need no lock: a second thread records its own.
    """

    def __init__(self, executor: Executor, endpoints: Endpoints, default_backend: Backend) -> None:
        self._executor = executor
        self._endpoints = endpoints
        self._default_backend = default_backend  # for a graph without weights

        graph = executor.graph
        self._is_replayable = all(layer.replayable for layer in graph.layers.values())
        self._has_embeddings = any(isinstance(layer, _EMBEDDINGS) for layer in graph.layers.values())
        owners = graph.owner_by_slot().items()
        packable_count = sum(slot.size for slot, vertex in owners if not isinstance(graph.layers[vertex], _EMBEDDINGS))
        self._capacity = max(1, min(MAX_RECORDINGS, MAX_PACKED_WEIGHTS // max(1, packable_count)))

        self._recordings: dict[InputShapes, Recording] = {}  # the least recently used comes first
        self._folded: _FoldedPass | None = None
        self._version = -1

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        """The values at the outputs for one batch, followed by any penalties that the layers add to the loss.

        On the CPU, if every layer can be recorded, it replays a recording for these shapes. Else it runs eagerly.
        """
        if self._version != versioning.version:
            self._forget_weights()
        shapes = tuple([x.shape for x in inputs])
        recording = self._recordings.pop(shapes, None)
        is_reusable = True
        if recording is None:
            if not (self._is_replayable and self._get_backend().name == "cpu"):
                return self._run_eagerly(inputs)
            recording = self._record(shapes)
            is_reusable = not self._has_exposed_weights()

        for buffer, x in zip(recording.inputs, inputs, strict=True):
            buffer[...] = x
        recording.run(1)
        outputs = [buffer.copy() for buffer in recording.outputs]
        if is_reusable:
            self._keep(shapes, recording)
        else:
            self._forget_weights()
        # In a replay an invalid token gives NaN, and the eager pass then says which token it is.
        if self._has_embeddings and not all(np.isfinite(y).all() for y in outputs):
            return self._run_eagerly(inputs)
        return outputs

    def _get_backend(self) -> Backend:
        return self._executor.graph.backend_of_weights() or self._default_backend

    def _forget_weights(self) -> None:
        self._recordings = {}
        self._folded = None
        self._version = versioning.version

    def _has_exposed_weights(self) -> bool:
        """True if user code holds a weight's array, and so could edit it without our copy noticing."""
        return any(versioning.is_exposed(slot.parameter.buffer) for slot in self._executor.graph.owner_by_slot())

    def _run_eagerly(self, inputs: Sequence[Array]) -> list[Array]:
        backend = self._get_backend()
        buffers = [backend.from_numpy(np.asarray(x, np.float32)) for x in inputs]
        return [y.numpy() for y in _forward(self._executor, self._endpoints, buffers, backend)]

    def _record(self, shapes: InputShapes) -> Recording:
        """Record the pass on inputs of these shapes, with its weights packed once for all replays."""
        backend = self._get_backend()
        folded = self._folded or self._fold()
        self._folded = folded
        inputs = [backend.from_numpy(np.zeros(shape, np.float32)) for shape in shapes]
        evicted = self._evict_for_reuse()  # its packed weights must outlive this call
        pool = evicted.pool if evicted else backend.new_pool()
        with replay.recording(pool) as tape:
            tape.packed_weights = folded.packed_weights
            outputs = _forward(folded.executor, folded.endpoints, inputs, backend)
        return Recording(inputs, backend.compile(tape), [y.buffer for y in outputs], pool)

    def _fold(self) -> _FoldedPass:
        graph, copies = fold_batch_norms(self._executor.graph, keep=self._endpoints.vertices())
        executor = Executor(graph, self._executor.precision)
        return _FoldedPass(executor, self._endpoints.mapped(copies), replay.PackedWeights())

    def _keep(self, shapes: InputShapes, recording: Recording) -> None:
        """Add a recording, and evict the oldest beyond the limit."""
        self._recordings[shapes] = recording
        if len(self._recordings) > self._capacity:
            for old_shapes in list(self._recordings)[: -self._capacity]:
                self._recordings.pop(old_shapes, None)

    def _evict_for_reuse(self) -> Recording | None:
        """Take out the recording that the next one would evict, if its memory is worth having: fresh pages are slow."""
        shapes = list(self._recordings)
        oldest = self._recordings.pop(shapes[0], None) if len(shapes) >= self._capacity else None
        return oldest if oldest and oldest.pool.size <= MAX_REUSED_BYTES else None


def _forward(executor: Executor, endpoints: Endpoints, buffers: Sequence[Array], backend: Backend) -> list[Tensor]:
    """The outputs and then the penalties, for one buffer at each source."""
    inputs = {vertex: Tensor.wrap(x, backend) for vertex, x in zip(endpoints.sources, buffers, strict=True)}
    with no_grad():
        outputs, penalties = executor.run(
            inputs, endpoints.outputs, training=False,
            logits_vertex=endpoints.logits_vertex, keep_trimmed=endpoints.keep_trimmed,
        )  # fmt: skip
    return [*outputs, *penalties]
