"""Turns templates into a graph, of the very layers that a config would use."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from netapix.autograd.operands import whole
from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.joins import Add, Concat, Multiply, Outer
from netapix.nn.layers.shaping import Reshape, Slice
from netapix.nn.template import Chain, Composite, Fork, Repeat, Split, Template
from netapix.spec import Spec

_JOINTS = {"|": Concat(along="values"), "&": Concat(), "+": Add(), "*": Multiply(), "@": Outer()}


class Input(Template):
    """States the shape at this point: `Input(784)`, `Input(rows, columns, channels)`, or
    `Input(positions, channels, sequence=True)`. It passes values on.
    """

    def __init__(self, *shape: int | Sequence[int], sequence: bool = False) -> None:
        given = shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape
        sizes = tuple(whole(size, "a size") for size in given)
        if len(sizes) not in ((2,) if sequence else (1, 2, 3)):
            raise ShapeError(
                f"a sample is a vector, (rows, columns, channels) or, as a sequence, (positions, channels); not {sizes}"
            )
        self.spec = Spec.of(*sizes, 1) if len(sizes) == 2 and not sequence else Spec.of(*sizes)

    @property
    def input_shape(self) -> Shape:
        return self.spec.shape

    def __repr__(self) -> str:
        return f"Input({', '.join(map(str, self.spec.shape))}{', sequence=True' if self.spec.is_sequence else ''})"


class Residual(Chain):
    """activation(x + f(x))"""

    def __init__(self, f: Template, activation: str = "linear") -> None:
        super().__init__("Residual", [f])
        self.add = Add(activation)


def mtensor(f: Template, g: Template) -> Template:
    """[f(x) ⊗ g(y), f(x), g(y)]"""
    return Split("mtensor", [f, g])


def join(layer: Layer, *branches: Template) -> Template:
    """layer(f(x), g(x), ...), for a layer with several inputs, such as `Reconstruct` or `Add("relu")`."""
    return Fork("join", branches, layer)


def graph_of(template: Template, input_shape: Shape | None = None) -> Graph:
    if (shape := template.input_shape or input_shape) is None:
        raise ShapeError("the size of the input is unknown: start with nn.Input(size) >> ...")
    graph = Graph(Spec.of(*shape))
    graph.output = place(template, graph, graph.input)
    return graph


def reshaped(graph: Graph, source: Vertex, spec: Spec) -> Vertex:
    if source.spec == spec:
        return source
    if source.size != spec.size:
        raise ShapeError(f"{graph.title(source)} gives {source.spec}, where {spec} is needed")
    return graph.add(Reshape.to(spec), [source])


@functools.singledispatch
def place(template: Template, graph: Graph, source: Vertex) -> Vertex:
    """Add a template's layers to a graph, fed by `source`, and return its output."""
    raise TypeError(f"{type(template).__name__} is neither a layer nor a module")


@place.register
def _(layer: Layer, graph: Graph, source: Vertex) -> Vertex:
    return graph.add(layer, [source])


@place.register
def _(stated: Input, graph: Graph, source: Vertex) -> Vertex:
    return reshaped(graph, source, stated.spec)


@place.register
def _(chain: Chain, graph: Graph, source: Vertex) -> Vertex:
    for part in chain.parts:
        source = place(part, graph, source)
    return source


@place.register
def _(residual: Residual, graph: Graph, source: Vertex) -> Vertex:
    return graph.add(residual.add, [source, place(residual.parts[0], graph, source)])


@place.register
def _(repeat: Repeat, graph: Graph, source: Vertex) -> Vertex:
    result = place(repeat.part, graph, source)
    return graph.add(Concat(), [result] * repeat.times) if repeat.times > 1 else result


@place.register
def _(fork: Fork, graph: Graph, source: Vertex) -> Vertex:
    return _joined(fork, graph, [place(part, graph, source) for part in fork.parts])


@place.register
def _(split: Split, graph: Graph, source: Vertex) -> Vertex:
    sizes = split.sizes()
    if sizes.count(0) > 1:
        raise ShapeError(
            f"`{split.sign}` splits its input by its operands' sizes: start them with nn.Input(size) >> ..."
        )
    sizes = [size or max(1, source.size - sum(sizes)) for size in sizes]
    if sum(sizes) != source.size:
        raise ShapeError(
            f"`{split.sign}` needs {' + '.join(map(str, sizes))} values, but {graph.title(source)} gives {source.size}"
        )
    results = []
    start = 0
    for part, size in zip(split.parts, sizes, strict=True):
        results.append(place(part, graph, graph.add(Slice(start, size), [source])))
        start += size
    return _joined(split, graph, results)


def _joined(composite: Composite, graph: Graph, results: list[Vertex]) -> Vertex:
    if composite.sign == "mtensor":
        return graph.add(Concat(along="values"), [graph.add(Outer(), results), *results])
    joint = composite.joint or _JOINTS[composite.sign]
    if not isinstance(joint, Layer):
        raise ShapeError(f"only a layer can join branches, not {joint!r}")
    return graph.add(joint, results)
