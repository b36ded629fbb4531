"""A network's structure: layers wired together, with their shapes and their slots, but no values yet."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from netapix import limits
from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.layer import Layer
from netapix.nn.layers.shaping import Slice
from netapix.nn.weights import Slot
from netapix.spec import Spec


@dataclass(eq=False, repr=False)
class Vertex:
    """One use of a layer. `spec` is that of one sample's output."""

    index: int
    spec: Spec
    sources: tuple[Vertex, ...] = ()
    slots: dict[str, Slot] = field(default_factory=dict)
    name: str | None = None

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def size(self) -> int:
        return self.spec.size


class Graph:
    """Vertices in an order in which they can be computed. Vertex 0 is the input."""

    def __init__(self, spec: Spec) -> None:
        # `layers` comes first, so that a copy meets each vertex after its sources and needs no deep recursion.
        self.layers: dict[Vertex, Layer] = {}
        _within_limit(spec.shape, "the input")
        self.input = self.output = Vertex(0, spec, name="input")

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
        if layer.mirrors and not self.input.spec.is_image:
            raise ShapeError("the network's input must be an image")
        spec = layer.output_spec(*(source.spec for source in sources))
        _within_limit(spec.shape, "its output")
        slots = {}
        for role, weight in layer.weights(sources[0].spec).items():
            slots[role] = (shared or {}).get(role) or Slot(weight)
            if (found := slots[role].weight.shape) != _within_limit(weight.shape, f"its {role}"):
                raise ShapeError(f"it needs a {role} of shape {weight.shape}, but the shared one has shape {found}")
        self.output = Vertex(len(self.layers) + 1, spec, tuple(sources), slots, name)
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

    def input_parts(self, sizes: Sequence[int]) -> list[Vertex] | None:
        """The vertex at which each of several inputs can be fed by itself, in its own type and length.

        Vertex 0 holds them side by side, and a slice cuts out each. None if any layer reads it in another way.
        """
        if len(sizes) <= 1:
            return [self.input]
        slices = {}
        for vertex in self.users()[self.input]:
            layer = self.layers[vertex]
            if not isinstance(layer, Slice) or layer.activation != "linear" or (layer.start, vertex.size) in slices:
                return None
            slices[layer.start, vertex.size] = vertex
        spans = list(zip(itertools.accumulate(sizes, initial=0), sizes, strict=False))
        return [slices[span] for span in spans] if set(spans) == set(slices) else None

    def labels(self) -> dict[Vertex, str]:
        """A name of its own for every vertex: the one that it was given, or else one from its number."""
        labels = {}
        taken = set[str]()
        for vertex in sorted([self.input, *self.layers], key=lambda vertex: vertex.name is None):
            label = vertex.name or f"layer{vertex.index}"
            while label in taken:
                label += "_"
            labels[vertex] = label
            taken.add(label)
        return labels

    def named_slots(self) -> dict[str, Slot]:
        """Every slot once, as `layer.role` of its first use."""
        labels = self.labels()
        names = dict[Slot, str]()
        for vertex in self.layers:
            for role, slot in vertex.slots.items():
                names.setdefault(slot, f"{labels[vertex]}.{role}")
        return {name: slot for slot, name in names.items()}

    def operations(self, vertex: Vertex) -> int:
        """Of one sample's forward pass. A multiply-add counts two."""
        return self.layers[vertex].operations(vertex.sources[0].spec, vertex.spec)

    def working_values(self) -> list[int]:
        """What one sample holds at the input and at each layer."""
        layers = self.layers.items()
        return [
            self.input.size,
            *(layer.working_values(vertex.sources[0].spec, vertex.spec) for vertex, layer in layers),
        ]

    def head(self) -> Vertex:
        """The vertex whose activation is the network's: the output, seen through layers that only pass values on."""
        vertex = self.output
        while (layer := self.layers.get(vertex)) and layer.passes_on and layer.activation == "linear":
            vertex = vertex.sources[0]
        return vertex

    def output_spec(self) -> Spec:
        """An image of one pixel counts as a vector."""
        spec = self.output.spec
        return spec.flattened() if spec.is_image and spec.size == spec.channels else spec

    def final_activation(self) -> str:
        layer = self.layers.get(self.head())
        return layer.activation if layer else "linear"

    def parameter_count(self) -> int:
        return sum(slot.size for slot in self.owners() if slot.weight.trained)

    def training_operations(self) -> dict[Vertex, int]:
        """For one sample. Each of a layer's two gradients, where it is needed, costs as much as its forward pass."""
        operations = {}
        learning = set[Vertex]()
        for vertex, layer in self.layers.items():
            trained = not layer.frozen and any(slot.weight.trained for slot in vertex.slots.values())
            gradients = trained + any(source in learning for source in vertex.sources)
            operations[vertex] = self.operations(vertex) * (1 + gradients)
            if gradients:
                learning.add(vertex)
        return operations

    def title(self, vertex: Vertex) -> str:
        return f"layer {vertex.index} [{self.layers[vertex].section}]" if vertex.index else "the input"


def _within_limit(shape: Shape, what: str) -> Shape:
    if math.prod(shape) > limits.TENSOR_VALUES:
        raise ShapeError(f"{what} would hold {math.prod(shape):,} values, and the limit is {limits.TENSOR_VALUES:,}")
    return shape
