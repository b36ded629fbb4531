"""Computes an ONNX graph with `onnx.reference`, to fold constants and to check our imports and exports.

For a few operators that evaluator is wrong, or too slow for a real network, in some version that we support. Those are
written out here from ONNX's specification. They share no code with our layers or converters, which they are to check.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from netapix.backends.types import Array, Shape
from netapix.onnx.reading import OLD_RESIZE_MODES, RESIZE_MODES_OPSET, SINGLE_AXIS_SOFTMAX_OPSET, OnnxNode

_PLAIN_RESIZE = {"antialias": 0, "exclude_outside": 0, "keep_aspect_ratio_policy": b"stretch", "axes": None}


class EvaluationError(Exception):
    """A node cannot be computed. The message names its operator."""


def evaluate(nodes: Sequence[OnnxNode], feeds: Mapping[str, Array], opset: int) -> Iterator[tuple[str, Array]]:
    """Yield each node's name and value, and keep only those that later nodes need. `feeds` has the constants too."""
    values = dict(feeds)
    uses_left = Counter(name for node in nodes for name in node.inputs)
    for node in nodes:
        values[node.output] = evaluate_node(node, [values.get(name) for name in node.inputs], opset)
        yield node.output, values[node.output]
        uses_left.subtract(node.inputs)
        for name in node.inputs:
            if not uses_left[name]:
                values.pop(name, None)


def evaluate_node(node: OnnxNode, inputs: Sequence[Array | None], opset: int) -> Array:
    """The value of one node. Half precision is computed in float32, as our layers do."""
    inputs = [x.astype(np.float32) if x is not None and x.dtype == np.float16 else x for x in inputs]
    try:
        with np.errstate(all="ignore"):
            return _REPLACEMENTS.get(node.op_type, _run_reference)(node, opset, *inputs)
    except MemoryError:
        raise
    except Exception as error:  # the evaluator raises many kinds
        cause = str(error.__cause__ or error).partition("\n")[0]
        raise EvaluationError(f"{node.op_type} ({cause or type(error).__name__})") from None


def _run_reference(node: OnnxNode, opset: int, *inputs: Array | None) -> Array:
    """A node's value by `onnx.reference`. It goes into a graph of its own, since a bare node gets the latest opset."""
    feeds = {f"input{index}": x for index, x in enumerate(inputs) if x is not None}
    input_names = ["" if x is None else f"input{index}" for index, x in enumerate(inputs)]
    proto = onnx.helper.make_node(node.op_type, input_names, node.proto.output)
    proto.attribute.extend(
        onnx.helper.make_attribute(name, value) for name, value in node.attributes.items() if value != []
    )
    input_types = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
        for name, x in feeds.items()
    ]
    graph = onnx.helper.make_graph([proto], "node", input_types, [])
    (output,) = ReferenceEvaluator(graph, opsets={"": opset}).run([node.output], feeds)
    return np.asarray(output)


def _batch_norm(node: OnnxNode, opset: int, x: Array, *parameters: Array) -> Array:
    """Before opset 14, the evaluator mixes in the batch's own statistics."""
    if node.attributes.get("training_mode"):
        return _run_reference(node, opset, x, *parameters)
    gain, bias, mean, variance = (values.reshape(-1, *[1] * (x.ndim - 2)) for values in parameters)
    return (x - mean) / np.sqrt(variance + node.attributes.get("epsilon", 1e-5)) * gain + bias


def _softmax(node: OnnxNode, opset: int, x: Array) -> Array:
    """The evaluator does not know that the old opsets flatten."""
    if opset >= SINGLE_AXIS_SOFTMAX_OPSET:
        return _run_reference(node, opset, x)
    rows = x.reshape(math.prod(x.shape[: node.attributes.get("axis", 1)]), -1)
    return _run_reference(node._replace(attributes={"axis": -1}), opset, rows).reshape(x.shape)


def _softplus(node: OnnxNode, opset: int, x: Array) -> Array:
    """The evaluator may overflow."""
    return np.logaddexp(0, x)


def _global_max_pool(node: OnnxNode, opset: int, x: Array) -> Array:
    """The evaluator may take the wrong axes."""
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


class _Window(NamedTuple):
    """A convolution's or a pool's window along one axis."""

    stride: int
    taps: Array  # their offsets from the window's start
    before: int  # the padding
    after: int


def _window(attributes: Mapping[str, Any], axis: int, sizes: Shape, kernel_shape: Sequence[int]) -> _Window:
    rank = len(sizes)
    stride = attributes.get("strides", [1] * rank)[axis]
    taps = np.arange(kernel_shape[axis]) * attributes.get("dilations", [1] * rank)[axis]
    auto_pad = attributes.get("auto_pad", b"NOTSET")
    if not auto_pad.startswith(b"SAME"):
        return _Window(stride, taps, *attributes.get("pads", [0] * 2 * rank)[axis::rank])
    last_start = (math.ceil(sizes[axis] / stride) - 1) * stride
    total = max(0, last_start + int(taps[-1]) + 1 - sizes[axis])
    before = total // 2 if auto_pad == b"SAME_UPPER" else total - total // 2
    return _Window(stride, taps, before, total - before)


def _convolve(node: OnnxNode, opset: int, x: Array, weight: Array, bias: Array | None = None) -> Array:
    """One tap at a time. The evaluator needs gigabytes for a large image, and may misread `auto_pad`."""
    filter_count, group_channels, *kernel_shape = weight.shape
    group_count = node.attributes.get("group", 1)
    windows = [_window(node.attributes, axis, x.shape[2:], kernel_shape) for axis in range(x.ndim - 2)]
    x = np.pad(x, [(0, 0), (0, 0), *((window.before, window.after) for window in windows)])
    y: Any = 0 if bias is None else bias.reshape(-1, *[1] * len(windows))
    for tap in np.ndindex(*kernel_shape):
        slices = [
            slice(window.taps[index], size - window.taps[-1] + window.taps[index], window.stride)
            for window, index, size in zip(windows, tap, x.shape[2:], strict=True)
        ]
        pixels = x[:, :, *slices]
        filters = np.ascontiguousarray(weight[:, :, *tap]).reshape(group_count, -1, group_channels)
        multiply = np.multiply if group_channels == 1 else np.matmul  # the same there, and far quicker
        products = multiply(filters, pixels.reshape(len(x), group_count, group_channels, -1))
        y = y + products.reshape(len(x), filter_count, *pixels.shape[2:])
    return y


def _pool(node: OnnxNode, opset: int, x: Array) -> Array:
    """`MaxPool` or `AveragePool`, one axis at a time. A window that is larger than the image takes all of it."""
    attributes = node.attributes
    if node.output_index:
        return _run_reference(node, opset, x)
    sizes = x.shape[2:]
    for axis, size in enumerate(sizes):
        stride, taps, before, after = _window(attributes, axis, sizes, attributes["kernel_shape"])
        last_start = before + size + after - taps[-1] - 1
        if attributes.get("ceil_mode"):  # a partial window too, unless it would start in the padding
            last_start = min(last_start + stride - 1, before + size - 1)
        starts = np.arange(0, max(0, last_start) + 1, stride)
        positions = starts + taps[:, None] - before  # [tap, window]
        is_inside = (positions >= 0) & (positions < size)
        values = np.moveaxis(x, axis + 2, -1)[..., positions.clip(0, size - 1)]
        if node.op_type == "MaxPool":
            x = np.where(is_inside, values, -np.inf).max(-2).astype(x.dtype)
        else:
            is_counted = positions < size + after if attributes.get("count_include_pad") else is_inside
            x = (np.where(is_inside, values, 0).sum(-2) / is_counted.sum(0)).astype(x.dtype)
        x = np.moveaxis(x, -1, axis + 2)
    return x


def _resize(node: OnnxNode, opset: int, x: Array, *arguments: Any) -> Array:
    """Nearest and linear resizing, one axis at a time. The evaluator resizes 0, 1, 2..., which gives the positions."""
    if opset < RESIZE_MODES_OPSET:
        newer_node = node._replace(attributes=node.attributes | OLD_RESIZE_MODES)
        return _resize(newer_node, RESIZE_MODES_OPSET, x, None, *arguments)
    attributes = node.attributes
    is_plain = all(attributes.get(name, default) == default for name, default in _PLAIN_RESIZE.items())
    crops = attributes.get("coordinate_transformation_mode") == b"tf_crop_and_resize"
    scales = _optional_input(arguments, 1)
    sizes = _optional_input(arguments, 2)
    if crops or attributes.get("mode") == b"cubic" or not is_plain:
        return _run_reference(node, opset, x, arguments[0], scales, sizes)

    for axis, size in enumerate(x.shape):
        axis_arguments = [None if values is None else values[[axis]] for values in (scales, sizes)]
        positions = _run_reference(node, opset, np.arange(size, dtype=float), None, *axis_arguments)
        below = positions.astype(int)
        weights = (positions - below).astype(x.dtype).reshape(-1, *[1] * (x.ndim - 1 - axis))
        x = x.take(below, axis) * (1 - weights) + x.take(below + 1, axis, mode="clip") * weights
    return x


def _optional_input(inputs: Sequence[Array | None], index: int) -> Array | None:
    """An input, or None if it is left out, which older graphs do with an empty array."""
    values = inputs[index] if index < len(inputs) else None
    return values if values is not None and values.size else None


def _recur(node: OnnxNode, opset: int, x: Array, w: Array, r: Array, b: Array, lengths: Array | None) -> Array:
    """An `LSTM` or a `GRU` as we export it, sample by sample. The evaluator ignores the sequences' lengths."""
    step_count, sample_count, _ = x.shape
    order = slice(None, None, -1 if node.attributes["direction"] == b"reverse" else 1)
    forward = node._replace(output=node.proto.output[0], attributes=node.attributes | {"direction": b"forward"})
    states = np.zeros((step_count, 1, sample_count, r.shape[-1]), x.dtype)
    last_states = np.zeros_like(states[0])
    for sample, length in enumerate([step_count] * sample_count if lengths is None else lengths):
        if length:
            outputs = _run_reference(forward, opset, x[:length, [sample]][order], w, r, b)[:, :, 0]
            states[:length, :, sample] = outputs[order]
            last_states[:, sample] = outputs[-1]
    return (states, last_states)[node.output_index]


_REPLACEMENTS: dict[str, Callable[..., Array]] = {
    "BatchNormalization": _batch_norm,
    "Softmax": _softmax,
    "Softplus": _softplus,
    "GlobalMaxPool": _global_max_pool,
    "Conv": _convolve,
    "MaxPool": _pool,
    "AveragePool": _pool,
    "Resize": _resize,
    "LSTM": _recur,
    "GRU": _recur,
}
