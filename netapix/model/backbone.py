"""`Backbone`: a pretrained network, which `[pretrained]` splices into a graph as ordinary layers.

A *vertex* is one use of a layer in a graph. It has a *slot* for each weight, by *role*, such as "weight" or "bias".
"""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

import numpy as np

from netapix import notices
from netapix.autograd.operands import SOFTMAXES
from netapix.backends.types import Array
from netapix.config.pretrained import Pretrained
from netapix.errors import ConfigError, WeightsError, suggestion
from netapix.features.task import NO_TASK, Task
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.shaping import Identity
from netapix.nn.weights import Slot
from netapix.spec import Spec


class ImageSize(NamedTuple):
    """The size of an input image, whose channels are left to the model."""

    height: int
    width: int

    def to_spec(self, channels: int) -> Spec:
        return Spec.of(self.height, self.width, channels)


@dataclass
class Backbone:
    """A pretrained network's graph and weights. An architecture or an importer builds it layer by layer."""

    graph: Graph
    values: dict[Slot, Array] = field(default_factory=dict)
    aliases: dict[str, Vertex] = field(default_factory=dict)  # names for the user, besides the vertices' own
    block_starts: list[int] = field(default_factory=list)  # the index of each block's first layer, for `unfreeze`
    has_lost_classifier: bool = False  # True if that did not fit another size of input
    warning: str | None = None  # for `[pretrained]`: how its features differ from the published model's
    # The rest is for `netapix import`, which takes the whole model, where `[pretrained]` takes only layers.
    task: Task = NO_TASK  # its preprocessing and its classes, without shapes
    import_error: str | None = None  # why these layers would not answer as the published model does

    def add(self, name: str | None, layer: Layer, *sources: Vertex, **weights: Array | None) -> Vertex:
        """Add a layer with its weights, by role. Without `sources`, it follows the layer that was added last."""
        vertex = self.graph.add(layer, sources or [self.graph.output], name=name)
        for role, array in weights.items():
            if array is None:
                continue
            slot = vertex.slots[role]
            if array.shape != slot.descriptor.shape:
                raise WeightsError(
                    f"its {name or layer.section} has a {role} of shape {array.shape}, "
                    f"where {slot.descriptor.shape} is needed"
                )
            self.values[slot] = np.asarray(array, np.float32)
        return vertex

    def begin_block(self) -> None:
        self.block_starts.append(len(self.graph.layers) + 1)  # vertex 0 is the input

    def find(self, name: str) -> Vertex:
        """The vertex with this name or alias."""
        names = {vertex.name: vertex for vertex in self.graph.layers if vertex.name} | self.aliases
        if name not in names:
            raise ConfigError(
                f"the pretrained model has no layer '{name}'; {suggestion(name, [*self.aliases, *names])}"
            )
        return names[name]

    def splice(
        self,
        section: Pretrained,
        prefix: str,
        taps: Collection[str],
        graph: Graph,
        source: Vertex,
        values: dict[Slot, Array],
    ) -> tuple[Vertex, Mapping[str, Vertex]]:
        """Copy layers into `graph`, after `source`, with `prefix` before their names. Their weights go to `values`.

        `taps` name inner layers whose outputs are also needed. Only the layers that the taps and the section's `end`
        depend on are copied. Returns the new vertex of the end, and the new vertex of each tap.
        """
        end = self.find(section.end)
        gives_probabilities = end is self.graph.output and self.graph.final_activation() in SOFTMAXES
        if section.end == "features" and gives_probabilities:
            notices.warn(
                f"{section.model}: it ends in no single classifier, so its probabilities serve as its features; "
                "name an earlier layer with end="
            )
        if self.warning:
            notices.warn(f"{section.model}: {self.warning}")
        tapped = {name: self.find(name) for name in taps}
        needed = {end, *tapped.values()}
        for vertex in reversed(self.graph.layers):
            if vertex in needed:
                needed.update(vertex.sources)

        first_trained = self._first_trained_index(section, last_index=max(vertex.index for vertex in needed))
        copies = {self.graph.input: source}
        for vertex, layer in self.graph.layers.items():
            if vertex not in needed:
                continue
            if vertex.slots:
                is_frozen = layer.frozen or vertex.index < first_trained
                layer = dataclasses.replace(layer, frozen=is_frozen, eta_factor=section.eta_factor)
            name = prefix + vertex.name if vertex.name else None
            sources = [copies[parent] for parent in vertex.sources]
            copies[vertex] = graph.add(layer, sources, vertex.slots, name)
            values |= {slot: self.values[slot] for slot in vertex.slots.values() if slot in self.values}

        output = copies[end]
        if section.activation != "linear":
            output = graph.add(Identity(section.activation), [output])
        return output, {name: copies[vertex] for name, vertex in tapped.items()}

    def _first_trained_index(self, section: Pretrained, last_index: int) -> int:
        """The index of the first vertex that trains, of those up to `last_index`. All before it are frozen."""
        if not section.unfreeze:
            return last_index + 1 if section.frozen else 0
        # `unfreeze=n` trains the last n blocks, or everything if there are fewer.
        block_starts = [start for start in self.block_starts if start <= last_index]
        return block_starts[-section.unfreeze] if section.unfreeze <= len(block_starts) else 0


# Opens a backbone, given a [pretrained]'s `model`, the spec of its input, and the config's path.
BackboneLoader: TypeAlias = Callable[[str, Spec, str], Backbone]
