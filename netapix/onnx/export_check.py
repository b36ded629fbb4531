"""Checks an exported graph against its model, with ONNX's own evaluator, on samples like the training data.

The *logits* are the outputs before the last activation. They are compared first, since a saturated one hides them.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from netapix.autograd.activations import activate
from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.errors import NetapixError, WeightsError
from netapix.features.base import InputFeature
from netapix.features.task import Task
from netapix.model.model import Model
from netapix.onnx import comparison
from netapix.onnx.evaluator import EvaluationError, evaluate
from netapix.onnx.examples import example_inputs
from netapix.onnx.reading import OnnxNode, declared_type, needed_for, opset_of, read_graph

_ROUNDING = 1e-4  # what float32 may lose in a whole network, relative to its largest output
# What the rounding of the inputs may do to an output, relative to the largest: without a word, and at all.
_QUIET_INPUT_ROUNDING = 1e-3
_MAX_INPUT_ROUNDING = 0.05
_SATURATING = {"softmax": "Softmax", "channel_softmax": "Softmax", "logistic": "Sigmoid", "th": "Tanh", "relu": "Relu"}
_KEEPS_VALUES = ("Identity", "Reshape", "Transpose")


def check_export(proto: Any, model: Model, *, is_new: bool = True) -> str | None:
    """Raise WeightsError unless the `ModelProto` computes what the model does. Returns a warning, if one is due.

    A graph `is_new` if it has just been exported. Any other may come from an earlier release, so it is given no missing
    values, and is forgiven the rounding of float32.
    """
    task = model.task
    graph = _ExportedGraph(proto, model.network.graph.final_activation())
    count = comparison.sample_count(model.network.graph)
    inputs = example_inputs(model, count, with_missing=is_new)
    feeds = graph.feeds(inputs)
    exact = {name: feature.encode(inputs[name]).astype(np.float32) for name, feature in task.inputs.items()}
    rounded = {}
    for name, feature in task.inputs.items():
        feed = feeds[name] if name in feeds else feeds["input"]
        rounded[name] = _encode_as_exported(feature, inputs[name].astype(feed.dtype))
    try:
        ours = _run_network(model, rounded, graph.has_logits)
    except NetapixError as error:  # a layer of the user's own may take only certain values
        return f"it could not be checked, since the network refuses made-up input: {error}"
    is_finite = np.asarray(np.isfinite(ours).reshape(count, -1).all(axis=1))
    if not is_finite.any():
        return "it could not be checked, since the network's output for made-up input is not finite"

    if task.target.decodes_by_sample:
        _compare_decoded(graph, feeds, task.target.decode_batch(ours, inputs)[is_finite], is_finite)
    else:
        _compare_outputs(graph, feeds, model, ours, is_finite, is_new)
    if not is_new or all(np.array_equal(exact[name], rounded[name], equal_nan=True) for name in exact):
        return None
    shift = comparison.largest(_run_network(model, exact, graph.has_logits) - ours) / (comparison.largest(ours) or 1)
    if shift <= _QUIET_INPUT_ROUNDING:
        return None
    problem = f"float32 rounds {_coarsest_column(task, exact, rounded)} enough to move an output by {shift:.1%}"
    if shift > _MAX_INPUT_ROUNDING:
        raise WeightsError(f"{problem}; subtract a typical value from it, and train again")
    return problem


def _compare_decoded(graph: "_ExportedGraph", feeds: dict[str, Array], expected: Array, is_finite: Array) -> None:
    """Compare all of an export's outputs side by side with our decoded ones, each sample at its own scale."""
    try:
        outputs = graph.run_all(feeds)[is_finite]
    except EvaluationError as error:
        raise WeightsError(f"ONNX's own evaluator fails at {error}") from None
    for ours, theirs in zip(expected, outputs, strict=True):
        _require_equal(ours[: len(theirs)], theirs, noise=_ROUNDING * comparison.largest(ours))


def _compare_outputs(
    graph: "_ExportedGraph", feeds: dict[str, Array], model: Model, ours: Array, is_finite: Array, is_new: bool
) -> None:
    try:
        # In batches of two sizes, which shows whatever depends on the batch.
        first_logits, first_output = graph.run({name: x[:1] for name, x in feeds.items()})
        other_logits, other_outputs = graph.run({name: x[1:] for name, x in feeds.items()})
        logits = np.concatenate([first_logits, other_logits])[is_finite]
        outputs = np.concatenate([first_output, other_outputs])[is_finite]
    except EvaluationError as error:
        raise WeightsError(f"ONNX's own evaluator fails at {error}") from None
    except (ValueError, IndexError):
        raise WeightsError("its output does not have one row for each sample") from None
    _compare(model, ours[is_finite], logits if graph.has_logits else None, outputs, is_new)


class _ExportedGraph:
    """Runs an export, and also finds its logits if it ends in the model's saturating `activation`."""

    def __init__(self, proto: Any, activation: str) -> None:
        self._proto = proto
        all_nodes, self._constants = read_graph(proto)
        self._output = proto.graph.output[0].name
        self._all_nodes = all_nodes
        self._nodes = needed_for(self._output, all_nodes)
        self._tail: list[OnnxNode] = []  # the nodes after the last one that computes
        node = all_nodes.get(self._output)
        while node and node.op_type in _KEEPS_VALUES:
            self._tail.insert(0, node)
            node = all_nodes.get(node.inputs[0])
        self._activation = node if node and node.op_type == _SATURATING.get(activation) else None
        self.has_logits = self._activation is not None

    def feeds(self, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """The samples as the graph declares its inputs: each by its name, or side by side as `input`."""
        values = {**inputs, "input": np.hstack(list(inputs.values()))}
        feeds = {}
        for value_info in self._proto.graph.input:
            if value_info.name in values:
                dtype, (_, *shape) = declared_type(value_info)
                x = values[value_info.name]
                if x.shape[1] != math.prod(shape):
                    raise WeightsError(f"its '{value_info.name}' has the shape {shape}, for {x.shape[1]} values")
                feeds[value_info.name] = x.reshape(-1, *shape).astype(dtype)
        return feeds

    def run_all(self, feeds: dict[str, Array]) -> Array:
        """All the graph's outputs, as [sample, value] side by side."""
        outputs = []
        for output in self._proto.graph.output:
            nodes = needed_for(output.name, self._all_nodes)
            values = dict(evaluate(nodes, self._constants | feeds, opset_of(self._proto)))[output.name]
            outputs.append(values.reshape(len(values), -1))
        return np.hstack(outputs)

    def run(self, feeds: dict[str, Array]) -> tuple[Array, Array]:
        """The logits, or else the output, and the output."""
        opset = opset_of(self._proto)
        last_nodes = [self._activation, *self._tail] if self._activation else []
        wanted = {self._output, *(name for node in last_nodes for name in node.inputs)}
        values = self._constants | feeds
        values |= {name: value for name, value in evaluate(self._nodes, values, opset) if name in wanted}
        output = values[self._output]
        if self._activation:
            values[self._activation.output] = values[self._activation.inputs[0]]
            values |= dict(evaluate(self._tail, values, opset))
        return values[self._output], output


def _encode_as_exported(feature: InputFeature, values: Array) -> Array:
    """`feature.encode`, computed in the type of the `values`."""
    sample_scaling = feature.get_sample_scaling()
    if sample_scaling:
        values = sample_scaling.transform(values)
    if feature.scaling:
        mean, std = (array.astype(values.dtype) for array in feature.scaling.arrays)
        values = (values - mean) / std
    if feature.imputes_missing:
        values = np.where(np.isnan(values), 0, values)
    return values.astype(np.float32)


def _run_network(model: Model, encoded: Mapping[str, Array], logits: bool) -> Array:
    """The network's outputs or logits, in the shape of the target."""
    network = model.network
    vertices = network.graph.input_parts(model.task.input_sizes) or ()
    feeds = {
        vertex: Tensor.wrap(values.reshape(-1, *vertex.shape), network.backend)
        for vertex, values in zip(vertices, encoded.values(), strict=True)
    }
    with no_grad(), np.errstate(all="ignore"):
        outputs, _ = network.run(feeds, training=False, logits=logits)
    return outputs.numpy().reshape(-1, *model.task.target.spec.shape)


def _compare(model: Model, ours: Array, logits: Array | None, outputs: Array, is_new: bool) -> None:
    """Compare our logits with the export's, and then its outputs with what follows from its logits.

    Without `logits`, `ours` are the network's outputs. A scaled target is compared in the network's units, where a
    large mean cannot hide a difference.
    """
    if logits is not None:
        _require_equal(ours, logits, "before the last activation, ")
        head = model.network.graph.head()
        head_values = Tensor.wrap(logits.astype(np.float32).reshape(-1, *head.shape), model.network.backend)
        with no_grad(), np.errstate(all="ignore"):
            ours = activate(head_values, model.network.graph.final_activation()).numpy().reshape(logits.shape)

    target = model.task.target
    if target.has_custom_decoding or not target.scaling or outputs.shape != ours.shape:
        _require_equal(ours, outputs, noise=np.finfo(np.float32).eps)
        return
    mean, std = target.scaling.arrays
    resolution = np.broadcast_to(
        np.finfo(target.dtype if is_new else outputs.dtype).eps * abs(mean) / std, target.spec.size
    )
    scaled = target.scaling.transform(outputs.reshape(len(outputs), -1)).reshape(outputs.shape)
    _require_equal(ours, scaled, "in standard deviations of the target, ", 2 * resolution.reshape(target.spec.shape))


def _require_equal(ours: Array, theirs: Array, where: str = "", noise: Any = 0) -> None:
    difference = comparison.difference(ours, theirs, noise + _ROUNDING * comparison.largest(ours))
    if difference:
        raise WeightsError(f"on a test input, {where}the model gives {difference}")


def _coarsest_column(task: Task, exact: Mapping[str, Array], rounded: Mapping[str, Array]) -> str:
    """How messages name the column that rounding changes most, relative to its spread."""
    errors = {"the input": 0.0}
    for name, feature in task.inputs.items():
        for column, indices in feature.column_indices().items():
            errors[f"column '{column}'"] = comparison.largest(exact[name][:, indices] - rounded[name][:, indices])
    return max(errors, key=errors.__getitem__)
