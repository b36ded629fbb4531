"""Templates, and the operators that compose them. In the formulas, an input [x, y] is split by the operands' sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

from netapix.autograd.operands import whole
from netapix.backends.types import Shape

if TYPE_CHECKING:
    from netapix.nn.network import Network


class Template:
    """A network's settings without weights. Each place where it appears gets fresh ones at `create()`."""

    # A network is itself a template, so `network` imports this module, and fills this in.
    _instantiate: ClassVar[Callable[[Template, int | None, str, str | None], Network]]

    @property
    def input_shape(self) -> Shape | None:
        """One sample's shape, if this template knows it."""
        return None

    def create(self, *, seed: int | None = None, init: str = "auto", device: str | None = None) -> Network:
        """A network with weights. Without a `seed`, each call draws others, the same on every run of a program.

        `init` is as in a config. The default device is that of the modules within, or else the CPU.
        """
        return Template._instantiate(self, seed, init, device)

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

        return Repeat(self, whole(times, "times"))

    def _operator(self, sign: str, other: Template) -> Template:
        if not isinstance(other, Template):
            return NotImplemented
        kind = Chain if sign == ">>" else Fork if sign in "&*" else Split
        # A run of one associative operator is kept flat, so that a long one needs no deep recursion.
        sides = (
            side.parts if isinstance(side, kind) and side.sign == sign != "@" else (side,) for side in (self, other)
        )
        return kind(sign, [part for side in sides for part in side])


class Composite(Template):
    """What an operator gives. `placement` turns it into layers."""

    def __init__(self, sign: str, parts: Sequence[Template], joint: Template | None = None) -> None:
        self.sign = sign
        self.parts = tuple(parts)
        self.joint = joint

    def __repr__(self) -> str:
        if self.sign.isalpha():
            return f"{self.sign}({', '.join(map(repr, filter(None, (self.joint, *self.parts))))})"
        return f" {self.sign} ".join(
            f"({part!r})" if isinstance(part, Composite) and not part.sign.isalpha() else repr(part)
            for part in self.parts
        )


class Chain(Composite):
    """Each part feeds the next."""

    @property
    def input_shape(self) -> Shape | None:
        return self.parts[0].input_shape


class Fork(Composite):
    """Every part gets the whole input."""

    @property
    def input_shape(self) -> Shape | None:
        return next((shape for part in self.parts if (shape := part.input_shape)), None)


class Split(Composite):
    """Each part gets its own stretch of the input. One of them may leave its size open, and takes the rest."""

    def sizes(self) -> list[int]:
        return [math.prod(part.input_shape or (0,)) for part in self.parts]

    @property
    def input_shape(self) -> Shape | None:
        sizes = self.sizes()
        return (sum(sizes),) if all(sizes) else None


class Repeat(Template):
    def __init__(self, part: Template, times: int) -> None:
        self.part = part
        self.times = times

    @property
    def input_shape(self) -> Shape | None:
        return self.part.input_shape

    def __repr__(self) -> str:
        return f"({self.part!r}).repeat({self.times})"
