"""Builds a k-fold ensemble as one graph: copies of a network, whose logits are averaged.

A *vertex* is one use of a layer, and a *slot* holds one of its weight tensors. The *head* is the vertex that has the
network's last activation.
"""

import dataclasses
from typing import NamedTuple

from netapix.errors import ConfigError
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layers.joins import Average
from netapix.nn.placement import add_reshape
from netapix.nn.weights import Slot


class Ensemble(NamedTuple):
    graph: Graph
    members: list[Vertex]  # each copy's output, before the last activation
    originals: dict[Slot, Slot]  # the slot that each new one is a copy of
    first_copies: dict[Vertex, Vertex]  # each original vertex's copy in the trunk, or else in the first member


def build_ensemble(graph: Graph, copy_count: int) -> Ensemble:
    """Copies of a graph, averaged before the last activation. Leading layers that cannot learn are not copied."""
    has_loss_penalties = any(layer.penalises for layer in graph.layers.values())
    if has_loss_penalties:
        raise ConfigError("folds do not go with [sparsity] or [reconstruct]")
    ensemble = Graph(graph.input.spec)
    trunk = _add_trunk(graph, ensemble)

    members = []
    originals: dict[Slot, Slot] = {}
    first_copies: dict[Vertex, Vertex] = {}
    for number in range(1, copy_count + 1):
        copies, new_slots = _add_member(graph, ensemble, trunk, prefix=f"fold{number}.")
        members.append(copies[graph.head()])
        first_copies = first_copies or copies
        originals |= {new: original for original, new in new_slots.items()}

    average = ensemble.add(Average(graph.final_activation()), members)
    ensemble.output = add_reshape(ensemble, average, graph.output.spec)
    return Ensemble(ensemble, members, originals, first_copies)


def _add_trunk(graph: Graph, ensemble: Graph) -> dict[Vertex, Vertex]:
    """Add the trunk: the leading layers that are the same in every copy. Returns each one's new vertex."""
    head = graph.head()
    trunk = {graph.input: ensemble.input}
    for vertex, layer in graph.layers.items():
        is_trainable = not layer.frozen and any(slot.descriptor.trained for slot in vertex.slots.values())
        uses_dropout = layer.random
        differs_by_copy = is_trainable or uses_dropout or vertex is head
        if not differs_by_copy and all(source in trunk for source in vertex.sources):
            sources = [trunk[source] for source in vertex.sources]
            trunk[vertex] = ensemble.add(layer, sources, vertex.slots, vertex.name)
    return trunk


def _add_member(
    graph: Graph, ensemble: Graph, trunk: dict[Vertex, Vertex], prefix: str
) -> tuple[dict[Vertex, Vertex], dict[Slot, Slot]]:
    """Add one copy of the other layers, up to the head's logits. Returns the new vertex and slot for each old one."""
    head = graph.head()
    copies = dict(trunk)
    new_slots: dict[Slot, Slot] = {}
    for vertex, layer in graph.layers.items():
        if vertex in trunk or vertex.index > head.index:
            continue
        if vertex is head:
            layer = dataclasses.replace(layer, activation="linear")  # type: ignore[call-arg]
        slots = {role: new_slots.setdefault(slot, Slot(slot.descriptor)) for role, slot in vertex.slots.items()}
        sources = [copies[source] for source in vertex.sources]
        name = prefix + vertex.name if vertex.name else None
        copies[vertex] = ensemble.add(layer, sources, slots, name)
    return copies, new_slots
