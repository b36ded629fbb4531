"""Layers that let only some values through."""

import math
from typing import ClassVar

from netapix.autograd import activations, pooling
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Shape
from netapix.errors import ShapeError
from netapix.nn.keys import Real, Whole, key
from netapix.nn.layers.base import Call, Layer, activation_key, layer


@layer
class Dropout(Layer):
    """In training, zeroes values at random and scales up the rest. Otherwise it does nothing."""

    section: ClassVar[str] = "dropout"
    keeps_size: ClassVar[bool] = True
    random: ClassVar[bool] = True

    rate: float = key(Real(below=1), "The share that is dropped.", 0.5)
    activation: str = activation_key()

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        if not call.training or call.key is None or self.rate == 0:
            return inputs[0]
        return activations.keyed_dropout(inputs[0], self.rate, call.key, call.place * 0x9E3779B1 % 2**32)

    def detail(self) -> str:
        return f"{self.rate:g}"


@layer
class Maxout(Layer):
    """The largest of each group of neighbouring values, or of neighbouring channels in an image."""

    section: ClassVar[str] = "maxout"

    pieces: int = key(Whole(), "Values in a group.", 2)
    activation: str = activation_key()

    def output_shape(self, *shapes: Shape) -> Shape:
        *pixels, channels = shapes[0]
        if channels % self.pieces:
            raise ShapeError(
                f"{channels} {'channels' if pixels else 'values'} do not divide into groups of {self.pieces}"
            )
        return *pixels, channels // self.pieces

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return pooling.maxout(inputs[0], self.pieces)


@layer
class TopK(Layer):
    """Zeroes all but a sample's largest values."""

    section: ClassVar[str] = "topk"
    keeps_size: ClassVar[bool] = True

    keep: int = key(Whole(), "How many stay.")
    activation: str = activation_key()

    def output_shape(self, *shapes: Shape) -> Shape:
        if self.keep > math.prod(shapes[0]):
            raise ShapeError(f"it cannot keep {self.keep} of {math.prod(shapes[0])} values")
        return shapes[0]

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return activations.top_k(inputs[0], self.keep)

    def detail(self) -> str:
        return str(self.keep)
