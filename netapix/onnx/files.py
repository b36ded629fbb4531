"""Reading an ONNX file, and finding in it the operators that stand for one of our layers together."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.errors import WeightsError, missing_extra
from netapix.formats import npw
from netapix.model.model import Model, restore_model
from netapix.onnx import marks

try:
    import onnx
except ImportError:
    raise missing_extra("Reading ONNX", "onnx", "onnx") from None


class Node(NamedTuple):
    kind: str
    inputs: list[str]
    output: str
    attributes: dict[str, Any]
    proto: Any = None


def read_onnx(path: Path) -> Any:
    path.stat()
    try:
        model = onnx.load(path, "protobuf")
    except Exception as error:  # protobuf's own, and those about weights in a second file
        raise WeightsError(f"{path}: this is no ONNX file that can be read ({str(error).splitlines()[0]})") from None
    if not model.graph.node:
        raise WeightsError(f"{path}: this is no ONNX file, or it is empty")
    return model


def initializers(model: Any) -> dict[str, Array]:
    return {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def our_export(model: Any, path: Path) -> Model | None:
    facts = marks.facts_of(model)
    return (
        None
        if facts is None
        else restore_model(npw.WeightsFile(None, initializers(model), facts), path, "reference", from_onnx=True)
    )


def evaluated(node: Node, inputs: list[Array | None], opset: int) -> Array:
    """A node whose inputs are all constants, such as those that work out a shape."""
    from onnx.reference import ReferenceEvaluator

    if node.kind == "Identity" and inputs[0] is not None:
        return inputs[0]
    feeds = {name: value for name, value in zip(node.inputs, inputs, strict=True) if name}
    return np.asarray(ReferenceEvaluator(node.proto, opsets={"": opset}).run(None, feeds)[0])  # type: ignore[index,unused-ignore]


# A pattern is (operator, operands...). A word stands for any value, the same each time, and a number for that constant.
_ERF = ("Erf", ("Div", "x", 2**0.5)), ("Erf", ("Mul", "x", 0.5**0.5))
_CENTRED = "Sub", "x", ("ReduceMean", "x")
_PATTERNS: list[tuple[str, tuple[Any, ...]]] = [
    ("as_strided", ("Gather", ("Reshape", "x", -1), "constant")),
    ("silu", ("Mul", "x", ("Sigmoid", "x"))),
    ("HardSwish", ("Mul", "x", ("HardSigmoid", "x"))),
    *(("Gelu", ("Mul", ("Mul", "x", ("Add", erf, 1)), 0.5)) for erf in _ERF),
    *(("Gelu", ("Mul", "x", ("Mul", ("Add", erf, 1), 0.5))) for erf in _ERF),
    *(("Gelu", ("Mul", ("Mul", "x", 0.5), ("Add", erf, 1))) for erf in _ERF),
    ("standardise", ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2)), "constant")))),
]


def simplified(model: Any, constants: dict[str, Array]) -> list[Node]:
    """The nodes that the first output needs, with each pattern as one node. `constants` gains the plain ones."""
    nodes: dict[str, Node] = {}
    for proto in model.graph.node:
        attributes = {own.name: onnx.helper.get_attribute_value(own) for own in proto.attribute}
        kind = proto.op_type if proto.domain in ("", "ai.onnx") else f"{proto.domain}.{proto.op_type}"
        if kind == "Constant" and "value" in attributes:
            constants[proto.output[0]] = onnx.numpy_helper.to_array(attributes["value"])
        else:
            nodes |= {name: Node(kind, list(proto.input), name, attributes, proto) for name in proto.output if name}

    def matches(name: str, pattern: Any, bound: dict[str, Any]) -> Iterator[dict[str, Any]]:
        node = nodes.get(name)
        if isinstance(pattern, str):
            if bound.get(pattern, name) == name:
                yield bound | {pattern: name}
        elif not isinstance(pattern, tuple):
            if (
                name in constants
                and constants[name].size == 1
                and np.isclose(constants[name].item(), pattern, rtol=1e-4)
            ):
                yield bound
        elif node and node.kind == pattern[0] and (node.kind != "HardSigmoid" or is_our_hardsigmoid(node)):
            for inputs in (node.inputs, node.inputs[::-1]) if node.kind in ("Add", "Mul") else (node.inputs,):
                for first in matches(inputs[0], pattern[1], bound | {node.kind: node}):
                    yield from matches(inputs[1], pattern[2], first) if len(pattern) > 2 else [first]

    needed = {model.graph.output[0].name}
    kept = []
    for name, node in reversed(nodes.items()):
        if name in needed:
            for kind, pattern in _PATTERNS:
                if bound := next(matches(name, pattern, {}), None):
                    mean = bound.get("ReduceMean")
                    extras = [bound["constant"], *(mean.inputs[1:] if mean else ())] if "constant" in bound else []
                    node = Node(kind, [bound["x"], *extras], name, mean.attributes if mean else {})
                    break
            needed.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def is_our_hardsigmoid(node: Node) -> bool:
    return bool(np.allclose([node.attributes.get("alpha", 0.2), node.attributes.get("beta", 0.5)], [1 / 6, 0.5]))
