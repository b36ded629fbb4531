"""Layers that shrink or grow an image."""

from typing import ClassVar

from netapix.autograd import pooling
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Shape
from netapix.nn.keys import Whole, key
from netapix.nn.layers.base import Call, Layer, activation_key, image, layer


@layer
class _Pool(Layer):
    size: pooling.PoolSize = key(Whole(word="global"), "The window's side. `global` is the whole image.", 2)
    stride: int | None = key(Whole(), "The step between windows. By default, `size`.", None)
    activation: str = activation_key()

    def output_shape(self, *shapes: Shape) -> Shape:
        return pooling.pooled(image(shapes[0]), self.size, self.stride)[1]

    def detail(self) -> str:
        return (
            "global"
            if self.size == "global"
            else f"{self.size}x{self.size}" + f"/{self.stride}" * (self.stride not in (None, self.size))
        )


class MaxPool(_Pool):
    """The largest value of each window, in each channel."""

    section: ClassVar[str] = "maxpool"

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return pooling.max_pool(inputs[0], self.size, self.stride)


class AvgPool(_Pool):
    """The mean of each window, in each channel."""

    section: ClassVar[str] = "avgpool"

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return pooling.avg_pool(inputs[0], self.size, self.stride)


@layer
class Upsample(Layer):
    """Repeats each pixel in both directions."""

    section: ClassVar[str] = "upsample"

    size: int = key(Whole(), "How many times.", 2)
    activation: str = activation_key()

    def output_shape(self, *shapes: Shape) -> Shape:
        height, width, channels = image(shapes[0])
        return height * self.size, width * self.size, channels

    def forward(self, call: Call, *inputs: Tensor) -> Tensor:
        return pooling.upsample(inputs[0], self.size)
