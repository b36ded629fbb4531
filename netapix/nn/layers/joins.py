"""Layers with several inputs, which `from` names. One name means the layer above and that one."""

import functools
import math
from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd import wiring
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.graph import shape_text
from netapix.nn.keys import Choice, key
from netapix.nn.layers.base import Call, Layer, activation_key, layer


def common_shape(shapes: tuple[Shape, ...]) -> Shape:
    """Images must agree. A vector fits anything of its size."""
    if len({shape for shape in shapes if len(shape) == 3}) > 1 or len({math.prod(shape) for shape in shapes}) > 1:
        raise ShapeError(f"its inputs must have one shape, but they are {' and '.join(map(shape_text, shapes))}")
    return max(shapes, key=len)


@layer
class _Join(Layer):
    arity: ClassVar[tuple[int, float]] = 2, math.inf

    activation: str = activation_key()


class Add(_Join):
    """The sum of its inputs."""

    section: ClassVar[str] = "add"
    activates: ClassVar[bool] = True
    keeps_size: ClassVar[bool] = True

    def output_shape(self, *shapes: Shape) -> Shape:
        return common_shape(shapes)

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        *others, last = (x.reshape(-1, *call.shape) for x in inputs)
        return wiring.add(functools.reduce(wiring.add, others), last, call.activation)


class Multiply(_Join):
    """The product of its inputs, value by value."""

    section: ClassVar[str] = "multiply"
    keeps_size: ClassVar[bool] = True

    def output_shape(self, *shapes: Shape) -> Shape:
        return common_shape(shapes)

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return functools.reduce(wiring.multiply, (x.reshape(-1, *call.shape) for x in inputs))


@layer
class Concat(_Join):
    """Its inputs one after another. Images are joined by channel; with a vector among them, all are flattened."""

    section: ClassVar[str] = "concat"

    _: KW_ONLY
    along: str = key(
        Choice("channels", "values"), "`values` flattens images, which may then differ in size.", "channels"
    )

    def output_shape(self, *shapes: Shape) -> Shape:
        if self.along == "values" or min(map(len, shapes)) == 1:
            return (sum(map(math.prod, shapes)),)
        if len({shape[:2] for shape in shapes}) > 1:
            raise ShapeError(
                f"images of {' and '.join(map(shape_text, shapes))} differ in size; "
                "pool or upsample one, or set along=values"
            )
        return *shapes[0][:2], sum(shape[2] for shape in shapes)

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return wiring.concat(inputs if len(call.shape) == 3 else [x.flatten() for x in inputs])


class Outer(_Join):
    """Every product of a value of `a` with a value of `b`: a[i]·b[j] lies at j·len(a) + i."""

    section: ClassVar[str] = "outer"
    arity: ClassVar[tuple[int, float]] = 2, 2

    def output_shape(self, *shapes: Shape) -> Shape:
        return (math.prod(shapes[0]) * math.prod(shapes[1]),)

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return wiring.outer(*inputs)
