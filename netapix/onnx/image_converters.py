"""Converters for the ONNX operators on images: convolution, padding, pooling and resizing.

Each takes the context, the node, and then the node's inputs: computed values, constants, or None for an absent one.
A computed value is a *view* of a *vertex* (a layer's output in our graph), which gives its elements in ONNX's order.
Its `indices` have ONNX's shape, with a batch of one, and hold each element's flat index in the vertex.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from netapix import nn
from netapix.backends.types import Array
from netapix.onnx.layout import OnnxValue, Translation, channels_first_view, identity_view, refuse_unless
from netapix.onnx.reading import OLD_RESIZE_MODES, RESIZE_MODES_OPSET, OnnxNode

_HALF_PIXEL = ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric")


def _same_on_both_axes(values: Sequence[int], description: str) -> int:
    refuse_unless(len(values) == 2 and values[0] == values[1], f"with unequal {description}")
    return int(values[0])


def _padded_size(x: OnnxValue) -> list[int]:
    """An image's height and width as ONNX has them: with the zeros of a preceding `Pad`."""
    top, left, bottom, right = x.padding
    _, _, height, width = x.indices.shape
    return [top + height + bottom, left + width + right]


def _node_padding(node: OnnxNode, x: OnnxValue, kernel_shape: Sequence[int]) -> list[int]:
    """The padding (top, left, bottom, right) that a node's attributes ask for."""
    auto_pad = node.attributes.get("auto_pad", b"NOTSET")
    if not auto_pad.startswith(b"SAME"):
        return list(node.attributes.get("pads", [0] * 4))
    strides = node.attributes.get("strides", [1, 1])
    totals = [
        max(0, (math.ceil(size / stride) - 1) * stride + kernel_size - size)
        for size, kernel_size, stride in zip(_padded_size(x), kernel_shape, strides, strict=True)
    ]
    smaller = [total // 2 for total in totals]
    larger = [total - total // 2 for total in totals]
    return smaller + larger if auto_pad == b"SAME_UPPER" else larger + smaller


def convolution(
    context: Translation, node: OnnxNode, x: OnnxValue, weight: Array, bias: Array | None = None
) -> OnnxValue:
    """Convert a 2-D `Conv` with constant weights."""
    image = context.as_image(x)
    out_channels, _, kernel_height, kernel_width = weight.shape
    stride = _same_on_both_axes(node.attributes.get("strides", [1, 1]), "strides")
    dilation = _same_on_both_axes(node.attributes.get("dilations", [1, 1]), "dilations")
    dilated_shape = [(size - 1) * dilation + 1 for size in (kernel_height, kernel_width)]
    pads = np.add(x.padding, _node_padding(node, x, dilated_shape)).tolist()

    layer = nn.Convolutional(
        out_channels,
        height=kernel_height,
        width=kernel_width,
        stride=stride,
        padding=pads[0] if len(set(pads)) == 1 else tuple(pads),
        dilation=dilation,
        groups=node.attributes.get("group", 1),
        bias=bias is not None,
    )
    return channels_first_view(context.add(layer, image, weight=weight.transpose(0, 2, 3, 1), bias=bias))


def pad(
    context: Translation,
    node: OnnxNode,
    x: OnnxValue,
    pads: Array | None = None,
    fill_value: Array | None = None,
    axes: Array | None = None,
) -> OnnxValue:
    """Convert a `Pad`. It adds no layer: the padding is left to the convolution or average pool that follows."""
    amounts = np.array(node.attributes.get("pads", pads)).reshape(2, -1)  # [before or after, axis]
    if not amounts.any():
        return x
    mode = node.attributes.get("mode", b"constant")
    refuse_unless(mode == b"constant", f"with mode={mode.decode()}")
    refuse_unless(not (node.attributes.get("value") or fill_value), "with a value other than 0")
    refuse_unless(amounts.min() >= 0, "with negative pads")
    all_amounts = np.zeros((2, x.indices.ndim), int)
    all_amounts[:, slice(None) if axes is None else axes] = amounts
    refuse_unless(x.indices.ndim == 4 and not all_amounts[:, :2].any(), "of anything but an image's sides")
    return x._replace(padding=tuple(all_amounts[:, 2:].ravel().tolist()))


def pool(context: Translation, node: OnnxNode, x: OnnxValue) -> OnnxValue:
    """Convert a `MaxPool` or an `AveragePool`. One that covers the whole image becomes a global pool."""
    attributes = node.attributes
    image = context.as_image(x)
    refuse_unless(set(attributes.get("dilations", [1])) == {1}, "with dilations")
    kernel_shape = attributes["kernel_shape"]
    node_pads = _node_padding(node, x, kernel_shape)
    layer_type = nn.MaxPool if node.op_type == "MaxPool" else nn.AvgPool
    covers_image = all(kernel_size >= size for kernel_size, size in zip(kernel_shape, image.shape, strict=False))
    if covers_image and not any(node_pads) and not any(x.padding):
        if list(kernel_shape) != list(image.shape[:2]) and not attributes.get("ceil_mode"):  # ONNX leaves it undefined
            context.backbone.import_error = f"its {node.op_type} is larger than the image, which is not supported"
        return channels_first_view(context.add(layer_type("global"), image))

    kernel_size = _same_on_both_axes(kernel_shape, "sides")
    stride = _same_on_both_axes(attributes.get("strides", [1, 1]), "strides")
    ceil_pads = [0] * 4
    if attributes.get("ceil_mode"):
        refuse_unless(attributes.get("auto_pad", b"NOTSET") == b"NOTSET", "with both ceil_mode and auto_pad")
        ceil_pads = _ceil_mode_padding(node_pads, _padded_size(x), kernel_size, stride)

    options: dict[str, Any] = {}
    if layer_type is nn.AvgPool:
        # To ONNX, the zeros of a `Pad` are pixels, and those of ceil_mode never count. Our layer counts all or none.
        counts_node_pads = attributes.get("count_include_pad")
        has_counted = any(x.padding) or (counts_node_pads and any(node_pads))
        refuse_unless(not (has_counted and any(ceil_pads)), "with ceil_mode and counted padding")
        has_uncounted = any(node_pads) and not counts_node_pads
        refuse_unless(not (has_counted and has_uncounted), "with count_include_pad=0 after Pad")
        options["count_padding"] = bool(counts_node_pads or has_counted) and not any(ceil_pads)
    pads = np.sum([x.padding, node_pads, ceil_pads], axis=0).tolist()
    layer = layer_type(kernel_size, stride, padding=tuple(pads) if any(pads) else 0, **options)
    return channels_first_view(context.add(layer, image))


def _ceil_mode_padding(pads: list[int], image_size: list[int], kernel_size: int, stride: int) -> list[int]:
    """The further padding at the bottom and the right that a last, partial window needs."""
    ceil_pads = [0] * 4
    for axis, size in enumerate(image_size):
        far_side = axis + 2  # the pads are (top, left, bottom, right)
        image_end = pads[axis] + size
        last_window_start = image_end + pads[far_side] - kernel_size
        extra = -last_window_start % stride
        if last_window_start + extra < image_end:  # a last window must start inside
            ceil_pads[far_side] = extra
    return ceil_pads


def global_pool(context: Translation, node: OnnxNode, x: OnnxValue, axes: Array | None = None) -> OnnxValue:
    """Convert `GlobalAveragePool`, `GlobalMaxPool`, or a `ReduceMean` over the pixels of an image in NCHW or NHWC."""
    default_axes = () if node.op_type == "ReduceMean" else (2, 3)
    raw_axes = node.attributes.get("axes", default_axes) if axes is None else axes.tolist()
    refuse_unless(raw_axes, "without axes")
    reduced_axes = sorted(axis % 4 for axis in raw_axes)
    refuse_unless(x.indices.ndim == 4 and reduced_axes in ([2, 3], [1, 2]), "over anything but an image's pixels")

    layer_type = nn.MaxPool if node.op_type == "GlobalMaxPool" else nn.AvgPool
    is_channels_first = reduced_axes == [2, 3]
    if is_channels_first:
        y = channels_first_view(context.add(layer_type("global"), context.as_image(x)))
    else:
        y = identity_view(context.add(layer_type("global"), context.as_vertex(x, range(4))))
    if node.attributes.get("keepdims", 1):
        return y
    return y._replace(indices=y.indices.reshape(1, -1))


def resize(context: Translation, node: OnnxNode, x: OnnxValue, *arguments: Any) -> OnnxValue:
    """Convert a `Resize` that enlarges by a whole factor, by nearest neighbours or bilinearly."""
    attributes = node.attributes
    if context.opset < RESIZE_MODES_OPSET:
        attributes = attributes | OLD_RESIZE_MODES
        arguments = (None, *arguments)
    image = context.as_image(x)
    factor = _resize_factor(context, attributes, x, *arguments[1:])

    mode = attributes.get("mode", b"nearest").decode()
    coordinates = attributes.get("coordinate_transformation_mode", b"half_pixel").decode()
    rounding = attributes.get("nearest_mode", b"round_prefer_floor").decode()
    refuse_unless(mode in ("nearest", "linear"), f"with mode={mode}")
    refuse_unless(
        coordinates in _HALF_PIXEL or (mode == "nearest" and coordinates == "asymmetric"),
        f"with mode={mode} and coordinate_transformation_mode={coordinates}",
    )
    repeats_pixels = rounding == "floor" if coordinates == "asymmetric" else rounding.startswith("round")
    refuse_unless(mode == "linear" or repeats_pixels, f"with nearest_mode={rounding} at {coordinates} coordinates")
    layer = nn.Upsample(factor, mode="nearest" if mode == "nearest" else "bilinear")
    return channels_first_view(context.add(layer, image))


def _resize_factor(
    context: Translation, attributes: dict[str, Any], x: OnnxValue, scales: Any = None, sizes: Any = None
) -> int:
    """The one factor by which a `Resize` enlarges the height and the width."""
    axes = attributes.get("axes", [0, 1, 2, 3])
    shape = np.array([context.batch_size, *x.indices.shape[1:]])
    factors = np.ones(4)
    factors[axes] = scales if scales is not None and scales.size else sizes / shape[axes]
    refuse_unless((factors[:2] == 1).all(), "of the batch or the channels")
    refuse_unless(not (factors % 1).any(), "by a fraction")
    return _same_on_both_axes(factors[2:].tolist(), "factors")
