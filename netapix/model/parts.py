"""Which layers take which of a task's inputs, and the sizes that the data gives them."""

from collections.abc import Collection
from typing import NamedTuple

from netapix.errors import ConfigError, suggestion
from netapix.features.base import Input
from netapix.features.task import Task
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.shaping import Slice
from netapix.nn.placement import reshaped
from netapix.spec import Spec


class _Part(NamedTuple):
    feature: Input
    start: int  # in the graph's input
    spec: Spec


class InputParts:
    """What `from=input.NAME` can name: `table`, `text`, `image`, or a series' `window` and `calendar`.

    Each is cut out of the graph's input on first use.
    """

    def __init__(self, graph: Graph, task: Task, layer_types: Collection[type]) -> None:
        """`layer_types` are those that the config has."""
        if len(task.inputs) == 1 and not task.input.has_schema:
            task = task.with_inputs(task.input.replace(spec=graph.input.spec))
        self._graph = graph
        self._task = task
        self._layer_types = layer_types
        self._vertices: dict[str, Vertex] = {}
        self._adapted: Vertex | None = None
        self._parts: dict[str, _Part] = {}
        start = 0
        for feature in task.inputs.values():
            for name, spec in feature.parts().items():
                if spec.size:
                    self._parts[name] = _Part(feature, start, spec)
                start += spec.size

    def named(self, name: str) -> Vertex:
        if name not in self._parts:
            raise ConfigError(f"from=input.{name}: the data has no such part; {suggestion(name, self._parts)}")
        if name not in self._vertices:
            _, start, spec = self._parts[name]
            vertex = self._graph.input
            if spec.size != vertex.size:
                vertex = self._graph.add(Slice(start, spec.size), [vertex])
            self._vertices[name] = reshaped(self._graph, vertex, spec)
        return self._vertices[name]

    def input_for(self, layer: Layer) -> Vertex:
        """What plain `input` stands for: the part that the layer is made for, else the image, else the first input."""
        if layer.reads in self._parts:
            return self.named(layer.reads)
        feature = self._task.inputs[self._task.image_name] if self._task.image_name else self._task.input
        adapter = feature.adapter(layer)
        if adapter is None:
            return self._graph.input if len(self._task.inputs) == 1 else self.named(feature.kind)
        if type(adapter) in self._layer_types:
            raise ConfigError(f"[{adapter.section}] must be the only layer that takes the input")
        self._adapted = self._adapted or self._graph.add(adapter, [self.named(feature.kind)])
        return self._adapted

    def configure(self, layer: Layer, source: Vertex) -> Layer:
        """The layer with the sizes that the data gives it, if its `source` is one of the parts."""
        for name, vertex in self._vertices.items():
            if vertex is source:
                return self._parts[name].feature.configure(layer)
        return layer

    def check_all_used(self) -> None:
        """Columns that no layer reads would be dropped without a word."""
        for name, feature in self._task.inputs.items():
            if len(self._task.inputs) > 1 and name not in self._vertices:
                raise ConfigError(
                    f"no layer takes the {name} part of the data; add {feature.layer_hint} with from=input, "
                    "or list those columns under ignore="
                )
