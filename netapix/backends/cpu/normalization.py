"""Batch normalisation of [rows, channels], with its activation. It is bound by memory, so passes are what count."""

from __future__ import annotations

from netapix.backends.cpu.blocks import add_up, fill_run
from netapix.backends.cpu.compiler import Kernel
from netapix.backends.cpu.functions import activate, through
from netapix.backends.cpu.plan import Part, Plan, ceiling, planner, spaced
from netapix.backends.cpu.simd import Constant, Floats, Vector, inline, load, splat, sqrt, store, where
from netapix.backends.cpu.target import LANES
from netapix.backends.types import NORM_EPSILON, NORM_MOMENTUM, Shape

# Rows are taken in blocks that stay in the first-level cache while each vector of channels has its turn.
# Summing block by block also keeps float32's rounding small.
BLOCK = 32


@inline
def inverse_deviation(variance: Floats, lanes: int) -> Vector:
    return 1 / sqrt(load(variance, lanes) + NORM_EPSILON)


@Kernel
def measure(x: Floats, rows: int, channels: int, origin: Floats, sums: Floats, pitch: int) -> None:
    """Sum x - origin and its square. An origin among the data keeps a large mean from swamping the variance."""
    fill_run(sums, 2 * pitch, 0)
    for start in range(0, rows, BLOCK):
        for channel in range(0, channels, LANES):
            lanes = channels - channel
            centre, total, squares = load(origin + channel, lanes), splat(0), splat(0)
            for row in range(start, min(start + BLOCK, rows)):
                offset = load(x + row * channels + channel, lanes) - centre
                total += offset
                squares += offset * offset
            store(sums + channel, load(sums + channel) + total)
            store(sums + pitch + channel, load(sums + pitch + channel) + squares)


@Kernel
def conclude(
    origin: Floats, sums: Floats, pitch: int, rows: int, channels: int,
    mean: Floats, variance: Floats, running_mean: Floats, running_variance: Floats,
) -> None:  # fmt: skip
    for at in range(0, channels, LANES):
        lanes, offset = channels - at, load(sums + at) / rows
        centre, spread = load(origin + at, lanes) + offset, load(sums + pitch + at) / rows - offset * offset
        spread = where(spread < 0, 0, spread)
        store(mean + at, centre, lanes)
        store(variance + at, spread, lanes)
        old_mean, old_variance = load(running_mean + at, lanes), load(running_variance + at, lanes)
        store(running_mean + at, old_mean + NORM_MOMENTUM * (centre - old_mean), lanes)
        store(
            running_variance + at, old_variance + NORM_MOMENTUM * (spread * (rows / (rows - 1)) - old_variance), lanes
        )


@Kernel
def invert(variance: Floats, channels: int, inverse: Floats) -> None:
    for at in range(0, channels, LANES):
        store(inverse + at, inverse_deviation(variance + at, channels - at))


@Kernel
def normalize(
    x: Floats, rows: int, channels: int, mean: Floats, inverse: Floats, gain: Floats, bias: Floats, out: Floats,
    kind: Constant,
) -> None:  # fmt: skip
    for start in range(0, rows, BLOCK):
        for channel in range(0, channels, LANES):
            lanes = channels - channel
            centre, shift = load(mean + channel, lanes), load(bias + channel, lanes)
            scale = load(inverse + channel) * load(gain + channel, lanes)
            for row in range(start, min(start + BLOCK, rows)):
                at = row * channels + channel
                store(out + at, activate((load(x + at, lanes) - centre) * scale + shift, kind), lanes)


@Kernel
def backward(
    x: Floats, rows: int, channels: int, mean: Floats, inverse: Floats, gain: Floats, bias: Floats, dy: Floats,
    dgain: Floats, dbias: Floats, weight: float, dx: Floats, kind: Constant, summing: Constant,
) -> None:  # fmt: skip
    """Either of the two passes: sum `dgain` and `dbias`, or use them, times `weight`, to write `dx`.

    The layer's output is worked out again from its input, which is cheaper than reading it.
    """
    if summing:
        fill_run(dgain, channels, 0)
        fill_run(dbias, channels, 0)
    for start in range(0, rows, BLOCK):
        for channel in range(0, channels, LANES):
            lanes, narrowing = channels - channel, load(inverse + channel)
            centre, shift = load(mean + channel, lanes), load(bias + channel, lanes)
            scale = narrowing * load(gain + channel, lanes)
            gain_sum, bias_sum = load(dgain + channel, lanes), load(dbias + channel, lanes)
            products, total = splat(0), splat(0)
            for row in range(start, min(start + BLOCK, rows)):
                at = row * channels + channel
                offset = load(x + at, lanes) - centre
                dz = through(activate(offset * scale + shift, kind), load(dy + at, lanes), kind)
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


@planner
def plan_moments(plan: Plan, rows: int, channels: int) -> None:
    x, *figures = plan.buffers(5)
    pitch, shares = spaced(channels), _split(plan, rows, channels)
    sums = plan.shared(len(shares) * 2 * pitch)
    for thread, (part, start, count) in enumerate(shares):
        part.call(measure, x + start * channels, count, channels, x, sums + thread * 2 * pitch, pitch)
    (part,) = plan.phase()
    part.call(add_up, sums, 2 * pitch, len(shares), 2 * pitch, sums)
    part.call(conclude, x, sums, pitch, rows, channels, *figures)


@planner
def plan_normalize(plan: Plan, shape: Shape, kind: int) -> None:
    rows, channels = shape
    x, mean, variance, gain, bias, out = plan.buffers(6)
    inverse = plan.scratch(channels)
    for part, start, count in _split(plan, rows, channels):
        part.call(invert, variance, channels, inverse)
        part.call(
            normalize, x + start * channels, count, channels, mean, inverse, gain, bias, out + start * channels, kind
        )


@planner
def plan_normalize_backward(plan: Plan, shape: Shape, kind: int, measured: bool, want_dx: bool) -> None:
    rows, channels = shape
    x, mean, variance, gain, bias, dy, dx, dgain, dbias = plan.buffers(9)
    inverse, pitch = plan.shared(channels), spaced(channels)
    plan.phase()[0].call(invert, variance, channels, inverse)
    layer = channels, mean, inverse, gain, bias

    shares = _split(plan, rows, channels)
    sums = plan.shared(len(shares) * 2 * pitch)
    for thread, (part, start, count) in enumerate(shares):
        at, share = start * channels, sums + thread * 2 * pitch
        part.call(backward, x + at, count, *layer, dy + at, share, share + pitch, 0, dx, kind, True)
    (part,) = plan.phase()
    part.call(add_up, sums, 2 * pitch, len(shares), channels, dgain)
    part.call(add_up, sums + pitch, 2 * pitch, len(shares), channels, dbias)
    if want_dx:
        for part, start, count in _split(plan, rows, channels):
            at = start * channels
            part.call(backward, x + at, count, *layer, dy + at, dgain, dbias, measured / rows, dx + at, kind, False)
