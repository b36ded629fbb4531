"""Draws the initial values of a graph's weights, with the scheme that suits each layer's activation."""

from collections.abc import Container, Mapping

from netapix.backends.functions import ACTIVATIONS
from netapix.backends.types import Array
from netapix.nn.graph import Graph, Vertex
from netapix.nn.weights import Fans, Slot, initial_values


def initial_weights(graph: Graph, seed: int, init: str, skipped: Container[Slot]) -> dict[Slot, Array]:
    """Values for each empty weight slot that is not `skipped`. A slot's index seeds its own random stream."""
    users = graph.users()
    values = {}
    for index, (slot, vertex) in enumerate(graph.owners().items()):
        if slot.tensor is not None or slot in skipped:
            continue
        is_automatic = init == "auto" and isinstance(slot.weight.start, Fans)
        scheme = _choose_scheme(vertex, graph, users) if is_automatic else init
        values[slot] = initial_values(slot.weight, scheme, seed=(seed, index))
    return values


def _choose_scheme(vertex: Vertex, graph: Graph, users: Mapping[Vertex, list[Vertex]]) -> str:
    """`he` if the next activation is of the ReLU family, even after pooling or normalisation, and else `glorot`."""
    while graph.layers[vertex].activation == "linear" and users[vertex]:
        vertex = users[vertex][0]
        is_next_linear_layer = any(isinstance(slot.weight.start, Fans) for slot in vertex.slots.values())
        if is_next_linear_layer:
            return "glorot"
    activation = ACTIVATIONS.get(graph.layers[vertex].activation)
    return "he" if activation is not None and activation.is_rectifier else "glorot"
