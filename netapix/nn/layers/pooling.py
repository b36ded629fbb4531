"""Layers that shrink or grow an image."""

import functools
from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd import pooling
from netapix.autograd.sequences import FAR_BELOW
from netapix.autograd.tensor import Tensor
from netapix.autograd.windows import Padding, along_a_row
from netapix.nn.keys import Choice, Flag, Sides, Whole, key
from netapix.nn.layer import Context, Layer, activation_key, layer, require_image, slid_mask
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
        if inputs[0].is_sequence:
            return Spec.of(*pooling.pooled(inputs[0].shape, self.size, self.stride, self.padding)[1][1:])
        return Spec.of(*pooling.pooled(require_image(inputs[0]).shape, self.size, self.stride, self.padding)[1])

    def mask_after(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        if self.size == "global":
            return None
        return slid_mask(mask, output, self.size, self.stride or self.size, along_a_row(self.padding, self.size))

    def detail(self) -> str:
        if self.size == "global":
            return "global"
        return f"{self.size}x{self.size}" + ("" if self.stride in (None, self.size) else f"/{self.stride}")


class MaxPool(_Pool):
    """The largest value of each window, in each channel."""

    section: ClassVar[str] = "maxpool"

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        mask = context.mask
        x = x if mask is None else x + ((mask - 1) * FAR_BELOW)[..., None]
        if context.output.is_vector:
            return x.max(1) if mask is None else x.max(1).binary(mask[:, :1], "mask")
        return pooling.max_pool(x, self.size, self.stride, padding=self.padding)


@layer
class AvgPool(_Pool):
    """The mean of each window, in each channel."""

    section: ClassVar[str] = "avgpool"

    _: KW_ONLY
    count_padding: bool = key(Flag(), "The padding counts as zeros. With 0, it is left out of the mean.", True)

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        mask = context.mask
        if context.output.is_vector:
            return x.mean(1) if mask is None else x.sum(1) / mask.sum(1, keepdims=True).clip(1)
        pool = functools.partial(pooling.avg_pool, size=self.size, stride=self.stride, padding=self.padding)
        if mask is None or self.count_padding:
            return pool(x, count_padding=self.count_padding)
        return pool(x) / pool(mask[..., None]).clip(1e-6)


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
