"""From a config to a graph, inferring the sizes that it leaves out; and from any graph back to sections."""

import dataclasses
import math
from typing import NamedTuple

from netapix.backends.types import Loss, Shape
from netapix.errors import ConfigError, ShapeError
from netapix.formats import npx
from netapix.formats.description import Description
from netapix.formats.npx import Problems, Section
from netapix.model.config import Config
from netapix.model.expansion import Expansion, Item
from netapix.nn.graph import Graph, Vertex, shape_text
from netapix.nn.layers import SECTIONS, Layer
from netapix.nn.layers.linear import Connected
from netapix.nn.layers.shaping import Reshape
from netapix.nn.weights import Slot


class Blueprint(NamedTuple):
    graph: Graph
    loss: Loss


def build(config: Config, data: Description | None = None) -> Blueprint:
    """`data` supplies the input's shape and the output's size where the config does not."""
    problems, data = Problems(config.source), data or Description()
    expansion = Expansion(config, problems)
    users: dict[Item, list[Item]] = {item: [] for item in (expansion.input, *expansion.layers)}
    for item in expansion.layers:
        for source in item.sources:
            users[source].append(item)
    line = config.sections[0].line
    try:
        shape, origin = _input_shape(config, expansion.input, data)
        graph = Graph(shape)
        placed = {expansion.input: graph.input}
        _check_stated(expansion.input, graph.input, origin, problems)
        targets = graph.input.size if config.settings.target == "input" else data.target_size
        for item in expansion.layers:
            assert item.entry and item.layer
            line, layer = item.entry.section.line, item.layer
            shared = _shared(item, layer, placed)
            if isinstance(layer, Connected) and layer.output is None:
                size = (
                    shared["weight"].weight.shape[not layer.transpose]
                    if shared
                    else _size_wanted(item, users, expansion.output, targets)
                )
                layer = dataclasses.replace(layer, output=size or None)
            try:
                placed[item] = graph.add(layer, [placed[source] for source in item.sources], shared, item.name)
            except ShapeError as error:
                raise ShapeError(f"[{layer.section}]: {error}") from None
            _check_stated(item, placed[item], item.title(), problems)
        graph.output, line = placed[expansion.output], config.loss_section.line
        blueprint = Blueprint(graph, config.loss.resolved(graph.final_activation()))
    except (ConfigError, ShapeError) as error:
        problems.add(line, str(error))
    problems.check()
    return blueprint


def _input_shape(config: Config, item: Item, data: Description) -> tuple[Shape, str]:
    """The shape, and where it comes from."""
    settings = config.settings
    if settings.width and settings.height:
        channels = settings.channels or (data.input_shape[2] if data.input_shape and len(data.input_shape) == 3 else 1)
        return (settings.height, settings.width, channels), "[config]"
    if item.stated and item.stated[0][0] != data.input_size:
        return (item.stated[0][0],), f"line {item.stated[0][1]}"
    if data.input_shape:
        return data.input_shape, "the data"
    raise ConfigError(
        "the size of the input is unknown; set width, height and channels in [config], or input= on the first layer"
    )


def _check_stated(item: Item, vertex: Vertex, origin: str, problems: Problems) -> None:
    for size, line, who in item.stated:
        if size != vertex.size:
            given = shape_text(vertex.shape) + f" = {vertex.size}" * (len(vertex.shape) > 1)
            problems.add(line, f"{who} has input={size}, but {origin} gives {given}; correct it or leave it out")


def _shared(item: Item, layer: Layer, placed: dict[Item, Vertex]) -> dict[str, Slot]:
    if item.lender is None:
        if isinstance(layer, Connected) and layer.transpose:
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
    if not slots and item.entry and item.entry.wiring.share:
        raise ConfigError(f"{item.lender.title()} has no weights to share")
    turned = isinstance(layer, Connected) and isinstance(lender, Connected) and layer.transpose != lender.transpose
    return {"weight": slots["weight"]} if turned else slots


def _size_wanted(item: Item, users: dict[Item, list[Item]], output: Item, targets: int) -> int:
    """What the next sections expect of a connected layer, seen through those that keep the size; or 0."""
    while not item.stated:
        if item is output:
            return targets
        following = [user for user in users[item] if user.layer and user.layer.keeps_size]
        if not following:
            return 0
        item = following[0]
        if isinstance(layer := item.layer, Reshape) and layer.height and layer.width and layer.channels:
            return math.prod((layer.height, layer.width, layer.channels))
    return item.stated[0][0]


def sections_of(graph: Graph, loss: Loss) -> list[Section]:
    """Sections that build this graph again, with every size spelled out and no blocks."""
    if not graph.layers:
        raise ConfigError("a network without layers cannot be saved")
    names, taken = {graph.input: "input"}, {"input"}

    def name_of(vertex: Vertex) -> str:
        if vertex not in names:
            name = vertex.name or f"layer{vertex.index}"
            while name in taken:
                name += "_"
            names[vertex] = name
            taken.add(name)
        return names[vertex]

    lenders: dict[tuple[Slot, ...], Vertex] = {}
    wiring: dict[Vertex, dict[str, object]] = {}
    for vertex, layer in graph.layers.items():
        if layer.section not in SECTIONS:
            raise ConfigError(
                f"a network that holds hand-written code ({layer.detail()}) cannot be saved; keep its flat_weights()"
            )
        slots = tuple(vertex.slots.values())
        lender = slots and (lenders.get(slots) or lenders.get(slots[:1]))
        lenders.setdefault(slots, vertex)
        lenders.setdefault(slots[:1], vertex)
        implied = [source.index for source in vertex.sources] == [vertex.index - 1]
        wiring[vertex] = {
            "from": None if implied else ",".join(map(name_of, vertex.sources)),
            "share": name_of(lender) if lender else None,
            "input": vertex.sources[0].size if vertex.index == 1 and len(graph.input.shape) == 1 else None,
        }
        if vertex.name:
            name_of(vertex)
    output = name_of(graph.output) if graph.output.index < len(graph.layers) else None
    shape = (
        dict(zip(("height", "width", "channels"), graph.input.shape, strict=True))
        if len(graph.input.shape) == 3
        else {}
    )
    return [
        npx.section("config", **shape),
        *(
            npx.section(layer.section, name=names.get(vertex), **wiring[vertex], **layer.as_text())
            for vertex, layer in graph.layers.items()
        ),
        npx.section("loss", activation=loss.kind, smoothing=loss.smoothing or None, **{"from": output}),
    ]
