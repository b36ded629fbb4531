"""The parts of an input that comes from a table: which layers take which, and the sizes that the data gives them."""

import dataclasses
import itertools

from netapix.errors import ConfigError, suggestion
from netapix.features.series import Series
from netapix.features.table import category_sizes, columns_of, texts_of
from netapix.formats.description import Description
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.sequences import Bag, Embedding
from netapix.nn.layers.shaping import Slice
from netapix.nn.layers.table import Table
from netapix.nn.placement import reshaped
from netapix.spec import Spec


class Parts:
    """A table has the parts `table` and `text`, and a series `window` and `calendar`. Each is cut out on first use."""

    def __init__(self, graph: Graph, data: Description) -> None:
        self._graph, self._placed = graph, dict[str, Vertex]()
        columns = columns_of(data) or ()
        self._categories, self._texts = category_sizes(columns) or None, texts_of(columns)
        specs: dict[str, Spec] = {}
        if data.series:
            window = Series.of(data.series, data.input_size).window_spec
            specs = {"window": window, "calendar": Spec.of(data.input_size - window.size)}
        elif columns:
            text = sum(column.width for column in self._texts)
            specs = {"table": Spec.of(data.input_size - text), "text": Spec.of(text)}
        starts = itertools.accumulate((spec.size for spec in specs.values()), initial=0)
        self._parts = {
            name: (start, spec) for (name, spec), start in zip(specs.items(), starts, strict=False) if spec.size
        }

    def named(self, name: str) -> Vertex:
        if name not in self._parts:
            raise ConfigError(f"from=input.{name}: the data has no such part; {suggestion(name, self._parts)}")
        if name not in self._placed:
            (start, spec), whole = self._parts[name], self._graph.input
            cut = whole if spec.size == whole.size else self._graph.add(Slice(start, spec.size), [whole])
            self._placed[name] = reshaped(self._graph, cut, spec)
        return self._placed[name]

    def input_for(self, layer: Layer) -> Vertex:
        """What `input` stands for. A layer that cannot take gaps and categories gets them through a `[table]`."""
        if layer.reads in self._parts:
            return self.named(layer.reads)
        if not self._parts.keys() & {"table", "text"}:
            return self._graph.input
        if "table" not in self._parts:
            raise ConfigError(
                f"[{layer.section}] cannot take a text; put [bag] before it, or [embedding] with text_length="
            )
        if "spread" not in self._placed:
            self._placed["spread"] = self._graph.add(Table(categories=self._categories), [self.named("table")])
        return self._placed["spread"]

    def sized(self, layer: Layer, source: Vertex) -> Layer:
        if isinstance(layer, Table) and source is self._placed.get("table"):
            return dataclasses.replace(layer, categories=self._categories)
        if not (isinstance(layer, Bag | Embedding) and source is self._placed.get("text")):
            return layer
        if isinstance(layer, Embedding) != self._texts[0].ordered:
            raise ConfigError(
                "[embedding] takes words in order, which text_length=N in [config] asks for; "
                "[bag] takes a text without it"
            )
        layer = dataclasses.replace(layer, tokens=self._texts[-1].stop)
        return dataclasses.replace(layer, masking=True) if isinstance(layer, Embedding) else layer

    def check_all_used(self) -> None:
        """Columns that no layer reads would be dropped without a word."""
        for name, remedy in (("text", "a [bag]"), ("table", "a [table]")):
            if name in self._parts and name not in self._placed:
                raise ConfigError(
                    f"no layer takes the {name} part of the data; add {remedy} with from=input, "
                    "or list those columns under ignore="
                )
