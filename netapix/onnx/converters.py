"""A converter for each supported ONNX operator, which adds our layers for it. Those on images have their own file.

Each takes the context, the node, and then the node's inputs: computed values, constants, or None for an absent one.
A computed `OnnxValue` is one of our vertices, with `indices` that say where each of ONNX's elements lies in it.
`refuse_unless(condition, "of the batch")` refuses the operator, and the user reads "Transpose of the batch".
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from netapix import nn
from netapix.backends.functions import LEAK
from netapix.backends.types import Array
from netapix.onnx import image_converters
from netapix.onnx.layout import (
    OnnxValue,
    Translation,
    identity_indices,
    identity_view,
    order_with_last,
    permuted_view,
    refuse_unless,
)
from netapix.onnx.patterns import is_torch_hardsigmoid
from netapix.onnx.reading import SINGLE_AXIS_SOFTMAX_OPSET, OnnxNode

_ACTIVATIONS = {
    "Relu": "relu", "Sigmoid": "logistic", "Tanh": "th", "Softplus": "softplus", "HardSwish": "hardswish",
    "silu": "silu", "Gelu": "gelu", "LeakyRelu": "leaky", "HardSigmoid": "hardsigmoid", "Clip": "relu6",
}  # fmt: skip
_UNBOUNDED = 1e30  # an upper bound of `Clip` beyond this stands for none
_DEFAULT_EPSILON = 1e-5


# Operators that only rearrange values, and add no layer


def rearrange(context: Translation, node: OnnxNode, x: OnnxValue, argument: Array | None = None) -> OnnxValue:
    """`Transpose`, `Flatten`, `Reshape`, `Squeeze` or `Unsqueeze`."""
    attributes = node.attributes
    indices = x.indices
    axes_or_shape: Any = attributes.get("axes") if argument is None else argument.tolist()
    if node.op_type == "Transpose":
        refuse_unless(attributes.get("perm", [1])[0] == 0, "of the batch")  # without `perm`, all axes are reversed
        indices = indices.transpose(attributes["perm"])
    elif node.op_type == "Flatten":
        axis = attributes.get("axis", 1)
        keeps_batch = math.prod(indices.shape[:axis]) == 1 and (indices.shape[:axis] or context.batch_size == 1)
        refuse_unless(keeps_batch, f"with axis={axis}")
        indices = indices.reshape(1, -1)
    elif node.op_type == "Reshape":
        indices = _reshape_indices(indices, axes_or_shape, context.batch_size)
    elif node.op_type == "Squeeze" and not axes_or_shape:
        indices = indices.squeeze()[None]
    elif node.op_type == "Squeeze":
        refuse_unless(all(axis % indices.ndim for axis in axes_or_shape), "of the batch")
        indices = indices.squeeze(tuple(axes_or_shape))
    else:
        indices = np.expand_dims(indices, axes_or_shape)
        refuse_unless(context.batch_size == 1 or all(axis % indices.ndim for axis in axes_or_shape), "of the batch")
    return x._replace(indices=indices)


def identity(context: Translation, node: OnnxNode, x: OnnxValue, ratio: Any = None, training: Any = None) -> OnnxValue:
    """`Identity`, or `Dropout`, which does nothing outside training."""
    refuse_unless(not training, "with training_mode")
    return x


def _reshape_indices(indices: Array, shape: list[int], batch_size: int) -> Array:
    """In ONNX's `Reshape`, a length of 0 keeps the input's, and -1 takes what is left."""
    refuse_unless(shape, "of the batch")
    sample_shape = [indices.shape[axis] if length == 0 else length for axis, length in enumerate(shape)][1:]
    keeps_batch = shape[0] in (0, -1, batch_size)
    fits = -1 in sample_shape or math.prod(sample_shape) == indices.size
    refuse_unless(keeps_batch and fits, "of the batch, or to a fixed size")
    return indices.reshape(1, *sample_shape)


def as_strided(context: Translation, node: OnnxNode, x: OnnxValue, gathered: Array) -> OnnxValue:
    """PyTorch's `as_strided`, which it exports as a gather from the flattened batch, at the indices `gathered`."""
    refuse_unless(gathered.ndim > 1, "of the batch")
    is_permutation = np.array_equal(np.sort(gathered[0], axis=None), np.arange(x.indices.size))
    refuse_unless(is_permutation, "that drops or repeats values")
    return x._replace(indices=x.indices.ravel()[gathered[:1]])


def shape_of(context: Translation, node: OnnxNode, x: OnnxValue) -> Array:
    """`Shape`, whose result is a constant."""
    shape = np.array([context.batch_size, *x.indices.shape[1:]])
    if any(x.padding):  # zeros from a `Pad`, which the next layer will add, and `indices` do not show
        top, left, bottom, right = x.padding
        shape = shape + np.array([0, 0, top + bottom, left + right])
    return shape[node.attributes.get("start", 0) : node.attributes.get("end")]


# Layers


def activation(context: Translation, node: OnnxNode, x: OnnxValue, *bounds: Array | None) -> OnnxValue:
    """An activation, which is folded into the layer before it if it can be."""
    name = _ACTIVATIONS[node.op_type]
    if node.op_type == "Clip":
        name = _clip_activation(node, *bounds)
    elif node.op_type == "LeakyRelu":
        slope = node.attributes.get("alpha", LEAK)
        refuse_unless(math.isclose(slope, LEAK, rel_tol=1e-5), f"with a slope other than {LEAK}")
    elif node.op_type == "HardSigmoid":
        refuse_unless(is_torch_hardsigmoid(node), "with a slope other than 1/6")
    refuse_unless(node.attributes.get("approximate", b"none") == b"none", "approximated by tanh")

    layer = context.foldable_layer(x)  # the layer that computes x, if it has no activation and no other user
    if layer:
        context.backbone.graph.layers[x.vertex] = dataclasses.replace(layer, activation=name)  # type: ignore[call-arg]
        return x
    return OnnxValue(context.add(nn.Identity(name), x.vertex), x.indices)


def _clip_activation(node: OnnxNode, min_input: Array | None = None, max_input: Array | None = None) -> str:
    """`relu` or `relu6`. The bounds of a `Clip` are inputs or attributes, depending on the opset."""
    low = node.attributes.get("min") if min_input is None else min_input.item()
    high = node.attributes.get("max") if max_input is None else max_input.item()
    refuse_unless(low == 0 and (high is None or high == 6 or high > _UNBOUNDED), f"from {low} to {high}")
    return "relu6" if high == 6 else "relu"


def linear(context: Translation, node: OnnxNode, x: OnnxValue, weight: Array, bias: Array | None = None) -> OnnxValue:
    """`Gemm` or `MatMul`, with a constant matrix."""
    attributes = node.attributes
    refuse_unless(weight.ndim == 2 and x.indices.ndim > 1, "with anything but a matrix")
    refuse_unless(not attributes.get("transA"), "with transA")
    if attributes.get("transB"):
        weight = weight.T
    weight = attributes.get("alpha", 1) * weight
    in_features, out_features = weight.shape
    bias_rows = np.atleast_2d(0 if bias is None else bias)
    refuse_unless((bias_rows == bias_rows[0]).all(), "with a bias that differs between samples")
    bias = attributes.get("beta", 1) * np.broadcast_to(bias_rows[0], out_features)

    if x.indices.ndim > 2:
        return context.apply_along(x, -1, nn.Connected(out_features, along="channels"), weight=weight, bias=bias)
    refuse_unless(in_features == x.indices.size, "at another size of input")
    weight = weight[np.argsort(x.indices[0])]  # its rows in the order of our vertex
    return identity_view(context.add(nn.Connected(out_features), x.vertex, weight=weight, bias=bias))


def batch_norm(context: Translation, node: OnnxNode, x: OnnxValue, *parameters: Array) -> OnnxValue:
    refuse_unless(not node.attributes.get("training_mode"), "with training_mode")
    weights = dict(zip(("gain", "bias", "mean", "variance"), parameters, strict=True))
    layer = nn.BatchNorm(epsilon=node.attributes.get("epsilon", _DEFAULT_EPSILON))
    return context.apply_along(x, 1, layer, **weights)


def layer_norm(context: Translation, node: OnnxNode, x: OnnxValue, *parameters: Array | None) -> OnnxValue:
    last_axis = x.indices.ndim - 1
    refuse_unless(node.attributes.get("axis", -1) in (-1, last_axis), "over several axes")
    weights = dict(zip(("gain", "bias"), parameters, strict=False))
    layer = nn.LayerNorm(epsilon=node.attributes.get("epsilon", _DEFAULT_EPSILON))
    return context.apply_along(x, last_axis, layer, **weights)


def standardise(context: Translation, node: OnnxNode, x: OnnxValue, epsilon: Array, *axes_input: Array) -> OnnxValue:
    """The fused pattern (x - mean) / sqrt(variance + epsilon): a layer norm, into which a gain and bias can fold."""
    axes = axes_input[0].tolist() if axes_input else node.attributes.get("axes", ())
    refuse_unless(len(axes) == 1 and node.attributes.get("keepdims", 1), "over several axes")
    size = x.indices.shape[axes[0]]
    layer = nn.LayerNorm(epsilon=epsilon.item())
    return context.apply_along(x, axes[0], layer, gain=np.ones(size), bias=np.zeros(size))


def softmax(context: Translation, node: OnnxNode, x: OnnxValue) -> OnnxValue:
    ndim = x.indices.ndim
    flattens = context.opset < SINGLE_AXIS_SOFTMAX_OPSET
    axis = node.attributes.get("axis", 1 if flattens else -1) % ndim
    spans_whole_sample = axis == 1 and (flattens or ndim == 2)
    refuse_unless(not flattens or axis in (1, ndim - 1), f"with axis={axis}, in opset {context.opset}")
    if spans_whole_sample:
        return OnnxValue(context.add(nn.Identity("softmax"), x.vertex), x.indices)
    return context.apply_along(x, axis, nn.Identity("channel_softmax"))


def concat(context: Translation, node: OnnxNode, *inputs: OnnxValue) -> OnnxValue:
    refuse_unless(all(isinstance(x, OnnxValue) for x in inputs), "with a constant")
    axis_order = order_with_last(node.attributes["axis"], inputs[0].indices.ndim)  # our `Concat` joins the last axis
    vertices = [context.as_vertex(x, axis_order) for x in inputs]
    if len(inputs) == 1:
        return inputs[0]
    return permuted_view(context.add(nn.Concat(), *vertices), axis_order)


# Arithmetic


def arithmetic(context: Translation, node: OnnxNode, a: Any, b: Any) -> OnnxValue:
    """`Add`, `Sub`, `Mul` or `Div`. One of the operands may be a constant."""
    refuse_unless("axis" not in node.attributes, f"with axis, in opset {context.opset}")
    if not isinstance(b, OnnxValue):
        match node.op_type:
            case "Add":
                return _affine(context, a, gain=1, bias=b)
            case "Sub":
                return _affine(context, a, gain=1, bias=-b)
            case "Mul":
                return _affine(context, a, gain=b, bias=0)
        return _affine(context, a, gain=1 / b, bias=0)

    refuse_unless(node.op_type != "Div", "by a computed value")
    if not isinstance(a, OnnxValue):
        match node.op_type:
            case "Add":
                return _affine(context, b, gain=1, bias=a)
            case "Sub":
                return _affine(context, b, gain=-1, bias=a)
        return _affine(context, b, gain=a, bias=0)

    if node.op_type == "Sub":  # negate b in a new layer, and not by folding into its own
        b = _affine(context, b._replace(is_exclusive=False), gain=-1, bias=0)
    return _elementwise(context, nn.Multiply() if node.op_type == "Mul" else nn.Add(), a, b)


def _elementwise(context: Translation, layer: nn.Add | nn.Multiply, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    """Join two computed values. Our layer must pair the same elements as ONNX's broadcasting does."""
    refuse_unless(a.indices.ndim == b.indices.ndim or context.batch_size == 1, "across the batch")
    larger, smaller = sorted((a, b), key=lambda x: -x.indices.size)
    vertex = context.add(layer, larger.vertex, smaller.vertex)
    # For each element of the result, the element of the smaller operand that our layer takes.
    if smaller.vertex.size == vertex.size:
        partners = np.arange(vertex.size)
    else:
        partners = np.broadcast_to(identity_indices(smaller.vertex)[0], vertex.shape).ravel()
    pairs_alike = vertex.size == larger.vertex.size and (partners[larger.indices] == smaller.indices).all()
    refuse_unless(pairs_alike, "of values in different orders")
    shape = np.broadcast_shapes(a.indices.shape, b.indices.shape)
    return OnnxValue(vertex, larger.indices.reshape(shape))


def _affine(context: Translation, x: OnnxValue, gain: Array | int, bias: Array | int) -> OnnxValue:
    """x·gain + bias, for constants. They are folded into the layer before if they can be, or else make a `Scale`."""
    channel_gain = _per_channel(x, gain)
    channel_bias = _per_channel(x, bias)

    layer = context.foldable_layer(x)
    slots = x.vertex.slots
    weights = context.backbone.values  # the imported arrays, by the slot of the weight that each will fill
    has_gain = isinstance(layer, nn.LayerNorm | nn.Scale) and slots["gain"] in weights
    can_absorb_gain = has_gain or (channel_gain == 1).all()
    can_absorb_bias = slots.get("bias") in weights
    if layer and can_absorb_bias and can_absorb_gain:
        weights[slots["bias"]] = weights[slots["bias"]] * channel_gain + channel_bias
        if has_gain:
            weights[slots["gain"]] = weights[slots["gain"]] * channel_gain
        return x

    # A constant with a value for each channel is taken to be trained, unless it normalises the input itself.
    are_scalars = max(np.size(gain), np.size(bias)) == 1
    is_frozen = are_scalars or x.vertex is context.backbone.graph.input
    has_bias = bool(channel_bias.any())
    scale = nn.Scale(bias=has_bias, frozen=is_frozen)
    vertex = context.add(scale, x.vertex, gain=channel_gain, bias=channel_bias if has_bias else None)
    return OnnxValue(vertex, x.indices)


def _per_channel(x: OnnxValue, constant: Array | int) -> Array:
    """A constant that broadcasts against `x`, as one value for each channel of its vertex."""
    fits = np.broadcast_shapes(np.shape(constant), x.indices.shape) == x.indices.shape
    refuse_unless(fits, "with a constant that is larger than one sample")
    values = np.empty(x.vertex.size, np.float32)
    values[x.indices] = constant
    pixels = values.reshape(-1, x.vertex.spec.channels)
    refuse_unless((pixels == pixels[0]).all(), "with a constant that differs between pixels")
    return pixels[0]


JOINS = ("Add", "Sub", "Mul", "Div", "Concat")  # any other operator takes one computed value, and then constants

# By op type. Those in lower case are fused patterns.
CONVERTERS: dict[str, Callable[..., OnnxValue | Array]] = {
    **dict.fromkeys(_ACTIVATIONS, activation),
    **dict.fromkeys(("Identity", "Dropout"), identity),
    **dict.fromkeys(("Flatten", "Reshape", "Squeeze", "Unsqueeze", "Transpose"), rearrange),
    **dict.fromkeys(("Add", "Sub", "Mul", "Div"), arithmetic),
    **dict.fromkeys(("Gemm", "MatMul"), linear),
    **dict.fromkeys(("MaxPool", "AveragePool"), image_converters.pool),
    **dict.fromkeys(("GlobalAveragePool", "GlobalMaxPool", "ReduceMean"), image_converters.global_pool),
    "Conv": image_converters.convolution,
    "Pad": image_converters.pad,
    "Resize": image_converters.resize,
    "BatchNormalization": batch_norm,
    "LayerNormalization": layer_norm,
    "Concat": concat,
    "Softmax": softmax,
    "Shape": shape_of,
    "as_strided": as_strided,
    "standardise": standardise,
}
