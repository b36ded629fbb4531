"""Builds a config into a graph, inferring the sizes that it leaves out.

A *node* is a layer of the expanded config, and becomes a *vertex* of the graph. A *slot* holds one weight tensor.
A node's `declared_sizes` are the `input=` keys of the sections that take it.

A *task* describes the data's inputs and target. A *part* is a slice of the graph's one input, such as the text or the
table, which a config names as in `from=input.text`.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from netapix.backends.reference import Backend
from netapix.backends.types import Array, Loss, Shape
from netapix.config.expansion import ConfigNode, Expansion
from netapix.config.parsing import Config
from netapix.config.pretrained import Pretrained
from netapix.config.settings import Settings
from netapix.errors import ConfigError, ShapeError
from netapix.features.task import NO_TASK, Task
from netapix.features.text import TextInput
from netapix.features.tokens import TokenInput
from netapix.formats.npx import Problems
from netapix.model.backbone import BackboneLoader
from netapix.model.folds import build_ensemble
from netapix.model.input_parts import InputParts
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.linear import Connected
from netapix.nn.layers.shaping import Reshape
from netapix.nn.network import Network
from netapix.nn.weights import Slot
from netapix.spec import Spec


class Blueprint(NamedTuple):
    """A built graph with its loss, before its weights are allocated."""

    graph: Graph
    loss: Loss
    initial_weights: Mapping[Slot, Array] = MappingProxyType({})  # for the slots that do not start at random
    fold_outputs: Sequence[Vertex] = ()  # with folds, the output of each copy
    backbone_output: Vertex | None = None  # of the first `[pretrained]`; if folds each train their own, the first's

    def with_folds(self, folds: int) -> "Blueprint":
        """An ensemble with a copy of the network for each fold. A copy starts from its original's weights, if any."""
        if folds == 1:
            return self
        graph, members, originals, first_copies = build_ensemble(self.graph, folds)
        values = dict(self.initial_weights)
        for copy, original in originals.items():
            if original in values:
                values[copy] = values[original]
            elif original.tensor is not None:
                values[copy] = original.parameter.numpy()
        backbone_output = self.backbone_output and first_copies.get(self.backbone_output)
        return Blueprint(graph, self.loss, values, members, backbone_output)

    def network(self, seed: int | None, init: str, device: str | Backend | None) -> Network:
        """A network of this graph, with its weights initialised."""
        return Network.from_graph(self.graph, seed, init, device, self.initial_weights)


def build(config: Config, task: Task = NO_TASK, backbones: BackboneLoader | None = None) -> Blueprint:
    """Build a config's graph and loss. Input and output sizes that the config omits come from `task`."""
    problems = Problems(config.source)
    builder = _GraphBuilder(config, task, backbones, problems)
    try:
        blueprint = builder.build()
    except (ConfigError, ShapeError) as error:
        problems.add(builder.line, str(error))
    problems.raise_if_errors()
    return blueprint


class _GraphBuilder:
    """Adds the nodes of an expanded config to a graph, one at a time."""

    _graph: Graph
    _parts: InputParts
    _target_size: int

    def __init__(self, config: Config, task: Task, load_backbone: BackboneLoader | None, problems: Problems) -> None:
        self._config = config
        self._task = task
        self._load_backbone = load_backbone
        self._problems = problems
        self._expansion = Expansion(config, problems)
        self._vertices: dict[ConfigNode, Vertex] = {}
        self._initial_values: dict[Slot, Array] = {}
        self._consumers: dict[ConfigNode, list[ConfigNode]] = defaultdict(list)
        for node in self._expansion.layers:
            for source in node.sources:
                self._consumers[source].append(node)
        self.line = config.sections[0].line  # of the section that is being built, to which any error belongs

    def build(self) -> Blueprint:
        """Add the input and every layer, and check that no part of the data goes unused."""
        config = self._config
        self._add_input()
        if config.settings.target == "input":
            self._target_size = self._graph.input.size
        else:
            self._target_size = self._task.target.output_size(config.loss.activation)

        for node in self._expansion.layers:
            if node not in self._vertices:  # a backbone's inner layers were added with their [pretrained]
                self._add_node(node)
        self._graph.output = self._vertices[self._expansion.output]

        self.line = config.sections[0].line
        self._parts.check_all_used()
        self.line = config.loss_section.line
        loss = config.loss.resolved(self._graph.final_activation())
        backbones = (self._vertices[node] for node in self._expansion.layers if isinstance(node.layer, Pretrained))
        return Blueprint(self._graph, loss, self._initial_values, backbone_output=next(backbones, None))

    def _add_input(self) -> None:
        """Start the graph, with its input and the parts of that which the config names."""
        expansion = self._expansion
        shape, origin = _input_shape(self._config.settings, expansion.input, self._task)
        self._graph = Graph(Spec.of(*shape))
        self._vertices[expansion.input] = self._graph.input
        self._check_declared_sizes(expansion.input, origin)

        self._parts = InputParts(self._graph, self._task, {type(node.layer) for node in expansion.layers})
        for name, reference in expansion.input_parts.items():
            self.line = reference.line
            self._vertices[reference.node] = self._parts.vertex(name)

    def _add_node(self, node: ConfigNode) -> None:
        assert node.entry and node.layer
        self.line = node.entry.section.line
        if isinstance(node.layer, Pretrained):
            self._vertices[node] = self._add_pretrained(node, node.layer)
        else:
            self._vertices[node] = self._add_layer(node, node.layer, self._sources_of(node, node.layer))
        self._check_declared_sizes(node, node.title())

    def _sources_of(self, node: ConfigNode, layer: Layer) -> list[Vertex]:
        return [
            self._parts.input_for(layer) if source is self._expansion.input else self._vertices[source]
            for source in node.sources
        ]

    def _tokens_for(self, node: ConfigNode, section: Pretrained) -> Vertex | None:
        """The vertex of the data's tokens, if they are for this section's model."""
        feature = self._task.inputs.get(TokenInput.kind)
        if not (isinstance(feature, TokenInput) and feature.encoder == section.model):
            return None
        parts = self._expansion.input_parts
        text_nodes = [parts[name].node for name in (TextInput.kind, TokenInput.kind) if name in parts]
        if node.sources[0] not in (self._expansion.input, *text_nodes):
            raise ConfigError(f"{section.model} reads the texts themselves; give it from=input")
        return self._parts.vertex(TokenInput.kind)

    def _add_pretrained(self, node: ConfigNode, section: Pretrained) -> Vertex:
        """Copy a backbone's layers into the graph, and return its output.

        Its *taps*, the inner layers whose outputs the config also uses, get their vertices here too.
        """
        if self._load_backbone is None:
            raise ConfigError("[pretrained] cannot be used here")
        tokens = self._tokens_for(node, section)
        source = tokens or self._sources_of(node, section)[0]
        backbone = self._load_backbone(section.model, source.spec, self._config.source)
        if backbone.graph.variable_vertices() and not tokens:
            raise ConfigError(f"{section.model} reads texts, and the data has none; list their columns under texts=")
        prefix = f"{node.name or 'pretrained'}."
        output, taps = backbone.splice(section, prefix, node.taps, self._graph, source, self._initial_values)
        self._vertices |= {node.taps[name]: vertex for name, vertex in taps.items()}
        return output

    def _add_layer(self, node: ConfigNode, layer: Layer, sources: list[Vertex]) -> Vertex:
        """Add a layer, with the sizes that follow from the data and from the layers around it."""
        shared_slots = self._shared_slots(node, layer)
        layer = self._parts.configure(layer, sources[0])
        if isinstance(layer, Connected) and layer.output is None:
            size = self._infer_dense_outputs(node, layer, sources[0].spec, shared_slots)
            layer = dataclasses.replace(layer, output=size or None)
        try:
            return self._graph.add(layer, sources, shared_slots, node.name)
        except ShapeError as error:
            raise ShapeError(f"[{layer.section}]: {error}") from None

    def _infer_dense_outputs(
        self, node: ConfigNode, layer: Connected, input_spec: Spec, shared_slots: Mapping[str, Slot]
    ) -> int:
        """The `output` of a dense layer that omits it, from shared weights or from later layers. 0 if unknown."""
        if shared_slots:
            in_features, out_features = shared_slots["weight"].descriptor.shape
            return in_features if layer.transpose else out_features
        size = self._infer_output_size(node)
        if layer.along == "channels":  # it is applied at each position, and `output` counts one position's values
            position_count = input_spec.size // input_spec.channels
            return size // position_count
        return size

    def _shared_slots(self, node: ConfigNode, layer: Layer) -> dict[str, Slot]:
        """The slots that a layer takes from an earlier one, by role: all with `share=`, or the weight with `tie=`.

        A transposed layer also keeps a bias of its own.
        """
        owner = node.weight_owner
        if owner is None:
            if isinstance(layer, Connected) and layer.transpose and layer.output is None:
                raise ConfigError("transpose=1 needs share=, to name the layer whose weights it turns")
            return {}
        if type(owner.layer) is not type(layer):
            raise ConfigError(f"[{layer.section}] cannot share the weights of {owner.title()}")
        if owner not in self._vertices:
            raise ConfigError(
                f"share= must name an earlier layer, and {owner.title()} is not; put share= on the later of the two"
            )

        slots = self._vertices[owner].slots
        names_its_owner = node.entry and (node.entry.common.share or node.is_tied)  # else it is in a shared [use]
        if not slots and names_its_owner:
            raise ConfigError(f"{owner.title()} has no weights to share")
        is_transposed = (
            isinstance(layer, Connected)
            and isinstance(owner.layer, Connected)
            and layer.transpose != owner.layer.transpose
        )
        if is_transposed or node.is_tied:  # share only the first slot, the weight matrix, and not the bias
            return dict(list(slots.items())[:1])
        return slots

    def _infer_output_size(self, node: ConfigNode) -> int:
        """The size that later sections expect of a node, looking through those that keep the size. 0 if unknown."""
        while not node.declared_sizes:
            if node is self._expansion.output:
                return self._target_size
            followers = [user for user in self._consumers[node] if user.layer and user.layer.keeps_size]
            if not followers:
                return 0
            node = followers[0]
            if isinstance(node.layer, Reshape) and all(node.layer.sides):  # a side that is left out is None
                return math.prod(filter(None, node.layer.sides))
        return node.declared_sizes[0].size

    def _check_declared_sizes(self, node: ConfigNode, origin: str) -> None:
        """Report each `input=` that differs from the size of the node that feeds it, which `origin` names."""
        vertex = self._vertices[node]
        for size, line, section_title in node.declared_sizes:
            if size != vertex.size:
                actual = vertex.size if vertex.spec.is_vector else f"{vertex.spec} = {vertex.size}"
                self._problems.add(
                    line, f"{section_title} has input={size}, but {origin} gives {actual}; correct it or leave it out"
                )


def _input_shape(settings: Settings, input_node: ConfigNode, task: Task) -> tuple[Shape, str]:
    """The shape of the network's input, and where it comes from, for messages."""
    data_spec = task.input_spec
    if len(task.inputs) > 1:  # width and height in [config] then describe only the image
        return data_spec.shape, "the data"
    if settings.width and settings.height:
        default_channels = data_spec.channels if data_spec.is_image else 1
        return (settings.height, settings.width, settings.channels or default_channels), "[config]"
    if settings.length:
        default_channels = max(1, data_spec.size // settings.length)
        return (settings.length, settings.channels or default_channels), "[config]"
    if input_node.declared_sizes:
        declared = input_node.declared_sizes[0]
        if declared.size != data_spec.size:  # if they agree, the data's shape says more than a flat size
            return (declared.size,), f"line {declared.line}"
    if data_spec.size:
        return data_spec.shape, "the data"
    raise ConfigError(
        "the size of the input is unknown; set width, height and channels in [config], or input= on the first layer"
    )
