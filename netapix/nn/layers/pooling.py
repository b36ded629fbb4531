"""Max and average pooling, of images and of sequences, and upsampling.

A batch of sequences may be padded at the end. Its `mask` is [sample, position], and is 0 on that padding, where the
values are 0 too. A `Spec` is one sample's shape, and `context.output` is the spec of the layer's output.
"""

import functools
from dataclasses import KW_ONLY
from typing import ClassVar

from netapix.autograd import pooling
from netapix.autograd.sequences import MASK_PENALTY
from netapix.autograd.tensor import Tensor
from netapix.autograd.windows import Padding, sequence_padding
from netapix.nn.keys import Choice, Flag, Integer, PaddingSides, key
from netapix.nn.layer import Context, Layer, activation_key, layer, mask_after_window, require_image
from netapix.spec import Spec

_MIN_UNPADDED_FRACTION = 1e-6  # a window that lies wholly on the padding must not divide by zero


@layer
class _Pool(Layer):
    size: pooling.PoolSize = key(
        Integer(word="global"), "The window's side. `global` is the whole image, or all of a sequence.", 2
    )
    stride: int | None = key(Integer(), "The step between windows. By default, `size`.", None)
    activation: str = activation_key()
    _: KW_ONLY
    padding: Padding = key(PaddingSides(), "Around the image. It must be less than `size`.", 0)

    @property
    def any_length(self) -> bool:
        return self.size == "global"

    def output_spec(self, *inputs: Spec) -> Spec:
        x = inputs[0] if inputs[0].is_sequence else require_image(inputs[0])
        if x.is_sequence and self.size == "global":
            return Spec.of(x.channels)
        _, (height, width, channels) = pooling.pool_geometry(x.shape, self.size, self.stride, self.padding)
        return Spec.of(width, channels) if x.is_sequence else Spec.of(height, width, channels)

    def output_mask(self, mask: Tensor | None, x: Tensor, output: Spec) -> Tensor | None:
        """The padding mask of the pooled sequence. Global pooling leaves no positions to mask."""
        if self.size == "global":
            return None
        stride = self.size if self.stride is None else self.stride
        return mask_after_window(mask, output, self.size, stride, sequence_padding(self.padding, self.size))

    def detail(self) -> str:
        if self.size == "global":
            return "global"
        text = f"{self.size}x{self.size}"
        return text if self.stride in (None, self.size) else f"{text}/{self.stride}"


class MaxPool(_Pool):
    """The largest value of each window, in each channel."""

    section: ClassVar[str] = "maxpool"

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        mask = context.mask
        if mask is not None:
            x = x + ((mask - 1) * MASK_PENALTY)[..., None]  # so that the padding is never the maximum
        pools_whole_sequence = context.output.is_vector
        if not pools_whole_sequence:
            return pooling.max_pool(x, self.size, self.stride, padding=self.padding)

        maxima = x.max(1)
        if mask is None:
            return maxima
        is_nonempty = mask[:, :1]
        return maxima.apply_mask(is_nonempty)  # an empty sequence gives 0, and not the penalty


@layer
class AvgPool(_Pool):
    """The mean of each window, in each channel."""

    section: ClassVar[str] = "avgpool"

    _: KW_ONLY
    count_padding: bool = key(Flag(), "The padding counts as zeros. With 0, it is left out of the mean.", True)

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        x = inputs[0]
        mask = context.mask
        pools_whole_sequence = context.output.is_vector
        if pools_whole_sequence:
            if mask is None:
                return x.mean(1)
            return x.sum(1) / mask.sum(1, keepdims=True).clip(least=1)

        pool = functools.partial(pooling.avg_pool, size=self.size, stride=self.stride, padding=self.padding)
        if mask is None or self.count_padding:
            return pool(x, count_padding=self.count_padding)
        means_with_padding = pool(x)
        unpadded_fractions = pool(mask[..., None]).clip(least=_MIN_UNPADDED_FRACTION)
        return means_with_padding / unpadded_fractions


@layer
class Upsample(Layer):
    """Enlarges an image in both directions."""

    section: ClassVar[str] = "upsample"

    size: int = key(Integer(), "How many times.", 2)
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
