"""Draws the initial values of a graph's weights, with the scheme that suits each layer's activation.

A *vertex* is one use of a layer, and a *slot* holds one weight tensor.
"""

from collections.abc import Container, Mapping

from netapix.backends.functions import ACTIVATIONS
from netapix.backends.types import Array
from netapix.nn.graph import Graph, Vertex
from netapix.nn.weights import Slot, initial_values


def initial_weights(graph: Graph, seed: int, init: str, skipped: Container[Slot]) -> dict[Slot, Array]:
    """Values for each empty slot that is not `skipped`. A slot's index seeds its own random stream.

    `init` names the scheme, and "auto" chooses He's or Glorot's for each layer.
    """
    consumers = graph.consumers()
    values = {}
    for index, (slot, vertex) in enumerate(graph.owner_by_slot().items()):
        if slot.tensor is not None or slot in skipped:
            continue
        is_automatic = init == "auto" and slot.descriptor.is_fan_scaled
        scheme = _choose_scheme(vertex, graph, consumers) if is_automatic else init
        values[slot] = initial_values(slot.descriptor, scheme, seed=(seed, index))
    return values


def _choose_scheme(vertex: Vertex, graph: Graph, consumers: Mapping[Vertex, list[Vertex]]) -> str:
    """`he` if the next activation is of the ReLU family, even after pooling or normalisation, and else `glorot`."""
    while graph.layers[vertex].activation == "linear" and consumers[vertex]:
        vertex = consumers[vertex][0]
        has_weight_matrix = any(slot.descriptor.is_fan_scaled for slot in vertex.slots.values())
        if has_weight_matrix:
            return "glorot"
    activation = ACTIVATIONS.get(graph.layers[vertex].activation)
    return "he" if activation is not None and activation.is_rectifier else "glorot"
