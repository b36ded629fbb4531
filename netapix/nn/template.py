"""`Template`, the base class of layers and modules, and the expression trees that its operators build.

In the operators' formulas, `f` and `g` are the operands, and an input [x, y] is split by their sizes.
"""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import ClassVar, Self

from numpy.typing import ArrayLike

from netapix.autograd.operands import checked_int
from netapix.autograd.tensor import Operand, Tensor
from netapix.backends.types import Array, Shape
from netapix.nn.weights import Parameter


class Template:
    """A network's settings without weights. Each place where it appears gets fresh ones at `create()`."""

    @property
    def input_shape(self) -> Shape | None:
        """One sample's shape, if this template knows it."""
        return None

    def create(self, *, seed: int | None = None, init: str = "auto", device: str | None = None) -> AbstractNetwork:
        """A network with weights. Without a `seed`, each call draws new ones, in a sequence that every run repeats.

        `init` is as in a config. The default device is that of the modules within, or else the CPU.
        """
        return AbstractNetwork.implementation.from_template(self, seed, init, device)

    def __rshift__(self, then: Template) -> Template:
        """g(f(x))"""
        return self._compose(Chain, ">>", then)

    def __pow__(self, first: Template) -> Template:
        """`g ** f` is g(f(x)), in the order of mathematics."""
        return first >> self if isinstance(first, Template) else NotImplemented

    def __or__(self, other: Template) -> Template:
        """[f(x), g(y)]"""
        return self._compose(Partition, "|", other)

    def __and__(self, other: Template) -> Template:
        """[f(x), g(x)]"""
        return self._compose(Fork, "&", other)

    def __add__(self, other: Template) -> Template:
        """f(x) + g(y)"""
        return self._compose(Partition, "+", other)

    def __mul__(self, other: Template) -> Template:
        """f(x) ⊙ g(x)"""
        return self._compose(Fork, "*", other)

    def __matmul__(self, other: Template) -> Template:
        """f(x) ⊗ g(y): the flattened outer product, and not a matrix product."""
        return self._compose(Partition, "@", other)

    def repeat(self, times: int) -> Template:
        """[f(x), ..., f(x)]: one result, concatenated `times` times."""
        return Repeat(self, checked_int(times, "times"))

    def _compose(self, composite_type: type[Composite], operator: str, other: Template) -> Template:
        if not isinstance(other, Template):
            return NotImplemented
        is_associative = operator != "@"
        operands: list[Template] = []
        for operand in (self, other):
            # A run of one associative operator is kept flat, so that a long one needs no deep recursion.
            if is_associative and isinstance(operand, composite_type) and operand.operator == operator:
                operands.extend(operand.operands)
            else:
                operands.append(operand)
        return composite_type(operator, operands)


class AbstractNetwork(Template, abc.ABC):
    """The public interface of `nn.Network`, which documents it.

    A network is made of layers, and layers are templates, so this module cannot import the class that `create`
    returns. That class registers itself here by subclassing this one.
    """

    implementation: ClassVar[type[AbstractNetwork]]

    def __init_subclass__(cls) -> None:
        if AbstractNetwork in cls.__bases__:
            AbstractNetwork.implementation = cls

    @classmethod
    @abc.abstractmethod
    def from_template(cls, template: Template, seed: int | None, init: str, device: str | None) -> Self: ...

    @property
    @abc.abstractmethod
    def output_shape(self) -> Shape: ...

    @property
    @abc.abstractmethod
    def device(self) -> str: ...

    @abc.abstractmethod
    def __call__(self, x: Operand, training: bool | None = None) -> Tensor: ...

    @abc.abstractmethod
    def forward(self, x: Operand, training: bool | None = None) -> Tensor: ...

    @abc.abstractmethod
    def with_penalty(self, x: Operand, training: bool | None = None) -> tuple[Tensor, Tensor | float]: ...

    @abc.abstractmethod
    def predict(self, x: ArrayLike) -> Array: ...

    @abc.abstractmethod
    def transposed(self, activation: str = "linear") -> Template: ...

    @abc.abstractmethod
    def parameters(self) -> list[Parameter]: ...

    @abc.abstractmethod
    def zero_grad(self) -> None: ...

    @abc.abstractmethod
    def to(self, device: str) -> Self: ...

    @abc.abstractmethod
    def flat_weights(self) -> Array: ...

    @abc.abstractmethod
    def flat_gradients(self) -> Array: ...

    @abc.abstractmethod
    def set_flat_weights(self, vector: ArrayLike) -> None: ...

    @abc.abstractmethod
    def set_flat_gradients(self, vector: ArrayLike) -> None: ...


class Composite(Template):
    """An operator applied to templates. The module `nn.placement` turns it into layers.

    `operator` is a symbol such as `>>`, or the name of a function such as `join`, which supplies a `join_layer`.
    """

    def __init__(self, operator: str, operands: Sequence[Template], join_layer: Template | None = None) -> None:
        self.operator = operator
        self.operands = tuple(operands)
        self.join_layer = join_layer

    @property
    def is_infix(self) -> bool:
        return not self.operator.isalpha()

    def __repr__(self) -> str:
        if not self.is_infix:
            arguments = self.operands if self.join_layer is None else (self.join_layer, *self.operands)
            return f"{self.operator}({', '.join(map(repr, arguments))})"
        texts = []
        for operand in self.operands:
            needs_parentheses = isinstance(operand, Composite) and operand.is_infix
            texts.append(f"({operand!r})" if needs_parentheses else repr(operand))
        return f" {self.operator} ".join(texts)


class Chain(Composite):
    """Each operand feeds the next, as in PyTorch's `Sequential`."""

    @property
    def input_shape(self) -> Shape | None:
        return self.operands[0].input_shape


class Fork(Composite):
    """Every operand gets the whole input."""

    @property
    def input_shape(self) -> Shape | None:
        shapes = (operand.input_shape for operand in self.operands)
        return next((shape for shape in shapes if shape), None)


class Partition(Composite):
    """Each operand gets its own slice of the input. One of them may leave its size open, and takes the rest."""

    def input_sizes(self) -> list[int]:
        """The size of each operand's input, or 0 where that is open."""
        shapes = [operand.input_shape for operand in self.operands]
        return [math.prod(shape) if shape else 0 for shape in shapes]

    @property
    def input_shape(self) -> Shape | None:
        sizes = self.input_sizes()
        return (sum(sizes),) if all(sizes) else None


class Repeat(Template):
    """The operand's output, concatenated `times` times."""

    def __init__(self, operand: Template, times: int) -> None:
        self.operand = operand
        self.times = times

    @property
    def input_shape(self) -> Shape | None:
        return self.operand.input_shape

    def __repr__(self) -> str:
        return f"({self.operand!r}).repeat({self.times})"
