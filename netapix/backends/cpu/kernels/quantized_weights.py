"""Rounds a layer's weights to integers, and packs them for the tile. It needs no calibration data.

A value is stored as a whole multiple of a *scale*. Each output has its own, and so has each row of the input, which
`quantized_activations` finds as it goes. Two changes of basis come first, and cancel in the product:

- *Equalization* multiplies each input by the size of its weights, and divides those by it. What is rounded away then
  depends on how much an input counts, and not on its unit.
- A *rotation* by a Hadamard matrix spreads the few huge features of a transformer over their neighbours, as in QuaRot
  (Ashkboos et al., 2024). It halves the error of int8.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from netapix.backends.cpu.compiler.arithmetic import SATURATES_BYTE_PAIRS, Arithmetic
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.product import PANEL_WIDTH, Matrix, matrix
from netapix.backends.cpu.runtime.plan import Address
from netapix.backends.cpu.runtime.sizes import FLOAT_BYTES, ceil_div, round_up_to_lanes, split_into_blocks
from netapix.backends.memory import aligned_bytes
from netapix.backends.types import Array

ROTATION_SIZE = 4 * LANES  # inputs that are rotated together
MAX_INT8 = 127
MAX_INT16 = 32_767
# By Cauchy-Schwarz, the product of two rows of at most this Euclidean norm fits an int32: 46,340² < 2³¹.
MAX_INT16_NORM = 46_000
# The most values in a row. Rounding adds at most √depth / 2 to its norm, and 255·127·depth also fits an int32.
MAX_DEPTH = 2**16
_TINY = np.float32(1e-30)


class WeightLayout(NamedTuple):
    """The shape of packed weights. A dense layer has one tap."""

    arithmetic: Arithmetic
    taps: int  # positions in a filter
    channels: int  # inputs at each tap
    outputs: int
    is_rotated: bool

    @property
    def padded_channels(self) -> int:
        """The channels, with the zeros that fill up the last rotation or the last word."""
        unit = ROTATION_SIZE if self.is_rotated else self.arithmetic.values_per_word
        return ceil_div(self.channels, unit) * unit

    @property
    def words_per_tap(self) -> int:
        return self.padded_channels // self.arithmetic.values_per_word

    @property
    def depth(self) -> int:
        """The words that one output sums over."""
        return self.taps * self.words_per_tap

    def panels(self) -> Iterator[tuple[int, int]]:
        """The first output and the number of outputs of each panel, which is a strip that the tile reads whole."""
        return split_into_blocks(self.outputs, PANEL_WIDTH, LANES)

    def panel_matrix(self, panels: Address, left: int, width: int) -> Matrix:
        """One of the `panels` as [word, output], widened to whole vectors."""
        width = round_up_to_lanes(width)
        return matrix(panels + left * self.depth, self.depth, width, width)


class QuantizedWeights(NamedTuple):
    """The buffers of a layer with integer weights. All are padded with zeros to whole vectors."""

    panels: Array  # the words of one panel after another
    gains: Array  # [channel]: what the inputs are multiplied by before they are rotated and rounded
    scales: Array  # [output]
    sums: Array  # [output]: of its integers, times its scale, which corrects for the zero point of the inputs


def quantize_weights(weights: Array, layout: WeightLayout) -> QuantizedWeights:
    """Equalize, rotate, round and pack `weights`, which are [tap, channel, output] and may be a transposed view."""
    gains = _equalizing_gains(weights)
    if layout.is_rotated:  # random signs keep the inputs' mean from gathering in one coefficient
        gains *= _random_signs(layout.channels)
    inverse_gains = np.divide(1, gains, out=np.zeros_like(gains), where=gains != 0)

    padded_outputs = round_up_to_lanes(layout.outputs)
    panels = aligned_bytes(FLOAT_BYTES * layout.depth * padded_outputs).view(np.int32)
    scales = np.zeros(padded_outputs, np.float32)
    sums = np.zeros(padded_outputs, np.float32)
    for left, width in layout.panels():  # one at a time, so that it stays in cache
        right = left + round_up_to_lanes(width)
        rows = np.zeros((right - left, layout.taps, layout.padded_channels), np.float32)
        panel_weights = weights[:, :, left : left + width].transpose(2, 0, 1)
        np.multiply(panel_weights, inverse_gains, out=rows[:width, :, : layout.channels])
        if layout.is_rotated:  # in products so small that BLAS starts no threads, which would fight with ours
            rows = rows.reshape(-1, LANES, ROTATION_SIZE) @ _inverse_rotation()
        round_rows = _round_to_int16 if layout.arithmetic is Arithmetic.INT16 else _round_to_int8
        integers, scales[left:right] = round_rows(rows.reshape(right - left, layout.taps, -1))
        integers = integers.reshape(right - left, -1)
        sums[left:right] = integers.sum(axis=1, dtype=np.int32) * scales[left:right]
        panels[left * layout.depth : right * layout.depth] = integers.view(np.int32).T.ravel()

    padded_gains = np.zeros(round_up_to_lanes(layout.padded_channels), np.float32)
    padded_gains[: layout.channels] = gains
    return QuantizedWeights(panels, padded_gains, scales, sums)


def _equalizing_gains(weights: Array) -> Array:
    """The norm of each channel's weights, once those of each output have a norm of 1."""
    squares = np.square(weights)
    output_norms = np.maximum(squares.sum(axis=(0, 1)), _TINY)
    return np.sqrt(np.einsum("tco,o->c", squares, 1 / output_norms))


def _round_to_int16(rows: Array) -> tuple[Array, Array]:
    """Weights of [output, tap, channel] as integers, and each output's scale."""
    peaks = np.abs(rows).max(axis=(1, 2))
    norms = np.sqrt(np.einsum("otc,otc->o", rows, rows))
    scales = np.maximum(peaks / MAX_INT16, norms / MAX_INT16_NORM).clip(min=_TINY)
    return np.rint(rows * (1 / scales)[:, None, None]).astype(np.int16), scales


def _round_to_int8(rows: Array) -> tuple[Array, Array]:
    """Weights of [output, tap, channel] as integers, and each output's scale.

    A tap's rounding error is carried to the next. Neighbouring pixels are alike, so the errors then cancel in the
    product, where they would otherwise add up to a bias.
    """
    has_carry = rows.shape[1] > 1
    peaks = np.abs(rows).max(axis=(1, 2))
    if SATURATES_BYTE_PAIRS:  # a rounded pair then sums to 128 at most, and 255·128 fits an int16
        peaks = np.maximum(peaks, np.abs(rows[..., ::2] + rows[..., 1::2]).max(axis=(1, 2)))
    limit = MAX_INT8 - 1 if has_carry else MAX_INT8  # with a carry, a weight moves by up to a whole step
    scales = (peaks / limit).clip(min=_TINY)
    steps = rows * (1 / scales)[:, None, None]
    if has_carry:
        rounded_sums = np.rint(steps.cumsum(axis=1))
        integers = np.diff(rounded_sums, axis=1, prepend=0)
    else:
        integers = np.rint(steps)
    return integers.astype(np.int8), scales


def _random_signs(count: int) -> Array:
    """Signs with no pattern that a Hadamard matrix could match, from the fractions of i²·√2."""
    return np.where(np.arange(count) ** 2 * np.sqrt(2) % 1 < 0.5, 1, -1)


@functools.cache
def _inverse_rotation() -> Array:
    """The inverse of the Hadamard matrix that the inputs are multiplied by."""
    indices = np.arange(ROTATION_SIZE)
    is_negative = np.bitwise_count(indices[:, None] & indices) % 2
    return np.where(is_negative, -1, 1).astype(np.float32) / ROTATION_SIZE
