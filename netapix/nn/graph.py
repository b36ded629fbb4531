"""`Graph`: a network's structure, which is its layers, their wiring and their shapes.

Weights live in *slots*. A slot holds one parameter, and layers share weights by sharing slots. Its `descriptor` has
the parameter's shape, and says whether it is trained.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from netapix import limits
from netapix.backends.reference import Backend
from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.layer import Layer
from netapix.nn.layers.sequences import TokenEmbedding
from netapix.nn.layers.shaping import Slice
from netapix.nn.weights import Slot
from netapix.spec import Spec


@dataclass(eq=False, repr=False)
class Vertex:
    """One use of a layer in a graph. `spec` is the shape of its output for one sample."""

    index: int
    spec: Spec
    sources: tuple[Vertex, ...] = ()  # the vertices whose outputs are its inputs
    slots: dict[str, Slot] = field(default_factory=dict)  # by role, such as `weight` or `bias`
    name: str | None = None

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def size(self) -> int:
        return self.spec.size


class Graph:
    """A directed acyclic graph of layers, in topological order. Vertex 0 is the input, and has no layer."""

    def __init__(self, spec: Spec) -> None:
        # Assigned first, so that `deepcopy` visits the vertices in topological order and does not recurse deeply.
        self.layers: dict[Vertex, Layer] = {}
        _check_size(spec.shape, "the input")
        self.input = Vertex(0, spec, name="input")
        self.output = self.input

    def add(
        self, layer: Layer, sources: Sequence[Vertex], shared: Mapping[str, Slot] | None = None, name: str | None = None
    ) -> Vertex:
        """Append a layer, which becomes the output. Weights that `shared` lacks get new slots."""
        if len(self.layers) >= limits.LAYERS:
            raise ShapeError(f"a network may have at most {limits.LAYERS:,} layers")
        _check_arity(layer, len(sources))
        if layer.needs_mirrored_input and not self.input.spec.is_image:  # it also runs on the flipped input
            raise ShapeError("the network's input must be an image")
        spec = layer.output_spec(*(source.spec for source in sources))
        _check_size(spec.shape, "its output")

        slots = {}
        for role, weight in layer.weights(sources[0].spec).items():
            _check_size(weight.shape, f"its {role}")
            slot = shared[role] if shared and role in shared else Slot(weight)
            if slot.descriptor.shape != weight.shape:
                raise ShapeError(
                    f"it needs a {role} of shape {weight.shape}, but the shared one has shape {slot.descriptor.shape}"
                )
            slots[role] = slot

        vertex = Vertex(len(self.layers) + 1, spec, tuple(sources), slots, name)
        self.layers[vertex] = layer
        self.output = vertex
        return vertex

    def copy_up_to(self, last: Vertex) -> tuple[Graph, dict[Vertex, Vertex]]:
        """A graph of the layers up to `last`, which shares their weights, and each vertex's copy in it."""
        graph = Graph(self.input.spec)
        copies = {self.input: graph.input}
        for vertex, layer in itertools.islice(self.layers.items(), last.index):
            copies[vertex] = graph.add(layer, [copies[source] for source in vertex.sources], vertex.slots, vertex.name)
        return graph, copies

    # Structure

    def owner_by_slot(self) -> dict[Slot, Vertex]:
        """Every slot once, with the first vertex that uses it."""
        owners: dict[Slot, Vertex] = {}
        for vertex in self.layers:
            for slot in vertex.slots.values():
                owners.setdefault(slot, vertex)
        return owners

    def backend_of_weights(self) -> Backend | None:
        """The backend of the first weight that has values, or None if none has."""
        for vertex in self.layers:
            for slot in vertex.slots.values():
                if slot.tensor is not None:
                    return slot.tensor.backend
        return None

    def consumers(self) -> dict[Vertex, list[Vertex]]:
        """For each vertex, those that take its output as an input."""
        users: dict[Vertex, list[Vertex]] = {vertex: [] for vertex in (self.input, *self.layers)}
        for vertex in self.layers:
            for source in vertex.sources:
                users[source].append(vertex)
        return users

    def input_parts(self, sizes: Sequence[int]) -> list[Vertex] | None:
        """The vertex at which each of several inputs, of these `sizes`, can be fed separately; or None.

        Vertex 0 holds the inputs side by side, and a slice cuts out each. Feeding the slices lets each input keep
        its own dtype and length. That is impossible if any layer reads vertex 0 in another way.
        """
        if len(sizes) <= 1:
            return [self.input]
        slices: dict[tuple[int, int], Vertex] = {}  # by start and size
        for vertex in self.consumers()[self.input]:
            layer = self.layers[vertex]
            if not isinstance(layer, Slice) or layer.activation != "linear" or (layer.start, vertex.size) in slices:
                return None
            slices[layer.start, vertex.size] = vertex
        starts = itertools.accumulate(sizes, initial=0)
        spans = list(zip(starts, sizes, strict=False))
        if set(spans) != set(slices):
            return None
        return [slices[span] for span in spans]

    def variable_vertices(self) -> set[Vertex]:
        """A text encoder's sequences, whose length follows that of the tokens that are fed. See `nn/padding.py`."""
        variable = set[Vertex]()
        for vertex, layer in self.layers.items():
            keeps_positions = vertex.spec.is_sequence and vertex.shape[0] == vertex.sources[0].shape[0]
            takes_any_length = layer.any_length and layer.activation != "softmax"  # which would take in the padding
            follows_variable = takes_any_length and keeps_positions and variable.issuperset(vertex.sources)
            if follows_variable or isinstance(layer, TokenEmbedding):
                variable.add(vertex)
        return variable

    def head(self) -> Vertex:
        """The vertex that has the network's final activation: the output, less any layers that only pass values on."""
        vertex = self.output
        while (layer := self.layers.get(vertex)) and layer.is_passthrough and layer.activation == "linear":
            vertex = vertex.sources[0]
        return vertex

    def final_activation(self) -> str:
        layer = self.layers.get(self.head())
        return "linear" if layer is None else layer.activation

    def output_spec(self) -> Spec:
        """The spec of one sample's output. An image of one pixel counts as a vector."""
        spec = self.output.spec
        is_one_pixel = spec.is_image and spec.size == spec.channels
        return spec.flatten() if is_one_pixel else spec

    # Names

    def labels(self) -> dict[Vertex, str]:
        """A unique name for every vertex: the one that it was given, or else one made from its index."""
        labels = {}
        used_labels: set[str] = set()
        named_first = sorted([self.input, *self.layers], key=lambda vertex: vertex.name is None)
        for vertex in named_first:
            label = vertex.name or f"layer{vertex.index}"
            while label in used_labels:
                label += "_"
            labels[vertex] = label
            used_labels.add(label)
        return labels

    def named_slots(self) -> dict[str, Slot]:
        """Every slot once, under the name `layer.role` of its first use, like the keys of a `state_dict`."""
        labels = self.labels()
        names: dict[Slot, str] = {}
        for vertex in self.layers:
            for role, slot in vertex.slots.items():
                names.setdefault(slot, f"{labels[vertex]}.{role}")
        return {name: slot for slot, name in names.items()}

    def title(self, vertex: Vertex) -> str:
        """How messages refer to a vertex."""
        if vertex.index == 0:
            return "the input"
        return f"layer {vertex.index} [{self.layers[vertex].section}]"

    # Costs

    def parameter_count(self) -> int:
        return sum(slot.size for slot in self.owner_by_slot() if slot.descriptor.trained)

    def specs(self, length: int | None = None) -> dict[Vertex, Spec]:
        """The spec of every vertex, for texts of `length` tokens if that is given."""
        specs = {vertex: vertex.spec for vertex in (self.input, *self.layers)}
        if length:
            specs |= {vertex: Spec.of(length, vertex.spec.channels) for vertex in self.variable_vertices()}
        return specs

    def forward_flops(self, length: int | None = None) -> dict[Vertex, int]:
        """The FLOPs of one sample's forward pass through each vertex. A multiply-add counts as two."""
        specs = self.specs(length)
        return {vertex: layer.flops(specs[vertex.sources[0]], specs[vertex]) for vertex, layer in self.layers.items()}

    def training_flops(self, length: int | None = None) -> dict[Vertex, int]:
        """The FLOPs of one sample's forward and backward pass through each vertex.

        The gradient of a layer's weights, and that of its input, each cost a forward pass where they are needed.
        """
        flops = self.forward_flops(length)
        requiring_grad: set[Vertex] = set()
        for vertex, layer in self.layers.items():
            needs_weight_grad = not layer.frozen and any(slot.descriptor.trained for slot in vertex.slots.values())
            needs_input_grad = any(source in requiring_grad for source in vertex.sources)
            flops[vertex] *= 1 + needs_weight_grad + needs_input_grad
            if needs_weight_grad or needs_input_grad:
                requiring_grad.add(vertex)
        return flops

    def activation_counts(self, length: int | None = None) -> list[int]:
        """About how many values one sample's forward pass holds at the input, and at each layer."""
        specs = self.specs(length)
        sizes = [self.input.size]
        for vertex, layer in self.layers.items():
            sizes.append(layer.activation_count(specs[vertex.sources[0]], specs[vertex]))
        return sizes


def _check_arity(layer: Layer, input_count: int) -> None:
    min_inputs, max_inputs = layer.arity
    if not min_inputs <= input_count <= max_inputs:
        descriptions: dict[float, str] = {1: "one input", 2: "two inputs"}
        raise ShapeError(f"it takes {descriptions.get(max_inputs, 'two or more inputs')}, not {input_count}")


def _check_size(shape: Shape, name: str) -> None:
    size = math.prod(shape)
    if size > limits.TENSOR_VALUES:
        raise ShapeError(f"{name} would hold {size:,} values, and the limit is {limits.TENSOR_VALUES:,}")
