"""Copies another model's weights into a network, like `load_state_dict`, matching layers by name or else by order.

`start` is the warm-start model. A layer's *slots* hold its weights by role, such as "weight" and "bias".
"""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array, Shape
from netapix.errors import WeightsError, format_list, pluralize
from netapix.model.model import Model
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layers.linear import Connected


class _Mismatch(NamedTuple):
    layer: str
    problem: str


def warm_start(model: Model, start: Model, path: Path, partial: bool) -> None:
    """Load the weights of `start`, which was read from `path`. Unless `partial`, every layer must match."""
    graph = model.network.graph
    start_graph = start.network.graph
    matches, unused = _match_layers(graph, start_graph)
    heads = _classifier_heads(graph)
    start_heads = _classifier_heads(start_graph)
    mismatches = []
    loaded_count = 0
    for vertex, match in matches.items():
        weights = {role: slot.value.numpy() for role, slot in match.slots.items()} if match else {}
        expected_shapes = {role: slot.weight.shape for role, slot in vertex.slots.items()}
        file_shapes = _shapes(weights)
        if vertex in heads and match in start_heads and (partial or expected_shapes == file_shapes):
            weights = _align_classes(weights, vertex, model, start, path)
        if expected_shapes == _shapes(weights):
            loaded_count += 1
            for role, slot in vertex.slots.items():
                slot.value.data = weights[role]
            continue
        absence = "no layer of that name" if _user_name(vertex) else "no more layers"
        problem = f"needs {_format_shapes(expected_shapes)}, but the file has {_format_shapes(file_shapes) or absence}"
        mismatches.append(_Mismatch(graph.title(vertex), problem))
    if unused:
        mismatches.append(_Mismatch(f"the file's {start_graph.title(unused[0])}", "has no place in the config"))

    if not mismatches:
        return
    if not (partial and loaded_count):
        layer, problem = mismatches[0]
        advice = "no layer fits" if partial else "--partial loads the layers that fit"
        raise WeightsError(f"{path}: these weights belong to another network: {layer} {problem}; {advice}")
    skipped_layers = [mismatch.layer for mismatch in mismatches]
    notices.warn(f"{path}: loaded the layers that fit, and left out {format_list(skipped_layers, 50)}")


def _user_name(vertex: Vertex) -> str | None:
    """The name that the user gave a layer. Saving makes up others, such as `layer3`, to wire the layers by."""
    return None if re.fullmatch(r"layer\d+_*", vertex.name or "") else vertex.name


def _named_layers(graph: Graph) -> dict[str, Vertex]:
    """The layers that have weights and a user's name, by their labels."""
    return {label: vertex for vertex, label in graph.labels().items() if vertex.slots and _user_name(vertex)}


def _match_layers(graph: Graph, start: Graph) -> tuple[dict[Vertex, Vertex | None], list[Vertex]]:
    """Each layer that has weights with its match in `start`, if any; and the layers of `start` that are left over.

    Layers of the same name match. Unnamed ones match in order after each such pair, and so do all if no name is shared.
    """
    named = _named_layers(graph)
    start_named = _named_layers(start)
    by_name = {named[name]: start_named[name] for name in named.keys() & start_named.keys()}
    matched_by_name = set(by_name.values())

    def matches_by_order(vertex: Vertex) -> bool:
        return not (by_name and _user_name(vertex))

    # Queue each other layer of `start` under its anchor: the last layer before it that matched by name.
    start_layers = [vertex for vertex in start.layers if vertex.slots]
    queues = defaultdict[Vertex | None, deque[Vertex]](deque)
    anchor = None
    for vertex in start_layers:
        if vertex in matched_by_name:
            anchor = vertex
        elif matches_by_order(vertex):
            queues[anchor].append(vertex)

    matches: dict[Vertex, Vertex | None] = {}
    anchor = None
    for vertex in graph.layers:
        if not vertex.slots:
            continue
        if vertex in by_name:
            anchor = by_name[vertex]
            matches[vertex] = anchor
        elif matches_by_order(vertex) and queues[anchor]:
            matches[vertex] = queues[anchor].popleft()
        else:
            matches[vertex] = None
    used = set(matches.values())
    return matches, [vertex for vertex in start_layers if vertex not in used]


def _classifier_heads(graph: Graph) -> tuple[Vertex, ...]:
    """The layers that have a row of weights for each class: the last one, or with folds the layers it averages."""
    head = graph.head()
    while not head.slots and len(head.sources) == 1:
        head = head.sources[0]
    return (head,) if head.slots else head.sources


def _align_classes(
    start_weights: dict[str, Array], vertex: Vertex, model: Model, start: Model, path: Path
) -> dict[str, Array]:
    """A head's weights for the model's classes: from `start` for the classes it has, and else as initialised.

    If the two heads cannot be aligned, `start_weights` are returned as they are.
    """
    classes = model.task.classes or ()
    start_classes = start.task.classes or ()
    start_index_of = {name: index for index, name in enumerate(start_classes)}
    indices = [index for index, name in enumerate(classes) if name in start_index_of]
    start_indices = [start_index_of[classes[index]] for index in indices]
    if classes == start_classes or not indices or start_weights.keys() != vertex.slots.keys():
        return start_weights

    layer = model.network.graph.layers[vertex]
    class_axis = -1 if isinstance(layer, Connected) and not layer.transpose else 0
    weights = {}
    for role, slot in vertex.slots.items():
        weights[role] = slot.value.numpy()
        by_class = np.moveaxis(weights[role], class_axis, 0)  # a view
        start_by_class = np.moveaxis(start_weights[role], class_axis, 0)
        has_row_per_class = len(by_class) == len(classes) and len(start_by_class) == len(start_classes)
        if not has_row_per_class or by_class.shape[1:] != start_by_class.shape[1:]:
            return start_weights
        by_class[indices] = start_by_class[start_indices]
    notices.note(f"{path}: {pluralize(len(indices), 'class')} of {len(classes):,} keep their weights in the last layer")
    return weights


def _shapes(weights: Mapping[str, Array]) -> dict[str, Shape]:
    return {role: array.shape for role, array in weights.items()}


def _format_shapes(shapes: Mapping[str, Shape]) -> str:
    """The shapes as text, such as "weight 4x3 and bias 3"."""
    return " and ".join(f"{role} {'x'.join(map(str, shape))}" for role, shape in shapes.items())
