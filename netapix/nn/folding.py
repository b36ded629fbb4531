"""For inference, a batch norm is a fixed gain and bias, which the layer before it can take over."""

import dataclasses

import numpy as np

from netapix.backends.types import Array
from netapix.nn.graph import Graph
from netapix.nn.layers.linear import Connected, Convolutional
from netapix.nn.layers.normalization import BatchNorm
from netapix.nn.weights import Parameter, Slot, Weight


def _slot(values: Array, like: Parameter) -> Slot:
    return Slot(
        Weight(values.shape),
        Parameter.wrap(like.backend.from_numpy(values.astype(np.float32, copy=False)), like.backend),
    )


def folded_norms(graph: Graph) -> Graph:
    """A graph with the same output. The layers that stay as they are keep their slots."""
    result = Graph(graph.input.spec)
    users = graph.users()
    placed = {graph.input: result.input}
    for vertex, layer in graph.layers.items():
        if vertex in placed:
            continue
        sources = [placed[source] for source in vertex.sources]
        following = users[vertex]
        norm = graph.layers[following[0]] if len(following) == 1 and vertex is not graph.output else None
        is_plain = isinstance(layer, Convolutional) or (isinstance(layer, Connected) and not layer.transpose)
        if not (
            is_plain and layer.activation == "linear" and isinstance(norm, BatchNorm) and norm.activation != "softmax"
        ):
            placed[vertex] = result.add(layer, sources, vertex.slots)
            continue
        gain, shift, mean, variance = (slot.value.on_host() for slot in following[0].slots.values())
        weight = vertex.slots["weight"].value
        bias = vertex.slots["bias"].value.on_host() if "bias" in vertex.slots else 0
        factors = gain / np.sqrt(variance + norm.epsilon)
        scaled = weight.on_host() * (
            factors if isinstance(layer, Connected) else factors.reshape(-1, *[1] * (weight.ndim - 1))
        )
        slots = {"weight": _slot(scaled, weight), "bias": _slot((bias - mean) * factors + shift, weight)}
        merged = dataclasses.replace(layer, bias=True, activation=norm.activation)  # type: ignore[call-arg]
        placed[following[0]] = result.add(merged, sources, slots)
    result.output = placed[graph.output]
    return result
