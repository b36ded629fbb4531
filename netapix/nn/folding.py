"""Batch-norm folding: in inference a batch norm is a fixed gain and bias, which the linear layer before it absorbs."""

import dataclasses
from collections.abc import Collection

import numpy as np

from netapix.backends.reference import Backend
from netapix.backends.types import Array
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.linear import Connected, Convolutional
from netapix.nn.layers.normalization import BatchNorm
from netapix.nn.weights import Parameter, Slot, Weight


def fold_batch_norms(graph: Graph, keep: Collection[Vertex]) -> tuple[Graph, dict[Vertex, Vertex]]:
    """A graph with fewer batch norms, and each remaining vertex's copy in it. Unchanged layers keep their weights.

    In inference, the copies have the same values as their originals. The vertices in `keep` all remain.
    """
    folded = Graph(graph.input.spec)
    users = graph.consumers()
    new_vertices = {graph.input: folded.input}
    for vertex, layer in graph.layers.items():
        if vertex in new_vertices:  # a batch norm that is already folded
            continue
        sources = [new_vertices[source] for source in vertex.sources]
        has_one_user = len(users[vertex]) == 1 and vertex is not graph.output and vertex not in keep
        next_layer = graph.layers[users[vertex][0]] if has_one_user else None

        if isinstance(next_layer, BatchNorm) and _can_fold(layer, next_layer):
            (norm_vertex,) = users[vertex]
            slots = _folded_slots(layer, vertex, norm_vertex, next_layer.epsilon)
            merged = dataclasses.replace(layer, bias=True, activation=next_layer.activation)  # type: ignore[call-arg]
            new_vertices[norm_vertex] = folded.add(merged, sources, slots)
        else:
            new_vertices[vertex] = folded.add(layer, sources, vertex.slots)
    folded.output = new_vertices[graph.output]
    return folded, new_vertices


def _can_fold(layer: Layer, norm: BatchNorm) -> bool:
    """True if `layer` is a convolution or an untransposed dense layer, and can take over the norm's activation."""
    is_linear_layer = isinstance(layer, Convolutional) or (isinstance(layer, Connected) and not layer.transpose)
    return is_linear_layer and layer.activation == "linear" and norm.activation != "softmax"


def _folded_slots(layer: Layer, vertex: Vertex, norm_vertex: Vertex, epsilon: float) -> dict[str, Slot]:
    """The merged layer's weight and bias, each in a new slot, the holder of one weight tensor.

    They are weight·scale and (bias - mean)·scale + the norm's bias, where scale = gain / √(variance + epsilon).
    """
    norm = {role: slot.parameter.on_host() for role, slot in norm_vertex.slots.items()}
    weight = vertex.slots["weight"].parameter
    bias = vertex.slots["bias"].parameter.on_host() if "bias" in vertex.slots else 0

    scale = norm["gain"] / np.sqrt(norm["variance"] + epsilon)
    # The output channels are the last axis of a dense layer's weight, and the first of a convolution's.
    weight_scale = scale if isinstance(layer, Connected) else scale.reshape(-1, *[1] * (weight.ndim - 1))
    return {
        "weight": _new_slot(weight.on_host() * weight_scale, weight.backend),
        "bias": _new_slot((bias - norm["mean"]) * scale + norm["bias"], weight.backend),
    }


def _new_slot(values: Array, backend: Backend) -> Slot:
    buffer = backend.from_numpy(values.astype(np.float32, copy=False))
    return Slot(Weight(values.shape), Parameter.wrap(buffer, backend))
