"""`Network`: a graph with weights in its slots, and the one forward pass that configs and programs both use."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from netapix import limits
from netapix.autograd import changes
from netapix.autograd.activations import activate
from netapix.autograd.graph import mode, no_grad
from netapix.autograd.tensor import Operand, Tensor, as_tensor
from netapix.backends import get_backend, replay
from netapix.backends.functions import ACTIVATIONS
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Shape
from netapix.errors import ConfigError, ShapeError, suggestion
from netapix.nn.folding import folded_norms
from netapix.nn.graph import Graph, Vertex
from netapix.nn.inference import Recordings, recorded
from netapix.nn.layer import Context
from netapix.nn.layers.linear import Connected
from netapix.nn.layers.sequences import Bag, Embedding
from netapix.nn.module import Module, enclosing
from netapix.nn.placement import graph_of, place, reshaped
from netapix.nn.schedule import Step, schedule
from netapix.nn.summary import table_of
from netapix.nn.template import Template
from netapix.nn.weights import INITS, Fans, Parameter, Slot, initial
from netapix.spec import Spec

_unseeded = itertools.count(2**32)  # above every seed that a config can give
BATCH_VALUES = 2**23  # activations in one batch of predictions


class Outcome(NamedTuple):
    output: Tensor
    penalties: list[Tensor]


class Network(Module):
    """What `create()` gives: layers with weights. Call it on a batch, or on one sample."""

    def __init__(self, graph: Graph, backend: Backend, seed: int = 0) -> None:
        self.graph = graph
        self._backend = backend
        self._seed = seed
        self._passes = self._batch_size = 0
        self._penalising = tuple(vertex for vertex, layer in graph.layers.items() if layer.penalises)
        self._padded = any(layer.finds_padding for layer in graph.layers.values())
        self._random = any(layer.random for layer in graph.layers.values())
        self._schedules: dict[tuple[tuple[Vertex, ...], ...], list[Step]] = {}
        self._recordings = Recordings()
        self._size = sum(slot.size for slot in graph.owners())
        self._replayable = all(layer.replayable for layer in graph.layers.values())
        self._looks_up = any(isinstance(layer, Bag | Embedding) for layer in graph.layers.values())
        self._shapes: dict[Shape, tuple[Shape, Shape]] = {}

    @classmethod
    def initialised(
        cls,
        graph: Graph,
        seed: int | None,
        init: str,
        device: str | Backend | None,
        given: Mapping[Slot, Array] = MappingProxyType({}),
    ) -> Self:
        """A network whose empty slots get what is `given` for them, or else a random start."""
        if init not in INITS:
            raise ConfigError(f"unknown init '{init}'; {suggestion(init, INITS)}")
        owners = graph.owners()
        limits.require_memory(8 * sum(slot.size for slot in owners), "this network", "make its layers smaller")
        inherited = next((slot.tensor.backend for slot in owners if slot.tensor is not None), None)
        backend = get_backend(device) if isinstance(device, str) else device or inherited or get_backend()
        seed = next(_unseeded) if seed is None else seed
        network = cls(graph, backend, seed)
        users = graph.users()
        values = {
            slot: initial(
                slot.weight,
                _init_for(vertex, graph, users) if init == "auto" and isinstance(slot.weight.start, Fans) else init,
                (seed, index),
            )
            for index, (slot, vertex) in enumerate(owners.items())
            if slot.tensor is None and slot not in given
        }
        return network.filled(values | {slot: given[slot] for slot in owners if slot in given}).move(backend)

    def filled(self, values: Mapping[Slot, Array]) -> Self:
        """Put these values in their slots, with the settings of the layers that use them."""
        for slot, array in values.items():
            slot.tensor = Parameter.wrap(self._backend.from_numpy(np.asarray(array, np.float32)), self._backend)
            slot.tensor.requires_grad = slot.weight.trained
        for vertex, layer in self.graph.layers.items():
            for slot in vertex.slots.values():
                if slot in values:
                    layer.configure(slot.value)
        return self

    @property
    def input_shape(self) -> Shape:
        return self.graph.input.shape

    @property
    def output_shape(self) -> Shape:
        """One sample's. An image of one pixel counts as a vector."""
        return self.output_spec.shape

    @property
    def output_spec(self) -> Spec:
        return self.graph.output_spec()

    @property
    def backend(self) -> Backend:
        """A module that this network shares may have been moved through another."""
        return next(
            (slot.value.backend for vertex in self.graph.layers for slot in vertex.slots.values()), self._backend
        )

    @property
    def device(self) -> str:
        return self.backend.name

    def forward(self, x: Operand, training: bool | None = None) -> Tensor:
        """Dropout and batch norm act as in training wherever gradients are recorded, unless `training` says."""
        if not self.graph.layers:
            return as_tensor(x)
        output, penalty = self.with_penalty(x, training)
        if enclosing.context and isinstance(penalty, Tensor):
            enclosing.context.penalties.append(penalty)
        return output

    def with_penalty(self, x: Operand, training: bool | None = None) -> tuple[Tensor, Tensor | float]:
        """The output, and the sum that `Sparsity` and `Reconstruct` layers add to the loss."""
        x = as_tensor(x).converted(self.backend, np.float32)
        single = self.is_one_sample(x.shape)
        if training is None:
            training = enclosing.context.training if enclosing.context else mode.tracking
        output, penalties = self.run(x.reshape(-1, *self.input_shape), training)
        return output.reshape(self.output_shape if single else (-1, *self.output_shape)), sum(penalties, 0.0)

    def predict(self, x: ArrayLike) -> Array:
        """Arrays in, arrays out: inference on any number of samples, a batch at a time."""
        x = np.asarray(x)
        if not (shapes := self._shapes.get(x.shape)):  # one small sample takes microseconds, so even this counts
            answer = (
                self.output_shape
                if self.is_one_sample(x.shape)
                else (x.size // self.graph.input.size, *self.output_shape)
            )
            self._shapes = {x.shape: (shapes := ((-1, *self.input_shape), answer))}
        x = x.reshape(shapes[0])
        step = self._batch_size or self.batch_size()
        if 0 < len(x) <= step:
            return self.predict_batch([x]).reshape(shapes[1])
        y = np.empty((len(x), *self.graph.output.shape), np.float32)
        for start in range(0, len(x), step):
            y[start : start + step] = self.predict_batch([x[start : start + step]])
        return y.reshape(shapes[1])

    def predict_batch(self, inputs: Sequence[Array], sizes: Sequence[int] = ()) -> Array:
        """Inference on one batch of the whole input, or of the parts that `Graph.input_parts` finds for `sizes`."""
        shapes = tuple([x.shape for x in inputs])
        recording = self._recordings.take(shapes)
        keep = True
        if recording is None and self._replayable and self.device == "cpu":
            folded = Network(folded_norms(self.graph), self.backend)
            recording = recorded(lambda buffers: folded._infer(buffers, sizes), shapes, self.backend)
            keep = not any(changes.is_exposed(slot.value.buffer) for slot in self.graph.owners())
        if recording:
            for buffer, x in zip(recording.inputs, inputs, strict=True):
                buffer[...] = x
            recording.run(1)
            y = recording.output.copy()
            if keep:
                self._recordings.put_back(shapes, recording, self._size)
            if not self._looks_up or np.isfinite(y).all():  # else an eager pass says which token is wrong
                return y
        with no_grad():
            return self._infer([self.backend.from_numpy(np.asarray(x, np.float32)) for x in inputs], sizes).numpy()

    def _infer(self, buffers: Sequence[Array], sizes: Sequence[int]) -> Tensor:
        vertices = self.graph.input_parts(sizes) or ()
        given = {vertex: Tensor.wrap(x, self.backend) for vertex, x in zip(vertices, buffers, strict=True)}
        (output,), _ = self.compute(given, [self.graph.output], False)
        return output

    def transposed(self, activation: str = "linear") -> Template:
        """A decoder tied to this network's one connected layer: the same weights transposed, with its own bias."""
        found = [(vertex, layer) for vertex, layer in self.graph.layers.items() if isinstance(layer, Connected)]
        if len(found) != 1:
            raise ShapeError(f"only a network with one connected layer can be transposed, and this has {len(found)}")
        vertex, encoder = found[0]
        decoder = Connected(
            encoder.inputs(vertex.sources[0].spec), activation, transpose=not encoder.transpose, along=encoder.along
        )
        return _Tied(vertex.spec, vertex.slots["weight"], decoder)

    def is_one_sample(self, shape: Shape) -> bool:
        spec = self.graph.input.spec
        size = self.graph.input.size
        if len(shape) > 1 and math.prod(shape[1:]) == size:
            if len(shape) > 2 and not spec.is_vector and _squeezed(shape[1:]) != _squeezed(spec.shape):
                axes = "row, column" if spec.is_image else "position"
                raise ShapeError(
                    f"{spec.kind}s must be (sample, {axes}, channel) = (any, {str(spec.shape)[1:]}, not {shape}"
                )
            return False
        if shape == (size,) or _squeezed(shape) == _squeezed(self.input_shape):
            return True
        if size == 1 and len(shape) == 1:
            return False
        raise ShapeError(f"this network takes samples of {spec} values, not an input of shape {shape}")

    def batch_size(self) -> int:
        """For inference."""
        if not self._batch_size:
            values = self.graph.working_values()
            # Buffers are reused, so a deep network needs no more at once than its largest layer and that one's input.
            held = min(sum(values), max(values) * 3 // 2)
            limits.require_memory(8 * held, "one sample in this network", "make its layers smaller")
            self._batch_size = min(512, 2 ** max(0, int(math.log2(BATCH_VALUES / held))))
        return self._batch_size

    def run(
        self, x: Tensor | Mapping[Vertex, Tensor], training: bool, key: Array | None = None, logits: bool = False
    ) -> Outcome:
        """The forward pass on a batch, or from values within. `logits` leaves out the last activation."""
        head = self.graph.head() if logits else None
        given = {self.graph.input: x} if isinstance(x, Tensor) else x
        results, penalties = self.compute(given, [head or self.graph.output, *self._penalising], training, key, head)
        return Outcome(results[0], penalties)

    def compute(
        self, given: Mapping[Vertex, Tensor], wanted: Sequence[Vertex], training: bool,
        key: Array | None = None, bare: Vertex | None = None, mirrored: bool = False,
    ) -> tuple[list[Tensor], list[Tensor]]:  # fmt: skip
        """The values that are `wanted`, that of `bare` before its activation, and the penalties on the way there."""
        if (ends := (tuple(given), tuple(wanted))) not in self._schedules:
            self._schedules[ends] = schedule(self.graph, set(given), set(wanted))
        if key is None and training and self._random:
            self._passes += 1
            seed = np.random.default_rng((self._seed, self._passes)).integers(2**31)
            key = self.backend.from_numpy(np.array([seed, 0], np.int32))
        values = dict(given)
        bare_values = {}
        masks = dict[Vertex, Tensor]()
        penalties: list[Tensor] = []
        for step in self._schedules[ends]:
            vertex = step.vertex
            layer = step.layer
            replay.state.label = step.title
            activation = "linear" if vertex is bare else layer.activation
            weights = {role: slot.value for role, slot in vertex.slots.items()}
            mask = next((masks[source] for source in vertex.sources if source in masks), None) if masks else None
            context = Context(
                weights, activation, training, key if layer.random else None, vertex.index, vertex.spec, penalties, mask
            )
            inputs = [_own(values[source]) for source in vertex.sources]
            if layer.mirrors and not (training or mirrored) and self.graph.input in given:
                image = {self.graph.input: given[self.graph.input][:, :, ::-1]}
                inputs += self.compute(image, vertex.sources, False, mirrored=True)[0]
            y = step.forward(context, *inputs)
            del inputs  # so that the next layer can reuse their memory
            y = y if layer.activates else activate(y, activation)
            if self._padded and (mask := layer.mask_after(mask, values[vertex.sources[0]], vertex.spec)) is not None:
                y = y.binary(mask.reshape(*mask.shape, 1), "mask")
                masks[vertex] = mask
            if vertex is bare:
                bare_values[vertex] = y
                y = activate(y, layer.activation) if self._penalising else y
            for source in step.freed:
                del values[source]
            values[vertex] = y
        return [bare_values[vertex] if vertex in bare_values else values[vertex] for vertex in wanted], penalties

    def running_statistics(self) -> list[Parameter]:
        """The statistics that training changes."""
        slots = (vertex.slots for vertex in self.graph.layers if "variance" in vertex.slots)
        moving = (own[role] for own in slots if own["gain"].value.requires_grad for role in ("mean", "variance"))
        return [slot.value for slot in dict.fromkeys(moving)]

    def _members(self) -> Any:
        return [slot.value for slot in self.graph.owners()]

    def move(self, backend: Backend) -> Self:
        self._backend = backend
        return super()._move(backend)

    _move = move

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_backend": self._backend.name, "_schedules": {}, "_recordings": Recordings()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _backend=get_backend(state["_backend"]))

    def __repr__(self) -> str:
        return f"<Network {self.graph.input.spec} to {self.output_spec}, {self.graph.parameter_count():,} parameters>"

    def __str__(self) -> str:
        return table_of(self.graph)


Template._instantiate = staticmethod(lambda template, *settings: Network.initialised(graph_of(template), *settings))


@place.register
def _(network: Network, graph: Graph, source: Vertex) -> Vertex:
    placed = {network.graph.input: reshaped(graph, source, network.graph.input.spec)}
    for vertex, layer in network.graph.layers.items():
        placed[vertex] = graph.add(layer, [placed[source] for source in vertex.sources], vertex.slots)
    return placed[network.graph.output]


class _Tied(Template):
    def __init__(self, code: Spec, weight: Slot, decoder: Connected) -> None:
        self.code = code
        self.weight = weight
        self.decoder = decoder

    @property
    def input_shape(self) -> Shape:
        return self.code.shape

    def __repr__(self) -> str:
        return repr(self.decoder)


@place.register
def _(tied: _Tied, graph: Graph, source: Vertex) -> Vertex:
    return graph.add(tied.decoder, [source], {"weight": tied.weight})


def _own(x: Tensor) -> Tensor:
    """A tensor that a layer's `+=` can change without reaching the value's other users."""
    return x if x.requires_grad else x.detach()


def _init_for(vertex: Vertex, graph: Graph, users: Mapping[Vertex, list[Vertex]]) -> str:
    """He if the next activation is of the ReLU family, even when pooling or normalisation comes first."""
    while graph.layers[vertex].activation == "linear" and users[vertex]:
        vertex = users[vertex][0]
        if any(isinstance(slot.weight.start, Fans) for slot in vertex.slots.values()):
            return "glorot"
    function = ACTIVATIONS.get(graph.layers[vertex].activation)
    return "he" if function and function.rectifier else "glorot"


def _squeezed(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
