"""Reads an ONNX file: its nodes and its constants."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import onnx

from netapix.backends.types import Array
from netapix.errors import WeightsError

_DEFAULT_DOMAINS = ("", "ai.onnx")
_DEFAULT_OPSET = 17
SINGLE_AXIS_SOFTMAX_OPSET = 13  # before it, `Softmax` flattens all the axes from `axis` on
RESIZE_MODES_OPSET = 11  # before it, `Resize` takes only scales, and has one way to place pixels:
OLD_RESIZE_MODES = {"coordinate_transformation_mode": b"asymmetric", "nearest_mode": b"floor"}


class OnnxNode(NamedTuple):
    """One output of an ONNX node, or of a pattern of nodes that has been fused."""

    op_type: str
    inputs: list[str]  # with an empty name for an optional one that is absent
    output: str
    attributes: dict[str, Any]
    proto: Any = None  # None for a fused pattern

    @property
    def output_index(self) -> int:
        """Which of the ONNX node's outputs it is."""
        return 0 if self.proto is None else list(self.proto.output).index(self.output)


def read_onnx(path: Path) -> Any:
    """The `ModelProto` in a file."""
    path.stat()  # raises if there is no such file
    try:
        proto = onnx.load(path, "protobuf")
    except Exception as error:  # protobuf's own, and those about weights in a second file
        raise WeightsError(f"{path}: this is no ONNX file that can be read ({str(error).splitlines()[0]})") from None
    if not (proto.graph.node and proto.graph.output):
        raise WeightsError(f"{path}: this is no ONNX file, or it is empty")
    return proto


def opset_of(proto: Any) -> int:
    return max(
        (entry.version for entry in proto.opset_import if entry.domain in _DEFAULT_DOMAINS), default=_DEFAULT_OPSET
    )


def declared_type(value_info: Any) -> tuple[Any, list[int]]:
    """The dtype and the shape of a graph's input or output. A length that is left open is 0."""
    tensor_type = value_info.type.tensor_type
    if not tensor_type.elem_type:
        raise WeightsError(f"its '{value_info.name}' is no array of numbers, which is not supported")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor_type.elem_type)
    return dtype, [max(0, axis.dim_value) for axis in tensor_type.shape.dim]


def initializers(proto: Any) -> dict[str, Array]:
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def read_graph(proto: Any) -> tuple[dict[str, OnnxNode], dict[str, Array]]:
    """The graph's nodes, in order, and its constants, each by the name of its value."""
    constants = initializers(proto)
    nodes = {}
    for node in proto.graph.node:
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        op_type = node.op_type if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
        if op_type == "Constant" and "value" in attributes:
            constants[node.output[0]] = onnx.numpy_helper.to_array(attributes["value"])
            continue
        for name in node.output:
            if name:
                nodes[name] = OnnxNode(op_type, inputs=list(node.input), output=name, attributes=attributes, proto=node)
    return nodes, constants


def needed_for(output: str, nodes: Mapping[str, OnnxNode]) -> list[OnnxNode]:
    """The nodes that a value depends on, in order."""
    needed_values = {output}
    needed_nodes = []
    for name, node in reversed(list(nodes.items())):
        if name in needed_values:
            needed_values.update(node.inputs)
            needed_nodes.append(node)
    return needed_nodes[::-1]
