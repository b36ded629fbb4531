"""`Network`: a graph with weights in its slots, and the one forward pass that configs and programs both use."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from netapix import limits
from netapix.autograd.activations import activate
from netapix.autograd.graph import mode, no_grad
from netapix.autograd.tensor import Operand, Tensor, as_tensor
from netapix.backends import get_backend, replay
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Shape
from netapix.errors import ConfigError, ShapeError, suggestion
from netapix.nn.composites import Input
from netapix.nn.graph import Graph, Vertex, shape_text
from netapix.nn.layers.base import Call
from netapix.nn.layers.linear import Connected, Convolutional
from netapix.nn.layers.pooling import MaxPool
from netapix.nn.module import Module
from netapix.nn.template import Template
from netapix.nn.weights import INITS, Parameter, Slot, initial

_unseeded = itertools.count(2**32)  # above every seed that a config can give
BATCH_VALUES = 2**23  # activations in one batch of predictions


class Outcome(NamedTuple):
    output: Tensor
    penalties: list[Tensor]


class Network(Module):
    """What `create()` gives: layers with weights. Call it on a batch, or on one sample."""

    def __init__(self, graph: Graph, backend: Backend, seed: int = 0) -> None:
        self._wiring, self._backend, self._seed = graph, backend, seed
        self._passes = 0
        self._users = graph.users()
        self._pools = {vertex: pool for vertex in graph.layers if (pool := self._fusable_pool(vertex))}

    @classmethod
    def _initialised(cls, graph: Graph, seed: int | None, init: str, device: str | Backend | None) -> Self:
        if init not in INITS:
            raise ConfigError(f"unknown init '{init}'; {suggestion(init, INITS)}")
        owners = graph.owners()
        limits.require_memory(8 * sum(slot.size for slot in owners), "this network", "make its layers smaller")
        inherited = next((slot.tensor.backend for slot in owners if slot.tensor is not None), None)
        backend = get_backend(device) if isinstance(device, str) else device or inherited or get_backend()
        seed = next(_unseeded) if seed is None else seed
        network = cls(graph, backend, seed)
        values = {
            slot: initial(slot.weight, network._init_for(vertex) if init == "auto" else init, (seed, index))
            for index, (slot, vertex) in enumerate(owners.items())
            if slot.tensor is None
        }
        return network._filled(values)._move(backend)

    def _filled(self, values: Mapping[Slot, Array]) -> Self:
        """Put these values in their slots, with the settings of the layers that use them."""
        for slot, array in values.items():
            slot.tensor = Parameter._wrap(self._backend.from_numpy(array), self._backend)
            slot.tensor.requires_grad = slot.weight.trained
        for vertex, layer in self._wiring.layers.items():
            for slot in vertex.slots.values():
                if slot in values:
                    layer.configure(slot.value)
        return self

    def _init_for(self, vertex: Vertex) -> str:
        """He if the next activation is of the ReLU family, even when pooling or normalisation comes first."""
        layers = self._wiring.layers
        while layers[vertex].activation == "linear" and self._users[vertex]:
            vertex = self._users[vertex][0]
            if isinstance(layers[vertex], Connected | Convolutional):
                return "glorot"
        return "he" if layers[vertex].activation in ("relu", "leaky", "gelu") else "glorot"

    def _fusable_pool(self, vertex: Vertex) -> int:
        """The size of a max pool that is the only user of this convolution, or 0."""
        users, layers = self._users[vertex], self._wiring.layers
        if isinstance(layers[vertex], Convolutional) and len(users) == 1 and vertex is not self._wiring.head():
            pool = layers[users[0]]
            if isinstance(pool, MaxPool) and isinstance(pool.size, int) and pool.stride in (None, pool.size):
                return pool.size
        return 0

    @property
    def input_shape(self) -> Shape:
        return self._wiring.input.shape

    @property
    def output_shape(self) -> Shape:
        """One sample's. An image of one pixel counts as a vector."""
        shape = self._wiring.output.shape
        return shape[2:] if shape[:2] == (1, 1) else shape

    @property
    def device(self) -> str:
        return self._current_backend().name

    def forward(self, x: Operand, training: bool | None = None) -> Tensor:
        """Dropout and batch norm act as in training wherever gradients are recorded, unless `training` says."""
        return self.with_penalty(x, training)[0] if self._wiring.layers else as_tensor(x)

    def with_penalty(self, x: Operand, training: bool | None = None) -> tuple[Tensor, Tensor | float]:
        """The output, and the sum that `Sparsity` and `Reconstruct` layers add to the loss."""
        x = as_tensor(x)._moved(self._current_backend(), np.float32)
        single = self._is_one_sample(x.shape)
        output, penalties = self._run(x.reshape(-1, *self.input_shape), mode.tracking if training is None else training)
        return output.reshape(self.output_shape if single else (-1, *self.output_shape)), sum(penalties, 0.0)

    def predict(self, x: ArrayLike) -> Array:
        """Arrays in, arrays out: inference on any number of samples, a batch at a time."""
        x = np.asarray(x)
        single, backend, step = self._is_one_sample(x.shape), self._current_backend(), self._batch_size()
        x = x.reshape(-1, *self.input_shape)
        y = np.empty((len(x), *self.output_shape), np.float32)
        with no_grad():
            for start in range(0, len(x), step):
                batch = np.require(x[start : start + step], np.float32, ["C", "A", "E"])
                batch = batch if backend.xp is np else backend.from_numpy(batch)
                y[start : start + step] = (
                    self._run(Tensor._wrap(batch, backend), False).output.numpy().reshape(-1, *self.output_shape)
                )
        return y[0] if single else y

    def transposed(self, activation: str = "linear") -> Template:
        """A decoder tied to this network's one connected layer: the same weights transposed, with its own bias."""
        found = [vertex for vertex, layer in self._wiring.layers.items() if isinstance(layer, Connected)]
        if len(found) != 1:
            raise ShapeError(f"only a network with one connected layer can be transposed, and this has {len(found)}")
        return _Tied(found[0], Connected(found[0].sources[0].size, activation, transpose=True))

    def _is_one_sample(self, shape: Shape) -> bool:
        size = self._wiring.input.size
        if len(shape) > 1 and math.prod(shape[1:]) == size:
            if len(shape) > 2 and len(self.input_shape) == 3 and _squeezed(shape[1:]) != _squeezed(self.input_shape):
                raise ShapeError(
                    f"images must be (sample, row, column, channel) = (any, {str(self.input_shape)[1:]}, not {shape}"
                )
            return False
        if shape == (size,) or _squeezed(shape) == _squeezed(self.input_shape):
            return True
        if size == 1 and len(shape) == 1:
            return False
        raise ShapeError(
            f"this network takes samples of {shape_text(self.input_shape)} values, not an input of shape {shape}"
        )

    def _batch_size(self) -> int:
        values = self._wiring.input.size + sum(
            vertex.size for vertex in self._wiring.layers if vertex not in self._pools
        )
        limits.require_memory(8 * values, "one sample in this network", "make its layers smaller")
        return min(512, 2 ** max(0, int(math.log2(BATCH_VALUES / values))))

    def _current_backend(self) -> Backend:
        """A module that this network shares may have been moved through another."""
        return next(
            (slot.value.backend for vertex in self._wiring.layers for slot in vertex.slots.values()), self._backend
        )

    def _run(
        self, x: Tensor, training: bool, key: Array | None = None, logits: bool = False, until: Vertex | None = None
    ) -> Outcome:
        """The forward pass on a batch. `logits` gives the output without the last activation, for a fused loss."""
        graph = self._wiring
        wanted = until or (graph.head() if logits else graph.output)
        values, result = {graph.input: x}, x
        penalties: list[Tensor] = []
        if key is None and training and any(layer.random for layer in graph.layers.values()):
            self._passes += 1
            key = x.backend.from_numpy(
                np.array([np.random.default_rng((self._seed, self._passes)).integers(2**31), 0], np.int32)
            )

        for vertex, layer in graph.layers.items():
            if until and vertex.index > until.index:
                break
            replay.state.label = graph.title(vertex)
            bare = logits and vertex is wanted
            activation = "linear" if bare else layer.activation
            if vertex.sources[0] in self._pools:
                y = activate(values[vertex.sources[0]], activation)
            else:
                weights = {role: slot.value for role, slot in vertex.slots.items()}
                call = Call(
                    weights,
                    activation,
                    training,
                    key,
                    vertex.index,
                    self._pools.get(vertex, 1),
                    vertex.shape,
                    penalties,
                )
                y = layer.forward(call, *(values[source] for source in vertex.sources))
                y = y if layer.activates else activate(y, activation)
            result = y if vertex is wanted else result
            for source in vertex.sources:
                if self._users[source][-1] is vertex:
                    values.pop(source, None)  # its buffer can serve again
            if self._users[vertex]:
                values[vertex] = activate(y, layer.activation) if bare else y
        return Outcome(result, penalties)

    def _running_figures(self) -> list[Parameter]:
        """The statistics that training changes."""
        slots = (vertex.slots for vertex in self._wiring.layers if "variance" in vertex.slots)
        moving = (own[role] for own in slots if own["gain"].value.requires_grad for role in ("mean", "variance"))
        return [slot.value for slot in dict.fromkeys(moving)]

    def _members(self) -> Any:
        return [slot.value for slot in self._wiring.owners()]

    def _move(self, backend: Backend) -> Self:
        self._backend = backend
        return super()._move(backend)

    def _place(self, graph: Graph, source: Vertex) -> Vertex:
        placed = {self._wiring.input: Input(self.input_shape)._place(graph, source)}
        for vertex, layer in self._wiring.layers.items():
            placed[vertex] = graph.add(layer, [placed[source] for source in vertex.sources], vertex.slots)
        return placed[self._wiring.output]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_backend": self._backend.name}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _backend=get_backend(state["_backend"]))

    def __repr__(self) -> str:
        ends = " to ".join(map(shape_text, (self.input_shape, self.output_shape)))
        return f"<Network {ends}, {self._wiring.parameter_count():,} parameters>"

    def __str__(self) -> str:
        return self._wiring.table()


class _Tied(Template):
    def __init__(self, encoder: Vertex, decoder: Connected) -> None:
        self.encoder, self.decoder = encoder, decoder

    @property
    def input_shape(self) -> Shape:
        return self.encoder.shape

    def _place(self, graph: Graph, source: Vertex) -> Vertex:
        return graph.add(self.decoder, [source], {"weight": self.encoder.slots["weight"]})

    def __repr__(self) -> str:
        return repr(self.decoder)


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
