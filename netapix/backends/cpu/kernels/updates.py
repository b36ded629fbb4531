"""The optimizers' kernels. One pass does the clipping, the penalties, the moments and the weights.

The `plan_` functions compute nothing: they append kernel calls to each thread's *job*. They divide the weights among
threads by an estimate of the `work` in vector instructions. A kernel is compiled for each value of a `Constant`.
"""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import (
    Constant,
    Floats,
    Ints,
    Vector,
    inline,
    lane_max,
    lane_sum,
    load,
    splat,
    sqrt,
    store,
    where,
)
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import add_row, fill_row
from netapix.backends.cpu.kernels.functions import sign
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob, planner
from netapix.backends.cpu.runtime.sizes import CACHE_LINE
from netapix.backends.functions import CODE
from netapix.backends.types import CLIP_EPSILON, Shape, Update

GRADIENT = CODE["gradient"]  # SGD whose momentum accumulates lr·grad, where plain SGD's accumulates grad
ADAM = CODE["adam"]
RMSPROP = CODE["rmsprop"]
MIN_MOMENT = 1e-30
# Indices into `coefficients`, which change with each step. A bias correction is Adam's 1 / (1 - beta^step), or else 1.
LEARNING_RATE, BIAS_CORRECTION1, BIAS_CORRECTION2 = range(3)
FLOAT32_RUN = 4096  # squares that are summed in float32, before the sum goes on in float64


@inline
def flush_tiny(moment: Vector) -> Vector:
    """Zero a tiny moment. Without gradients it would decay into denormal numbers, which stall some processors."""
    return where(abs(moment) < MIN_MOMENT, 0, moment)


@inline
def update_range(
    coefficients: Floats, clip_factor: Floats, dw: Floats, w: Floats, moments1: Floats, moments2: Floats, count: int,
    momentum: float, one_minus_beta2: float, epsilon: float, l1: float, l2: float, decay: float, lr_factor: float,
    rule: int, has_penalty: int, has_momentum: int,
) -> None:  # fmt: skip
    """One optimizer step on `count` weights, in place.

    `momentum` is also Adam's beta1, and beta2 is also RMSProp's alpha. `decay` is decoupled, as in AdamW.
    """
    lr = splat(lr_factor * coefficients[LEARNING_RATE])
    scale = splat(clip_factor[0])
    bias_correction2 = splat(coefficients[BIAS_CORRECTION2])
    adam_lr = lr * coefficients[BIAS_CORRECTION1]
    for i in range(0, count, LANES):
        remaining = count - i
        weight = load(w + i, remaining)
        grad = scale * load(dw + i, remaining)
        if has_penalty:
            grad += l1 * sign(weight) + l2 * weight
            weight -= lr * decay * weight
        denominator = splat(1)
        if rule == ADAM or rule == RMSPROP:  # noqa: SIM109 (a tuple would not fold away)
            moment2 = load(moments2 + i, remaining)
            moment2 += one_minus_beta2 * (grad * grad - moment2)
            store(moments2 + i, flush_tiny(moment2), remaining)
            denominator = sqrt(moment2 * bias_correction2) + epsilon
        moment1 = load(moments1 + i, remaining) if has_momentum else splat(0)
        if rule == GRADIENT:
            moment1 = lr * grad + momentum * moment1
            step = moment1
        elif rule == ADAM:
            moment1 += (1 - momentum) * (grad - moment1)
            step = adam_lr * moment1 / denominator
        else:  # SGD or RMSProp
            moment1 = momentum * moment1 + grad / denominator
            step = lr * moment1
        if has_momentum:
            store(moments1 + i, flush_tiny(moment1), remaining)
        store(w + i, weight - step, remaining)


@Kernel
def update_weights(
    coefficients: Floats, clip_factor: Floats, dw: Floats, w: Floats, moments1: Floats, moments2: Floats, count: int,
    momentum: float, one_minus_beta2: float, epsilon: float, l1: float, l2: float, decay: float, lr_factor: float,
    rule: Constant, has_penalty: Constant, has_momentum: Constant,
) -> None:  # fmt: skip
    update_range(
        coefficients, clip_factor, dw, w, moments1, moments2, count, momentum, one_minus_beta2, epsilon, l1, l2, decay,
        lr_factor, rule, has_penalty, has_momentum,
    )  # fmt: skip


@Kernel
def update_rows(
    is_used: Floats, rows: int, coefficients: Floats, clip_factor: Floats, dw: Floats, w: Floats, moments1: Floats,
    moments2: Floats, width: int, momentum: float, one_minus_beta2: float, epsilon: float, l1: float, l2: float,
    decay: float, lr_factor: float, rule: Constant, has_penalty: Constant, has_momentum: Constant,
) -> None:  # fmt: skip
    """Update the rows of an embedding that `add_rows` has marked in `is_used`, and clear their marks and gradients.

    Adjacent rows are updated as one range. The commonest tokens come first, so ranges are long.
    """
    row = 0
    while row < rows:
        if row % LANES == 0 and lane_max(load(is_used + row, rows - row)) == 0:  # a whole vector of unused rows
            row += LANES
            continue
        start = row
        while row < rows and is_used[row]:
            is_used[row] = 0
            row += 1
        if row == start:
            row += 1
            continue
        offset = int(start) * width
        count = int(row - start) * width
        update_range(
            coefficients, clip_factor, dw + offset, w + offset, moments1 + offset, moments2 + offset, count, momentum,
            one_minus_beta2, epsilon, l1, l2, decay, lr_factor, rule, has_penalty, has_momentum,
        )  # fmt: skip
        fill_row(dw + offset, count, 0)


@Kernel
def add_rows(
    dy: Floats, indices: Ints, index_count: int, dw: Floats, is_used: Floats, width: int, start: int, stop: int
) -> None:
    """dw[indices] += dy, with a mark in `is_used`. It takes only rows `start` to `stop`, so threads never race."""
    for position in range(index_count):
        if start <= indices[position] < stop:
            add_row(dy + position * width, dw + indices[position] * width, width)
            is_used[indices[position]] = 1


@Kernel
def blend(x: Floats, rate: Floats, average: Floats, count: int) -> None:
    """One step of an exponential moving average: average += rate·(x - average)."""
    factor = splat(rate[0])
    for i in range(0, count, LANES):
        previous = load(average + i, count - i)
        store(average + i, previous + factor * (load(x + i, count - i) - previous), count - i)


@Kernel
def sum_squares(x: Floats, count: int, out: Floats) -> None:
    total = 0.0
    for start in range(0, count, FLOAT32_RUN):
        squares = splat(0)
        for i in range(start, min(start + FLOAT32_RUN, count), LANES):
            value = load(x + i, count - i)
            squares += value * value
        total += lane_sum(squares)
    out[0] = total


@Kernel
def add_partials(partials: Floats, count: int, out: Floats) -> None:
    """Add up the threads' results, each of which has a cache line to itself."""
    for index in range(count):
        out[0] += partials[index * CACHE_LINE]


@Kernel
def compute_clip_factor(squared_norm: Floats, out: Floats, max_norm: float) -> None:
    factor = max_norm / (math.sqrt(squared_norm[0]) + CLIP_EPSILON)
    out[0] = 1 if factor > 1 else factor


def _hyperparameters(update: Update) -> tuple[float, ...]:
    """The update kernels' arguments from `momentum` on."""
    penalties = (update.l1, update.l2, update.decay)
    has_penalty = any(penalties)
    has_momentum = update.momentum != 0
    constants = (CODE[update.rule], has_penalty, has_momentum)
    return update.momentum, 1 - update.beta2, update.epsilon, *penalties, update.lr_factor, *constants


def call_update(job: ThreadJob, update: Update, count: int, *buffers: Address) -> None:
    """Append the update of `count` weights. `buffers` are the arguments of `update_weights` before `count`."""
    job.call(update_weights, *buffers, count, *_hyperparameters(update))


@planner
def plan_add_rows(plan: Plan, shape: Shape, index_count: int) -> None:
    rows, width = shape
    dy, indices, dw, is_used = plan.buffers(4)
    # Every thread reads all the indices, so only wide rows are worth dividing among them.
    for job, start, count in plan.parallel_phase(rows, work=index_count * (width // LANES), unit=CACHE_LINE):
        job.call(add_rows, dy, indices, index_count, dw, is_used, width, start, start + count)


@planner
def plan_update_rows(plan: Plan, update: Update, shape: Shape) -> None:
    rows, width = shape
    is_used, coefficients, clip_factor, dw, w, moments1, moments2 = plan.buffers(7)
    hyperparameters = _hyperparameters(update)
    for job, start, count in plan.parallel_phase(rows, work=rows * (width // LANES), unit=CACHE_LINE):
        offset = start * width
        job.call(
            update_rows, is_used + start, count, coefficients, clip_factor,
            dw + offset, w + offset, moments1 + offset, moments2 + offset, width, *hyperparameters,
        )  # fmt: skip


@planner
def plan_update(plan: Plan, update: Update, size: int) -> None:
    coefficients, clip_factor, dw, w, moment1, moment2 = plan.buffers(6)
    for job, start, count in plan.parallel_phase(size, work=12 * size / LANES, unit=CACHE_LINE):
        call_update(
            job, update, count, coefficients, clip_factor, dw + start, w + start, moment1 + start, moment2 + start
        )


@planner
def plan_add_squares(plan: Plan, size: int) -> None:
    """out += sum(x²), towards the gradient's norm for clipping."""
    x, out = plan.buffers(2)
    jobs = plan.parallel_phase(size, work=4 * size / LANES, unit=CACHE_LINE)
    partials = plan.shared_scratch(len(jobs) * CACHE_LINE)
    for index, (job, start, count) in enumerate(jobs):
        job.call(sum_squares, x + start, count, partials + index * CACHE_LINE)
    plan.serial_phase().call(add_partials, partials, len(jobs), out)


@planner
def plan_clip_factor(plan: Plan, max_norm: float) -> None:
    plan.serial_phase().call(compute_clip_factor, *plan.buffers(2), max_norm)


@planner
def plan_blend(plan: Plan, size: int) -> None:
    x, rate, average = plan.buffers(3)
    for job, start, count in plan.parallel_phase(size, work=6 * size / LANES, unit=CACHE_LINE):
        job.call(blend, x + start, rate, average + start, count)
