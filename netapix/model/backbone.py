"""`[pretrained]`: a published network, spliced into a graph as ordinary layers."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np

from netapix.backends.types import Array
from netapix.config.pretrained import Pretrained
from netapix.errors import ConfigError, WeightsError, suggestion
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.shaping import Identity
from netapix.nn.weights import Slot
from netapix.spec import Spec


@dataclass
class Backbone:
    """A network with its weights beside it, as an architecture or an importer builds it up."""

    graph: Graph
    values: dict[Slot, Array] = field(default_factory=dict)
    aliases: dict[str, Vertex] = field(default_factory=dict)  # names for the user, besides the vertices' own
    blocks: list[int] = field(default_factory=list)  # the number of each one's first layer
    classes: tuple[str, ...] | None = None

    def add(self, name: str | None, layer: Layer, *sources: Vertex, **weights: Array | None) -> Vertex:
        """By default it follows the layer that was added last."""
        vertex = self.graph.add(layer, sources or [self.graph.output], name=name)
        for role, array in weights.items():
            if array is not None:
                if array.shape != (needed := vertex.slots[role].weight.shape):
                    raise WeightsError(
                        f"its {name or layer.section} has a {role} of shape {array.shape}, where {needed} is needed"
                    )
                self.values[vertex.slots[role]] = np.asarray(array, np.float32)
        return vertex

    def begin_block(self) -> None:
        self.blocks.append(len(self.graph.layers) + 1)

    def find(self, name: str) -> Vertex:
        names = {vertex.name: vertex for vertex in self.graph.layers if vertex.name} | self.aliases
        if name not in names:
            raise ConfigError(
                f"the pretrained model has no layer '{name}'; {suggestion(name, [*self.aliases, *names])}"
            )
        return names[name]

    def splice(
        self,
        keys: Pretrained,
        prefix: str,
        taps: Collection[str],
        graph: Graph,
        source: Vertex,
        values: dict[Slot, Array],
    ) -> tuple[Vertex, Mapping[str, Vertex]]:
        """Add what the end and the `taps` need to a graph, and their weights to `values`. Returns their vertices."""
        end = self.find(keys.end)
        tapped = {name: self.find(name) for name in taps}
        needed = {end, *tapped.values()}
        for vertex in reversed(self.graph.layers):
            if vertex in needed:
                needed.update(vertex.sources)
        last = max(vertex.index for vertex in needed)
        blocks = [start for start in self.blocks if start <= last]
        first_trained = blocks[-keys.unfreeze] if 0 < keys.unfreeze <= len(blocks) else 0
        placed = {self.graph.input: source}
        for vertex, own in self.graph.layers.items():
            if vertex in needed:
                frozen = vertex.index < first_trained if keys.unfreeze else keys.frozen
                if vertex.slots:
                    own = dataclasses.replace(own, frozen=frozen or own.frozen, eta_factor=keys.eta_factor)
                name = vertex.name and prefix + vertex.name
                placed[vertex] = graph.add(own, [placed[source] for source in vertex.sources], vertex.slots, name)
                values |= {slot: self.values[slot] for slot in vertex.slots.values() if slot in self.values}
        result = placed[end] if keys.activation == "linear" else graph.add(Identity(keys.activation), [placed[end]])
        return result, {name: placed[vertex] for name, vertex in tapped.items()}


# From a [pretrained]'s `model`, its input, and the config's own path.
Backbones: TypeAlias = Callable[[str, Spec, str], Backbone]
