"""The losses and their gradients, a row at a time. A smoothed target is target_scale·target + target_offset.

The `plan_` functions divide the rows among threads; a `job` collects one thread's kernel calls. A row is read in
vectors of `LANES` floats, and `first_lanes` masks off those past its end.
"""

from __future__ import annotations

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import (
    Constant,
    Floats,
    first_lanes,
    inline,
    lane_sum,
    load,
    splat,
    store,
    where,
)
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.functions import exp, logistic, sign, softplus
from netapix.backends.cpu.kernels.rows import flush_sums, row_maximum, softmax_work
from netapix.backends.cpu.runtime.plan import Plan, planner
from netapix.backends.functions import CODE
from netapix.backends.types import Loss, Shape

CROSS_ENTROPY = CODE["entropy"]  # softmax cross-entropy, on logits
BINARY = CODE["binary"]  # binary cross-entropy, on logits
MAE = CODE["mae"]  # any other `kind` is the squared error


@inline
def max_and_sum_exp(x: Floats, size: int) -> tuple[float, float]:
    """A row's maximum, and its sum of exp(x - maximum).

    `flush_sums` moves the float32 lane sums into the float64 total at intervals, to limit the rounding error.
    """
    row_max = row_maximum(x, size)
    lane_sums = splat(0)
    total = 0.0
    for i in range(0, size, LANES):
        exponentials = where(first_lanes(size - i), exp(load(x + i, size - i) - row_max), 0)
        lane_sums, total = flush_sums(lane_sums + exponentials, total, i)
    return row_max, total + lane_sum(lane_sums)


@Kernel
def row_losses(
    y: Floats, target: Floats, weights: Floats, out: Floats, rows: int, size: int, target_scale: float,
    target_offset: float, cap: float, kind: Constant, has_weights: Constant,
) -> None:  # fmt: skip
    """Each row's summed loss, times its weight. `cap` limits each -ln(p) of the cross-entropy."""
    for row in range(rows):
        stop = (row + 1) * size
        lane_sums = splat(0)
        total = 0.0
        row_max, sum_exp = max_and_sum_exp(y + row * size, size) if kind == CROSS_ENTROPY else (0, 1)
        log_sum_exp = np.log(np.float32(sum_exp))
        for i in range(row * size, stop, LANES):
            value = load(y + i, stop - i)
            label = target_scale * load(target + i, stop - i) + target_offset
            if kind == CROSS_ENTROPY:
                negative_log_p = (row_max - value) + log_sum_exp
                term = label * where(negative_log_p > cap, cap, negative_log_p)
            elif kind == BINARY:
                term = softplus(value) - value * label
            else:
                term = abs(value - label) if kind == MAE else (value - label) * (value - label)
            lane_sums, total = flush_sums(lane_sums + where(first_lanes(stop - i), term, 0), total, i - row * size)
        out[row] = (total + lane_sum(lane_sums)) * (weights[row] if has_weights else 1)


@Kernel
def scaled_sum(values: Floats, count: int, scale: float, out: Floats) -> None:
    total = 0.0
    for index in range(count):
        total += values[index]
    out[0] = scale * total


@Kernel
def row_gradients(
    y: Floats, target: Floats, weights: Floats, grad_loss: Floats, dy: Floats, rows: int, size: int,
    target_scale: float, target_offset: float, scale: float, kind: Constant, has_weights: Constant,
) -> None:  # fmt: skip
    """dy = grad_loss·scale·d(row_losses)/dy. It ignores `cap`, which only limits the reported loss."""
    for row in range(rows):
        stop = (row + 1) * size
        factor = scale * grad_loss[0] * (weights[row] if has_weights else 1)
        row_max, sum_exp = max_and_sum_exp(y + row * size, size) if kind == CROSS_ENTROPY else (0, 1)

        # The cross-entropy's gradient is softmax(y)·Σ label - label, and the labels need not sum to 1.
        lane_sums = splat(0)
        total = 0.0
        for i in range(row * size, stop, LANES):
            lane_sums, total = flush_sums(lane_sums + load(target + i, stop - i), total, i - row * size)
        softmax_scale = (target_scale * (total + lane_sum(lane_sums)) + size * target_offset) / sum_exp

        for i in range(row * size, stop, LANES):
            value = load(y + i, stop - i)
            label = target_scale * load(target + i, stop - i) + target_offset
            if kind == CROSS_ENTROPY:
                gradient = softmax_scale * exp(value - row_max) - label
            elif kind == BINARY:
                gradient = logistic(value) - label
            else:
                gradient = sign(value - label) if kind == MAE else 2 * (value - label)
            store(dy + i, factor * gradient, stop - i)


@planner
def plan_loss(plan: Plan, loss: Loss, shape: Shape, scale: float, has_weights: bool) -> None:
    """out = scale·Σ of the rows' weighted losses. A row's loss is a sum for `CROSS_ENTROPY`, and else a mean."""
    rows, size = shape
    y, target, weights, out = plan.buffers(4)
    target_scale, target_offset, row_scale = loss.coefficients(size)
    settings = (target_scale, target_offset, loss.cap, CODE[loss.kind], has_weights)
    losses = plan.shared_scratch(rows)
    for job, start, count in plan.parallel_phase(rows, softmax_work(rows, size)):
        offset = start * size
        job.call(row_losses, y + offset, target + offset, weights + start, losses + start, count, size, *settings)
    plan.serial_phase().call(scaled_sum, losses, rows, scale * row_scale, out)


@planner
def plan_loss_backward(plan: Plan, loss: Loss, shape: Shape, scale: float, has_weights: bool) -> None:
    rows, size = shape
    y, target, weights, grad_loss, dy = plan.buffers(5)
    target_scale, target_offset, row_scale = loss.coefficients(size)
    settings = (target_scale, target_offset, scale * row_scale, CODE[loss.kind], has_weights)
    for job, start, count in plan.parallel_phase(rows, softmax_work(rows, size)):
        offset = start * size
        buffers = (y + offset, target + offset, weights + start, grad_loss, dy + offset)
        job.call(row_gradients, *buffers, count, size, *settings)
