"""The receptive field of a fully convolutional network, which tells how much its tiles must overlap."""

import math
from fractions import Fraction
from typing import NamedTuple

from netapix.autograd.windows import padding_sides
from netapix.backends.types import Window
from netapix.nn.graph import Graph
from netapix.nn.layers.linear import Convolutional
from netapix.nn.layers.pooling import AvgPool, MaxPool, Upsample

_POINTWISE_SECTIONS = {
    "add", "average", "batchnorm", "concat", "connected", "dropout", "identity", "layernorm", "maxout", "multiply",
    "normalize", "scale", "slice",
}  # fmt: skip


class ReceptiveField(NamedTuple):
    """A network's total stride and its receptive radius, in input pixels."""

    stride: int  # shifting the input by a multiple of this shifts the output alike
    radius: int  # how far to either side an output pixel looks


def receptive_field(graph: Graph) -> ReceptiveField | None:
    """The graph's receptive field, or None unless it is fully convolutional and so takes an image of any size."""
    # For each vertex, which is one use of a layer, in input pixels. Upsampling can make a stride less than 1.
    strides = {graph.input: Fraction(1)}
    radii = {graph.input: Fraction(0)}
    for vertex, layer in graph.layers.items():
        stride = strides[vertex.sources[0]]
        radius = max(radii[source] for source in vertex.sources)
        if not vertex.spec.is_image or any(strides[source] != stride for source in vertex.sources):
            return None
        if isinstance(layer, Upsample):
            radius += stride
            stride /= layer.size
        elif isinstance(layer, Convolutional) or (isinstance(layer, MaxPool | AvgPool) and layer.size != "global"):
            window = _window_of(layer)
            top, left, _, _ = padding_sides(layer.padding, window)
            # The window starts `top` and `left` pixels before an output's position, and the rest of it lies after.
            below = window.height - 1 - top
            right = window.width - 1 - left
            radius += stride * max(top, left, below, right)
            stride *= window.stride
        elif layer.section not in _POINTWISE_SECTIONS:
            return None
        strides[vertex] = stride
        radii[vertex] = radius
    # The smallest shift by whole pixels that is a multiple of every layer's stride.
    common_stride = math.lcm(*(stride.numerator for stride in strides.values()))
    return ReceptiveField(common_stride, math.ceil(radii[graph.output]))


def _window_of(layer: Convolutional | MaxPool | AvgPool) -> Window:
    """The pixels that one output covers, with any dilation."""
    if isinstance(layer, Convolutional):
        return layer.window.extent()
    size = int(layer.size)
    return Window(size, size, layer.stride or size)
