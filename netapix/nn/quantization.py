"""Which of a network's layers multiply integers at `precision=int16` or `int8`, and the cache of their weights.

A vertex is one use of a layer in the graph, and its slots hold that layer's weights.
"""

import weakref
from collections.abc import Hashable, Iterator
from typing import Any

from netapix.autograd import versioning
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Quantization
from netapix.nn.graph import Graph, Vertex
from netapix.nn.weights import Slot

# A layer with a smaller share of the network's FLOPs, such as a head on a pretrained start, has no time to gain.
MIN_FLOP_SHARE = 1e-3

_caches: "weakref.WeakKeyDictionary[Slot, tuple[int, dict[Hashable, Any]]]" = weakref.WeakKeyDictionary()


def quantizable_vertices(graph: Graph) -> set[Vertex]:
    """The layers that have weights, and enough work for integers to matter."""
    flops = graph.forward_flops()
    min_flops = MIN_FLOP_SHARE * sum(flops.values())
    return {vertex for vertex in graph.layers if vertex.slots and flops[vertex] >= min_flops}


def constant_weights(vertex: Vertex, precision: str, training: bool) -> Iterator[tuple[Tensor, Quantization]]:
    """The layer's weights that will not change, which in training are the frozen ones, each with its cache."""
    for slot in vertex.slots.values():
        parameter = slot.parameter
        if parameter.device == "cpu" and not (training and parameter.requires_grad):
            yield parameter, Quantization(precision, _cache_for(slot))


def _cache_for(slot: Slot) -> dict[Hashable, Any]:
    """The quantized forms of a weight, which networks that share it share too. A write to it drops them."""
    buffer = slot.parameter.buffer
    if versioning.is_exposed(buffer):  # user code may write to it without our knowledge
        return {}
    version = versioning.version_of(buffer)
    cached_version, cache = _caches.get(slot, (None, {}))
    if cached_version != version:
        cache = {}
        _caches[slot] = version, cache
    return cache
