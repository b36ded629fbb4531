"""Each of our ops as ONNX nodes. Tensors keep our order, and runtimes cancel the transposes around each window op."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx

from netapix.autograd.trace import Op
from netapix.backends.functions import LEAK
from netapix.backends.types import Array, Shape, Window
from netapix.errors import RecordingError

_UNARY = {
    "linear": "Identity", "relu": "Relu", "logistic": "Sigmoid", "th": "Tanh", "softplus": "Softplus",
    "hardswish": "HardSwish", "abs": "Abs", "exp": "Exp", "log": "Log", "sqrt": "Sqrt", "sin": "Sin", "cos": "Cos",
}  # fmt: skip
_BINARY = {
    "add": "Add",
    "subtract": "Sub",
    "multiply": "Mul",
    "divide": "Div",
    "power": "Pow",
    "maximum": "Max",
    "minimum": "Min",
}
_COMPARISONS = {"less": "Less", "less_equal": "LessOrEqual", "equal": "Equal"}
_PAST_THE_END = 2**62


class Writer:
    def __init__(self, weights: Mapping[str, Array], first_input: str = "input") -> None:
        self._first_input = first_input  # which tells the size of the batch
        self._names = {id(array): name for name, array in weights.items()}
        self.nodes: list[Any] = []
        self.constants: dict[int, tuple[Array, Any]] = {}  # by identity, so that shared weights are stored once

    def node(self, kind: str, *inputs: str | Array, outputs: int = 1, **attributes: Any) -> str:
        """Add a node, and return the name of its last output."""
        names = [f"{kind.lower()}{len(self.nodes)}_{index}" for index in range(outputs)]
        self.nodes.append(onnx.helper.make_node(kind, [self.named(x) for x in inputs], names, **attributes))
        return names[-1]

    def named(self, x: str | Array) -> str:
        if isinstance(x, str):
            return x
        if id(x) not in self.constants:
            self.constants[id(x)] = (
                x,
                onnx.numpy_helper.from_array(x, self._names.get(id(x), f"constant{len(self.constants)}")),
            )
        return self.constants[id(x)][1].name

    def channels_first(self, x: str | Array, apply: Callable[[str], str]) -> str:
        return self.node("Transpose", apply(self.node("Transpose", x, perm=[0, 3, 1, 2])), perm=[0, 2, 3, 1])

    def shape(self, for_two: Shape, for_three: Shape) -> str | Array:
        """A shape at any batch size, from what it is at those two."""
        slope = _ints(for_three) - _ints(for_two)
        if not slope.any():
            return _ints(for_two)
        batch = self.node("Shape", self._first_input, end=1)
        return self.node("Add", self.node("Mul", batch, slope), _ints(for_two) - 2 * slope)

    def activate(self, x: str | Array, function: str) -> str:
        match function:
            case "leaky":
                return self.node("LeakyRelu", x, alpha=LEAK)
            case "relu6":
                return self.node("Clip", x, _floats(0), _floats(6))
            case "hardsigmoid":
                return self.node("HardSigmoid", x, alpha=1 / 6, beta=0.5)
            case "silu":
                return self.node("Mul", x, self.node("Sigmoid", x))
            case "gelu":
                doubled_cdf = self.node("Add", self.node("Erf", self.node("Div", x, _floats(2**0.5))), _floats(1))
                return self.node("Mul", self.node("Mul", x, doubled_cdf), _floats(0.5))
        return x if function == "linear" and isinstance(x, str) else self.node(_UNARY[function], x)

    def write(self, op: Op, other: Op, x: str | Array, *rest: Any) -> str:
        """`op` is from a trace of two samples, and `other` is the same op with three."""
        own = op.attributes
        shapes = (op.output.shape, other.output.shape)
        match op.name:
            case "identity":
                return self.node("Identity", x)
            case "unary":
                return self.activate(x, own["function"])
            case "binary":
                return self.activate(self._binary(own["function"], x, *rest), own.get("activation", "linear"))
            case "reduce":
                return self._reduce(x, **own)
            case "reshape":
                differing = [a != b for a, b in zip(*shapes, strict=True)]
                free = _ints([-1 if differs else length for length, differs in zip(shapes[0], differing, strict=True)])
                return self.node("Reshape", x, free if sum(differing) <= 1 else self.shape(*shapes))
            case "broadcast":
                return self.node("Expand", x, self.shape(*shapes))
            case "transpose":
                return self.node("Transpose", x, perm=own["order"])
            case "slice":
                return self._slice(op, other, x)
            case "take":
                return self.node("Gather", x, *rest, axis=own["axis"])
            case "cast":
                return self.node("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(op.output.dtype))
            case "concatenate":
                return self.node("Concat", x, *rest, axis=own["axis"])
            case "matmul":
                return self.node("MatMul", x, *rest)
            case "softmax":
                return self.node("Softmax", x, axis=-1)
            case "connected":
                return self.activate(self.node("Gemm", x, *rest), own["activation"])
            case "convolve":
                return self._convolve(op, x, *rest)
            case "max_pool" | "avg_pool":
                return self._pool(op, x)
            case "upsample":
                scales = _floats([1, 1, own["window"].stride, own["window"].stride])
                how: dict[str, Any] = {
                    "mode": "nearest",
                    "coordinate_transformation_mode": "asymmetric",
                    "nearest_mode": "floor",
                }
                return self.channels_first(x, lambda images: self.node("Resize", images, "", scales, **how))
            case "batch_norm":
                return self.activate(self._batch_norm(op, x, *rest), own["activation"])

            case "recur":
                return self._recur(op, x, *rest)
            case "top_mask":
                return self._top_mask(op, x)
        raise RecordingError(f"{op.label} cannot be exported: ONNX has nothing for its op '{op.name}'")

    def _binary(self, function: str, a: str | Array, b: str | Array) -> str:
        if function == "mask":
            return self.node("Where", self.node("Equal", b, _floats(0)), _floats(0), a)
        if function in _COMPARISONS:
            return self.node("Cast", self.node(_COMPARISONS[function], a, b), to=onnx.TensorProto.FLOAT)
        return self.node(_BINARY[function], a, b)

    def _reduce(self, x: str | Array, function: str, axes: Shape, mean: bool) -> str:
        if not axes:
            return self.node("Identity", x)
        if function == "add" and not mean:
            return self.node("ReduceSum", x, _ints(axes))
        return self.node({"add": "ReduceMean", "maximum": "ReduceMax", "minimum": "ReduceMin"}[function], x, axes=axes)

    def _slice(self, op: Op, other: Op, x: str | Array) -> str:
        def bounds(op: Op) -> tuple[Shape, Shape]:
            ranges = op.attributes["ranges"]
            return tuple(kept.start for kept in ranges), tuple(
                -_PAST_THE_END if kept.stop < 0 else kept.stop for kept in ranges
            )

        ranges = op.attributes["ranges"]
        source = op.inputs[0]
        assert source is not None
        axes = [
            axis
            for axis, kept in enumerate(ranges)
            if kept != range(source.shape[axis]) or len(other.attributes["ranges"][axis]) != other.shape_of(0)[axis]
        ]
        if not axes:
            return self.node("Identity", x)
        ends = (
            self.shape(*(tuple(side[axis] for axis in axes) for side in sides))
            for sides in zip(bounds(op), bounds(other), strict=True)
        )
        return self.node("Slice", x, *ends, _ints(axes), _ints([ranges[axis].step for axis in axes]))

    def _convolve(self, op: Op, x: str | Array, filters: str | Array, *bias: Array) -> str:
        own = op.attributes
        window = op.attributes["window"]
        pool = op.attributes["pool"]
        turned = self.node("Transpose", filters, perm=[0, 3, 1, 2])
        settings = {"strides": [window.stride] * 2, "dilations": [window.dilation] * 2, "pads": own["padding"]}
        groups = op.shape_of(0)[3] // op.shape_of(1)[3]

        def apply(images: str) -> str:
            y = self.activate(
                self.node("Conv", images, turned, *bias, kernel_shape=window[:2], group=groups, **settings),
                own["activation"],
            )
            return self.node("MaxPool", y, kernel_shape=[pool] * 2, strides=[pool] * 2) if pool > 1 else y

        return self.channels_first(x, apply)

    def _pool(self, op: Op, x: str | Array) -> str:
        window: Window = op.attributes["window"]
        before = (window.top, window.left)
        after = []
        for axis in (0, 1):
            reach = (op.output.shape[1 + axis] - 1) * window.stride + window[axis]
            after.append(max(0, reach - before[axis] - op.shape_of(0)[1 + axis]))
        settings: dict[str, Any] = {
            "kernel_shape": window[:2],
            "strides": [window.stride] * 2,
            "pads": [*before, *after],
        }
        if op.name == "max_pool":
            return self.channels_first(x, lambda images: self.node("MaxPool", images, **settings))
        return self.channels_first(x, lambda images: self.node("AveragePool", images, count_include_pad=1, **settings))

    def _batch_norm(self, op: Op, x: str | Array, *figures: str | Array) -> str:
        def apply(values: str | Array) -> str:
            return self.node("BatchNormalization", values, *figures, epsilon=op.attributes["epsilon"])

        if op.output.ndim == 3:
            return self.node("Transpose", apply(self.node("Transpose", x, perm=[0, 2, 1])), perm=[0, 2, 1])
        return self.channels_first(x, apply) if op.output.ndim == 4 else apply(x)

    def _recur(self, op: Op, x: str | Array, *given: str | Array) -> str:
        """The input's product is done already, so ONNX's own gets a matrix that only puts the gates in its order."""
        cell = op.attributes["cell"]
        reverse = op.attributes["reverse"]
        size = op.output.shape[2]
        rest = iter(given)
        w, b, mask = (None if buffer is None else next(rest) for buffer in op.inputs[1:])
        order = _ints(
            np.add.outer(size * np.array([0, 3, 1, 2] if cell == "lstm" else [1, 0, 2]), np.arange(size)).ravel()
        )
        assert w is not None
        hidden = self.node("Unsqueeze", self.node("Gather", self.node("Transpose", w), order), _ints([0]))
        bias = _floats(np.zeros(len(order))) if b is None else self.node("Gather", b, order)
        biases = self.node("Unsqueeze", self.node("Concat", _floats(np.zeros(len(order))), bias, axis=0), _ints([0]))
        lengths = (
            ""
            if mask is None
            else self.node("Cast", self.node("ReduceSum", mask, _ints([1]), keepdims=0), to=onnx.TensorProto.INT32)
        )
        settings = {"hidden_size": size, "direction": "reverse" if reverse else "forward"} | (
            {"linear_before_reset": 1} if cell == "gru" else {}
        )
        picks = _floats(np.eye(len(order))[None, order])
        last = self.node(
            cell.upper(),
            self.node("Transpose", x, perm=[1, 0, 2]),
            picks,
            hidden,
            biases,
            lengths,
            outputs=2,
            **settings,
        )
        states = self.node("Transpose", self.node("Squeeze", self.nodes[-1].output[0], _ints([1])), perm=[1, 0, 2])
        if mask is None or reverse:
            return states
        # ONNX gives zeros on the padding, where our state stays.
        padding = self.node("Unsqueeze", self.node("Sub", _floats(1), mask), _ints([2]))
        return self.node("Add", states, self.node("Mul", padding, self.node("Transpose", last, perm=[1, 0, 2])))

    def _top_mask(self, op: Op, x: str | Array) -> str:
        flat = self.node("Flatten", x)
        places = self.node("TopK", flat, _ints([op.attributes["keep"]]), outputs=2)
        zeros, ones = (
            self.node("Expand", _floats(value), self.node("Shape", like)) for value, like in ((0, flat), (1, places))
        )
        return self.node("Reshape", self.node("ScatterElements", zeros, places, ones, axis=1), self.node("Shape", x))


def _floats(values: Any) -> Array:
    return np.array(values, np.float32)


def _ints(values: Any) -> Array:
    return np.array(values, np.int64)
