"""Batch normalisation of [rows, channels], with its activation. It is bound by memory, so passes are what count."""

from __future__ import annotations

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, Words, inline, load, prefetch, splat, sqrt, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import fill_run
from netapix.backends.cpu.kernels.functions import activate, activation_gradient
from netapix.backends.cpu.runtime.plan import Part, Plan, ceiling, planner, runs, spaced
from netapix.backends.functions import CODE, UNARY
from netapix.backends.types import NORM_MOMENTUM, Shape

# Rows are taken in blocks that stay in the first-level cache while each vector of channels has its turn. The
# processor cannot foresee that order, so each block prefetches the next.
BLOCK = 32
# Sums are float32 within a segment of rows, and float64 over the segments.
SEGMENT = 128 * BLOCK


@inline
def ahead(start: int, row: int, channel: int, channels: int) -> int:
    """A place in the next block, which goes through it in the order of memory."""
    return (start + BLOCK) * channels + channel * BLOCK + (row - start) * LANES


@Kernel
def measure(x: Floats, rows: int, channels: int, figures: Floats, pitch: int) -> None:
    """A segment's origin, its mean less that origin, and its sum of squares about the mean, `pitch` apart.

    This is Welford's update, a block at a time. Each block is taken about the mean of those before it, so that
    neither a large mean nor an outlier can swamp the variance.
    """
    origins = figures
    drifts = figures + pitch
    sums = figures + 2 * pitch
    for channel in range(0, channels, LANES):
        total = splat(0)
        for row in range(min(BLOCK, rows)):
            total += load(x + row * channels + channel, channels - channel)
        store(origins + channel, total / min(BLOCK, rows))
    fill_run(drifts, 2 * pitch, 0)
    for start in range(0, rows, BLOCK):
        stop = min(start + BLOCK, rows)
        share = splat(1 / stop)
        for channel in range(0, channels, LANES):
            origin = load(origins + channel)
            drift = load(drifts + channel)
            total = splat(0)
            squares = splat(0)
            for row in range(start, stop):
                prefetch(x + ahead(start, row, channel, channels))
                offset = (load(x + row * channels + channel, channels - channel) - origin) - drift
                total += offset
                squares += offset * offset
            store(drifts + channel, drift + total * share)
            store(sums + channel, load(sums + channel) + (squares - total * total * share))


@Kernel
def conclude(
    figures: Floats, pitch: int, sizes: Words, segments: int, rows: int, channels: int,
    mean: Floats, variance: Floats, running_mean: Floats, running_variance: Floats,
) -> None:  # fmt: skip
    for channel in range(channels):
        centre = spread = 0.0
        for index in range(segments):
            own = figures + 3 * index * pitch + channel
            centre += sizes[index] * (np.float64(own[0]) + own[pitch])
        centre /= rows
        for index in range(segments):
            own = figures + 3 * index * pitch + channel
            offset = np.float64(own[0]) + own[pitch] - centre
            spread += own[2 * pitch] + sizes[index] * offset * offset
        spread = 0.0 if spread < 0 else spread
        mean[channel] = centre
        variance[channel] = spread / rows
        running_mean[channel] += NORM_MOMENTUM * (centre - running_mean[channel])
        running_variance[channel] += NORM_MOMENTUM * (spread / (rows - 1) - running_variance[channel])


@Kernel
def add_segments(sums: Floats, stride: int, segments: int, channels: int, out: Floats) -> None:
    for channel in range(channels):
        total = 0.0
        for index in range(segments):
            total += sums[index * stride + channel]
        out[channel] = total


@Kernel
def invert(variance: Floats, epsilon: float, channels: int, inverse: Floats) -> None:
    for at in range(0, channels, LANES):
        store(inverse + at, 1 / sqrt(load(variance + at, channels - at) + epsilon))


@Kernel
def normalize(
    x: Floats, rows: int, channels: int, mean: Floats, inverse: Floats, gain: Floats, bias: Floats, out: Floats,
    kind: Constant,
) -> None:  # fmt: skip
    for start in range(0, rows, BLOCK):
        for channel in range(0, channels, LANES):
            lanes = channels - channel
            centre = load(mean + channel, lanes)
            shift = load(bias + channel, lanes)
            scale = load(inverse + channel) * load(gain + channel, lanes)
            for row in range(start, min(start + BLOCK, rows)):
                at = row * channels + channel
                later = ahead(start, row, channel, channels)
                prefetch(x + later)
                prefetch(out + later)
                store(out + at, activate((load(x + at, lanes) - centre) * scale + shift, kind), lanes)


@Kernel
def backward(
    x: Floats, rows: int, channels: int, mean: Floats, inverse: Floats, gain: Floats, bias: Floats, dy: Floats,
    dgain: Floats, dbias: Floats, weight: float, dx: Floats, kind: Constant, saves_input: Constant,
    summing: Constant,
) -> None:  # fmt: skip
    """Either of the two passes: sum `dgain` and `dbias`, or use them, times `weight`, to write `dx`.

    The layer's output is worked out again from its input, which is cheaper than reading it.
    """
    if summing:
        fill_run(dgain, channels, 0)
        fill_run(dbias, channels, 0)
    for start in range(0, rows, BLOCK):
        for channel in range(0, channels, LANES):
            lanes = channels - channel
            narrowing = load(inverse + channel)
            centre = load(mean + channel, lanes)
            shift = load(bias + channel, lanes)
            scale = narrowing * load(gain + channel, lanes)
            gain_sum = load(dgain + channel, lanes)
            bias_sum = load(dbias + channel, lanes)
            products = splat(0)
            total = splat(0)
            for row in range(start, min(start + BLOCK, rows)):
                at = row * channels + channel
                later = ahead(start, row, channel, channels)
                prefetch(x + later)
                prefetch(dy + later)
                if not summing:
                    prefetch(dx + later)
                offset = load(x + at, lanes) - centre
                z = offset * scale + shift
                dz = activation_gradient(z if saves_input else activate(z, kind), load(dy + at, lanes), kind)
                if summing:
                    products += dz * offset
                    total += dz
                else:
                    store(dx + at, scale * (dz - weight * bias_sum - offset * (weight * narrowing * gain_sum)), lanes)
            if summing:
                store(dgain + channel, gain_sum + products * narrowing, lanes)
                store(dbias + channel, bias_sum + total, lanes)


def _split(plan: Plan, rows: int, channels: int) -> list[tuple[Part, int, int]]:
    return plan.split(rows, 6 * rows * ceiling(channels, LANES))


def _segments(plan: Plan, rows: int, channels: int) -> list[tuple[Part, int, int]]:
    shares = _split(plan, rows, channels)
    return [(part, start + at, size) for part, start, count in shares for at, size in runs(count, SEGMENT)]


@planner
def plan_moments(plan: Plan, rows: int, channels: int) -> None:
    x, *results = plan.buffers(5)
    pitch = spaced(channels)
    segments = _segments(plan, rows, channels)
    figures = plan.shared(3 * len(segments) * pitch)
    for index, (part, start, count) in enumerate(segments):
        part.call(measure, x + start * channels, count, channels, figures + 3 * index * pitch, pitch)
    sizes = plan.table("sizes", np.array([count for _, _, count in segments], np.int64))
    plan.phase()[0].call(conclude, figures, pitch, sizes, len(segments), rows, channels, *results)


@planner
def plan_normalize(plan: Plan, shape: Shape, epsilon: float, kind: int) -> None:
    rows, channels = shape
    x, mean, variance, gain, bias, out = plan.buffers(6)
    inverse = plan.scratch(channels)
    for part, start, count in _split(plan, rows, channels):
        part.call(invert, variance, epsilon, channels, inverse)
        part.call(
            normalize, x + start * channels, count, channels, mean, inverse, gain, bias, out + start * channels, kind
        )


@planner
def plan_normalize_backward(
    plan: Plan, shape: Shape, epsilon: float, activation: str, measured: bool, want_dx: bool
) -> None:
    kind = CODE[activation], UNARY[activation].saves == "input"
    rows, channels = shape
    x, mean, variance, gain, bias, dy, dx, dgain, dbias = plan.buffers(9)
    inverse = plan.shared(channels)
    pitch = spaced(channels)
    plan.phase()[0].call(invert, variance, epsilon, channels, inverse)
    layer = channels, mean, inverse, gain, bias

    shares = _segments(plan, rows, channels)
    sums = plan.shared(len(shares) * 2 * pitch)
    for index, (part, start, count) in enumerate(shares):
        at = start * channels
        share = sums + index * 2 * pitch
        part.call(backward, x + at, count, *layer, dy + at, share, share + pitch, 0, dx, *kind, True)
    (part,) = plan.phase()
    part.call(add_segments, sums, 2 * pitch, len(shares), channels, dgain)
    part.call(add_segments, sums + pitch, 2 * pitch, len(shares), channels, dbias)
    if want_dx:
        for part, start, count in _split(plan, rows, channels):
            at = start * channels
            part.call(backward, x + at, count, *layer, dy + at, dgain, dbias, measured / rows, dx + at, *kind, False)
