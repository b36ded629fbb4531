"""`Network`: a graph of layers with their weights, as a module that can be called and can predict.

A slot holds one weight tensor, and layers that share a weight share its slot. A recording is a forward pass's kernel
calls, captured once and replayed for each batch of that shape.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from netapix import limits
from netapix.autograd.graph import mode
from netapix.autograd.tensor import Operand, Tensor, as_tensor
from netapix.backends import get_backend
from netapix.backends.reference import Backend
from netapix.backends.types import INFERENCE_PRECISIONS, Array, Shape
from netapix.errors import ConfigError, ShapeError, suggestion
from netapix.nn.combinators import TiedDecoder
from netapix.nn.execution import Executor
from netapix.nn.graph import Graph, Vertex
from netapix.nn.inference import Endpoints, InferencePass
from netapix.nn.initialization import initial_weights
from netapix.nn.layers.linear import Connected
from netapix.nn.module import Module, enclosing_pass
from netapix.nn.placement import add_reshape, add_template, build_graph
from netapix.nn.schedule import build_schedule
from netapix.nn.summary import format_summary
from netapix.nn.template import AbstractNetwork, Template
from netapix.nn.weights import INITS, Parameter, Slot
from netapix.spec import Spec

# The limits on one batch in inference.
MAX_BATCH_SIZE = 512
MAX_BATCH_ACTIVATIONS = 2**23
_BYTES_PER_VALUE = 8  # a float32, and room for one copy

_default_seeds = itertools.count(2**32)  # above every seed that a config can give


class ForwardResult(NamedTuple):
    output: Tensor
    penalties: list[Tensor]  # terms that layers add to the loss


class _PredictCall(NamedTuple):
    """All that `predict` derives from the shape of its input."""

    input_shape: Shape
    batch_shape: Shape
    result_shape: Shape
    batch_size: int
    inference_pass: InferencePass


class Network(Module, AbstractNetwork):
    """A graph of layers with their weights, as `create()` returns it. Call it on a batch, or on one sample."""

    def __init__(self, graph: Graph, backend: Backend, seed: int = 0, precision: str = "float32") -> None:
        self.graph = graph
        self._precision = precision
        self._backend = backend
        self._seed = seed
        self._executor = Executor(graph, precision)
        self._rng_key_count = 0

        self._is_random = any(layer.random for layer in graph.layers.values())

        # Caches for inference. One small sample takes microseconds, so even working out its shapes counts.
        self._passes: dict[Endpoints, InferencePass] = {}
        self._batch_size = 0  # not computed yet
        self._batch_sizes_by_length: dict[int, int] = {}
        self._predict_call: _PredictCall | None = None

    @classmethod
    def from_template(cls, template: Template, seed: int | None, init: str, device: str | None) -> Self:
        return cls.from_graph(build_graph(template), seed, init, device)

    @classmethod
    def from_graph(
        cls,
        graph: Graph,
        seed: int | None,
        init: str,
        device: str | Backend | None,
        preset_values: Mapping[Slot, Array] = MappingProxyType({}),
    ) -> Self:
        """A network in which slots get their `preset_values`, and the other empty slots are initialised at random."""
        if init not in INITS:
            raise ConfigError(f"unknown init '{init}'; {suggestion(init, INITS)}")
        slots = graph.owner_by_slot()
        weight_count = sum(slot.size for slot in slots)
        limits.require_memory(_BYTES_PER_VALUE * weight_count, "this network", "make its layers smaller")
        backend = _choose_backend(device, graph)
        if seed is None:
            seed = next(_default_seeds)

        network = cls(graph, backend, seed)
        values = initial_weights(graph, seed, init, skipped=preset_values)
        values |= {slot: preset_values[slot] for slot in slots if slot in preset_values}
        return network.load_weights(values).move(backend)

    def load_weights(self, values: Mapping[Slot, Array]) -> Self:
        """Put these values in their slots, as parameters with the settings of the layers that use them."""
        for slot, array in values.items():
            buffer = self._backend.from_numpy(np.asarray(array, np.float32))
            slot.tensor = Parameter.wrap(buffer, self._backend)
            slot.tensor.requires_grad = slot.descriptor.trained
        for vertex, layer in self.graph.layers.items():
            for slot in vertex.slots.values():
                if slot in values:
                    layer.configure(slot.parameter)
        return self

    def with_graph(self, graph: Graph) -> Network:
        """A network of other layers, on this one's device and at its precision."""
        return Network(graph, self.backend, self._seed, self.precision)

    def with_precision(self, precision: str) -> Network:
        """A network with the same layers and weights, whose constant weights are multiplied at this precision."""
        if precision not in INFERENCE_PRECISIONS:
            raise ConfigError(f"unknown precision {precision!r}; {suggestion(str(precision), INFERENCE_PRECISIONS)}")
        return self if precision == self.precision else Network(self.graph, self.backend, self._seed, precision)

    @property
    def precision(self) -> str:
        """The precision at which constant weights are multiplied."""
        return self._precision

    @property
    def quantizable_vertices(self) -> set[Vertex]:
        """The layers that may multiply integers. In float32 there are none."""
        return self._executor.quantizable

    # Shapes and devices

    @property
    def input_shape(self) -> Shape:
        return self.graph.input.shape

    @property
    def output_shape(self) -> Shape:
        """The shape of one sample's output. An image of one pixel counts as a vector."""
        return self.output_spec.shape

    @property
    def output_spec(self) -> Spec:
        return self.graph.output_spec()

    def is_one_sample(self, shape: Shape) -> bool:
        """True if an input of this shape is one sample, and False if it is a batch. Raises if it is neither."""
        spec = self.graph.input.spec
        has_batch_axis = len(shape) > 1 and math.prod(shape[1:]) == spec.size
        if has_batch_axis:
            are_samples_flat = len(shape) == 2 or spec.is_vector
            if not are_samples_flat and _squeeze(shape[1:]) != _squeeze(spec.shape):
                axes = "row, column" if spec.is_image else "position"
                sizes = ", ".join(map(str, spec.shape))
                raise ShapeError(f"{spec.kind}s must be (sample, {axes}, channel) = (any, {sizes}), not {shape}")
            return False
        if shape == (spec.size,) or _squeeze(shape) == _squeeze(spec.shape):
            return True
        if spec.size == 1 and len(shape) == 1:  # a batch of scalars
            return False
        raise ShapeError(f"this network takes samples of {spec} values, not an input of shape {shape}")

    @property
    def backend(self) -> Backend:
        """The backend of the weights, which another network that shares them may have moved."""
        return self.graph.backend_of_weights() or self._backend

    @property
    def device(self) -> str:
        return self.backend.name

    def move(self, backend: Backend) -> Self:
        """Move the weights to a backend, in place."""
        return self._move(backend)

    def _forget_passes(self) -> None:
        self._passes = {}
        self._predict_call = None

    def _move(self, backend: Backend) -> Self:
        self._backend = backend
        self._forget_passes()
        return super()._move(backend)

    # The forward pass

    def forward(self, x: Operand, training: bool | None = None) -> Tensor:
        """The output for a batch, or for one sample.

        `training` defaults to the mode of the enclosing network, or else to whether gradients are recorded.
        """
        if not self.graph.layers:
            return as_tensor(x)
        output, penalty = self.with_penalty(x, training)
        # Inside a hand-written module that another network is running, the penalty joins that network's loss.
        if enclosing_pass.context is not None and isinstance(penalty, Tensor):
            enclosing_pass.context.penalties.append(penalty)
        return output

    def with_penalty(self, x: Operand, training: bool | None = None) -> tuple[Tensor, Tensor | float]:
        """The output, and the sum that `Sparsity` and `Reconstruct` layers add to the loss."""
        x = as_tensor(x).convert(self.backend, np.float32)
        output_shape = self.output_shape if self.is_one_sample(x.shape) else (-1, *self.output_shape)
        if training is None:
            outer_context = enclosing_pass.context
            training = mode.is_grad_enabled if outer_context is None else outer_context.training
        output, penalties = self.run(x.reshape(-1, *self.input_shape), training)
        return output.reshape(output_shape), sum(penalties, 0.0)

    def run(
        self, x: Tensor | Mapping[Vertex, Tensor], training: bool, rng_key: Array | None = None, logits: bool = False
    ) -> ForwardResult:
        """The forward pass from a batch, or from the values at some vertices. `logits` omits the final activation."""
        inputs = {self.graph.input: x} if isinstance(x, Tensor) else x
        endpoints = self._loss_endpoints(inputs, logits)
        values, penalties = self.compute(inputs, endpoints.outputs, training, rng_key, endpoints.logits_vertex)
        return ForwardResult(values[0], penalties)

    def _loss_endpoints(self, sources: Iterable[Vertex], logits: bool) -> Endpoints:
        """The pass to all that a loss depends on: first the output, and then the layers that add penalties."""
        logits_vertex = self.graph.head() if logits else None
        output_vertex = self.graph.output if logits_vertex is None else logits_vertex
        return Endpoints(tuple(sources), (output_vertex, *self._executor.penalty_vertices), logits_vertex)

    def compute(
        self, inputs: Mapping[Vertex, Tensor], outputs: Sequence[Vertex], training: bool,
        rng_key: Array | None = None, logits_vertex: Vertex | None = None,
    ) -> tuple[list[Tensor], list[Tensor]]:  # fmt: skip
        """The values at `outputs` and the penalties on the way, as in `Executor.run`. A missing `rng_key` is drawn."""
        if rng_key is None and training and self._is_random:
            rng_key = self._next_rng_key()
        return self._executor.run(inputs, outputs, training, rng_key, logits_vertex)

    def _next_rng_key(self) -> Array:
        """A new dropout key: a seed, and the index of the batch's first sample."""
        self._rng_key_count += 1
        seed = np.random.default_rng((self._seed, self._rng_key_count)).integers(2**31)
        return self.backend.from_numpy(np.array([seed, 0], np.int32))

    # Inference

    def predict(self, x: ArrayLike) -> Array:
        """Arrays in, arrays out: inference on any number of samples, a batch at a time."""
        x = np.asarray(x)
        call = self._predict_call
        if call is None or call.input_shape != x.shape:
            call = self._prepare_call(x.shape)
            self._predict_call = call

        x = x.reshape(call.batch_shape)
        if 0 < len(x) <= call.batch_size:
            return call.inference_pass([x])[0].reshape(call.result_shape)
        y = np.empty((len(x), *self.graph.output.shape), np.float32)
        for start in range(0, len(x), call.batch_size):
            rows = slice(start, start + call.batch_size)
            y[rows] = call.inference_pass([x[rows]])[0]
        return y.reshape(call.result_shape)

    def _prepare_call(self, input_shape: Shape) -> _PredictCall:
        batch_axis = () if self.is_one_sample(input_shape) else (math.prod(input_shape) // self.graph.input.size,)
        return _PredictCall(
            input_shape=input_shape,
            batch_shape=(-1, *self.input_shape),
            result_shape=(*batch_axis, *self.output_shape),
            batch_size=self.batch_size(),
            inference_pass=self.inference_pass(Endpoints((self.graph.input,), (self.graph.output,))),
        )

    def predict_batch(self, inputs: Sequence[Array], input_sizes: Sequence[int] = ()) -> Array:
        """Inference on one batch. `inputs` is one array or, if they are fed apart, one for each of `input_sizes`."""
        sources = tuple(self.graph.input_parts(input_sizes) or ())
        return self.inference_pass(Endpoints(sources, (self.graph.output,)))(inputs)[0]

    def predict_with_penalty(self, inputs: Mapping[Vertex, Array], logits: bool) -> tuple[Array, float]:
        """`run` in inference, on arrays: the output for one batch, and the sum that layers add to the loss."""
        endpoints = self._loss_endpoints(inputs, logits)
        results = self.inference_pass(endpoints)(list(inputs.values()))
        penalties = results[len(endpoints.outputs) :]
        return results[0], sum(penalty.item() for penalty in penalties)

    def inference_pass(self, endpoints: Endpoints) -> InferencePass:
        """The pass between these vertices, which keeps its recordings for as long as this network lives."""
        inference_pass = self._passes.get(endpoints)
        if inference_pass is None:
            inference_pass = InferencePass(self._executor, endpoints, self._backend)
            self._passes[endpoints] = inference_pass
        return inference_pass

    def batch_size(self) -> int:
        """The batch size for inference: a power of two, whose activations stay within `MAX_BATCH_ACTIVATIONS`."""
        if not self._batch_size:
            exponent = int(math.log2(self._max_batch_size(self.graph.activation_counts())))
            self._batch_size = 2**exponent
        return self._batch_size

    def batch_size_at(self, length: int) -> int:
        """The batch size for inference on texts of `length` tokens."""
        if length not in self._batch_sizes_by_length:
            self._batch_sizes_by_length[length] = self._max_batch_size(self.graph.activation_counts(length))
        return self._batch_sizes_by_length[length]

    def batch_size_after(self, sources: Collection[Vertex]) -> int:
        """The batch size for inference from the values at `sources`, so that the layers before them do not run."""
        graph = self.graph
        sizes = dict(zip((graph.input, *graph.layers), graph.activation_counts(), strict=True))
        calls = build_schedule(graph, sources, [graph.output, *self._executor.penalty_vertices])
        return self._max_batch_size([vertex.size for vertex in sources] + [sizes[call.vertex] for call in calls])

    def _max_batch_size(self, layer_sizes: Sequence[int]) -> int:
        # Buffers are reused, so the peak is about the largest layer's values, and half as many again for its input.
        peak_size = min(sum(layer_sizes), max(layer_sizes) * 3 // 2)
        limits.require_memory(_BYTES_PER_VALUE * peak_size, "one sample in this network", "make its layers smaller")
        return min(MAX_BATCH_SIZE, max(1, MAX_BATCH_ACTIVATIONS // peak_size))

    # Weights

    def transposed(self, activation: str = "linear") -> Template:
        """A decoder tied to this network's one connected layer: the same weights transposed, with its own bias."""
        encoders = [(vertex, layer) for vertex, layer in self.graph.layers.items() if isinstance(layer, Connected)]
        if len(encoders) != 1:
            raise ShapeError(f"only a network with one connected layer can be transposed, and this has {len(encoders)}")
        vertex, encoder = encoders[0]
        in_features = encoder.in_features(vertex.sources[0].spec)
        decoder = Connected(in_features, activation, transpose=not encoder.transpose, along=encoder.along)
        return TiedDecoder(vertex.spec, vertex.slots["weight"], decoder)

    def running_statistics(self) -> list[Parameter]:
        """The running mean and variance of each batch norm that is not frozen, each once."""
        slots = []
        for vertex in self.graph.layers:
            is_batch_norm = "variance" in vertex.slots
            if is_batch_norm and vertex.slots["gain"].parameter.requires_grad:
                slots += [vertex.slots["mean"], vertex.slots["variance"]]
        return [slot.parameter for slot in dict.fromkeys(slots)]

    def _children(self) -> Sequence[Parameter]:
        return [slot.parameter for slot in self.graph.owner_by_slot()]

    def __getstate__(self) -> dict[str, Any]:
        """The state to copy or pickle: the backend by its name, and no cached schedules or recordings."""
        return vars(self) | {"_backend": self._backend.name, "_executor": None, "_passes": None, "_predict_call": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({"_precision": "float32"} | state, _backend=get_backend(state["_backend"]))
        self._forget_passes()
        self._executor = Executor(self.graph, self.precision)

    def __repr__(self) -> str:
        return f"<Network {self.graph.input.spec} to {self.output_spec}, {self.graph.parameter_count():,} parameters>"

    def __str__(self) -> str:
        return format_summary(self.graph)


@add_template.register
def _add_network(network: Network, graph: Graph, source: Vertex) -> Vertex:
    """Copy a network's layers into `graph`. The copies share its slots."""
    copies = {network.graph.input: add_reshape(graph, source, network.graph.input.spec)}
    for vertex, layer in network.graph.layers.items():
        sources = [copies[original] for original in vertex.sources]
        copies[vertex] = graph.add(layer, sources, vertex.slots)
    return copies[network.graph.output]


def _choose_backend(device: str | Backend | None, graph: Graph) -> Backend:
    """The requested backend, or else the one that the graph's existing weights are on, or else the CPU's."""
    if isinstance(device, str):
        return get_backend(device)
    if device is not None:
        return device
    return graph.backend_of_weights() or get_backend()


def _squeeze(shape: Shape) -> Shape:
    return tuple(length for length in shape if length != 1)
