"""Makes a backbone of a network that came in a file: one of netapix's own, or a translated ONNX graph.

A *vertex* is one use of a layer, and a *slot* holds one weight. The *features* are the input of the classifier.
"""

import dataclasses

from netapix.errors import ShapeError, WeightsError
from netapix.features.scaling import Scaling
from netapix.features.tokens import TokenInput
from netapix.model.backbone import Backbone
from netapix.model.model import Model
from netapix.nn import Add, Attention, Average, AvgPool, BatchNorm, Connected, Convolutional, MaxPool, Normalize, Scale
from netapix.nn.graph import Graph, Vertex
from netapix.nn.weights import Slot
from netapix.pretrained import legacy
from netapix.spec import Spec

_FIRST_FOLD = "fold1."  # before the names of the first fold's layers


def from_model(model: Model, spec: Spec) -> Backbone:
    """A model's layers for inputs of `spec`, with any input scaling as a first layer."""
    # A table's scaling, and its schema of categories or tokens, belong to its own columns.
    if model.columns and not token_input_of(model) and (model.task.input.scaling or model.task.input.has_schema):
        raise WeightsError("it is a model of a table; give it as the starting weights, after DATA")
    return copy_layers(model.network.graph, spec, model.task.input.scaling)


def token_input_of(model: Model) -> TokenInput | None:
    """The model's input, if that is a text encoder's tokens and nothing else."""
    feature = model.task.input
    return feature if isinstance(feature, TokenInput) and len(model.task.inputs) == 1 else None


def copy_layers(graph: Graph, spec: Spec, scaling: Scaling | None) -> Backbone:
    """A network's layers, unfrozen and rebuilt for inputs of `spec`.

    It ends at the features if the classifier no longer fits them. Raises if any other weight would need a new shape.
    """
    backbone = Backbone(Graph(spec))
    copies = {graph.input: backbone.graph.input}
    if scaling:
        copies[graph.input] = backbone.add(None, Normalize(scaling.mean, scaling.std))

    features = find_features(graph)
    new_slots: dict[Slot, Slot] = {}
    for vertex, layer in graph.layers.items():
        sources = [copies[source] for source in vertex.sources]
        is_dense_classifier = vertex.sources[0] is features and isinstance(layer, Connected) and layer.along == "values"
        if is_dense_classifier and sources[0].size != features.size:
            backbone.aliases["features"] = sources[0]
            backbone.has_lost_classifier = True
            backbone.import_error = f"its classifier needs the input of {graph.input.spec} that it was trained on"
            return backbone
        shared_slots = {role: new_slots[slot] for role, slot in vertex.slots.items() if slot in new_slots}
        copies[vertex] = backbone.graph.add(
            dataclasses.replace(layer, frozen=False), sources, shared_slots, vertex.name
        )
        for role, slot in vertex.slots.items():
            new_slots[slot] = copies[vertex].slots[role]
            if new_slots[slot].descriptor.shape != slot.descriptor.shape:
                raise ShapeError(
                    f"its {graph.title(vertex)} needs the input of {graph.input.spec} that it was trained on"
                )
            backbone.values[new_slots[slot]] = slot.parameter.data
    backbone.graph.output = copies[graph.output]
    return backbone


def name_parts(backbone: Backbone, is_legacy: bool) -> None:
    """Add the aliases `features` and `logits`, and the blocks for `unfreeze`. With folds, a name is the first's."""
    graph = backbone.graph
    if is_legacy or not backbone.has_lost_classifier:
        backbone.aliases["logits"] = graph.output
    backbone.aliases.setdefault("features", legacy.find_features(graph) if is_legacy else find_features(graph))
    for vertex in graph.layers:
        if vertex.name and vertex.name.startswith(_FIRST_FOLD):
            backbone.aliases.setdefault(vertex.name.removeprefix(_FIRST_FOLD), vertex)
    backbone.block_starts = _find_block_starts(graph, backbone.aliases["features"])
    sequences = graph.variable_vertices()
    if sequences:  # a text encoder, whose blocks have two residual sums each
        backbone.aliases.setdefault("tokens", max(sequences, key=lambda vertex: vertex.index))
        backbone.block_starts = [vertex.index for vertex, layer in graph.layers.items() if isinstance(layer, Attention)]


def find_features(graph: Graph) -> Vertex:
    """The input of the final classifier or, if there is none, the graph's output.

    Folds each have their own features, which cannot be averaged as their logits are, so these are the first's.
    """
    # A softmax over a vector is certainly a classifier's, even if that is a convolution and a pool.
    classifies = graph.final_activation() == "softmax" and graph.output_spec().is_vector
    vertex = graph.head()
    while vertex is not graph.input and _only_adjusts(graph, vertex, classifies):
        vertex = vertex.sources[0]
    layer = graph.layers.get(vertex)
    is_classifier = isinstance(layer, Connected) or (classifies and isinstance(layer, Convolutional))
    return vertex.sources[0] if is_classifier and vertex.sources[0] is not graph.input else graph.output


def _only_adjusts(graph: Graph, vertex: Vertex, may_pool: bool) -> bool:
    """True for a layer that may follow a classifier: an activation, a temperature, a mirror or the mean of folds."""
    layer = graph.layers[vertex]
    if isinstance(layer, Average) or (may_pool and isinstance(layer, AvgPool | MaxPool)):
        return True
    keeps_size = len(vertex.sources) == 1 and vertex.size == vertex.sources[0].size
    return keeps_size and (not vertex.slots or isinstance(layer, Scale | BatchNorm | Normalize))


def _find_block_starts(graph: Graph, features: Vertex) -> list[int]:
    """The index of each block's first layer, for `unfreeze`.

    A block ends at each residual sum or, if there are none, starts at each dense or convolutional layer.
    """
    body = [vertex for vertex in graph.layers if vertex.index <= features.index]
    sums = [vertex for vertex in body if isinstance(graph.layers[vertex], Add)]
    if sums:
        return [1, *(vertex.index + 1 for vertex in sums[:-1])]  # vertex 0 is the input
    return [vertex.index for vertex in body if "weight" in vertex.slots]
