"""Several copies of a network as one graph, which averages them before the last activation."""

import dataclasses

from netapix.errors import ConfigError
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layers.joins import Average
from netapix.nn.placement import reshaped
from netapix.nn.weights import Slot


def folded(graph: Graph, copies: int) -> tuple[Graph, list[Vertex], dict[Slot, Slot]]:
    """The new graph, each copy's output, and the original of each new slot. Layers that cannot learn stay single."""
    if any(layer.penalises for layer in graph.layers.values()):
        raise ConfigError("folds do not go with [sparsity] or [reconstruct]")
    result = Graph(graph.input.spec)
    head = graph.head()
    originals = dict[Slot, Slot]()
    single = {graph.input: result.input}
    for vertex, layer in graph.layers.items():
        learns = not layer.frozen and any(slot.weight.trained for slot in vertex.slots.values())
        if not (learns or layer.random or vertex is head) and all(source in single for source in vertex.sources):
            single[vertex] = result.add(layer, [single[source] for source in vertex.sources], vertex.slots, vertex.name)
    members = []
    for copy in range(1, copies + 1):
        placed = dict(single)
        slots = dict[Slot, Slot]()
        for vertex, layer in graph.layers.items():
            if vertex not in single and vertex.index <= head.index:
                own = {role: slots.setdefault(slot, Slot(slot.weight)) for role, slot in vertex.slots.items()}
                bare = dataclasses.replace(layer, activation="linear") if vertex is head else layer  # type: ignore[call-arg]
                name = vertex.name and f"fold{copy}.{vertex.name}"
                placed[vertex] = result.add(bare, [placed[source] for source in vertex.sources], own, name)
        members.append(placed[head])
        originals |= {new: old for old, new in slots.items()}
    result.output = reshaped(result, result.add(Average(graph.final_activation()), members), graph.output.spec)
    return result, members, originals
