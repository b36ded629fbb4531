"""Templates, and the operators that compose them. In the formulas, an input [x, y] is split by the operands' sizes."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import TYPE_CHECKING

from netapix.autograd.operands import whole
from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.graph import Graph, Vertex

if TYPE_CHECKING:
    from netapix.nn.network import Network


class Template(abc.ABC):
    """A network's settings without weights. Each place where it appears gets fresh ones at `create()`."""

    @property
    def input_shape(self) -> Shape | None:
        """One sample's shape, if this template knows it."""
        return None

    @abc.abstractmethod
    def _place(self, graph: Graph, source: Vertex) -> Vertex:
        """Add this template's layers to a graph, fed by `source`, and return its output."""

    def _graph(self, input_shape: Shape | None = None) -> Graph:
        if (shape := self.input_shape or input_shape) is None:
            raise ShapeError("the size of the input is unknown: start with nn.Input(size) >> ...")
        graph = Graph(shape)
        graph.output = self._place(graph, graph.input)
        return graph

    def create(self, *, seed: int | None = None, init: str = "auto", device: str | None = None) -> Network:
        """A network with weights. Without a `seed`, each call draws others, the same on every run of a program.

        `init` is as in a config. The default device is that of the modules within, or else the CPU.
        """
        from netapix.nn.network import Network

        return Network._initialised(self._graph(), seed, init, device)

    def __rshift__(self, then: Template) -> Template:
        """g(f(x))"""
        return self._operator(">>", then)

    def __pow__(self, first: Template) -> Template:
        """`g ** f` is g(f(x)), in the order of mathematics."""
        return first >> self if isinstance(first, Template) else NotImplemented

    def __or__(self, other: Template) -> Template:
        """[f(x), g(y)]"""
        return self._operator("|", other)

    def __and__(self, other: Template) -> Template:
        """[f(x), g(x)]"""
        return self._operator("&", other)

    def __add__(self, other: Template) -> Template:
        """f(x) + g(y)"""
        return self._operator("+", other)

    def __mul__(self, other: Template) -> Template:
        """f(x) ⊙ g(x)"""
        return self._operator("*", other)

    def __matmul__(self, other: Template) -> Template:
        """f(x) ⊗ g(y)"""
        return self._operator("@", other)

    def repeat(self, times: int) -> Template:
        """[f(x), ..., f(x)]: one result, so many times over."""
        from netapix.nn.composites import Repeat

        return Repeat(self, whole(times, "times"))

    def _operator(self, sign: str, other: Template) -> Template:
        from netapix.nn.composites import composed

        return composed(sign, self, other) if isinstance(other, Template) else NotImplemented


def sample_shape(sizes: Sequence[int]) -> Shape:
    shape = tuple(whole(size, "a size") for size in sizes)
    if len(shape) not in (1, 2, 3):
        raise ShapeError(f"a sample is a vector or (rows, columns, channels), not of shape {shape}")
    return (*shape, 1) if len(shape) == 2 else shape
