"""The kernels around an integer product, which round its input to integers and turn its sums back into floats.

An input x is stored as round(x / scale) + zero_point. A row of a dense layer's input has its own scale, and so has a
whole image, so no sample's answer depends on the others in its batch. The scale is NaN unless all of the values are
finite. `quantized_weights` explains the `gains` and the rotation.
"""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.arithmetic import MIN_ACTIVATION_BYTE, Arithmetic
from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import (
    Constant,
    Floats,
    Vector,
    hadamard_transform,
    inline,
    lane_max,
    lane_sum,
    load,
    load_int32,
    maximum,
    splat,
    store,
    store_int8,
    store_int16,
)
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.functions import activate, larger
from netapix.backends.cpu.kernels.quantized_weights import MAX_INT8, MAX_INT16, MAX_INT16_NORM, ROTATION_SIZE

INT8 = int(Arithmetic.INT8)
SCALE, ZERO_POINT, PARAMETER_COUNT = range(3)  # the floats that describe a quantized row or image
LOWEST, HIGHEST, SQUARED_NORM, RANGE_SIZE = range(4)  # the floats that `measure_pixels` writes
MIN_SCALE = 1e-20  # values whose squares underflow have no norm, and this keeps their sums from overflowing
CENTRE_BYTE = MIN_ACTIVATION_BYTE + 128
BYTE_INTERVALS = 254  # of the 255, since rounding the zero point shifts the range by up to half of one


@inline
def nan_unless_finite(value: float, probe: float) -> float:
    """`value`, or NaN if `probe` is not finite. It needs a compiler that does not assume NaNs away."""
    return value + 0 * probe


@inline
def checked_scale(scale: float, probe: float) -> float:
    return nan_unless_finite(max(scale, MIN_SCALE), probe)


@inline
def int16_scale(peak: float, squared_norm: float) -> float:
    return max(peak * (1 / MAX_INT16), math.sqrt(squared_norm) * (1 / MAX_INT16_NORM))


@inline
def store_integers(words: Floats, index: int, x: Vector, arithmetic: int) -> None:
    """Round a vector, and store it from the value with this `index` on."""
    if arithmetic == INT8:
        store_int8(words + (index >> 2), x)
    else:
        store_int16(words + (index >> 1), x)


@inline
def rotate_row(x: Floats, gains: Floats, size: int, out: Floats) -> tuple[Vector, Vector]:
    """out = (x·gains)·H, in whole rotations. Returns each lane's largest magnitude, and a probe that keeps any NaN."""
    peaks = splat(0)
    probe = splat(0)
    for i in range(0, size, ROTATION_SIZE):
        remaining = size - i
        a = load(x + i, remaining) * load(gains + i)
        b = load(x + i + LANES, remaining - LANES) * load(gains + i + LANES)
        c = load(x + i + 2 * LANES, remaining - 2 * LANES) * load(gains + i + 2 * LANES)
        d = load(x + i + 3 * LANES, remaining - 3 * LANES) * load(gains + i + 3 * LANES)
        first = hadamard_transform((a + b) + (c + d))
        second = hadamard_transform((a - b) + (c - d))
        third = hadamard_transform((a + b) - (c + d))
        fourth = hadamard_transform((a - b) - (c - d))
        store(out + i, first)
        store(out + i + LANES, second)
        store(out + i + 2 * LANES, third)
        store(out + i + 3 * LANES, fourth)
        peaks = larger(peaks, larger(larger(abs(first), abs(second)), larger(abs(third), abs(fourth))))
        probe += first * first  # every input has a share in it
    return peaks, probe


@inline
def scale_row(x: Floats, gains: Floats, size: int, out: Floats) -> tuple[Vector, Vector]:
    """out = x·gains, in whole vectors. Returns each lane's largest magnitude and sum of squares."""
    peaks = splat(0)
    squares = splat(0)
    for i in range(0, size, LANES):
        value = load(x + i, size - i) * load(gains + i)
        store(out + i, value)
        peaks = larger(peaks, abs(value))
        squares += value * value
    return peaks, squares


@Kernel
def quantize_rows(
    x: Floats, rows: int, size: int, padded_size: int, gains: Floats, scratch: Floats, out: Floats, out_stride: int,
    parameters: Floats, arithmetic: Constant,
) -> None:  # fmt: skip
    """Quantize each row symmetrically, and write its `parameters`. int8 rows are rotated, by way of `scratch`."""
    for row in range(rows):
        if arithmetic == INT8:
            peaks, probe = rotate_row(x + row * size, gains, size, scratch)
            scale = checked_scale(lane_max(peaks) * (1 / MAX_INT8), lane_sum(probe))
        else:
            peaks, squares = scale_row(x + row * size, gains, size, scratch)
            squared_norm = lane_sum(squares)
            scale = checked_scale(int16_scale(lane_max(peaks), squared_norm), squared_norm)
        zero_point = CENTRE_BYTE if arithmetic == INT8 else 0
        parameters[row * PARAMETER_COUNT + SCALE] = scale
        parameters[row * PARAMETER_COUNT + ZERO_POINT] = zero_point

        inverse_scale = splat(1 / scale)
        for i in range(0, padded_size, LANES):
            store_integers(out + row * out_stride, i, load(scratch + i) * inverse_scale + zero_point, arithmetic)


@Kernel
def measure_pixels(x: Floats, pixels: int, channels: int, gains: Floats, out: Floats) -> None:
    """Write the range of x·gains, which includes 0, and an upper bound of any one pixel's squared norm."""
    negated_lowest = splat(0)
    highest = splat(0)
    largest_squares = splat(0)
    for pixel in range(pixels):
        squares = splat(0)
        for i in range(0, channels, LANES):
            value = load(x + pixel * channels + i, channels - i) * load(gains + i)
            negated_lowest = larger(negated_lowest, -value)
            highest = larger(highest, value)
            squares += value * value
        largest_squares = maximum(largest_squares, squares)
    out[LOWEST] = -lane_max(negated_lowest)
    out[HIGHEST] = lane_max(highest)
    out[SQUARED_NORM] = lane_sum(largest_squares)


@Kernel
def choose_parameters(ranges: Floats, count: int, taps: int, parameters: Floats, arithmetic: Constant) -> None:
    """An image's scale and zero point, from the `count` ranges of its parts. A patch has `taps` pixels."""
    lowest = 0.0
    highest = 0.0
    squared_norm = 0.0
    for index in range(count):
        part = ranges + index * RANGE_SIZE
        lowest = min(lowest, part[LOWEST])
        highest = max(highest, part[HIGHEST])
        squared_norm = nan_unless_finite(max(squared_norm, part[SQUARED_NORM]), squared_norm + part[SQUARED_NORM])
    if arithmetic == INT8:
        scale = checked_scale((highest - lowest) * (1 / BYTE_INTERVALS), squared_norm)
        parameters[ZERO_POINT] = MIN_ACTIVATION_BYTE + (math.ceil(-lowest / scale) if scale > 0 else 0)
    else:
        scale = checked_scale(int16_scale(max(highest, -lowest), taps * squared_norm), squared_norm)
        parameters[ZERO_POINT] = 0
    parameters[SCALE] = scale


@Kernel
def quantize_pixels(
    image: Floats, height: int, width: int, channels: int, top: int, left: int, gains: Floats, parameters: Floats,
    out: Floats, rows: int, columns: int, row_stride: int, pixel_stride: int, arithmetic: Constant,
) -> None:  # fmt: skip
    """Write `rows` by `columns` quantized pixels: zeros, with the image `top` rows down and `left` pixels in.

    A pixel's last vector may run over into the next pixel, which is written later.
    """
    inverse_scale = splat(1 / parameters[SCALE])
    zero_point = splat(parameters[ZERO_POINT])
    for row in range(rows):
        for column in range(columns):
            target = out + row * row_stride + column * pixel_stride
            if 0 <= row - top < height and 0 <= column - left < width:
                pixel = image + ((row - top) * width + column - left) * channels
                for i in range(0, channels, LANES):
                    value = load(pixel + i, channels - i) * load(gains + i)
                    store_integers(target, i, value * inverse_scale + zero_point, arithmetic)
            else:
                for i in range(0, channels, LANES):
                    store_integers(target, i, zero_point, arithmetic)


@Kernel
def dequantize(
    z: Floats, z_stride: int, rows: int, columns: int, parameters: Floats, parameter_stride: int, scales: Floats,
    sums: Floats, bias: Floats, out: Floats, out_stride: int, activation: Constant, has_bias: Constant,
) -> None:  # fmt: skip
    """out = activation(scale·(z·scales - zero_point·sums) + bias), where `z` holds an integer product's int32."""
    for row in range(rows):
        scale = splat(parameters[row * parameter_stride + SCALE])
        zero_point = splat(parameters[row * parameter_stride + ZERO_POINT])
        for i in range(0, columns, LANES):
            value = scale * (load_int32(z + row * z_stride + i) * load(scales + i) - zero_point * load(sums + i))
            if has_bias:
                value += load(bias + i, columns - i)
            store(out + row * out_stride + i, activate(value, activation), columns - i)
