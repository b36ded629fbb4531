"""Tracks where the elements of an ONNX value lie in our graph, while an ONNX model is translated.

ONNX keeps channels first, and we keep them last. So each ONNX value is a *view*: a *vertex* (a layer's output in our
graph), and an array with each element's index in that vertex. A transposition or a reshape then only changes that
array, and each operator that computes checks that the elements are in the order that our layer needs.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.model.backbone import Backbone
from netapix.nn.graph import Vertex
from netapix.nn.layer import Layer
from netapix.nn.placement import add_reshape
from netapix.spec import Spec

MAX_AXES = 4  # of a batch of images, which is the most that a layer takes
CHANNELS_LAST = (0, 2, 3, 1)  # the transposition from NCHW


class UnsupportedError(Exception):
    """An operator is used in a way that none of our layers supports. The message follows the operator's name."""


def refuse_unless(condition: object, otherwise: str) -> None:
    """Refuse the operator unless the condition holds. `otherwise` says how it is used, such as "with dilation"."""
    if not condition:
        raise UnsupportedError(otherwise)


class OnnxValue(NamedTuple):
    """A computed value of the ONNX graph, as a view of a vertex."""

    vertex: Vertex
    indices: Array  # in ONNX's shape, with a batch of one: each element's flat index in the vertex
    is_exclusive: bool = True  # nothing else uses the vertex, so an activation or a bias may be folded into it
    padding: tuple[int, ...] = (0, 0, 0, 0)  # top, left, bottom, right: zeros that the next layer has to add


class ProbeKey(NamedTuple):
    """A vertex's values after an activation, which is "linear" for those before its own."""

    vertex: Vertex
    activation: str


class Probe(NamedTuple):
    """An ONNX value that a vertex must equal, by which the translation is checked."""

    name: str
    indices: Array


def identity_indices(vertex: Vertex) -> Array:
    """The indices of a value that has the vertex's own shape and order."""
    return np.arange(vertex.size).reshape(1, *vertex.shape)


def identity_view(vertex: Vertex) -> OnnxValue:
    return OnnxValue(vertex, identity_indices(vertex))


def permuted_view(vertex: Vertex, axis_order: Sequence[int]) -> OnnxValue:
    """A view that gives the vertex when it is transposed by `axis_order`."""
    return OnnxValue(vertex, identity_indices(vertex).transpose(np.argsort(axis_order)))


def channels_first_view(vertex: Vertex) -> OnnxValue:
    """An image vertex as a value in NCHW."""
    return OnnxValue(vertex, identity_indices(vertex).transpose(0, 3, 1, 2))


def is_contiguous(indices: Array) -> bool:
    return bool((indices.ravel() == np.arange(indices.size)).all())


def order_with_last(axis: int, ndim: int) -> list[int]:
    """The order of axes that moves one of them to the end."""
    axis %= ndim
    refuse_unless(axis, "with the batch as its axis")
    return [other for other in range(ndim) if other != axis] + [axis]


@dataclass
class Translation:
    """The context of every operator's converter: the network so far, and the ONNX model's opset and batch size."""

    backbone: Backbone
    opset: int
    batch_size: int

    def add(self, layer: Layer, *sources: Vertex, **weights: Array | None) -> Vertex:
        """Add an unnamed layer with its weights."""
        return self.backbone.add(None, layer, *sources, **weights)

    def as_vertex(self, x: OnnxValue, axis_order: Sequence[int]) -> Vertex:
        """The vertex for `x.transpose(axis_order)`. No data moves, so the elements must already be in that order."""
        indices = x.indices.transpose(axis_order)
        refuse_unless(indices.ndim <= MAX_AXES, f"on more than {MAX_AXES} axes")
        refuse_unless(is_contiguous(indices), "on values in another order")
        return add_reshape(self.backbone.graph, x.vertex, Spec.of(*indices.shape[1:] or [1]))

    def as_image(self, x: OnnxValue) -> Vertex:
        """The channels-last vertex of a value in NCHW."""
        refuse_unless(x.indices.ndim == 4, "on something other than an image")
        return self.as_vertex(x, CHANNELS_LAST)

    def apply_along(self, x: OnnxValue, axis: int, layer: Layer, **weights: Array | None) -> OnnxValue:
        """Apply a layer that works on its last axis to one axis of a value."""
        axis_order = order_with_last(axis, x.indices.ndim)
        vertex = self.add(layer, self.as_vertex(x, axis_order), **weights)
        return permuted_view(vertex, axis_order)

    def probe_key(self, vertex: Vertex) -> ProbeKey:
        """The key for a vertex as it is now. An activation may yet be folded into its layer."""
        layer = self.backbone.graph.layers.get(vertex)
        return ProbeKey(vertex, layer.activation if layer else "linear")

    def foldable_layer(self, x: OnnxValue) -> Layer | None:
        """The layer that computes a value, if it has no activation and no other user, and so may be changed."""
        layer = self.backbone.graph.layers.get(x.vertex)
        return layer if layer and x.is_exclusive and layer.activation == "linear" else None
