"""Chooses the plan of a product with integer weights, and quantizes those on first use."""

from typing import NamedTuple

from netapix.backends.cpu.compiler.arithmetic import DOT_PRODUCTS, Arithmetic
from netapix.backends.cpu.kernels import convolution_quantized, dense_quantized
from netapix.backends.cpu.kernels.chunks import ConvShape
from netapix.backends.cpu.kernels.quantized_weights import QuantizedWeights, WeightLayout, quantize_weights
from netapix.backends.cpu.runtime.plan import Plan
from netapix.backends.types import Array, Quantization


class IntegerProduct(NamedTuple):
    """A plan whose buffers are the input, the bias, the output, and then the `weights`."""

    plan: Plan
    weights: QuantizedWeights


def arithmetic_for(precision: str) -> Arithmetic | None:
    """The integers of a precision, or None if this processor multiplies them no faster than floats."""
    arithmetic = Arithmetic[precision.upper()]
    return arithmetic if arithmetic in DOT_PRODUCTS else None


def dense(
    threads: int, rows: int, w: Array, quantization: Quantization, activation: int, has_bias: bool
) -> IntegerProduct | None:
    """The product of so many rows with `w`, which is [input, output]. None if float32 is as fast."""
    arithmetic = arithmetic_for(quantization.precision)
    layout = None if arithmetic is None else dense_quantized.dense_layout(arithmetic, *w.shape)
    if layout is None:
        return None
    plan = dense_quantized.plan_dense(threads, rows, layout, activation, has_bias)
    return IntegerProduct(plan, _quantized(w[None], layout, quantization))


def convolve(
    threads: int, conv: ConvShape, w: Array, quantization: Quantization, activation: int, has_bias: bool
) -> IntegerProduct | None:
    """The convolution with `w`, which is [filter, row, column, channel]. None if float32 is as fast."""
    if conv.is_pointwise and conv.groups == conv.pool == 1:  # each pixel can then have its own scale
        return dense(threads, conv.out_pixels, w.reshape(conv.filters, -1).T, quantization, activation, has_bias)
    arithmetic = arithmetic_for(quantization.precision)
    layout = None if arithmetic is None else convolution_quantized.convolution_layout(arithmetic, conv)
    if layout is None:
        return None
    plan = convolution_quantized.plan_convolve(threads, conv, layout, activation, has_bias)
    by_tap = w.reshape(conv.filters, layout.taps, conv.channels).transpose(1, 2, 0)
    return IntegerProduct(plan, _quantized(by_tap, layout, quantization))


def _quantized(w: Array, layout: WeightLayout, quantization: Quantization) -> QuantizedWeights:
    if layout not in quantization.cache:
        quantization.cache[layout] = quantize_weights(w, layout)
    return quantization.cache[layout]
