"""Translates another program's ONNX graph into our layers, node by node, with the converters in `converters.py`.

A computed `OnnxValue` is a *vertex*, which is a layer's output in our graph, with `indices` that give each ONNX
element's flat position in that vertex. Its `padding` is a `Pad` that the next layer must still apply.
"""

from collections import Counter
from typing import Any

from netapix import nn
from netapix.backends.types import Array
from netapix.errors import ConfigError, ShapeError, WeightsError
from netapix.model.backbone import Backbone
from netapix.nn.graph import Graph, Vertex
from netapix.nn.placement import add_reshape
from netapix.onnx.converters import CONVERTERS
from netapix.onnx.layout import (
    OnnxValue,
    Translation,
    UnsupportedError,
    channels_first_view,
    identity_view,
    is_contiguous,
    refuse_unless,
)
from netapix.onnx.patterns import fuse_patterns
from netapix.onnx.reading import DEFAULT_DOMAINS, OnnxNode, fold_constant, initializers, read_nodes
from netapix.spec import Spec

_DEFAULT_OPSET = 17
_MAX_COLOUR_CHANNELS = 4
_ABSORBS_PADDING = ("Conv", "Shape", "AveragePool")  # the operators that may follow a `Pad`


def translate(proto: Any, spec: Spec | None) -> Backbone:
    """A `ModelProto` as our layers, for inputs of this `spec` or else of the shape that it declares."""
    constants = initializers(proto)
    inputs = [value for value in proto.graph.input if value.name not in constants]
    if len(inputs) != 1 or len(proto.graph.output) < 1:
        raise WeightsError(f"it has {len(inputs)} inputs, and a network of ours has one")

    batch_size, *shape = [axis.dim_value for axis in inputs[0].type.tensor_type.shape.dim]  # 0 where it is dynamic
    is_channels_first = _is_channels_first(shape, proto.producer_name)
    if is_channels_first:
        shape = [*shape[1:], shape[0]]
    if spec is None and not all(shape):
        raise WeightsError("the size of its input is open; give it with --size WxH")

    backbone = Backbone(Graph(spec or Spec.of(*shape)))
    x = backbone.graph.input
    if x.spec.is_image and x.spec.channels == 1 and shape[-1] > 1:  # grey images, for a model that expects colour
        grey_for_each_channel = [x] * shape[-1]
        x = backbone.add(None, nn.Concat(), *grey_for_each_channel)

    versions = [entry.version for entry in proto.opset_import if entry.domain in DEFAULT_DOMAINS]
    context = Translation(backbone, opset=max(versions, default=_DEFAULT_OPSET), batch_size=batch_size or 1)
    output_name = proto.graph.output[0].name
    nodes = fuse_patterns(read_nodes(proto, constants), constants, output_name)
    input_value = channels_first_view(x) if is_channels_first else identity_view(x)
    values: dict[str, OnnxValue | Array] = {inputs[0].name: input_value, **constants}
    _convert_nodes(context, nodes, values)
    backbone.graph.output = _output_vertex(backbone.graph, values[output_name])
    return backbone


def _is_channels_first(shape: list[int], producer: str) -> bool:
    """True if a sample's `shape` is an image as [channel, height, width], which is usual in ONNX.

    It is channels-last if netapix exported it, or if only its last axis is small enough to be the colours.
    """
    if len(shape) != 3 or producer == "netapix":
        return False
    looks_channels_last = 0 < shape[2] <= _MAX_COLOUR_CHANNELS < shape[0]
    return not looks_channels_last


def _output_vertex(graph: Graph, output: OnnxValue | Array) -> Vertex:
    """The vertex of the graph's output. An image stays channels-last; anything else must be in ONNX's order."""
    if isinstance(output, OnnxValue) and not any(output.padding) and graph.layers:
        is_image = output.indices.ndim == 4  # with the batch axis
        if is_image:
            return output.vertex
        if is_contiguous(output.indices):
            return add_reshape(graph, output.vertex, Spec.of(*output.indices.shape[1:]))
    raise WeightsError("its output is in an order that no layer of ours gives")


def _convert_nodes(context: Translation, nodes: list[OnnxNode], values: dict[str, Any]) -> None:
    """Add each node's output to `values`.

    All the unsupported nodes are reported together. A node after a failed one is checked by op type alone.
    """
    use_counts = Counter[str]()
    for node in nodes:
        use_counts.update(node.inputs)
    constant_names = {name for name, value in values.items() if not isinstance(value, OnnxValue)}
    constant_names.add("")  # an absent input
    problems = Counter[str]()

    for node in nodes:
        is_fused = node.proto is None  # it stands for a pattern of several nodes
        is_foldable = set(node.inputs) <= constant_names and not is_fused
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
                values[node.output] = fold_constant(node, inputs, context.opset)
            else:
                values[node.output] = _convert_node(context, node, inputs, use_counts)
        except UnsupportedError as error:
            problems[f"{node.op_type} {error}".strip()] += 1
        except (ConfigError, ShapeError) as error:
            problems[f"{node.op_type} ({error})"] += 1

    if problems:
        descriptions = [f"{problem} (x{count})" if count > 1 else problem for problem, count in problems.items()]
        raise WeightsError(f"it has operators that are not supported: {', '.join(descriptions)}")


def _convert_node(
    context: Translation, node: OnnxNode, inputs: list[Any], use_counts: Counter[str]
) -> OnnxValue | Array:
    """Run a node's converter.

    An input that other nodes also use is marked as shared, so that nothing is folded into the layer that makes it.
    """
    operands = []
    for name, x in zip(node.inputs, inputs, strict=True):
        if isinstance(x, OnnxValue):
            refuse_unless(not any(x.padding) or node.op_type in _ABSORBS_PADDING, "after Pad")
            x = x._replace(is_exclusive=x.is_exclusive and use_counts[name] == 1)
        operands.append(x)
    return CONVERTERS[node.op_type](context, node, *operands)
