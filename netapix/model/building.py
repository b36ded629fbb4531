"""From a config to a graph, inferring the sizes that it leaves out."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from netapix.backends.reference import Backend
from netapix.backends.types import Array, Loss, Shape
from netapix.config.expansion import Expansion, Item
from netapix.config.parsing import Config
from netapix.config.pretrained import Pretrained
from netapix.errors import ConfigError, ShapeError
from netapix.features.task import NO_TASK, Task
from netapix.formats.npx import Problems
from netapix.model.backbone import Backbones
from netapix.model.folds import folded
from netapix.model.parts import InputParts
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.linear import Connected
from netapix.nn.layers.shaping import Reshape
from netapix.nn.network import Network
from netapix.nn.weights import Slot
from netapix.spec import Spec


class Blueprint(NamedTuple):
    graph: Graph
    loss: Loss
    values: Mapping[Slot, Array] = MappingProxyType({})  # for the slots that do not start at random
    members: Sequence[Vertex] = ()  # with folds, the output of each copy

    def with_folds(self, folds: int) -> "Blueprint":
        if folds == 1:
            return self
        graph, members, originals = folded(self.graph, folds)
        values = dict(self.values)
        for copy, original in originals.items():
            if original in values or original.tensor is not None:
                values[copy] = values[original] if original in values else original.value.numpy()
        return Blueprint(graph, self.loss, values, members)

    def network(self, seed: int | None, init: str, device: str | Backend | None) -> Network:
        return Network.initialised(self.graph, seed, init, device, self.values)


def build(config: Config, task: Task = NO_TASK, backbones: Backbones | None = None) -> Blueprint:
    """The data's `task` supplies the input's shape and the output's size where the config does not."""
    problems = Problems(config.source)
    expansion = Expansion(config, problems)
    users: dict[Item, list[Item]] = {
        item: [] for item in (expansion.input, *(part for part, _ in expansion.parts.values()), *expansion.layers)
    }
    for item in expansion.layers:
        for source in item.sources:
            users[source].append(item)
    line = config.sections[0].line
    try:
        shape, origin = _input_shape(config, expansion.input, task)
        graph = Graph(Spec.of(*shape))
        placed = {expansion.input: graph.input}
        values = dict[Slot, Array]()
        _check_stated(expansion.input, graph.input, origin, problems)
        parts = InputParts(graph, task, {type(item.layer) for item in expansion.layers})
        for name, (part, line) in expansion.parts.items():  # noqa: B007 (the line is for any error)
            placed[part] = parts.named(name)
        targets = (
            graph.input.size if config.settings.target == "input" else task.target.output_size(config.loss.activation)
        )
        for item in expansion.layers:
            assert item.entry and item.layer
            line = item.entry.section.line
            layer = item.layer
            if item in placed:  # it lies within a [pretrained]
                continue
            fed = [parts.input_for(layer) if source is expansion.input else placed[source] for source in item.sources]
            if isinstance(layer, Pretrained):
                if backbones is None:
                    raise ConfigError("[pretrained] cannot be used here")
                backbone = backbones(layer.model, fed[0].spec, config.source)
                placed[item], taps = backbone.splice(
                    layer, f"{item.name or 'pretrained'}.", item.inner, graph, fed[0], values
                )
                placed |= {item.inner[name]: vertex for name, vertex in taps.items()}
                _check_stated(item, placed[item], item.title(), problems)
                continue
            shared = _shared(item, layer, placed)
            layer = parts.configure(layer, fed[0])
            if isinstance(layer, Connected) and layer.output is None:
                if shared:
                    size = shared["weight"].weight.shape[0 if layer.transpose else 1]
                else:
                    size = _size_wanted(item, users, expansion.output, targets)
                    x = fed[0].spec
                    size = size * x.channels // x.size if layer.along == "channels" else size
                layer = dataclasses.replace(layer, output=size or None)
            try:
                placed[item] = graph.add(layer, fed, shared, item.name)
            except ShapeError as error:
                raise ShapeError(f"[{layer.section}]: {error}") from None
            _check_stated(item, placed[item], item.title(), problems)
        graph.output = placed[expansion.output]
        line = config.sections[0].line
        parts.check_all_used()
        line = config.loss_section.line
        blueprint = Blueprint(graph, config.loss.resolved(graph.final_activation()), values)
    except (ConfigError, ShapeError) as error:
        problems.add(line, str(error))
    problems.check()
    return blueprint


def _input_shape(config: Config, item: Item, task: Task) -> tuple[Shape, str]:
    """The shape, and where it comes from."""
    settings = config.settings
    found = task.input_spec
    if len(task.inputs) > 1:  # then width and height are those of its image
        return found.shape, "the data"
    if settings.width and settings.height:
        channels = settings.channels or (found.channels if found.is_image else 1)
        return (settings.height, settings.width, channels), "[config]"
    if settings.length:
        return (settings.length, settings.channels or max(1, found.size // settings.length)), "[config]"
    if item.stated and item.stated[0][0] != found.size:
        return (item.stated[0][0],), f"line {item.stated[0][1]}"
    if found.size:
        return found.shape, "the data"
    raise ConfigError(
        "the size of the input is unknown; set width, height and channels in [config], or input= on the first layer"
    )


def _check_stated(item: Item, vertex: Vertex, origin: str, problems: Problems) -> None:
    for size, line, who in item.stated:
        if size != vertex.size:
            given = vertex.size if vertex.spec.is_vector else f"{vertex.spec} = {vertex.size}"
            problems.add(line, f"{who} has input={size}, but {origin} gives {given}; correct it or leave it out")


def _shared(item: Item, layer: Layer, placed: dict[Item, Vertex]) -> dict[str, Slot]:
    if item.lender is None:
        if isinstance(layer, Connected) and layer.transpose and layer.output is None:
            raise ConfigError("transpose=1 needs share=, to name the layer whose weights it turns")
        return {}
    lender = item.lender.layer
    if type(lender) is not type(layer):
        raise ConfigError(f"[{layer.section}] cannot share the weights of {item.lender.title()}")
    if item.lender not in placed:
        raise ConfigError(
            f"share= must name an earlier layer, and {item.lender.title()} is not; put share= on the later of the two"
        )
    slots = placed[item.lender].slots
    if not slots and item.entry and (item.entry.common.share or item.tied):
        raise ConfigError(f"{item.lender.title()} has no weights to share")
    turned = isinstance(layer, Connected) and isinstance(lender, Connected) and layer.transpose != lender.transpose
    return dict(list(slots.items())[:1]) if turned or item.tied else slots


def _size_wanted(item: Item, users: dict[Item, list[Item]], output: Item, targets: int) -> int:
    """What the next sections expect of a connected layer, seen through those that keep the size; or 0."""
    while not item.stated:
        if item is output:
            return targets
        following = [user for user in users[item] if user.layer and user.layer.keeps_size]
        if not following:
            return 0
        item = following[0]
        if isinstance(layer := item.layer, Reshape) and all(layer.sides):
            return math.prod(filter(None, layer.sides))
    return item.stated[0][0]
