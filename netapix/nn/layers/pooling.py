"""Layers that shrink or grow an image."""

from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd import pooling
from netapix.autograd.tensor import Tensor
from netapix.autograd.windows import Padding
from netapix.nn.keys import Choice, Flag, Sides, Whole, key
from netapix.nn.layer import Context, Layer, activation_key, layer, require_image
from netapix.spec import Spec


@layer
class _Pool(Layer):
    size: pooling.PoolSize = key(
        Whole(word="global"), "The window's side. `global` is the whole image, or all of a sequence.", 2
    )
    stride: int | None = key(Whole(), "The step between windows. By default, `size`.", None)
    activation: str = activation_key()
    _: KW_ONLY
    padding: Padding = key(Sides(), "Around the image. It must be less than `size`.", 0)

    def output_spec(self, *inputs: Spec) -> Spec:
        if inputs[0].is_sequence and self.size == "global":
            return Spec.of(inputs[0].channels)
        return Spec.of(*pooling.pooled(require_image(inputs[0]).shape, self.size, self.stride, self.padding)[1])

    def detail(self) -> str:
        if self.size == "global":
            return "global"
        return f"{self.size}x{self.size}" + ("" if self.stride in (None, self.size) else f"/{self.stride}")


class MaxPool(_Pool):
    """The largest value of each window, in each channel."""

    section: ClassVar[str] = "maxpool"

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        if context.output.is_vector:
            return inputs[0].max(1)
        return pooling.max_pool(inputs[0], self.size, self.stride, padding=self.padding)


@layer
class AvgPool(_Pool):
    """The mean of each window, in each channel."""

    section: ClassVar[str] = "avgpool"

    _: KW_ONLY
    count_padding: bool = key(Flag(), "The padding counts as zeros. With 0, it is left out of the mean.", True)

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        if context.output.is_vector:
            return inputs[0].mean(1)
        return pooling.avg_pool(
            inputs[0], self.size, self.stride, padding=self.padding, count_padding=self.count_padding
        )


@layer
class Upsample(Layer):
    """Enlarges an image in both directions."""

    section: ClassVar[str] = "upsample"

    size: int = key(Whole(), "How many times.", 2)
    activation: str = activation_key()
    _: KW_ONLY
    mode: str = key(
        Choice("nearest", "bilinear"), "`nearest` repeats each pixel, and `bilinear` blends them.", "nearest"
    )

    def output_spec(self, *inputs: Spec) -> Spec:
        height, width, channels = require_image(inputs[0]).shape
        return Spec.of(height * self.size, width * self.size, channels)

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        return pooling.upsample(inputs[0], self.size, mode=self.mode)
