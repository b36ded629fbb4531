"""Copies a `source` model's weights into a network, like `load_state_dict`, matching layers by name or else by order.

A *vertex* is a layer's node in the graph. Its *slots* hold its weights by role, such as "weight" and "bias".
"""

import re
from collections import defaultdict, deque
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array, Shape
from netapix.data.samples import Samples
from netapix.errors import WeightsError, format_list, pluralize
from netapix.features.task import Task
from netapix.model.model import Model
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layers.corrections import Correction, Neighbours
from netapix.nn.layers.linear import Connected
from netapix.nn.layers.table import Table


class _Mismatch(NamedTuple):
    layer: str
    problem: str


def warm_start(model: Model, source: Model, path: Path, partial: bool) -> None:
    """Load the weights of `source`, which was read from `path`. Unless `partial`, every layer must match."""
    graph = model.network.graph
    source_graph = source.network.graph
    matches, unused = _match_layers(graph, source_graph)
    heads = _classifier_heads(graph)
    source_heads = _classifier_heads(source_graph)
    mismatches = []
    loaded_count = 0
    for vertex, match in matches.items():
        weights = {role: slot.parameter.numpy() for role, slot in match.slots.items()} if match else {}
        expected_shapes = {role: slot.descriptor.shape for role, slot in vertex.slots.items()}
        file_shapes = _shapes(weights)
        are_both_heads = vertex in heads and match in source_heads
        # A head with another number of classes is a mismatch, unless `partial` allows it.
        if are_both_heads and (partial or expected_shapes == file_shapes):
            weights = _align_classes(weights, vertex, model, source, path)
        if expected_shapes == _shapes(weights):
            loaded_count += 1
            for role, slot in vertex.slots.items():
                slot.parameter.data = weights[role]
            continue
        absence = "no layer of that name" if _user_name(vertex) else "no more layers"
        problem = f"needs {_format_shapes(expected_shapes)}, but the file has {_format_shapes(file_shapes) or absence}"
        mismatches.append(_Mismatch(graph.title(vertex), problem))
    if unused:
        mismatches.append(_Mismatch(f"the file's {source_graph.title(unused[0])}", "has no place in the config"))

    if not mismatches:
        return
    if not (partial and loaded_count):
        layer, problem = mismatches[0]
        advice = "no layer fits" if partial else _mismatch_advice(graph, source_graph)
        raise WeightsError(f"{path}: these weights belong to another network: {layer} {problem}; {advice}")
    skipped_layers = [mismatch.layer for mismatch in mismatches]
    notices.warn(f"{path}: loaded the layers that fit, and left out {format_list(skipped_layers, 50)}")


def _mismatch_advice(graph: Graph, source: Graph) -> str:
    """What to do about weights that do not fit. `init` chooses a table's bins by its rows, so those often differ."""
    bins = [layer.bins for layer in graph.layers.values() if isinstance(layer, Table)]
    source_bins = [layer.bins for layer in source.layers.values() if isinstance(layer, Table)]
    if len(bins) == len(source_bins) == 1 and bins != source_bins:
        return f"use the config that they were trained with, or --set table.bins={source_bins[0]}"
    return "--partial loads the layers that fit"


def warn_of_what_is_lost(source_model: Model, task: Task, samples: Samples) -> None:
    """Warn of what the starting model has and the new one will not: neighbours, a threshold, or a class."""
    if any(isinstance(layer, Neighbours) for layer in source_model.network.graph.layers.values()):
        notices.warn(
            "the starting weights also go by their training rows, which a run from them cannot keep; "
            "training from the start usually gives a better model"
        )
    source = source_model.task
    rule = source.target.threshold_rule
    if rule and not task.target.threshold_rule:
        notices.warn(f"the starting weights have threshold={rule}, and the new model none; set it again to keep it")
    if not (source.classes and task.classes) or samples.labels is None:
        return
    present = {task.classes[label] for label in np.unique(samples.labels)}
    lost = [name for name in source.classes if name not in present]
    if 0 < len(lost) < len(source.classes):
        notices.warn(
            f"{samples.source}: there is no sample of {format_list(lost)}, which the starting weights know and the "
            "new model will not; to keep a class, train on its old samples too"
        )


def _user_name(vertex: Vertex) -> str | None:
    """The name that the user gave a layer. Saving makes up others, such as `layer3`, to wire the layers by."""
    return None if re.fullmatch(r"layer\d+_*", vertex.name or "") else vertex.name


def _named_layers(graph: Graph) -> dict[str, Vertex]:
    """The layers that have weights and a user's name, by their labels."""
    return {label: vertex for vertex, label in graph.labels().items() if vertex.slots and _user_name(vertex)}


def _match_layers(graph: Graph, source: Graph) -> tuple[dict[Vertex, Vertex | None], list[Vertex]]:
    """Each layer that has weights with its match in `source`, if any; and the layers of `source` that are left over.

    Layers with the same user's name match. Unnamed layers match in order, counting from the last pair that matched by
    name. If no name is shared, all layers match in order.
    """
    named = _named_layers(graph)
    source_named = _named_layers(source)
    by_name = {named[name]: source_named[name] for name in named.keys() & source_named.keys()}
    matched_by_name = set(by_name.values())

    def matches_by_order(vertex: Vertex) -> bool:
        return not (by_name and _user_name(vertex))

    # Queue each other layer of `source` under its anchor: the last layer before it that matched by name.
    # Corrections belong to the finished run alone, and the new one fits its own.
    source_layers = [
        vertex for vertex, layer in source.layers.items() if vertex.slots and not isinstance(layer, Correction)
    ]
    queues = defaultdict[Vertex | None, deque[Vertex]](deque)
    anchor = None
    for vertex in source_layers:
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
    return matches, [vertex for vertex in source_layers if vertex not in used]


def _classifier_heads(graph: Graph) -> tuple[Vertex, ...]:
    """The layers with a row of weights for each class: the last one or, in a k-fold ensemble, each member's."""
    head = graph.head()
    while isinstance(graph.layers.get(head), Correction) or (not head.slots and len(head.sources) == 1):
        head = head.sources[0]
    return (head,) if head.slots else head.sources  # an ensemble ends in the average of its members


def _align_classes(
    source_weights: dict[str, Array], vertex: Vertex, model: Model, source: Model, path: Path
) -> dict[str, Array]:
    """A head's weights for the model's classes: from `source` for the classes it has, and else as initialised.

    If the two heads cannot be aligned, `source_weights` are returned as they are.
    """
    classes = model.task.classes or ()
    source_classes = source.task.classes or ()
    source_index_of = {name: index for index, name in enumerate(source_classes)}
    indices = [index for index, name in enumerate(classes) if name in source_index_of]
    source_indices = [source_index_of[classes[index]] for index in indices]
    if classes == source_classes or not indices or source_weights.keys() != vertex.slots.keys():
        return source_weights

    layer = model.network.graph.layers[vertex]
    has_outputs_last = isinstance(layer, Connected) and not layer.transpose  # its weight is [input, output]
    class_axis = -1 if has_outputs_last else 0
    weights = {}
    for role, slot in vertex.slots.items():
        weights[role] = slot.parameter.numpy()
        by_class = np.moveaxis(weights[role], class_axis, 0)  # a view
        source_by_class = np.moveaxis(source_weights[role], class_axis, 0)
        has_row_per_class = len(by_class) == len(classes) and len(source_by_class) == len(source_classes)
        if not has_row_per_class or by_class.shape[1:] != source_by_class.shape[1:]:
            return source_weights
        by_class[indices] = source_by_class[source_indices]
    if vertex is _classifier_heads(model.network.graph)[0]:  # once for all folds
        kept = pluralize(len(indices), "class")
        notices.note(f"{path}: {kept} of {len(classes):,} keep their weights in the last layer")
    return weights


def _shapes(weights: Mapping[str, Array]) -> dict[str, Shape]:
    return {role: array.shape for role, array in weights.items()}


def _format_shapes(shapes: Mapping[str, Shape]) -> str:
    """The shapes as text, such as "weight 4x3 and bias 3"."""
    return " and ".join(f"{role} {'x'.join(map(str, shape))}" for role, shape in shapes.items())
