"""Translates another program's ONNX graph into our layers, node by node, with the converters in `converters.py`.

A computed `OnnxValue` is a *vertex*, which is a layer's output in our graph, with `indices` that give each ONNX
element's flat position in that vertex. Its `padding` is a `Pad` that the next layer must still apply.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from netapix import nn
from netapix.backends.types import Array
from netapix.errors import WeightsError, format_list
from netapix.model.backbone import Backbone, ImageSize
from netapix.nn.graph import Graph
from netapix.onnx.converters import CONVERTERS, JOINS
from netapix.onnx.evaluator import EvaluationError, evaluate_node
from netapix.onnx.layout import (
    CHANNELS_LAST,
    MAX_AXES,
    OnnxValue,
    Probe,
    ProbeKey,
    Translation,
    UnsupportedError,
    channels_first_view,
    identity_view,
    is_contiguous,
    refuse_unless,
)
from netapix.onnx.patterns import fuse_patterns
from netapix.onnx.reading import OnnxNode, declared_type, needed_for, opset_of, read_graph
from netapix.spec import Spec

_MAX_COLOUR_CHANNELS = 4
_ABSORBS_PADDING = ("Conv", "Shape", "AveragePool")  # the operators that may follow a `Pad`
_REARRANGES = ("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Shape")
_NEEDS_CHANNELS_FIRST = ("Conv", "MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "BatchNormalization")
_RANDOM = ("Random", "Bernoulli", "Multinomial")  # how the names of operators start whose outputs are never constant


class TranslatedModel(NamedTuple):
    """An ONNX model as our layers, with how its values correspond to ours."""

    backbone: Backbone
    input_name: str
    input_indices: Array  # for each element of one ONNX input, its flat index in ours
    batch_size: int  # 0 if it is free
    probes: dict[ProbeKey, Probe]
    output_order: Sequence[int]  # the transposition of ONNX's output that gives ours

    def to_onnx_input(self, batch: Array) -> Array:
        return batch.reshape(len(batch), -1)[:, self.input_indices]


def translate(proto: Any, wanted_input: Spec | ImageSize | None = None) -> TranslatedModel:
    """A `ModelProto` as our layers, for this input or else for the shape that it declares. It is not yet checked."""
    all_nodes, constants = read_graph(proto)
    output_names = [value.name for value in proto.graph.output]
    nodes = needed_for(output_names[0], fuse_patterns(all_nodes, constants))
    input_name, (batch_size, *shape) = _only_input(proto, constants)
    is_image = len(shape) == 3
    is_channels_first = is_image and _is_channels_first(input_name, shape, nodes, proto.producer_name)
    if is_channels_first:
        shape = [*shape[1:], shape[0]]

    backbone = Backbone(Graph(_input_spec(shape, wanted_input)))
    x = backbone.graph.input
    if is_image and x.spec.channels == 1 and shape[-1] > 1:  # grey images, for a model that expects colour
        grey_for_each_channel = [x] * shape[-1]
        x = backbone.add(None, nn.Concat(), *grey_for_each_channel)
    input_value = channels_first_view(x) if is_channels_first else identity_view(x)
    input_indices = input_value.indices[0] // (x.size // backbone.graph.input.size)

    context = Translation(backbone, opset_of(proto), batch_size=batch_size or 1)
    values: dict[str, OnnxValue | Array] = {input_name: input_value, **constants}
    probes = _convert_nodes(context, nodes, values)
    output_order = _end_at(context, values.get(output_names[0]) if nodes else None, is_image and not is_channels_first)
    return TranslatedModel(backbone, input_name, input_indices, batch_size, probes, output_order)


def _only_input(proto: Any, constants: dict[str, Array]) -> tuple[str, list[int]]:
    """The name and the shape of the graph's input."""
    inputs = [value for value in proto.graph.input if value.name not in constants]
    if len(inputs) != 1:
        names = format_list([value.name for value in inputs])
        raise WeightsError(f"it has {len(inputs)} inputs ({names}), and any number but one is not supported")
    dtype, shape = declared_type(inputs[0])
    if dtype.kind != "f":
        raise WeightsError(f"its input is of type {dtype}, which is not supported; export it with an input of floats")
    if not 2 <= len(shape) <= MAX_AXES:
        raise WeightsError(f"its input has the shape {shape}, which is not supported: a batch has two to four axes")
    return inputs[0].name, shape


def _input_spec(shape: list[int], wanted_input: Spec | ImageSize | None) -> Spec:
    """The spec of our input. `shape` is the declared one, channels-last, with 0 for a length that is open."""
    is_image = len(shape) == 3
    if isinstance(wanted_input, Spec):
        if is_image and not wanted_input.is_image:
            raise WeightsError(f"it takes an image, not {wanted_input}; set width, height and channels in [config]")
        return wanted_input
    if wanted_input:
        if not is_image:
            raise WeightsError("its input is no image, so leave out --size")
        return wanted_input.to_spec(channels=shape[-1] or 3)
    if not all(shape):
        remedy = "give it with --size WxH" if is_image else "that is not supported, so export it with a fixed one"
        raise WeightsError(f"the size of its input is open; {remedy}")
    return Spec.of(*shape)


def _is_channels_first(input_name: str, shape: list[int], nodes: list[OnnxNode], producer: str) -> bool:
    """True if an image's `shape` is [channel, height, width], which is usual in ONNX.

    It is if it reaches a convolution or a pool as it is. Otherwise it is channels-last if netapix exported it, or if
    only its last axis is small enough to be the colours.
    """
    in_input_order = {input_name}
    for node in nodes:
        if in_input_order.intersection(node.inputs) and node.op_type not in _REARRANGES:
            if node.op_type in _NEEDS_CHANNELS_FIRST:
                return True
            in_input_order.add(node.output)
    first_may_be_colours, _, last_may_be_colours = (0 < length <= _MAX_COLOUR_CHANNELS for length in shape)
    return producer != "netapix" and (first_may_be_colours or not last_may_be_colours)


def _end_at(context: Translation, output: OnnxValue | Array | None, input_is_channels_last: bool) -> Sequence[int]:
    """Make `output` the graph's, and return the transposition that gives ours from ONNX's.

    Four axes are an image, which becomes channels-last. It may be so already only if the input is.
    """
    if not isinstance(output, OnnxValue):
        raise WeightsError("its output is not computed from its input, which is not supported")
    if any(output.padding):
        raise WeightsError("it has operators that are not supported: Pad at the end")
    problem = "its output is in an order that no layer of ours gives, after a Transpose, a Reshape or a Flatten"
    backbone = context.backbone
    order: Sequence[int] = range(output.indices.ndim)
    if output.indices.ndim == MAX_AXES:
        is_channels_last = is_contiguous(output.indices) and output.indices.shape[1:] == output.vertex.shape
        keeps_channels_last = is_channels_last and input_is_channels_last
        is_channels_first = is_contiguous(output.indices.transpose(CHANNELS_LAST))
        if is_channels_first and not keeps_channels_last:
            order = CHANNELS_LAST
        elif is_channels_last and not input_is_channels_last:
            backbone.import_error = problem  # its layers still serve as a start
        elif not input_is_channels_last:
            raise WeightsError(problem)
    try:
        vertex = context.as_vertex(output, order)
    except UnsupportedError:
        raise WeightsError(problem) from None
    backbone.graph.output = vertex if backbone.graph.layers else context.add(nn.Identity(), vertex)
    return order


def _convert_nodes(context: Translation, nodes: list[OnnxNode], values: dict[str, Any]) -> dict[ProbeKey, Probe]:
    """Add each node's output to `values`, and return the probes: the last value at each vertex and activation.

    All the unsupported nodes are reported together. A node after a failed one is checked by op type alone.
    """
    use_counts = Counter(name for node in nodes for name in node.inputs)
    constant_names = {name for name, value in values.items() if not isinstance(value, OnnxValue)}
    constant_names.add("")  # an absent input
    probes = {}
    problems = Counter[str]()

    for node in nodes:
        is_foldable = set(node.inputs) <= constant_names and not node.op_type.startswith(_RANDOM)
        if is_foldable or node.op_type == "Shape":  # shapes are fixed, so they are constants too
            constant_names.add(node.output)
        try:
            if not is_foldable and node.op_type not in CONVERTERS:
                raise UnsupportedError
            follows_failed_node = not all(name in values for name in node.inputs if name)
            if follows_failed_node:
                continue
            inputs = [values.get(name) for name in node.inputs]
            if is_foldable:
                values[node.output] = evaluate_node(node, inputs, context.opset)
                continue
            value = values[node.output] = _convert_node(context, node, inputs, use_counts)
            if isinstance(value, OnnxValue) and not any(value.padding):
                probes[context.probe_key(value.vertex)] = Probe(node.output, value.indices)
        except UnsupportedError as error:
            problems[f"{node.op_type} {error}".strip()] += 1
        except EvaluationError as error:
            problems[str(error)] += 1
        except (ValueError, TypeError, IndexError, KeyError) as error:  # a layer's own, or from a malformed node
            problems[f"{node.op_type} ({error})"] += 1

    if problems:
        descriptions = [f"{problem} (x{count})" if count > 1 else problem for problem, count in problems.items()]
        raise WeightsError(f"it has operators that are not supported: {', '.join(descriptions)}")
    if any(node.output not in values for node in nodes):
        raise WeightsError("this file is damaged: one of its nodes takes a value that no earlier one gives")
    return probes


def _convert_node(
    context: Translation, node: OnnxNode, inputs: list[Any], use_counts: Counter[str]
) -> OnnxValue | Array:
    """Run a node's converter.

    An input that other nodes also use is marked as shared, so that nothing is folded into the layer that makes it.
    """
    refuse_unless(node.output_index == 0, "for any output but its first")
    has_constant_parameters = not any(isinstance(x, OnnxValue) for x in inputs[1:])
    refuse_unless(has_constant_parameters or node.op_type in JOINS, "with computed weights or settings")
    operands = []
    for name, x in zip(node.inputs, inputs, strict=True):
        if isinstance(x, OnnxValue):
            refuse_unless(not any(x.padding) or node.op_type in _ABSORBS_PADDING, "after Pad")
            x = x._replace(is_exclusive=x.is_exclusive and use_counts[name] == 1)
        operands.append(x)
    return CONVERTERS[node.op_type](context, node, *operands)
