"""Writes each of our traced ops as ONNX nodes.

An `Op` is one step of a traced forward pass, with its name, attributes, input buffers and output buffer.

Tensors keep our channels-last layout. Each convolution or pool is wrapped in transposes, which runtimes cancel.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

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
_BEFORE_THE_START = -(2**62)  # the end of a slice that runs backwards through index 0
_TO_CHANNELS_FIRST = [0, 3, 1, 2]
_TO_CHANNELS_LAST = [0, 2, 3, 1]
_SWAP_BATCH_AND_TIME = [1, 0, 2]
_GATE_ORDER = {"lstm": [0, 3, 1, 2], "gru": [1, 0, 2]}  # for each of ONNX's gates, its position among ours

Operand = str | Array  # the name of a computed value, or a constant


class _Constant(NamedTuple):
    array: Array  # kept alive, so that no other array gets its id
    proto: Any


class GraphWriter:
    """Collects the nodes and the constants of an ONNX graph. Each method returns the name of its result."""

    def __init__(self, weights: Mapping[str, Array], first_input: str = "input") -> None:
        self._first_input = first_input  # its shape gives the batch size at run time
        self._weight_names = {id(array): name for name, array in weights.items()}
        self.nodes: list[Any] = []
        self._constants: dict[int, _Constant] = {}  # by id, so that shared weights are stored once

    def node(self, op_type: str, *inputs: Operand, output_count: int = 1, **attributes: Any) -> str:
        """Add a node, and return the name of its last output."""
        names = [f"{op_type.lower()}{len(self.nodes)}_{index}" for index in range(output_count)]
        self.nodes.append(onnx.helper.make_node(op_type, [self.name_of(x) for x in inputs], names, **attributes))
        return names[-1]

    def name_of(self, x: Operand) -> str:
        """An operand's name. An array becomes an initializer on first use."""
        if isinstance(x, str):
            return x
        if id(x) not in self._constants:
            name = self._weight_names.get(id(x), f"constant{len(self._constants)}")
            self._constants[id(x)] = _Constant(x, onnx.numpy_helper.from_array(x, name))
        return self._constants[id(x)].proto.name

    def initializers(self) -> list[Any]:
        return [constant.proto for constant in self._constants.values()]

    def _in_channels_first(self, x: Operand, apply: Callable[[str], str]) -> str:
        """Apply nodes that need NCHW to images in NHWC."""
        images = self.node("Transpose", x, perm=_TO_CHANNELS_FIRST)
        return self.node("Transpose", apply(images), perm=_TO_CHANNELS_LAST)

    def _dynamic_shape(self, shape_at_2: Shape, shape_at_3: Shape) -> Operand:
        """A shape for any batch size, extrapolated linearly from what it is at batch sizes 2 and 3."""
        slope = int_array(shape_at_3) - int_array(shape_at_2)
        if not slope.any():
            return int_array(shape_at_2)
        intercept = int_array(shape_at_2) - 2 * slope
        batch_size = self.node("Shape", self._first_input, end=1)
        return self.node("Add", self.node("Mul", batch_size, slope), intercept)

    def _activate(self, x: Operand, function: str) -> str:
        """Write an element-wise function, composed of several nodes where the opset has none for it."""
        match function:
            case "leaky":
                return self.node("LeakyRelu", x, alpha=LEAK)
            case "relu6":
                return self.node("Clip", x, float_array(0), float_array(6))
            case "hardsigmoid":
                return self.node("HardSigmoid", x, alpha=1 / 6, beta=0.5)
            case "silu":
                return self.node("Mul", x, self.node("Sigmoid", x))
            case "gelu":
                erf = self.node("Erf", self.node("Div", x, float_array(2**0.5)))
                doubled_cdf = self.node("Add", erf, float_array(1))
                return self.node("Mul", self.node("Mul", x, doubled_cdf), float_array(0.5))
            case "linear" if isinstance(x, str):
                return x
        return self.node(_UNARY[function], x)

    def write(self, op: Op, larger_op: Op, x: Operand, *other_inputs: Any) -> str:
        """Write one op, traced at batch size 2. `larger_op`, traced at 3, shows which sizes depend on it."""
        attributes = op.attributes
        match op.name:
            case "identity":
                return self.node("Identity", x)
            case "unary":
                return self._activate(x, attributes["function"])
            case "binary":
                result = self._binary(attributes["function"], x, *other_inputs)
                return self._activate(result, attributes.get("activation", "linear"))
            case "reduce":
                return self._reduce(x, **attributes)
            case "reshape":
                return self._reshape(op, larger_op, x)
            case "broadcast":
                return self.node("Expand", x, self._dynamic_shape(op.output.shape, larger_op.output.shape))
            case "transpose":
                return self.node("Transpose", x, perm=attributes["order"])
            case "slice":
                return self._slice(op, larger_op, x)
            case "take":
                return self.node("Gather", x, *other_inputs, axis=attributes["axis"])
            case "cast":
                return self.node("Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(op.output.dtype))
            case "concatenate":
                return self.node("Concat", x, *other_inputs, axis=attributes["axis"])
            case "matmul":
                return self.node("MatMul", x, *other_inputs)
            case "softmax":
                return self.node("Softmax", x, axis=-1)
            case "connected":
                return self._activate(self.node("Gemm", x, *other_inputs), attributes["activation"])
            case "convolve":
                return self._convolve(op, x, *other_inputs)
            case "max_pool" | "avg_pool":
                return self._pool(op, x)
            case "upsample":
                return self._upsample(x, attributes["window"].stride)
            case "batch_norm":
                return self._activate(self._batch_norm(op, x, *other_inputs), attributes["activation"])
            case "recur":
                return self._recur(op, x, *other_inputs)
            case "top_mask":
                return self._top_mask(op, x)
        raise RecordingError(f"{op.label} cannot be exported: ONNX has nothing for its op '{op.name}'")

    def _binary(self, function: str, a: Operand, b: Operand) -> str:
        if function == "mask":  # a where b is not 0; unlike a product, it stops a NaN
            return self.node("Where", self.node("Equal", b, float_array(0)), float_array(0), a)
        if function in _COMPARISONS:
            return self.node("Cast", self.node(_COMPARISONS[function], a, b), to=onnx.TensorProto.FLOAT)
        return self.node(_BINARY[function], a, b)

    def _reduce(self, x: Operand, function: str, axes: Shape, mean: bool) -> str:
        if not axes:
            return self.node("Identity", x)
        if function == "add" and not mean:
            return self.node("ReduceSum", x, int_array(axes))
        op_type = {"add": "ReduceMean", "maximum": "ReduceMax", "minimum": "ReduceMin"}[function]
        return self.node(op_type, x, axes=axes)

    def _reshape(self, op: Op, larger_op: Op, x: Operand) -> str:
        """Write a reshape. One batch-dependent dimension becomes -1, and several need a computed shape."""
        shape = [
            length if length == larger_length else -1
            for length, larger_length in zip(op.output.shape, larger_op.output.shape, strict=True)
        ]
        if shape.count(-1) <= 1:
            return self.node("Reshape", x, int_array(shape))
        return self.node("Reshape", x, self._dynamic_shape(op.output.shape, larger_op.output.shape))

    def _slice(self, op: Op, larger_op: Op, x: Operand) -> str:
        """Write a slice of the axes that are not taken whole. Its bounds may depend on the batch size."""
        ranges = op.attributes["ranges"]
        larger_ranges = larger_op.attributes["ranges"]

        def is_taken_whole(axis: int) -> bool:
            length = op.shape_of(0)[axis]
            larger_length = larger_op.shape_of(0)[axis]
            return ranges[axis] == range(length) and len(larger_ranges[axis]) == larger_length

        axes = [axis for axis in range(len(ranges)) if not is_taken_whole(axis)]
        if not axes:
            return self.node("Identity", x)

        ranges = [ranges[axis] for axis in axes]
        larger_ranges = [larger_ranges[axis] for axis in axes]
        starts = self._dynamic_shape(_starts(ranges), _starts(larger_ranges))
        ends = self._dynamic_shape(_ends(ranges), _ends(larger_ranges))
        steps = int_array([indices.step for indices in ranges])
        return self.node("Slice", x, starts, ends, int_array(axes), steps)

    def _convolve(self, op: Op, x: Operand, weight: Operand, *bias: Array) -> str:
        """A convolution with its activation and any fused max pool."""
        window: Window = op.attributes["window"]
        pool_size = op.attributes["pool"]
        _, _, _, in_channels = op.shape_of(0)
        _, _, _, channels_per_group = op.shape_of(1)  # the weight is [filter, height, width, channel]
        weight = self.node("Transpose", weight, perm=_TO_CHANNELS_FIRST)
        attributes = {
            "kernel_shape": [window.height, window.width],
            "group": in_channels // channels_per_group,
            "strides": [window.stride] * 2,
            "dilations": [window.dilation] * 2,
            "pads": op.attributes["padding"],
        }

        def apply(images: str) -> str:
            y = self.node("Conv", images, weight, *bias, **attributes)
            y = self._activate(y, op.attributes["activation"])
            if pool_size > 1:
                y = self.node("MaxPool", y, kernel_shape=[pool_size] * 2, strides=[pool_size] * 2)
            return y

        return self._in_channels_first(x, apply)

    def _pool(self, op: Op, x: Operand) -> str:
        window: Window = op.attributes["window"]
        _, in_height, in_width, _ = op.shape_of(0)
        _, out_height, out_width, _ = op.output.shape
        # The padding at the far sides is whatever the last window needs.
        bottom = max(0, (out_height - 1) * window.stride + window.height - window.top - in_height)
        right = max(0, (out_width - 1) * window.stride + window.width - window.left - in_width)
        attributes: dict[str, Any] = {
            "kernel_shape": [window.height, window.width],
            "strides": [window.stride] * 2,
            "pads": [window.top, window.left, bottom, right],
        }
        if op.name == "max_pool":
            op_type = "MaxPool"
        else:
            op_type = "AveragePool"
            attributes["count_include_pad"] = 1
        return self._in_channels_first(x, lambda images: self.node(op_type, images, **attributes))

    def _upsample(self, x: Operand, factor: int) -> str:
        scales = float_array([1, 1, factor, factor])
        attributes: dict[str, Any] = {
            "mode": "nearest",
            "coordinate_transformation_mode": "asymmetric",
            "nearest_mode": "floor",
        }
        return self._in_channels_first(x, lambda images: self.node("Resize", images, "", scales, **attributes))

    def _batch_norm(self, op: Op, x: Operand, *parameters: Operand) -> str:
        """Write a batch norm. ONNX normalizes over axis 1, so the channels are moved there and back."""

        def apply(values: Operand) -> str:
            return self.node("BatchNormalization", values, *parameters, epsilon=op.attributes["epsilon"])

        if op.output.ndim == 4:
            return self._in_channels_first(x, apply)
        if op.output.ndim == 3:
            sequences = self.node("Transpose", x, perm=[0, 2, 1])
            return self.node("Transpose", apply(sequences), perm=[0, 2, 1])
        return apply(x)

    def _recur(self, op: Op, x: Operand, *operands: Operand) -> str:
        """An LSTM or a GRU on [sample, time, gate], with its hidden weight and any hidden bias and padding mask."""
        cell = op.attributes["cell"]
        is_reversed = op.attributes["reverse"]
        hidden_size = op.output.shape[2]
        remaining = iter(operands)  # they leave out the op's absent inputs
        weight, bias, mask = [None if buffer is None else next(remaining) for buffer in op.inputs[1:]]
        assert weight is not None

        input_weight, hidden_weight, biases = self._recurrent_weights(cell, hidden_size, weight, bias)

        lengths = ""  # ONNX's name for an absent input
        if mask is not None:
            lengths = self.node("ReduceSum", mask, int_array([1]), keepdims=0)
            lengths = self.node("Cast", lengths, to=onnx.TensorProto.INT32)

        attributes: dict[str, Any] = {"hidden_size": hidden_size, "direction": "reverse" if is_reversed else "forward"}
        if cell == "gru":
            attributes["linear_before_reset"] = 1
        x = self.node("Transpose", x, perm=_SWAP_BATCH_AND_TIME)
        self.node(cell.upper(), x, input_weight, hidden_weight, biases, lengths, output_count=2, **attributes)
        states, last_state = self.nodes[-1].output
        states = self.node("Squeeze", states, int_array([1]))  # ONNX's axis of directions
        states = self.node("Transpose", states, perm=_SWAP_BATCH_AND_TIME)
        if mask is None or is_reversed:  # in reverse, the padding comes first, while our state is still zero
            return states

        # At padded steps ONNX outputs zeros, while our op repeats the last state.
        is_padding = self.node("Unsqueeze", self.node("Sub", float_array(1), mask), int_array([2]))
        last_state = self.node("Transpose", last_state, perm=_SWAP_BATCH_AND_TIME)
        return self.node("Add", states, self.node("Mul", is_padding, last_state))

    def _recurrent_weights(
        self, cell: str, hidden_size: int, weight: Operand, bias: Operand | None
    ) -> tuple[Array, str, str]:
        """ONNX's `W`, `R` and `B`, in its order of gates, from our hidden weight and bias.

        Our op takes inputs that are projected already. So ONNX's input weight `W` is a permutation matrix, which only
        puts the gates in its order.
        """
        gate_starts = hidden_size * np.array(_GATE_ORDER[cell])
        order = int_array(np.add.outer(gate_starts, np.arange(hidden_size)).ravel())
        input_weight = float_array(np.eye(len(order))[None, order])
        hidden_weight = self.node("Gather", self.node("Transpose", weight), order)
        hidden_weight = self.node("Unsqueeze", hidden_weight, int_array([0]))
        input_bias = float_array(np.zeros(len(order)))
        hidden_bias = float_array(np.zeros(len(order))) if bias is None else self.node("Gather", bias, order)
        biases = self.node("Concat", input_bias, hidden_bias, axis=0)
        biases = self.node("Unsqueeze", biases, int_array([0]))
        return input_weight, hidden_weight, biases

    def _top_mask(self, op: Op, x: Operand) -> str:
        """Ones at each sample's `keep` largest values, and zeros elsewhere."""
        flat = self.node("Flatten", x)
        indices = self.node("TopK", flat, int_array([op.attributes["keep"]]), output_count=2)
        zeros = self.node("Expand", float_array(0), self.node("Shape", flat))
        ones = self.node("Expand", float_array(1), self.node("Shape", indices))
        mask = self.node("ScatterElements", zeros, indices, ones, axis=1)
        return self.node("Reshape", mask, self.node("Shape", x))


def _starts(ranges: list[range]) -> Shape:
    return tuple(indices.start for indices in ranges)


def _ends(ranges: list[range]) -> Shape:
    return tuple(_BEFORE_THE_START if indices.stop < 0 else indices.stop for indices in ranges)


def float_array(values: Any) -> Array:
    return np.array(values, np.float32)


def int_array(values: Any) -> Array:
    return np.array(values, np.int64)
