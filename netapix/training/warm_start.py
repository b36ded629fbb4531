"""Copies starting weights into a network."""

import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import WeightsError, counted, listing
from netapix.model.model import Model
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layers.linear import Connected


def warm_start(model: Model, start: Model, path: Path, partial: bool) -> None:
    graph = model.network.graph
    theirs = start.network.graph
    partners, spare = _partners(graph, theirs)
    misfits = []
    loaded = 0
    heads = _heads(graph)
    their_heads = _heads(theirs)
    for vertex, partner in partners.items():
        values = {role: slot.value.numpy() for role, slot in partner.slots.items()} if partner else {}
        needed = {role: slot.weight.shape for role, slot in vertex.slots.items()}
        found = _shapes(values)
        if partner and (partial or needed == found) and vertex in heads and partner in their_heads:
            values = _by_class(values, vertex, model, start, path)
        if needed == _shapes(values):
            loaded += 1
            for role, slot in vertex.slots.items():
                slot.value.data = values[role]
        else:
            has = _in_words(found) or ("no layer of that name" if _given_name(vertex) else "no more layers")
            misfits.append((graph.title(vertex), f"needs {_in_words(needed)}, but the file has {has}"))
    if spare:
        misfits.append((f"the file's {theirs.title(spare[0])}", "has no place in the config"))
    if misfits and not (partial and loaded):
        advice = "no layer fits" if partial else "--partial loads the layers that fit"
        raise WeightsError(f"{path}: these weights belong to another network: {' '.join(misfits[0])}; {advice}")
    if misfits:
        notices.warn(f"{path}: loaded the layers that fit, and left out {listing([title for title, _ in misfits], 50)}")


def _given_name(vertex: Vertex) -> str | None:
    """Not one of those that saving makes up, to wire the layers by."""
    return None if re.fullmatch(r"layer\d+_*", vertex.name or "") else vertex.name


def _named(graph: Graph) -> dict[str, Vertex]:
    return {label: vertex for vertex, label in graph.labels().items() if vertex.slots and _given_name(vertex)}


def _partners(graph: Graph, start: Graph) -> tuple[dict[Vertex, Vertex | None], list[Vertex]]:
    """Each layer with weights and its partner in the start; and the start's layers that are left over.

    Namesakes pair up. Layers without a name go by their order between those pairs, and so do all if no name is shared.
    """
    ours, theirs = ([vertex for vertex in side.layers if vertex.slots] for side in (graph, start))
    our_names = _named(graph)
    their_names = _named(start)
    pairs = {our_names[name]: their_names[name] for name in our_names.keys() & their_names.keys()}
    waiting: dict[Vertex | None, list[Vertex]] = {}  # the start's other layers, by the paired one that they follow
    paired = set(pairs.values())
    anchor = None
    for vertex in theirs:
        if vertex in paired:
            anchor = vertex
        elif not (pairs and _given_name(vertex)):
            waiting.setdefault(anchor, []).append(vertex)
    queues = {anchor: iter(vertices) for anchor, vertices in waiting.items()}
    anchor = None
    partners: dict[Vertex, Vertex | None] = {}
    for vertex in ours:
        if vertex in pairs:
            partners[vertex] = anchor = pairs[vertex]
        else:
            partners[vertex] = None if pairs and _given_name(vertex) else next(queues.get(anchor, iter(())), None)
    taken = set(partners.values())
    return partners, [vertex for vertex in theirs if vertex not in taken]


def _heads(graph: Graph) -> tuple[Vertex, ...]:
    """The layers that have a row of weights for each class: the last one, or with folds those that it averages."""
    head = graph.head()
    while head.sources and not head.slots and len(head.sources) == 1:
        head = head.sources[0]
    return (head,) if head.slots else head.sources


def _by_class(values: dict[str, Array], vertex: Vertex, model: Model, start: Model, path: Path) -> dict[str, Array]:
    """The last layer's weights, in which each class that the start knows has its old ones, wherever it now stands."""
    ours = model.task.classes or ()
    theirs = start.task.classes or ()
    layer = model.network.graph.layers[vertex]
    places = {name: place for place, name in enumerate(theirs)}
    known = [(place, places[name]) for place, name in enumerate(ours) if name in places]
    if ours == theirs or not known or values.keys() != vertex.slots.keys():
        return values
    result = {}
    new, old = np.transpose(known)
    for role, slot in vertex.slots.items():
        axis = -1 if isinstance(layer, Connected) and not layer.transpose else 0
        result[role] = slot.value.numpy()
        target = np.moveaxis(result[role], axis, 0)
        source = np.moveaxis(values[role], axis, 0)
        if (len(target), len(source), target.shape[1:]) != (len(ours), len(theirs), source.shape[1:]):
            return values
        target[new] = source[old]
    notices.note(f"{path}: {counted(len(known), 'class')} of {len(ours):,} keep their weights in the last layer")
    return result


def _shapes(values: Mapping[str, Array]) -> dict[str, tuple[int, ...]]:
    return {role: array.shape for role, array in values.items()}


def _in_words(shapes: Mapping[str, tuple[int, ...]]) -> str:
    return " and ".join(f"{role} {'x'.join(map(str, shape))}" for role, shape in shapes.items())
