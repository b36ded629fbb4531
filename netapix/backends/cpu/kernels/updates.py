"""The optimizers' kernels. Clipping, penalties, state and weights take one pass together."""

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
from netapix.backends.cpu.kernels.blocks import add_run, fill_run
from netapix.backends.cpu.kernels.functions import sign
from netapix.backends.cpu.runtime.plan import LINE, Address, Part, Plan, planner
from netapix.backends.functions import CODE
from netapix.backends.types import Shape, Update

GRADIENT = CODE["gradient"]
ADAM = CODE["adam"]
RMSPROP = CODE["rmsprop"]


@inline
def flushed(state: Vector) -> Vector:
    """The state of a weight that gets no gradient decays towards denormal numbers, which stall some processors."""
    return where(abs(state) < 1e-30, 0, state)


@inline
def update_run(
    coefficients: Floats, factor: Floats, dw: Floats, w: Floats, means: Floats, squares: Floats, count: int,
    momentum: float, fresh: float, epsilon: float, l1: float, l2: float, decay: float, lr_factor: float,
    rule: int, penalised: int, has_momentum: int,
) -> None:  # fmt: skip
    rate = splat(lr_factor * coefficients[0])
    scale = splat(factor[0])
    square_correction = splat(coefficients[2])
    adam_rate = rate * coefficients[1]
    for at in range(0, count, LANES):
        lanes = count - at
        weight = load(w + at, lanes)
        g = scale * load(dw + at, lanes)
        if penalised:
            g += l1 * sign(weight) + l2 * weight
            weight -= rate * decay * weight
        root = splat(1)
        if rule == ADAM or rule == RMSPROP:  # noqa: SIM109 (a tuple would not fold away)
            square = load(squares + at, lanes)
            square += fresh * (g * g - square)
            store(squares + at, flushed(square), lanes)
            root = sqrt(square * square_correction) + epsilon
        mean = load(means + at, lanes) if has_momentum else splat(0)
        if rule == GRADIENT:
            step = mean = rate * g + momentum * mean
        elif rule == ADAM:
            mean += (1 - momentum) * (g - mean)
            step = adam_rate * mean / root
        else:
            mean = momentum * mean + g / root
            step = rate * mean
        if has_momentum:
            store(means + at, flushed(mean), lanes)
        store(w + at, weight - step, lanes)


@Kernel
def update(
    coefficients: Floats, factor: Floats, dw: Floats, w: Floats, means: Floats, squares: Floats, count: int,
    momentum: float, fresh: float, epsilon: float, l1: float, l2: float, decay: float, lr_factor: float,
    rule: Constant, penalised: Constant, has_momentum: Constant,
) -> None:  # fmt: skip
    update_run(
        coefficients, factor, dw, w, means, squares, count, momentum, fresh, epsilon, l1, l2, decay, lr_factor,
        rule, penalised, has_momentum,
    )  # fmt: skip


@Kernel
def update_rows(
    used: Floats, rows: int, coefficients: Floats, factor: Floats, dw: Floats, w: Floats, means: Floats,
    squares: Floats, width: int, momentum: float, fresh: float, epsilon: float, l1: float, l2: float, decay: float,
    lr_factor: float, rule: Constant, penalised: Constant, has_momentum: Constant,
) -> None:  # fmt: skip
    """Neighbouring rows that were used go as one run. The commonest tokens come first, so there are long ones."""
    row = 0
    while row < rows:
        if row % LANES == 0 and lane_max(load(used + row, rows - row)) == 0:
            row += LANES
            continue
        start = row
        while row < rows and used[row]:
            used[row] = 0
            row += 1
        if row == start:
            row += 1
            continue
        at = int(start) * width
        count = int(row - start) * width
        update_run(
            coefficients, factor, dw + at, w + at, means + at, squares + at, count, momentum, fresh, epsilon, l1, l2,
            decay, lr_factor, rule, penalised, has_momentum,
        )  # fmt: skip
        fill_run(dw + at, count, 0)


@Kernel
def add_rows(
    dy: Floats, indices: Ints, picks: int, dw: Floats, used: Floats, width: int, first: int, stop: int
) -> None:
    """Only the rows from `first` to `stop` are this call's to write."""
    for pick in range(picks):
        if first <= indices[pick] < stop:
            add_run(dy + pick * width, dw + indices[pick] * width, width)
            used[indices[pick]] = 1


@Kernel
def blend(x: Floats, share: Floats, average: Floats, count: int) -> None:
    factor = splat(share[0])
    for at in range(0, count, LANES):
        before = load(average + at, count - at)
        store(average + at, before + factor * (load(x + at, count - at) - before), count - at)


@Kernel
def sum_squares(x: Floats, count: int, out: Floats) -> None:
    total = 0.0
    for start in range(0, count, 4096):
        squares = splat(0)
        for at in range(start, min(start + 4096, count), LANES):
            value = load(x + at, count - at)
            squares += value * value
        total += lane_sum(squares)
    out[0] = total


@Kernel
def add_shares(shares: Floats, count: int, out: Floats) -> None:
    for index in range(count):
        out[0] += shares[index * LINE]


@Kernel
def clip_factor(squares: Floats, out: Floats, limit: float) -> None:
    factor = limit / (math.sqrt(squares[0]) + 1e-6)
    out[0] = 1 if factor > 1 else factor


def _settings(how: Update) -> tuple[float, ...]:
    variant = CODE[how.rule], any((how.l1, how.l2, how.decay)), how.momentum != 0
    return how.momentum, 1 - how.beta2, how.epsilon, how.l1, how.l2, how.decay, how.lr_factor, *variant


def call_update(part: Part, how: Update, count: int, *buffers: Address) -> None:
    part.call(update, *buffers, count, *_settings(how))


@planner
def plan_add_rows(plan: Plan, shape: Shape, picks: int) -> None:
    rows, width = shape
    dy, indices, dw, used = plan.buffers(4)
    # Every thread reads all the indices, so only wide rows are worth sharing out.
    for part, start, count in plan.split(rows, picks * (width // LANES), LINE):
        part.call(add_rows, dy, indices, picks, dw, used, width, start, start + count)


@planner
def plan_update_rows(plan: Plan, how: Update, shape: Shape) -> None:
    rows, width = shape
    used, coefficients, factor, *buffers = plan.buffers(7)
    for part, start, count in plan.split(rows, rows * (width // LANES), LINE):
        own = (buffer + start * width for buffer in buffers)
        part.call(update_rows, used + start, count, coefficients, factor, *own, width, *_settings(how))


@planner
def plan_update(plan: Plan, how: Update, size: int) -> None:
    coefficients, factor, *buffers = plan.buffers(6)
    for part, start, count in plan.split(size, 12 * size / LANES, LINE):
        call_update(part, how, count, coefficients, factor, *(buffer + start for buffer in buffers))


@planner
def plan_add_squares(plan: Plan, size: int) -> None:
    x, out = plan.buffers(2)
    pieces = plan.split(size, 4 * size / LANES, LINE)
    shares = plan.shared(len(pieces) * LINE)
    for thread, (part, start, count) in enumerate(pieces):
        part.call(sum_squares, x + start, count, shares + thread * LINE)
    plan.phase()[0].call(add_shares, shares, len(pieces), out)


@planner
def plan_clip_factor(plan: Plan, limit: float) -> None:
    plan.phase()[0].call(clip_factor, *plan.buffers(2), limit)


@planner
def plan_blend(plan: Plan, size: int) -> None:
    x, share, average = plan.buffers(3)
    for part, start, count in plan.split(size, 6 * size / LANES, LINE):
        part.call(blend, x + start, share, average + start, count)
