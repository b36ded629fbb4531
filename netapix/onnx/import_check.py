"""Checks the translation of an ONNX graph against ONNX's own evaluator, on random input.

It goes layer by layer, before and after each activation, and each step starts from ONNX's values. So a saturated
softmax or a dead ReLU hides nothing before it, and rounding does not add up in a deep network.

A *vertex* is a layer's output in our graph. A *probe* is an ONNX value that must equal one.
"""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from netapix.autograd.activations import activate
from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array, Shape
from netapix.errors import WeightsError
from netapix.nn.network import Network
from netapix.onnx import comparison
from netapix.onnx.evaluator import EvaluationError, evaluate
from netapix.onnx.layout import Probe, ProbeKey
from netapix.onnx.reading import OnnxNode, needed_for, opset_of, read_graph
from netapix.onnx.translation import TranslatedModel

_RANGES = (0, 1), (-4, 4), (0, 255), (-1, 0), (-0.01, 0.01), (-30, 30)  # of the inputs, taken in turn by the samples
_ROUNDING = 1e-6  # what float32 may lose in one layer, relative to its largest value


def check_import(proto: Any, model: TranslatedModel) -> None:
    """Raise WeightsError unless our layers compute what the `ModelProto` does."""
    graph = model.backbone.graph
    count = comparison.sample_count(graph)
    inputs = _random_inputs(max(count, model.batch_size), graph.input.shape)
    nodes, constants = read_graph(proto)
    try:
        expected = _evaluate_probes(proto, nodes, constants, model, inputs, count)
    except EvaluationError as error:
        raise WeightsError(
            f"it is not supported, since it cannot be checked: ONNX's own evaluator fails at {error}"
        ) from None

    network = Network.from_graph(graph, seed=0, init="auto", device="reference", preset_values=model.backbone.values)
    with no_grad(), np.errstate(all="ignore"):
        outputs = _LayerCheck(network, model.probes, expected, nodes).run(inputs[:count])
    for slot in graph.owner_by_slot():
        slot.tensor = None  # the network that takes these layers allocates its own

    output_name = proto.graph.output[0].name
    onnx_outputs = expected[output_name].transpose(model.output_order)
    if onnx_outputs.ndim == 1:  # a bare number for each sample
        onnx_outputs = onnx_outputs[:, None]
    _require_equal(nodes[output_name], outputs, onnx_outputs, noise=0)
    if not np.isfinite(outputs).all(axis=tuple(range(1, outputs.ndim))).any():
        raise WeightsError("its output is not a finite number, for any input that was tried")


def _random_inputs(count: int, shape: Shape) -> Array:
    generator = np.random.default_rng(0)
    ranges = itertools.islice(itertools.cycle(_RANGES), count)
    samples = [generator.uniform(low, high, shape) for low, high in ranges]
    return np.array(samples, np.float32)


def _evaluate_probes(
    proto: Any,
    nodes: Mapping[str, OnnxNode],
    constants: dict[str, Array],
    model: TranslatedModel,
    inputs: Array,
    count: int,
) -> dict[str, Array]:
    """ONNX's value of each probe for the first `count` inputs, by name. Raises if one has another shape than ours."""
    needed_nodes = needed_for(proto.graph.output[0].name, nodes)
    shapes = {probe.name: probe.indices.shape[1:] for probe in model.probes.values()}
    pieces: dict[str, list[Array]] = {name: [] for name in shapes}
    for batch in _batches(inputs, model.batch_size):
        feeds = constants | {model.input_name: model.to_onnx_input(batch)}
        for name, values in evaluate(needed_nodes, feeds, opset_of(proto)):
            if name not in shapes:
                continue
            shape = (len(batch), *shapes[name])
            has_squeezed_batch = len(batch) == 1 and values.shape == shapes[name]
            if values.shape != shape and not has_squeezed_batch:
                raise _mismatch_error(nodes[name], f"the shape {list(shape)}, where ONNX gives {list(values.shape)}")
            pieces[name].append(values.reshape(shape)[:count].astype(np.float32))
    return {name: np.concatenate(pieces.pop(name))[:count] for name in shapes}


def _batches(inputs: Array, fixed_size: int) -> Iterator[Array]:
    """Batches of the model's fixed size, or else of two sizes, which shows whatever depends on the batch."""
    if not fixed_size:
        yield from (inputs[:1], inputs[1:])
        return
    for start in range(0, len(inputs), fixed_size):
        yield inputs.take(range(start, start + fixed_size), axis=0, mode="wrap")


class _LayerCheck:
    """Runs our layers one at a time, and compares each with its probes."""

    def __init__(
        self,
        network: Network,
        probes: Mapping[ProbeKey, Probe],
        expected: Mapping[str, Array],
        nodes: Mapping[str, OnnxNode],
    ) -> None:
        self._network = network
        self._probes = probes
        self._expected = expected
        self._nodes = nodes

    def run(self, inputs: Array) -> Array:
        """Check every layer, and return the network's output."""
        graph = self._network.graph
        values = {graph.input: self._checked(ProbeKey(graph.input, "linear"), inputs)}
        for vertex, layer in graph.layers.items():
            sources = {source: values[source] for source in vertex.sources}
            (y,), _ = self._network.compute(sources, [vertex], training=False, logits_vertex=vertex)
            y = self._checked(ProbeKey(vertex, "linear"), y.numpy())
            if layer.activation != "linear":
                # Formulas like x·(1 + erf(x)) carry the rounding of 1, and of their input, into their smallest outputs.
                magnitude = max(1, comparison.largest(y.numpy())) if layer.activation == "gelu" else 1
                y = self._checked(ProbeKey(vertex, layer.activation), activate(y, layer.activation).numpy(), magnitude)
            values[vertex] = y
        return values[graph.output].numpy()

    def _checked(self, key: ProbeKey, ours: Array, magnitude: float = 0) -> Tensor:
        """ONNX's values for a vertex, which `ours` must equal. Without a probe, it is `ours`.

        `magnitude` is that of any larger value whose rounding they may carry.
        """
        probe = self._probes.get(key)
        if probe is None:
            return Tensor.wrap(ours, self._network.backend)
        theirs: Array = np.empty((len(ours), key.vertex.size), np.float32)
        theirs[:, probe.indices[0]] = self._expected[probe.name]
        theirs = theirs.reshape(ours.shape)
        noise = _ROUNDING * max(magnitude, comparison.largest(theirs))
        _require_equal(self._nodes[probe.name], ours, theirs, noise)
        return Tensor.wrap(theirs, self._network.backend)


def _require_equal(node: OnnxNode, ours: Array, theirs: Array, noise: float) -> None:
    difference = comparison.difference(ours, theirs, noise)
    if difference:
        raise _mismatch_error(node, difference)


def _mismatch_error(node: OnnxNode, difference: str) -> WeightsError:
    return WeightsError(
        f"it does something that is not supported, at or just before its {node.op_type} '{node.output}': "
        f"on a test input, netapix would give {difference}"
    )
