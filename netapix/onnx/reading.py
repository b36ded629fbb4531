"""Reads an ONNX file: its nodes, its constants and, if it is an export of ours, the model in it."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.errors import WeightsError, missing_extra
from netapix.formats import npw
from netapix.model.model import Model, restore_model
from netapix.onnx import metadata

try:
    import onnx
except ImportError:
    raise missing_extra("Reading ONNX", "onnx", "onnx") from None


DEFAULT_DOMAINS = ("", "ai.onnx")


class OnnxNode(NamedTuple):
    """One output of an ONNX node, or of a pattern of nodes that has been fused."""

    op_type: str
    inputs: list[str]  # with an empty name for an optional one that is absent
    output: str
    attributes: dict[str, Any]
    proto: Any = None  # None for a fused pattern


def read_onnx(path: Path) -> Any:
    """The `ModelProto` in a file."""
    path.stat()  # raises if there is no such file
    try:
        proto = onnx.load(path, "protobuf")
    except Exception as error:  # protobuf's own, and those about weights in a second file
        raise WeightsError(f"{path}: this is no ONNX file that can be read ({str(error).splitlines()[0]})") from None
    if not proto.graph.node:
        raise WeightsError(f"{path}: this is no ONNX file, or it is empty")
    return proto


def initializers(proto: Any) -> dict[str, Array]:
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in proto.graph.initializer}


def read_nodes(proto: Any, constants: dict[str, Array]) -> dict[str, OnnxNode]:
    """The graph's nodes by the names of their outputs, in order. `Constant` nodes are added to `constants` instead."""
    nodes = {}
    for node in proto.graph.node:
        attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
        op_type = node.op_type if node.domain in DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"
        if op_type == "Constant" and "value" in attributes:
            constants[node.output[0]] = onnx.numpy_helper.to_array(attributes["value"])
            continue
        for name in node.output:
            if name:
                nodes[name] = OnnxNode(op_type, inputs=list(node.input), output=name, attributes=attributes, proto=node)
    return nodes


def restore_export(proto: Any, path: Path) -> Model | None:
    """The model in an unchanged export of ours, or None for any other ONNX model."""
    model_metadata = metadata.read(proto)
    if model_metadata is None:
        return None
    weights_file = npw.WeightsFile(headers=None, weights=initializers(proto), metadata=model_metadata)
    return restore_model(weights_file, path, device="reference", from_onnx=True)


def fold_constant(node: OnnxNode, inputs: list[Array | None], opset: int) -> Array:
    """The output of a node whose inputs are all constants, such as those that compute a shape."""
    from onnx.reference import ReferenceEvaluator

    if node.op_type == "Identity" and inputs[0] is not None:
        return inputs[0]
    feeds = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
    outputs = ReferenceEvaluator(node.proto, opsets={"": opset}).run(None, feeds)
    return np.asarray(outputs[0])  # type: ignore[index,unused-ignore]
