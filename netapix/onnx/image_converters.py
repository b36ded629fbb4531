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
from netapix.nn.graph import Vertex
from netapix.onnx.layout import OnnxValue, Translation, channels_first_view, identity_view, refuse_unless
from netapix.onnx.reading import OnnxNode


def _same_on_both_axes(values: Sequence[int], description: str) -> int:
    refuse_unless(len(values) == 2 and values[0] == values[1], f"with unequal {description}")
    return int(values[0])


def _total_padding(node: OnnxNode, x: OnnxValue, image: Vertex, kernel_shape: Sequence[int], stride: int) -> list[int]:
    """The padding (top, left, bottom, right) from a node's attributes, plus the padding of a preceding `Pad`."""
    auto_pad = node.attributes.get("auto_pad", b"NOTSET")
    if auto_pad.startswith(b"SAME"):
        totals = [
            max(0, (math.ceil(size / stride) - 1) * stride + kernel_size - size)
            for size, kernel_size in zip(image.shape, kernel_shape, strict=False)
        ]
        smaller = [total // 2 for total in totals]
        larger = [total - total // 2 for total in totals]
        pads = smaller + larger if auto_pad == b"SAME_UPPER" else larger + smaller
    else:
        pads = list(node.attributes.get("pads", [0] * 4))
    return np.add(pads, x.padding).tolist()


def convolution(
    context: Translation, node: OnnxNode, x: OnnxValue, weight: Any, bias: Array | None = None
) -> OnnxValue:
    """Convert a 2-D `Conv` with constant weights."""
    refuse_unless(isinstance(weight, np.ndarray), "with computed weights")
    image = context.as_image(x)
    out_channels, _, kernel_height, kernel_width = weight.shape
    stride = _same_on_both_axes(node.attributes.get("strides", [1, 1]), "strides")
    dilation = _same_on_both_axes(node.attributes.get("dilations", [1, 1]), "dilations")
    dilated_shape = [(size - 1) * dilation + 1 for size in (kernel_height, kernel_width)]
    pads = _total_padding(node, x, image, dilated_shape, stride)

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
    is_constant = node.attributes.get("mode", b"constant") == b"constant"
    pads_with_zeros = is_constant and not (node.attributes.get("value") or fill_value)
    is_spatial = axes is None and amounts.shape[1] == 4 and not amounts[:, :2].any()
    refuse_unless(pads_with_zeros and is_spatial, "with anything but zeros around an image")
    return x._replace(padding=tuple(amounts[:, 2:].ravel().tolist()))


def pool(context: Translation, node: OnnxNode, x: OnnxValue) -> OnnxValue:
    """Convert a `MaxPool` or an `AveragePool`. One that covers the whole image becomes a global pool."""
    attributes = node.attributes
    image = context.as_image(x)
    refuse_unless(set(attributes.get("dilations", [1])) == {1}, "with dilation")
    kernel_shape = attributes["kernel_shape"]
    explicit_pads = _total_padding(node, x, image, kernel_shape, attributes.get("strides", [1])[0])
    layer_type = nn.MaxPool if node.op_type == "MaxPool" else nn.AvgPool
    covers_image = all(kernel_size >= size for kernel_size, size in zip(kernel_shape, image.shape, strict=False))
    if covers_image and not any(explicit_pads):
        return channels_first_view(context.add(layer_type("global"), image))

    kernel_size = _same_on_both_axes(kernel_shape, "sides")
    stride = _same_on_both_axes(attributes.get("strides", [1, 1]), "strides")
    pads = explicit_pads
    if attributes.get("ceil_mode"):
        pads = _pad_for_ceil_mode(explicit_pads, image, kernel_size, stride)

    options: dict[str, Any] = {}
    if layer_type is nn.AvgPool:
        # ONNX never counts the padding that ceil_mode adds, and our layer counts all or none.
        follows_pad = any(x.padding)  # to ONNX, the zeros of a `Pad` are pixels, and so are counted
        counts_padding = bool(attributes.get("count_include_pad") or follows_pad)
        has_ceil_padding = pads != explicit_pads
        refuse_unless(
            not (has_ceil_padding and counts_padding and any(explicit_pads)), "with ceil_mode and counted padding"
        )
        options["count_padding"] = counts_padding and not has_ceil_padding
    layer = layer_type(kernel_size, stride, padding=tuple(pads) if any(pads) else 0, **options)
    return channels_first_view(context.add(layer, image))


def _pad_for_ceil_mode(pads: list[int], image: Vertex, kernel_size: int, stride: int) -> list[int]:
    """The padding with enough more at the bottom and the right for a last, partial window."""
    pads = list(pads)
    for axis in (0, 1):
        far_side = axis + 2  # the pads are (top, left, bottom, right)
        image_end = pads[axis] + image.shape[axis]
        last_window_start = image_end + pads[far_side] - kernel_size
        extra = -last_window_start % stride
        if last_window_start + extra < image_end:  # a last window must start inside
            pads[far_side] += extra
    return pads


def global_pool(context: Translation, node: OnnxNode, x: OnnxValue, axes: Array | None = None) -> OnnxValue:
    """Convert `GlobalAveragePool`, `GlobalMaxPool`, or a `ReduceMean` over the pixels of an image in NCHW or NHWC."""
    raw_axes = node.attributes.get("axes", (2, 3)) if axes is None else axes.tolist()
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


def resize(
    context: Translation, node: OnnxNode, x: OnnxValue, roi: Any = None, scales: Any = None, sizes: Any = None
) -> OnnxValue:
    """Convert a `Resize` that enlarges by a whole factor, by nearest neighbours or bilinearly."""
    image = context.as_image(x)
    has_scales = scales is not None and scales.size
    factors = scales[2:] if has_scales else np.divide(sizes[2:], image.shape[:2])

    mode = node.attributes.get("mode", b"nearest")
    coordinate_mode = node.attributes.get("coordinate_transformation_mode", b"half_pixel")
    # Pixels are simply repeated, as by our layer, with (asymmetric, floor) and with (half_pixel, round).
    repeating_mode = b"asymmetric" if node.attributes.get("nearest_mode") == b"floor" else b"half_pixel"
    is_nearest = mode == b"nearest" and coordinate_mode == repeating_mode
    is_bilinear = mode == b"linear" and coordinate_mode.endswith(b"half_pixel")
    refuse_unless(is_nearest or is_bilinear, "other than nearest or bilinear without aligned corners")
    refuse_unless(not (factors % 1).any(), "by a fraction")

    layer = nn.Upsample(_same_on_both_axes(factors, "factors"), mode="nearest" if is_nearest else "bilinear")
    return channels_first_view(context.add(layer, image))
