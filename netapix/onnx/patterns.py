"""Fuses the groups of ONNX nodes that together stand for one of our layers, such as an expanded GELU."""

from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np

from netapix.backends.types import Array
from netapix.onnx.reading import OnnxNode

# A tuple is (op type, operands...). A string matches any value, the same one each time. A number matches a constant.
Pattern: TypeAlias = tuple[Any, ...] | str | float
# What a match has bound: a value's name for each string, and the last node that matched for each op type.
Bindings: TypeAlias = dict[str, Any]

_COMMUTATIVE = ("Add", "Mul")
_ERF_FORMS = ("Erf", ("Div", "x", 2**0.5)), ("Erf", ("Mul", "x", 0.5**0.5))
_CENTRED = "Sub", "x", ("ReduceMean", "x")
# Each is (the fused node's op type, the pattern that it replaces). "x" and then "constant" become that node's inputs.
# The op types in lower case are our own: PyTorch's `as_strided`, SiLU, and (x - mean) / sqrt(variance + epsilon).
_PATTERNS: list[tuple[str, Pattern]] = [
    ("as_strided", ("Gather", ("Reshape", "x", -1), "constant")),
    ("silu", ("Mul", "x", ("Sigmoid", "x"))),
    ("HardSwish", ("Mul", "x", ("HardSigmoid", "x"))),
    *(("Gelu", ("Mul", ("Mul", "x", ("Add", erf, 1)), 0.5)) for erf in _ERF_FORMS),
    *(("Gelu", ("Mul", "x", ("Mul", ("Add", erf, 1), 0.5))) for erf in _ERF_FORMS),
    *(("Gelu", ("Mul", ("Mul", "x", 0.5), ("Add", erf, 1))) for erf in _ERF_FORMS),
    ("standardise", ("Div", _CENTRED, ("Sqrt", ("Add", ("ReduceMean", ("Pow", _CENTRED, 2)), "constant")))),
]


def fuse_patterns(nodes: dict[str, OnnxNode], constants: dict[str, Array]) -> dict[str, OnnxNode]:
    """The nodes by the names of their values, with the last node of each known pattern standing for all of it."""
    matcher = _PatternMatcher(nodes, constants)
    return {name: matcher.fuse(node) for name, node in nodes.items()}


def is_torch_hardsigmoid(node: OnnxNode) -> bool:
    """True if a `HardSigmoid` is x/6 + 1/2, as PyTorch's and ours are. ONNX's default slope is 0.2."""
    slope = node.attributes.get("alpha", 0.2)
    offset = node.attributes.get("beta", 0.5)
    return bool(np.allclose([slope, offset], [1 / 6, 0.5]))


class _PatternMatcher:
    def __init__(self, nodes: dict[str, OnnxNode], constants: dict[str, Array]) -> None:
        self._nodes = nodes
        self._constants = constants

    def fuse(self, node: OnnxNode) -> OnnxNode:
        """One node for the first pattern that ends at this node, or else the node itself."""
        for op_type, pattern in _PATTERNS:
            bindings = next(self._match(node.output, pattern, {}), None)
            if not bindings or bindings["x"] in self._constants:
                continue
            inputs = [bindings["x"]]
            if "constant" in bindings:
                inputs.append(bindings["constant"])
            attributes = {}
            if "ReduceMean" in bindings:  # its axes are an input or an attribute, depending on the opset
                inputs += bindings["ReduceMean"].inputs[1:]
                attributes = bindings["ReduceMean"].attributes
            return OnnxNode(op_type, inputs, node.output, attributes)
        return node

    def _settings(self, node: OnnxNode) -> tuple[Any, ...]:
        """A node's attributes, and its inputs but the first."""
        inputs = [self._constants[name].tolist() if name in self._constants else name for name in node.inputs[1:]]
        return node.attributes, inputs

    def _match(self, name: str, pattern: Pattern, bindings: Bindings) -> Iterator[Bindings]:
        """Each way in which the value called `name` matches a pattern, given the bindings so far."""
        if isinstance(pattern, tuple):
            yield from self._match_node(name, pattern, bindings)
        elif isinstance(pattern, str):
            if bindings.get(pattern, name) == name:
                yield bindings | {pattern: name}
        else:
            constant = self._constants.get(name)
            if constant is not None and constant.size == 1 and np.isclose(constant.item(), pattern, rtol=1e-4):
                yield bindings

    def _match_node(self, name: str, pattern: tuple[Any, ...], bindings: Bindings) -> Iterator[Bindings]:
        op_type, *operands = pattern
        node = self._nodes.get(name)
        if node is None or node.op_type != op_type:
            return
        if op_type == "HardSigmoid" and not is_torch_hardsigmoid(node):
            return
        if op_type == "ReduceMean" and self._settings(bindings.get(op_type, node)) != self._settings(node):
            return

        input_orders = [node.inputs]
        if op_type in _COMMUTATIVE:
            input_orders.append(node.inputs[::-1])
        for inputs in input_orders:
            for partial_match in self._match(inputs[0], operands[0], bindings | {op_type: node}):
                if len(operands) == 1:
                    yield partial_match
                else:
                    yield from self._match(inputs[1], operands[1], partial_match)
