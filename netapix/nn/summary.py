"""The table of a graph's layers, as `print(network)` and `netapix inspect` show it."""

from collections.abc import Mapping
from typing import NamedTuple

from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.weights import Slot

_HEADER = ("#", "layer", "output", "parameters", "operations", "")
_ALIGNMENTS = (">", "<", ">", ">", ">", "<")


class LayerSummary(NamedTuple):
    """One row of the table."""

    number: int
    layer: str
    output: str
    parameters: int  # a shared weight counts only for its first user
    flops: int  # the FLOPs of one sample's forward pass; a multiply-add counts as two
    notes: str


def summarize_layers(graph: Graph) -> list[LayerSummary]:
    """A summary of the input, and of each layer."""
    owners = graph.owner_by_slot()
    flops = graph.forward_flops()
    rows = [LayerSummary(0, "input", str(graph.input.spec), parameters=0, flops=0, notes="")]
    for vertex, layer in graph.layers.items():
        owned_slots = [slot for slot in vertex.slots.values() if owners[slot] is vertex]
        row = LayerSummary(
            number=vertex.index,
            layer=_describe_layer(layer),
            output=str(vertex.spec),
            parameters=sum(slot.size for slot in owned_slots if slot.descriptor.trained),
            flops=flops[vertex],
            notes="; ".join(_notes(graph, vertex, owners)),
        )
        rows.append(row)
    return rows


def format_summary(graph: Graph) -> str:
    """The table as aligned text, with a header and a row of totals."""
    rows = summarize_layers(graph)
    table = [_HEADER]
    for row in rows:
        counts = (_format_count(row.parameters), _format_count(row.flops))
        table.append((str(row.number), row.layer, row.output, *counts, row.notes))
    total_flops = sum(row.flops for row in rows)
    table.append(("", "total", "", f"{graph.parameter_count():,}", f"{total_flops:,}", ""))

    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    formats = [f"{alignment}{width}" for alignment, width in zip(_ALIGNMENTS, widths, strict=True)]
    lines = ["  ".join(map(format, cells, formats)) for cells in table]
    return "\n".join(line.rstrip() for line in lines)


def _describe_layer(layer: Layer) -> str:
    words = [layer.section]
    if layer.detail():
        words.append(layer.detail())
    if layer.activation != "linear":
        words.append(layer.activation)
    return " ".join(words)


def _notes(graph: Graph, vertex: Vertex, owners: Mapping[Slot, Vertex]) -> list[str]:
    """A layer's notes: its name, its sources unless it just follows the layer before, its sharing, and so on."""
    notes = [vertex.name] if vertex.name else []
    source_indices = [source.index for source in vertex.sources]
    if source_indices != [vertex.index - 1]:
        notes.append(f"from {', '.join(map(str, source_indices))}")
    other_owners = {owners[slot].index for slot in vertex.slots.values()} - {vertex.index}
    if other_owners:
        notes.append(f"shares {min(other_owners)}")
    if graph.layers[vertex].frozen:
        notes.append("frozen")
    if vertex is graph.output and vertex.index < len(graph.layers):
        notes.append("the output")
    return notes


def _format_count(count: int) -> str:
    return f"{count:,}" if count else ""
