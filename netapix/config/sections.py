"""From any graph back to the sections of a config."""

from netapix.backends.types import Loss
from netapix.errors import ConfigError
from netapix.formats import npx
from netapix.formats.npx import Section
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import SECTIONS
from netapix.nn.weights import Slot


def sections_of(graph: Graph, loss: Loss) -> list[Section]:
    """Sections that build this graph again, with every size spelled out and no blocks."""
    if not graph.layers:
        raise ConfigError("a network without layers cannot be saved")
    labels = graph.labels()
    named = {vertex for vertex in graph.layers if vertex.name}

    def mention(vertex: Vertex) -> str:
        named.add(vertex)
        return labels[vertex]

    users: dict[Slot, list[Vertex]] = {}  # so far
    links: dict[Vertex, dict[str, object]] = {}
    for vertex, layer in graph.layers.items():
        if layer.section not in SECTIONS:
            raise ConfigError(
                f"a network that holds hand-written code ({layer.detail()}) cannot be saved; keep its flat_weights()"
            )
        links[vertex] = {}
        if [source.index for source in vertex.sources] != [vertex.index - 1]:
            links[vertex]["from"] = ",".join(map(mention, vertex.sources))
        if sharing := _sharing(graph, vertex, users):
            links[vertex][sharing[0]] = mention(sharing[1])
        if vertex.index == 1 and graph.input.spec.is_vector:
            links[vertex]["input"] = graph.input.size
        for slot in vertex.slots.values():
            users.setdefault(slot, []).append(vertex)
    output = mention(graph.output) if graph.output.index < len(graph.layers) else None
    axes = {"vector": (), "sequence": ("length", "channels"), "image": ("height", "width", "channels")}[
        graph.input.spec.kind
    ]
    return [
        npx.section("config", **dict(zip(axes, graph.input.shape, strict=False))),
        *(
            npx.section(
                layer.section, name=labels[vertex] if vertex in named else None, **links[vertex], **layer.as_text()
            )
            for vertex, layer in graph.layers.items()
        ),
        npx.section(
            "loss", activation=loss.kind, smoothing=loss.smoothing or None, dice=loss.dice or None, **{"from": output}
        ),
    ]


def _sharing(graph: Graph, vertex: Vertex, users: dict[Slot, list[Vertex]]) -> tuple[str, Vertex] | None:
    """The key and the earlier layer that give a layer exactly the slots which it has in common with earlier ones."""
    common = {role: slot for role, slot in vertex.slots.items() if slot in users}
    if not common:
        return None
    candidates = users[list(common.values())[-1]]
    for lender in candidates:
        turned = getattr(graph.layers[lender], "transpose", None) != getattr(graph.layers[vertex], "transpose", None)
        lent = list(lender.slots.items())[: 1 if turned else None]
        if {role: slot for role, slot in lent if role in vertex.slots} == common:
            return "share", lender
    if list(common) == list(vertex.slots)[:1]:
        return "tie", candidates[0]
    raise ConfigError(
        f"{graph.title(vertex)} shares its weights in a way that no config can say, so it cannot be saved"
    )
