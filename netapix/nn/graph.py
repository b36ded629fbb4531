"""A network's structure: layers wired together, with their shapes and their slots, but no values yet."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from netapix import limits
from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.weights import Slot

if TYPE_CHECKING:
    from netapix.nn.layers.base import Layer


def shape_text(shape: Shape) -> str:
    """As people write it: a count, or width x height x channels."""
    return str(shape[0]) if len(shape) == 1 else f"{shape[1]}x{shape[0]}x{shape[2]}"


@dataclass(eq=False, repr=False)
class Vertex:
    """One use of a layer. `shape` is that of one sample's output: (values,) or (rows, columns, channels)."""

    index: int
    shape: Shape
    sources: tuple[Vertex, ...] = ()
    slots: dict[str, Slot] = field(default_factory=dict)
    name: str | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Row(NamedTuple):
    """A line of the layer table. Operations are those of one sample's forward pass; a multiply-add counts two."""

    number: int
    layer: str
    output: str
    parameters: int
    operations: int
    notes: str


class Graph:
    """Vertices in an order in which they can be computed. Vertex 0 is the input."""

    def __init__(self, input_shape: Shape) -> None:
        self.input = self.output = Vertex(0, _within_limit(input_shape, "the input"), name="input")
        self.layers: dict[Vertex, Layer] = {}

    def add(
        self, layer: Layer, sources: Sequence[Vertex], shared: Mapping[str, Slot] | None = None, name: str | None = None
    ) -> Vertex:
        """Append a layer, which becomes the output. Weights that `shared` lacks get new slots."""
        if len(self.layers) >= limits.LAYERS:
            raise ShapeError(f"a network may have at most {limits.LAYERS:,} layers")
        least, most = layer.arity
        if not least <= len(sources) <= most:
            wanted = "one input" if most == 1 else "two inputs" if most == 2 else "two or more inputs"
            raise ShapeError(f"it takes {wanted}, not {len(sources)}")
        shape = _within_limit(layer.output_shape(*(source.shape for source in sources)), "its output")
        slots = {}
        for role, weight in layer.weights(sources[0].shape).items():
            slots[role] = (shared or {}).get(role) or Slot(weight)
            if (found := slots[role].weight.shape) != _within_limit(weight.shape, f"its {role}"):
                raise ShapeError(f"it needs a {role} of shape {weight.shape}, but the shared one has shape {found}")
        self.output = Vertex(len(self.layers) + 1, shape, tuple(sources), slots, name)
        self.layers[self.output] = layer
        return self.output

    def owners(self) -> dict[Slot, Vertex]:
        """Every slot once, with the first vertex that uses it."""
        owners: dict[Slot, Vertex] = {}
        for vertex in self.layers:
            for slot in vertex.slots.values():
                owners.setdefault(slot, vertex)
        return owners

    def users(self) -> dict[Vertex, list[Vertex]]:
        users: dict[Vertex, list[Vertex]] = {vertex: [] for vertex in (self.input, *self.layers)}
        for vertex in self.layers:
            for source in vertex.sources:
                users[source].append(vertex)
        return users

    def head(self) -> Vertex:
        """The vertex whose activation is the network's: the output, seen through layers that only pass values on."""
        vertex = self.output
        while (layer := self.layers.get(vertex)) and layer.passes_on and layer.activation == "linear":
            vertex = vertex.sources[0]
        return vertex

    def final_activation(self) -> str:
        layer = self.layers.get(self.head())
        return layer.activation if layer else "linear"

    def parameter_count(self) -> int:
        return sum(slot.size for slot in self.owners() if slot.weight.trained)

    def training_operations(self) -> dict[Vertex, int]:
        """For one sample. Each of a layer's two gradients, where it is needed, costs as much as its forward pass."""
        operations, learning = {}, set[Vertex]()
        for vertex, layer in self.layers.items():
            trained = not layer.frozen and any(slot.weight.trained for slot in vertex.slots.values())
            gradients = trained + any(source in learning for source in vertex.sources)
            operations[vertex] = layer.operations(vertex.sources[0].shape, vertex.shape) * (1 + gradients)
            if gradients:
                learning.add(vertex)
        return operations

    def title(self, vertex: Vertex) -> str:
        return f"layer {vertex.index} [{self.layers[vertex].section}]" if vertex.index else "the input"

    def rows(self) -> list[Row]:
        owners = self.owners()
        rows = [Row(0, "input", shape_text(self.input.shape), 0, 0, "")]
        for vertex, layer in self.layers.items():
            sources, lenders = (
                [source.index for source in vertex.sources],
                {owners[slot] for slot in vertex.slots.values()} - {vertex},
            )
            notes = [
                vertex.name,
                sources != [vertex.index - 1] and f"from {', '.join(map(str, sources))}",
                lenders and f"shares {min(lender.index for lender in lenders)}",
                layer.frozen and "frozen",
                vertex is self.output and vertex.index < len(self.layers) and "the output",
            ]
            own = sum(slot.size for slot in vertex.slots.values() if owners[slot] is vertex and slot.weight.trained)
            words = layer.section, layer.detail(), layer.activation != "linear" and layer.activation
            operations = layer.operations(vertex.sources[0].shape, vertex.shape)
            rows.append(
                Row(vertex.index, _joined(" ", words), shape_text(vertex.shape), own, operations, _joined("; ", notes))
            )
        return rows

    def table(self) -> str:
        rows = self.rows()
        cells = [("#", "layer", "output", "parameters", "operations", "")]
        cells += [
            (str(row.number), row.layer, row.output, _count(row.parameters), _count(row.operations), row.notes)
            for row in rows
        ]
        cells.append(("", "total", "", f"{self.parameter_count():,}", f"{sum(row.operations for row in rows):,}", ""))
        widths = [max(len(line[column]) for line in cells) for column in range(6)]
        lines = (
            "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(line, "><>>><", widths, strict=True))
            for line in cells
        )
        return "\n".join(line.rstrip() for line in lines)


def _within_limit(shape: Shape, what: str) -> Shape:
    if math.prod(shape) > limits.TENSOR_VALUES:
        raise ShapeError(f"{what} would hold {math.prod(shape):,} values, and the limit is {limits.TENSOR_VALUES:,}")
    return shape


def _joined(separator: str, parts: Sequence[object]) -> str:
    return separator.join(str(part) for part in parts if part)


def _count(number: int) -> str:
    return f"{number:,}" if number else ""
