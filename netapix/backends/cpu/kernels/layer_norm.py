"""Layer norm, a row at a time. The backward pass recomputes the statistics, which is cheaper than storing them.

The `plan_` functions compute nothing: they append kernel calls to each thread's *job*. They divide the rows among
threads by an estimate of the `work` in vector instructions. `load(address, count)` gives zeros past `count` lanes.
"""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Floats, Vector, first_lanes, inline, lane_sum, load, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.batch_norm import split_into_segments, sum_segments
from netapix.backends.cpu.kernels.blocks import fill
from netapix.backends.cpu.kernels.rows import flush_sums
from netapix.backends.cpu.runtime.plan import Plan, planner
from netapix.backends.cpu.runtime.sizes import padded_stride

SEGMENT_ROWS = 256  # sums are float32 within a segment of this many rows, and float64 over the segments


@inline
def mean_and_inverse_std(x: Floats, size: int, epsilon: float) -> tuple[Vector, Vector]:
    """One row's mean and 1/std, in every lane. `flush_sums` moves float32 sums into `total`, to limit rounding."""
    lane_sums = splat(0)
    total = 0.0
    for i in range(0, size, LANES):
        lane_sums, total = flush_sums(lane_sums + load(x + i, size - i), total, i)
    mean = splat((total + lane_sum(lane_sums)) / size)

    lane_sums = splat(0)
    total = 0.0
    for i in range(0, size, LANES):
        deviation = where(first_lanes(size - i), load(x + i, size - i) - mean, 0)
        lane_sums, total = flush_sums(lane_sums + deviation * deviation, total, i)
    variance = (total + lane_sum(lane_sums)) / size
    return mean, splat(1 / math.sqrt(variance + epsilon))


@Kernel
def layer_norm(x: Floats, gain: Floats, bias: Floats, out: Floats, rows: int, size: int, epsilon: float) -> None:
    for row in range(rows):
        x_row = x + row * size
        out_row = out + row * size
        mean, inverse_std = mean_and_inverse_std(x_row, size, epsilon)
        for i in range(0, size, LANES):
            remaining = size - i
            x_hat = (load(x_row + i, remaining) - mean) * inverse_std
            store(out_row + i, x_hat * load(gain + i, remaining) + load(bias + i, remaining), remaining)


@Kernel
def layer_norm_backward(
    x: Floats, gain: Floats, dy: Floats, dx: Floats, dgain: Floats, dbias: Floats, rows: int, size: int, epsilon: float
) -> None:
    """Write `dx`, and add to `dgain` and `dbias`, which must be padded to a multiple of `LANES`.

    With g = dy·gain, dx = (g - mean(g) - x_hat·mean(g·x_hat)) / std.
    """
    for row in range(rows):
        x_row = x + row * size
        dy_row = dy + row * size
        g_sums = splat(0)
        g_x_hat_sums = splat(0)
        mean, inverse_std = mean_and_inverse_std(x_row, size, epsilon)
        for i in range(0, size, LANES):
            x_hat = (load(x_row + i, size - i) - mean) * inverse_std
            gradient = load(dy_row + i, size - i)
            store(dgain + i, load(dgain + i) + gradient * x_hat)
            store(dbias + i, load(dbias + i) + gradient)
            g = gradient * load(gain + i, size - i)
            g_sums += g
            g_x_hat_sums += g * x_hat

        g_mean = splat(lane_sum(g_sums) / size)
        g_x_hat_mean = splat(lane_sum(g_x_hat_sums) / size)
        for i in range(0, size, LANES):
            remaining = size - i
            x_hat = (load(x_row + i, remaining) - mean) * inverse_std
            g = load(dy_row + i, remaining) * load(gain + i, remaining)
            store(dx + row * size + i, inverse_std * (g - g_mean - x_hat * g_x_hat_mean), remaining)


@planner
def plan_layer_norm(plan: Plan, rows: int, size: int, epsilon: float) -> None:
    x, gain, bias, out = plan.buffers(4)
    for job, start, count in plan.parallel_phase(rows, work=rows * (40 + 12 * size / LANES)):
        offset = start * size
        job.call(layer_norm, x + offset, gain, bias, out + offset, count, size, epsilon)


@planner
def plan_layer_norm_backward(plan: Plan, rows: int, size: int, epsilon: float) -> None:
    """The threads divide the rows, and a last phase adds up their partial `dgain` and `dbias`."""
    x, gain, dy, dx, dgain, dbias = plan.buffers(6)
    stride = padded_stride(size)
    jobs = plan.parallel_phase(rows, work=rows * (80 + 30 * size / LANES))
    segments = split_into_segments(jobs, SEGMENT_ROWS)
    segment_stride = 2 * stride  # each segment has a row of dgain, and then one of dbias
    partials = plan.shared_scratch(len(segments) * segment_stride)
    for index, (job, start, count) in enumerate(segments):
        offset = start * size
        dgain_partial = partials + index * segment_stride
        dbias_partial = dgain_partial + stride
        job.call(fill, dgain_partial, segment_stride, 0)  # zeroes both rows
        job.call(
            layer_norm_backward, x + offset, gain, dy + offset, dx + offset, dgain_partial, dbias_partial,
            count, size, epsilon,
        )  # fmt: skip

    job = plan.serial_phase()
    job.call(sum_segments, partials, segment_stride, len(segments), size, dgain)
    job.call(sum_segments, partials + stride, segment_stride, len(segments), size, dbias)
