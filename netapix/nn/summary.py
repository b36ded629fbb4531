"""A graph as a table for people to read."""

from typing import NamedTuple

from netapix.nn.graph import Graph


class Row(NamedTuple):
    """A line of the layer table. Operations are those of one sample's forward pass; a multiply-add counts two."""

    number: int
    layer: str
    output: str
    parameters: int
    operations: int
    notes: str


def rows_of(graph: Graph) -> list[Row]:
    owners = graph.owners()
    rows = [Row(0, "input", str(graph.input.spec), 0, 0, "")]
    for vertex, layer in graph.layers.items():
        notes = [vertex.name] if vertex.name else []
        if (sources := [source.index for source in vertex.sources]) != [vertex.index - 1]:
            notes.append(f"from {', '.join(map(str, sources))}")
        if lenders := {owners[slot].index for slot in vertex.slots.values()} - {vertex.index}:
            notes.append(f"shares {min(lenders)}")
        if layer.frozen:
            notes.append("frozen")
        if vertex is graph.output and vertex.index < len(graph.layers):
            notes.append("the output")
        own = sum(slot.size for slot in vertex.slots.values() if owners[slot] is vertex and slot.weight.trained)
        words = filter(None, [layer.section, layer.detail(), "" if layer.activation == "linear" else layer.activation])
        rows.append(
            Row(vertex.index, " ".join(words), str(vertex.spec), own, graph.operations(vertex), "; ".join(notes))
        )
    return rows


def table_of(graph: Graph) -> str:
    rows = rows_of(graph)
    cells = [("#", "layer", "output", "parameters", "operations", "")]
    cells += [
        (str(row.number), row.layer, row.output, _count(row.parameters), _count(row.operations), row.notes)
        for row in rows
    ]
    cells.append(("", "total", "", f"{graph.parameter_count():,}", f"{sum(row.operations for row in rows):,}", ""))
    widths = [max(len(line[column]) for line in cells) for column in range(6)]
    lines = (
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, "><>>><", widths, strict=True))
        for line in cells
    )
    return "\n".join(line.rstrip() for line in lines)


def _count(number: int) -> str:
    return f"{number:,}" if number else ""
