"""Layers that rearrange values or pick some out."""

import math
from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd import wiring
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.graph import shape_text
from netapix.nn.keys import Choice, Whole, key
from netapix.nn.layers.base import Call, Layer, activation_key, layer


@layer
class Reshape(Layer):
    """The same values as an image. One size may be left out. With none given, they become a vector."""

    section: ClassVar[str] = "reshape"
    keeps_size: ClassVar[bool] = True
    passes_on: ClassVar[bool] = True

    height: int | None = key(Whole(), "Rows.", None)
    width: int | None = key(Whole(), "Columns.", None)
    channels: int | None = key(Whole(), "Channels.", None)
    activation: str = activation_key()

    def output_shape(self, *shapes: Shape) -> Shape:
        size, sides = math.prod(shapes[0]), (self.height, self.width, self.channels)
        if not any(sides):
            return (size,)
        if sides.count(None) > 1:
            raise ShapeError("it needs at least two of width, height and channels")
        shape = tuple(side or max(1, size // math.prod(filter(None, sides))) for side in sides)
        if math.prod(shape) != size:
            raise ShapeError(
                f"{shape_text(shape)} is {math.prod(shape)} values, but it gets {shape_text(shapes[0])}"
                + f", which is {size}" * (len(shapes[0]) > 1)
            )
        return shape

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return inputs[0].reshape(-1, *call.shape)


@layer
class Slice(Layer):
    """A stretch of the input's values, or of an image's channels."""

    section: ClassVar[str] = "slice"

    start: int = key(Whole(0), "The first one, counting from 0.", 0)
    size: int | None = key(Whole(), "How many. By default, all the rest.", None)
    activation: str = activation_key()
    _: KW_ONLY
    along: str = key(Choice("values", "channels"), "`values` flattens an image first.", "values")

    def output_shape(self, *shapes: Shape) -> Shape:
        *pixels, length = shapes[0] if self.along == "channels" else (math.prod(shapes[0]),)
        size = self.size or max(1, length - self.start)
        if self.start + size > length:
            raise ShapeError(f"{size} {self.along} from {self.start} on do not fit in {length}")
        return *pixels, size

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return wiring.take_slice(
            inputs[0] if self.along == "channels" else inputs[0].flatten(), self.start, call.shape[-1]
        )

    def detail(self) -> str:
        return f"from {self.start}"
