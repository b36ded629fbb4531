"""Lowers a template, an expression of layers such as `f >> (g & h)`, to the `Graph` that a config would also give.

A *vertex* is a node of that graph: its input, or a layer's output. A *spec* is the shape of one sample there.
"""

from __future__ import annotations

import functools

from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.combinators import Input, Residual, TiedDecoder
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.joins import Add, Concat, Multiply, Outer
from netapix.nn.layers.shaping import Reshape, Slice
from netapix.nn.template import Chain, Composite, Fork, Partition, Repeat, Template
from netapix.spec import Spec

_JOIN_LAYERS = {"|": Concat(along="values"), "&": Concat(), "+": Add(), "*": Multiply(), "@": Outer()}


def build_graph(template: Template, input_shape: Shape | None = None) -> Graph:
    """The template's graph. `input_shape` is used only if the template does not state its own."""
    shape = template.input_shape or input_shape
    if shape is None:
        raise ShapeError("the size of the input is unknown: start with nn.Input(size) >> ...")
    graph = Graph(Spec.of(*shape))
    graph.output = add_template(template, graph, graph.input)
    return graph


def add_reshape(graph: Graph, source: Vertex, spec: Spec) -> Vertex:
    """A vertex with the values of `source` and this spec. A `Reshape` is added if one is needed."""
    if source.spec == spec:
        return source
    if source.size != spec.size:
        raise ShapeError(f"{graph.title(source)} gives {source.spec}, where {spec} is needed")
    return graph.add(Reshape.to(spec), [source])


@functools.singledispatch
def add_template(template: Template, graph: Graph, source: Vertex) -> Vertex:
    """Add a template's layers to a graph, fed by `source`, and return its output.

    `Module` and `Network` register their cases in their own files.
    """
    raise TypeError(f"{type(template).__name__} is neither a layer nor a module")


@add_template.register
def _add_layer(layer: Layer, graph: Graph, source: Vertex) -> Vertex:
    return graph.add(layer, [source])


@add_template.register
def _add_input(template: Input, graph: Graph, source: Vertex) -> Vertex:
    return add_reshape(graph, source, template.spec)


@add_template.register
def _add_tied_decoder(tied: TiedDecoder, graph: Graph, source: Vertex) -> Vertex:
    """Add a decoder that shares an encoder's weight, and so gets none of its own."""
    return graph.add(tied.decoder, [source], {"weight": tied.weight})


@add_template.register
def _add_chain(chain: Chain, graph: Graph, source: Vertex) -> Vertex:
    for operand in chain.operands:
        source = add_template(operand, graph, source)
    return source


@add_template.register
def _add_residual(residual: Residual, graph: Graph, source: Vertex) -> Vertex:
    branch = add_template(residual.operands[0], graph, source)
    return graph.add(residual.add, [source, branch])


@add_template.register
def _add_repeat(repeat: Repeat, graph: Graph, source: Vertex) -> Vertex:
    output = add_template(repeat.operand, graph, source)
    if repeat.times == 1:
        return output
    return graph.add(Concat(), [output] * repeat.times)


@add_template.register
def _add_fork(fork: Fork, graph: Graph, source: Vertex) -> Vertex:
    """Give each operand the whole input, and join their outputs."""
    branches = [add_template(operand, graph, source) for operand in fork.operands]
    return _join_branches(fork, graph, branches)


@add_template.register
def _add_partition(partition: Partition, graph: Graph, source: Vertex) -> Vertex:
    """Slice the input by the operands' sizes, give each operand its slice, and join their outputs."""
    stated_sizes = partition.input_sizes()  # 0 where an operand leaves its size open
    if stated_sizes.count(0) > 1:
        raise ShapeError(
            f"`{partition.operator}` splits its input by its operands' sizes: start them with nn.Input(size) >> ..."
        )
    remainder = max(1, source.size - sum(stated_sizes))  # at least 1, so that too small an input fails below
    sizes = [remainder if size == 0 else size for size in stated_sizes]
    if sum(sizes) != source.size:
        terms = " + ".join(map(str, sizes))
        raise ShapeError(f"`{partition.operator}` needs {terms} values, but {graph.title(source)} gives {source.size}")

    branches = []
    start = 0
    for operand, size in zip(partition.operands, sizes, strict=True):
        input_slice = graph.add(Slice(start, size), [source])
        branches.append(add_template(operand, graph, input_slice))
        start += size
    return _join_branches(partition, graph, branches)


def _join_branches(composite: Composite, graph: Graph, branches: list[Vertex]) -> Vertex:
    """Add the layer that joins the `branches`: the one passed to `nn.join`, or else the one for the operator."""
    if composite.operator == "mtensor":  # `nn.mtensor(f, g)` is [f(x) ⊗ g(y), f(x), g(y)]
        outer_product = graph.add(Outer(), branches)
        return graph.add(Concat(along="values"), [outer_product, *branches])
    layer = composite.join_layer or _JOIN_LAYERS[composite.operator]
    if not isinstance(layer, Layer):
        raise ShapeError(f"only a layer can join branches, not {layer!r}")
    return graph.add(layer, branches)
