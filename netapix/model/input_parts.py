"""Routes each of a model's inputs to the layers that take it, as a slice of the graph's one input.

A *task* describes the inputs, each as a *feature*. The graph's input holds them side by side. A *part* is a named slice
of it: most features are one part, named after their `kind`. A *vertex* is the graph's input or one use of a layer, and
a `Spec` is one sample's shape.
"""

from collections.abc import Collection
from typing import NamedTuple

from netapix.errors import ConfigError, suggestion
from netapix.features.base import InputFeature
from netapix.features.task import Task
from netapix.features.text import TextInput
from netapix.features.tokens import TokenInput
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.shaping import Slice
from netapix.nn.placement import add_reshape
from netapix.spec import Spec


class _Part(NamedTuple):
    feature: InputFeature
    start: int  # its offset in the graph's input
    spec: Spec


class InputParts:
    """The parts that `from=input.NAME` can name: `table`, `text`, `tokens`, `image`, `window` and `calendar`.

    Each is sliced out of the graph's input on first use.
    """

    def __init__(self, graph: Graph, task: Task, layer_types: Collection[type]) -> None:
        """`layer_types` are the classes of all the config's layers."""
        # A lone input takes its shape from the graph, unless it has a schema, such as a vocabulary.
        if len(task.inputs) == 1 and not task.input.has_schema:
            task = task.with_inputs(task.input.replace(spec=graph.input.spec))
        self._graph = graph
        self._task = task
        self._layer_types = layer_types
        self._vertices: dict[str, Vertex] = {}
        self._adapter_vertex: Vertex | None = None
        self._parts: dict[str, _Part] = {}
        start = 0
        for feature in task.inputs.values():
            for name, spec in feature.parts().items():
                if spec.size:
                    self._parts[name] = _Part(feature, start, spec)
                start += spec.size

    def vertex(self, name: str) -> Vertex:
        """The vertex of a part, which is added to the graph if it is new."""
        if name == TextInput.kind and name not in self._parts and TokenInput.kind in self._parts:
            name = TokenInput.kind  # since only an encoder reads the texts
        if name not in self._parts:
            raise ConfigError(f"from=input.{name}: the data has no such part; {suggestion(name, self._parts)}")
        if name not in self._vertices:
            _, start, spec = self._parts[name]
            vertex = self._graph.input
            if spec.size != vertex.size:
                vertex = self._graph.add(Slice(start, spec.size), [vertex])
            self._vertices[name] = add_reshape(self._graph, vertex, spec)
        return self._vertices[name]

    def input_for(self, layer: Layer) -> Vertex:
        """The vertex that plain `input` stands for, as a source of this layer.

        It is the part that `layer.reads` names, else the image, else the first input. If the layer cannot take that
        input directly, an adapter layer such as `[table]` is inserted, which all such layers share. That is an error
        if the config has a layer of the adapter's type already.
        """
        if layer.reads in self._parts:
            return self.vertex(layer.reads)
        feature = self._task.inputs[self._task.image_name] if self._task.image_name else self._task.input
        adapter = feature.adapter(layer)
        if adapter is None:
            return self._graph.input if len(self._task.inputs) == 1 else self.vertex(feature.kind)
        if type(adapter) in self._layer_types:
            raise ConfigError(f"[{adapter.section}] must be the only layer that takes the input")
        if self._adapter_vertex is None:
            self._adapter_vertex = self._graph.add(adapter, [self.vertex(feature.kind)])
        return self._adapter_vertex

    def configure(self, layer: Layer, source: Vertex) -> Layer:
        """The layer with the sizes that the data gives it, if its `source` is one of the parts."""
        for name, vertex in self._vertices.items():
            if vertex is source:
                return self._parts[name].feature.configure(layer)
        return layer

    def check_all_used(self) -> None:
        """Raise if no layer takes one of several inputs, whose columns would be silently dropped."""
        for name, feature in self._task.inputs.items():
            if len(self._task.inputs) > 1 and name not in self._vertices:
                raise ConfigError(
                    f"no layer takes the {name} part of the data; add {feature.layer_hint} with from=input, "
                    "or list those columns under ignore="
                )
