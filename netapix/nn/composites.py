"""What the operators build. Each is only wiring: the layers that a config would use, placed in a graph."""

from __future__ import annotations

import math
from collections.abc import Sequence

from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.graph import Graph, Vertex, shape_text
from netapix.nn.layers.base import Layer
from netapix.nn.layers.joins import Add, Concat, Multiply, Outer
from netapix.nn.layers.shaping import Reshape, Slice
from netapix.nn.template import Template, sample_shape

_JOINTS = {"|": Concat(along="values"), "&": Concat(), "+": Add(), "*": Multiply(), "@": Outer()}


class Input(Template):
    """States the shape at this point: `Input(784)`, or `Input(rows, columns, channels)`. It passes values on."""

    def __init__(self, *shape: int | Sequence[int]) -> None:
        self._shape = sample_shape(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)  # type: ignore[arg-type]

    @property
    def input_shape(self) -> Shape:
        return self._shape

    def _place(self, graph: Graph, source: Vertex) -> Vertex:
        if source.shape == self._shape:
            return source
        if source.size != math.prod(self._shape):
            raise ShapeError(
                f"{graph.title(source)} gives {shape_text(source.shape)}, where {shape_text(self._shape)} is needed"
            )
        return graph.add(Reshape(*self._shape) if len(self._shape) == 3 else Reshape(), [source])

    def __repr__(self) -> str:
        return f"Input({', '.join(map(str, self._shape))})"


class _Composite(Template):
    def __init__(self, sign: str, parts: Sequence[Template], joint: Layer | None = None) -> None:
        self.sign, self.parts, self.joint = sign, tuple(parts), joint

    def __repr__(self) -> str:
        if self.sign.isalpha():
            return f"{self.sign}({', '.join(map(repr, filter(None, (self.joint, *self.parts))))})"
        return f" {self.sign} ".join(
            f"({part!r})" if isinstance(part, _Composite) and not part.sign.isalpha() else repr(part)
            for part in self.parts
        )

    def _join(self, graph: Graph, results: list[Vertex]) -> Vertex:
        if self.sign == "mtensor":
            return graph.add(Concat(along="values"), [graph.add(Outer(), results), *results])
        return graph.add(self.joint or _JOINTS[self.sign], results)


class _Chain(_Composite):
    """Each part feeds the next."""

    @property
    def input_shape(self) -> Shape | None:
        return self.parts[0].input_shape

    def _place(self, graph: Graph, source: Vertex) -> Vertex:
        for part in self.parts:
            source = part._place(graph, source)
        return source


class _Fork(_Composite):
    """Every part gets the whole input."""

    @property
    def input_shape(self) -> Shape | None:
        return next((shape for part in self.parts if (shape := part.input_shape)), None)

    def _place(self, graph: Graph, source: Vertex) -> Vertex:
        return self._join(graph, [part._place(graph, source) for part in self.parts])


class _Split(_Composite):
    """Each part gets its own stretch of the input. One of them may leave its size open, and takes the rest."""

    def _sizes(self) -> list[int]:
        return [math.prod(part.input_shape or (0,)) for part in self.parts]

    @property
    def input_shape(self) -> Shape | None:
        sizes = self._sizes()
        return (sum(sizes),) if all(sizes) else None

    def _place(self, graph: Graph, source: Vertex) -> Vertex:
        sizes = self._sizes()
        if sizes.count(0) > 1:
            raise ShapeError(
                f"`{self.sign}` splits its input by its operands' sizes: start them with nn.Input(size) >> ..."
            )
        sizes = [size or max(1, source.size - sum(sizes)) for size in sizes]
        if sum(sizes) != source.size:
            raise ShapeError(
                f"`{self.sign}` needs {' + '.join(map(str, sizes))} values, "
                f"but {graph.title(source)} gives {source.size}"
            )
        results, start = [], 0
        for part, size in zip(self.parts, sizes, strict=True):
            results.append(part._place(graph, graph.add(Slice(start, size), [source])))
            start += size
        return self._join(graph, results)


def composed(sign: str, left: Template, right: Template) -> Template:
    kind = _Chain if sign == ">>" else _Fork if sign in "&*" else _Split
    # A run of one associative operator is kept flat, so that a long one needs no deep recursion.
    operands = (
        side.parts if isinstance(side, kind) and side.sign == sign != "@" else (side,) for side in (left, right)
    )
    return kind(sign, [part for side in operands for part in side])


def mtensor(f: Template, g: Template) -> Template:
    """[f(x) ⊗ g(y), f(x), g(y)]"""
    return _Split("mtensor", [f, g])


def join(layer: Layer, *branches: Template) -> Template:
    """layer(f(x), g(x), ...), for a layer with several inputs, such as `Reconstruct` or `Add("relu")`."""
    return _Fork("join", branches, layer)


class Residual(_Composite):
    """activation(x + f(x))"""

    def __init__(self, f: Template, activation: str = "linear") -> None:
        super().__init__("Residual", [f])
        self._add = Add(activation)

    @property
    def input_shape(self) -> Shape | None:
        return self.parts[0].input_shape

    def _place(self, graph: Graph, source: Vertex) -> Vertex:
        return graph.add(self._add, [source, self.parts[0]._place(graph, source)])


class Repeat(Template):
    def __init__(self, part: Template, times: int) -> None:
        self.part, self.times = part, times

    @property
    def input_shape(self) -> Shape | None:
        return self.part.input_shape

    def _place(self, graph: Graph, source: Vertex) -> Vertex:
        result = self.part._place(graph, source)
        return graph.add(Concat(), [result] * self.times) if self.times > 1 else result

    def __repr__(self) -> str:
        return f"({self.part!r}).repeat({self.times})"
