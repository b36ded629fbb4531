"""Batch normalisation of [rows, channels], with its activation. It is bound by memory, so it makes few passes.

The `plan_` functions list each thread's kernel calls (its job), in phases that end with a barrier. `work` is an
estimate in vector instructions.
"""

from __future__ import annotations

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, Words, inline, load, prefetch, splat, sqrt, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import fill_row
from netapix.backends.cpu.kernels.functions import activate, activation_gradient
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob, planner
from netapix.backends.cpu.runtime.sizes import ceil_div, padded_stride, split_into_blocks
from netapix.backends.functions import CODE, UNARY
from netapix.backends.types import NORM_MOMENTUM, Shape

# Rows are taken in blocks that stay in the first-level cache while the loop goes over the vectors of channels. The
# hardware prefetcher cannot follow that order, so each block prefetches the next.
BLOCK_ROWS = 32
# Sums are float32 within a segment of rows, and float64 over the segments.
SEGMENT_ROWS = 128 * BLOCK_ROWS
# The rows of one segment's statistics.
STATISTICS_ROWS = 3
ORIGIN, MEAN_OFFSET, SQUARED_DEVIATIONS = range(STATISTICS_ROWS)
ROW_PASS_COST = 6  # for the cost model: the instructions that one pass spends on a vector


@inline
def prefetch_offset(start: int, row: int, channel: int, channels: int) -> int:
    """The offset to prefetch. As `row` and `channel` advance, it sweeps the next block in memory order.

    Each vector of channels covers `BLOCK_ROWS` vectors of that block, one for each row.
    """
    return (start + BLOCK_ROWS) * channels + channel * BLOCK_ROWS + (row - start) * LANES


@Kernel
def segment_statistics(x: Floats, rows: int, channels: int, statistics: Floats, stride: int) -> None:
    """Write three rows to `statistics`: an origin, the mean minus that origin, and the sum of squared deviations.

    The origin is the first block's mean. The rest is Welford's update, a block at a time: each block is centred on the
    mean of the earlier blocks, so that neither a large mean nor an outlier can swamp the variance.
    """
    origins = statistics + ORIGIN * stride
    mean_offsets = statistics + MEAN_OFFSET * stride
    squared_deviations = statistics + SQUARED_DEVIATIONS * stride
    for channel in range(0, channels, LANES):
        total = splat(0)
        for row in range(min(BLOCK_ROWS, rows)):
            total += load(x + row * channels + channel, channels - channel)
        store(origins + channel, total / min(BLOCK_ROWS, rows))
    fill_row(mean_offsets, 2 * stride, 0)  # and `squared_deviations`, the next row
    for start in range(0, rows, BLOCK_ROWS):
        stop = min(start + BLOCK_ROWS, rows)
        inverse_count = splat(1 / stop)
        for channel in range(0, channels, LANES):
            origin = load(origins + channel)
            mean_offset = load(mean_offsets + channel)
            total = splat(0)
            squares = splat(0)
            for row in range(start, stop):
                prefetch(x + prefetch_offset(start, row, channel, channels))
                deviation = (load(x + row * channels + channel, channels - channel) - origin) - mean_offset
                total += deviation
                squares += deviation * deviation
            store(mean_offsets + channel, mean_offset + total * inverse_count)
            store(
                squared_deviations + channel,
                load(squared_deviations + channel) + (squares - total * total * inverse_count),
            )


@Kernel
def merge_statistics(
    statistics: Floats, stride: int, sizes: Words, segment_count: int, rows: int, channels: int,
    mean: Floats, variance: Floats, running_mean: Floats, running_variance: Floats,
) -> None:  # fmt: skip
    """Combine the segments' statistics in float64, and update the running ones. `sizes` are row counts."""
    for channel in range(channels):
        channel_mean = 0.0
        squared_deviations = 0.0
        for index in range(segment_count):
            segment = statistics + STATISTICS_ROWS * index * stride + channel
            channel_mean += sizes[index] * (np.float64(segment[ORIGIN * stride]) + segment[MEAN_OFFSET * stride])
        channel_mean /= rows
        for index in range(segment_count):
            segment = statistics + STATISTICS_ROWS * index * stride + channel
            deviation = np.float64(segment[ORIGIN * stride]) + segment[MEAN_OFFSET * stride] - channel_mean
            squared_deviations += segment[SQUARED_DEVIATIONS * stride] + sizes[index] * deviation * deviation
        squared_deviations = 0.0 if squared_deviations < 0 else squared_deviations
        mean[channel] = channel_mean
        variance[channel] = squared_deviations / rows
        running_mean[channel] += NORM_MOMENTUM * (channel_mean - running_mean[channel])
        running_variance[channel] += NORM_MOMENTUM * (squared_deviations / (rows - 1) - running_variance[channel])


@Kernel
def sum_segments(sums: Floats, stride: int, segment_count: int, channels: int, out: Floats) -> None:
    """Add up the segments' sums in float64."""
    for channel in range(channels):
        total = 0.0
        for index in range(segment_count):
            total += sums[index * stride + channel]
        out[channel] = total


@Kernel
def inverse_sqrt(variance: Floats, epsilon: float, channels: int, inverse_std: Floats) -> None:
    for i in range(0, channels, LANES):
        store(inverse_std + i, 1 / sqrt(load(variance + i, channels - i) + epsilon))


@Kernel
def normalize(
    x: Floats, rows: int, channels: int, mean: Floats, inverse_std: Floats, gain: Floats, bias: Floats, out: Floats,
    activation: Constant,
) -> None:  # fmt: skip
    """out = activation((x - mean)·inverse_std·gain + bias)"""
    for start in range(0, rows, BLOCK_ROWS):
        for channel in range(0, channels, LANES):
            remaining = channels - channel
            channel_mean = load(mean + channel, remaining)
            channel_bias = load(bias + channel, remaining)
            scale = load(inverse_std + channel) * load(gain + channel, remaining)
            for row in range(start, min(start + BLOCK_ROWS, rows)):
                i = row * channels + channel
                next_offset = prefetch_offset(start, row, channel, channels)
                prefetch(x + next_offset)
                prefetch(out + next_offset)
                z = (load(x + i, remaining) - channel_mean) * scale + channel_bias
                store(out + i, activate(z, activation), remaining)


@Kernel
def normalize_backward(
    x: Floats, rows: int, channels: int, mean: Floats, inverse_std: Floats, gain: Floats, bias: Floats, dy: Floats,
    dgain: Floats, dbias: Floats, inverse_count: float, dx: Floats, activation: Constant, saves_input: Constant,
    is_reduction_pass: Constant,
) -> None:  # fmt: skip
    """One of two passes: the first sums `dgain` and `dbias`, and the second uses them to write `dx`.

    dx = gain·inverse_std·(dz - (dbias + x̂·dgain)·inverse_count), where x̂ is the normalised input, and dz the gradient
    before the activation. `inverse_count` is 1 / rows for batch statistics, and 0 for fixed ones.

    `saves_input` says that the activation's derivative takes its input, and not its output. Both are recomputed from
    `x`, which is cheaper than reading them.
    """
    if is_reduction_pass:
        fill_row(dgain, channels, 0)
        fill_row(dbias, channels, 0)
    for start in range(0, rows, BLOCK_ROWS):
        for channel in range(0, channels, LANES):
            remaining = channels - channel
            channel_inverse_std = load(inverse_std + channel)
            channel_mean = load(mean + channel, remaining)
            channel_bias = load(bias + channel, remaining)
            scale = channel_inverse_std * load(gain + channel, remaining)
            channel_dgain = load(dgain + channel, remaining)
            channel_dbias = load(dbias + channel, remaining)
            dz_deviation_sum = splat(0)
            dz_sum = splat(0)
            for row in range(start, min(start + BLOCK_ROWS, rows)):
                i = row * channels + channel
                next_offset = prefetch_offset(start, row, channel, channels)
                prefetch(x + next_offset)
                prefetch(dy + next_offset)
                if not is_reduction_pass:
                    prefetch(dx + next_offset)
                deviation = load(x + i, remaining) - channel_mean
                z = deviation * scale + channel_bias
                saved = z if saves_input else activate(z, activation)
                dz = activation_gradient(saved, load(dy + i, remaining), activation)
                if is_reduction_pass:
                    dz_deviation_sum += dz * deviation
                    dz_sum += dz
                else:
                    centred_dz = dz - inverse_count * channel_dbias
                    variance_term = deviation * (inverse_count * channel_inverse_std * channel_dgain)
                    store(dx + i, scale * (centred_dz - variance_term), remaining)
            if is_reduction_pass:
                store(dgain + channel, channel_dgain + dz_deviation_sum * channel_inverse_std, remaining)
                store(dbias + channel, channel_dbias + dz_sum, remaining)


def split_into_segments(jobs: list[tuple[ThreadJob, int, int]], max_rows: int) -> list[tuple[ThreadJob, int, int]]:
    """Cut each job's rows into segments, as (job, first row, row count)."""
    segments = []
    for job, start, count in jobs:
        segments += [(job, start + offset, size) for offset, size in split_into_blocks(count, max_rows)]
    return segments


def _phase_over_rows(plan: Plan, rows: int, channels: int) -> list[tuple[ThreadJob, int, int]]:
    return plan.parallel_phase(rows, work=ROW_PASS_COST * rows * ceil_div(channels, LANES))


@planner
def plan_batch_statistics(plan: Plan, rows: int, channels: int) -> None:
    """Each channel's mean and variance: the threads take segments of rows, and then one merges them."""
    x, *outputs = plan.buffers(5)
    stride = padded_stride(channels)
    segments = split_into_segments(_phase_over_rows(plan, rows, channels), SEGMENT_ROWS)
    statistics = plan.shared_scratch(STATISTICS_ROWS * len(segments) * stride)
    for index, (job, start, count) in enumerate(segments):
        job.call(
            segment_statistics,
            x + start * channels,
            count,
            channels,
            statistics + STATISTICS_ROWS * index * stride,
            stride,
        )
    sizes = plan.table("sizes", np.array([count for _, _, count in segments], np.int64))
    plan.serial_phase().call(merge_statistics, statistics, stride, sizes, len(segments), rows, channels, *outputs)


@planner
def plan_normalize(plan: Plan, shape: Shape, epsilon: float, activation: int) -> None:
    rows, channels = shape
    x, mean, variance, gain, bias, out = plan.buffers(6)
    inverse_std = plan.scratch(channels)
    for job, start, count in _phase_over_rows(plan, rows, channels):
        offset = start * channels
        job.call(inverse_sqrt, variance, epsilon, channels, inverse_std)
        job.call(normalize, x + offset, count, channels, mean, inverse_std, gain, bias, out + offset, activation)


@planner
def plan_normalize_backward(
    plan: Plan, shape: Shape, epsilon: float, activation: str, uses_batch_statistics: bool, needs_dx: bool
) -> None:
    """Two passes over the rows: one for `dgain` and `dbias`, and one for `dx`, which needs both."""
    rows, channels = shape
    x, mean, variance, gain, bias, dy, dx, dgain, dbias = plan.buffers(9)
    stride = padded_stride(channels)
    inverse_std = plan.shared_scratch(channels)
    plan.serial_phase().call(inverse_sqrt, variance, epsilon, channels, inverse_std)
    saves_input = UNARY[activation].saves == "input"

    def call_pass(
        job: ThreadJob, start: int, count: int, dgain: Address, dbias: Address, inverse_count: float, is_reduction: bool
    ) -> None:
        offset = start * channels
        job.call(
            normalize_backward,
            x + offset, count, channels, mean, inverse_std, gain, bias, dy + offset,
            dgain, dbias, inverse_count, dx + offset, CODE[activation], saves_input, is_reduction,
        )  # fmt: skip

    segments = split_into_segments(_phase_over_rows(plan, rows, channels), SEGMENT_ROWS)
    partials = plan.shared_scratch(len(segments) * 2 * stride)  # for each segment, a row of dgain and one of dbias
    for index, (job, start, count) in enumerate(segments):
        dgain_partial = partials + index * 2 * stride
        dbias_partial = dgain_partial + stride
        call_pass(job, start, count, dgain_partial, dbias_partial, inverse_count=0, is_reduction=True)

    job = plan.serial_phase()
    job.call(sum_segments, partials, 2 * stride, len(segments), channels, dgain)
    job.call(sum_segments, partials + stride, 2 * stride, len(segments), channels, dbias)

    if needs_dx:
        inverse_count = 1 / rows if uses_batch_statistics else 0
        for job, start, count in _phase_over_rows(plan, rows, channels):
            call_pass(job, start, count, dgain, dbias, inverse_count, is_reduction=False)
