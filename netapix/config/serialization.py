"""Serializes a graph into the sections of a config, which is how a saved model describes its network.

A *vertex* is one use of a layer in the graph. A *slot* holds one weight, which layers share by using the same slot.
Vertex 0 is the input, and the layers count from 1. A layer's slots go by *role*, such as "weight" or "bias".
"""

from typing import NamedTuple

from netapix.backends.types import Loss
from netapix.errors import ConfigError
from netapix.formats import npx
from netapix.formats.npx import Section
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import SECTIONS
from netapix.nn.weights import Slot

_SHAPE_KEYS = {"vector": (), "sequence": ("length", "channels"), "image": ("height", "width", "channels")}


class _Sharing(NamedTuple):
    key: str  # `share` or `tie`
    owner: Vertex


def graph_to_sections(graph: Graph, loss: Loss) -> list[Section]:
    """Sections that build this graph again, with every size spelled out and every `[use]` of a block expanded."""
    if not graph.layers:
        raise ConfigError("a network without layers cannot be saved")
    labels = graph.labels()
    needs_name = {vertex for vertex in graph.layers if vertex.name}

    def refer_to(vertex: Vertex) -> str:
        needs_name.add(vertex)
        return labels[vertex]

    earlier_users: dict[Slot, list[Vertex]] = {}
    wiring: dict[Vertex, dict[str, str | int]] = {}  # each layer's `from`, `share`, `tie` and `input`
    for vertex, layer in graph.layers.items():
        if layer.section not in SECTIONS:
            raise ConfigError(
                f"a network that holds hand-written code ({layer.detail()}) cannot be saved; keep its flat_weights()"
            )
        keys = wiring.setdefault(vertex, {})
        takes_previous_layer = [source.index for source in vertex.sources] == [vertex.index - 1]
        if not takes_previous_layer:
            keys["from"] = ",".join(map(refer_to, vertex.sources))
        sharing = _find_sharing(graph, vertex, earlier_users)
        if sharing:
            keys[sharing.key] = refer_to(sharing.owner)
        if vertex.index == 1 and graph.input.spec.is_vector:  # a vector's size goes here, and not in [config]
            keys["input"] = graph.input.size
        for slot in vertex.slots.values():
            earlier_users.setdefault(slot, []).append(vertex)
    ends_before_last_layer = graph.output.index < len(graph.layers)
    output_name = refer_to(graph.output) if ends_before_last_layer else None

    input_shape = dict(zip(_SHAPE_KEYS[graph.input.spec.kind], graph.input.shape, strict=False))
    sections = [npx.make_section("config", **input_shape)]
    for vertex, layer in graph.layers.items():
        name = labels[vertex] if vertex in needs_name else None
        sections.append(npx.make_section(layer.section, name=name, **wiring[vertex], **layer.as_text()))
    loss_keys = {
        "activation": loss.kind,
        "smoothing": loss.smoothing or None,
        "dice": loss.dice or None,
        "from": output_name,
    }
    return [*sections, npx.make_section("loss", **loss_keys)]


def _find_sharing(graph: Graph, vertex: Vertex, earlier_users: dict[Slot, list[Vertex]]) -> _Sharing | None:
    """How a config expresses this layer's weight sharing: `share` or `tie`, and the earlier layer to name.

    `share` takes each of the earlier layer's slots that this layer has a use for, and `tie` only the first, which is
    its main weight. Returns None if the layer shares no weights, and raises if neither key gives exactly those shared.
    """
    shared_slots = {role: slot for role, slot in vertex.slots.items() if slot in earlier_users}
    if not shared_slots:
        return None

    # The owner uses every shared slot, so it is among the users of any one of them.
    *_, last_shared_slot = shared_slots.values()
    candidates = earlier_users[last_shared_slot]
    transpose = getattr(graph.layers[vertex], "transpose", None)
    for owner in candidates:
        offered_slots = list(owner.slots.items())
        differs_in_transpose = getattr(graph.layers[owner], "transpose", None) != transpose
        if differs_in_transpose:  # a dense layer that transposes the owner's weight has a bias of its own
            offered_slots = offered_slots[:1]
        if {role: slot for role, slot in offered_slots if role in vertex.slots} == shared_slots:
            return _Sharing("share", owner)

    shares_only_main_weight = list(shared_slots) == list(vertex.slots)[:1]
    if shares_only_main_weight:
        return _Sharing("tie", candidates[0])
    raise ConfigError(
        f"{graph.title(vertex)} shares its weights in a way that no config can say, so it cannot be saved"
    )
