"""Softmax and the losses, a row at a time."""

from __future__ import annotations

import math

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import (
    Constant,
    Floats,
    Vector,
    first,
    inline,
    lane_max,
    lane_sum,
    load,
    maximum,
    splat,
    store,
    where,
)
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.functions import exp, logistic, sign, softplus
from netapix.backends.cpu.runtime.plan import Plan, ceiling, planner
from netapix.backends.functions import CODE
from netapix.backends.types import Loss, Shape

ENTROPY = CODE["entropy"]
BINARY = CODE["binary"]
MAE = CODE["mae"]
RUN = 256 * LANES  # values that are summed in float32; a longer row, such as an image, goes on in float64


@inline
def carried(sums: Vector, total: float, at: int) -> tuple[Vector, float]:
    """At the end of a run, move the lanes' sums into the total."""
    if at % RUN == RUN - LANES:
        return splat(0), total + lane_sum(sums)
    return sums, total


@inline
def largest(x: Floats, size: int) -> float:
    peaks = splat(-math.inf)
    for at in range(0, size, LANES):
        peaks = maximum(peaks, where(first(size - at), load(x + at, size - at), -math.inf))
    return lane_max(peaks)


@inline
def softmax_terms(x: Floats, size: int) -> tuple[float, float]:
    """A row's maximum, and its sum of exp(x - maximum)."""
    peak = largest(x, size)
    sums = splat(0)
    total = 0.0
    for at in range(0, size, LANES):
        sums, total = carried(sums + where(first(size - at), exp(load(x + at, size - at) - peak), 0), total, at)
    return peak, total + lane_sum(sums)


@Kernel
def softmax(x: Floats, out: Floats, rows: int, size: int) -> None:
    for row in range(rows):
        line = x + row * size
        target = out + row * size
        sums = splat(0)
        total = 0.0
        peak = largest(line, size)
        for at in range(0, size, LANES):
            exponentials = where(first(size - at), exp(load(line + at, size - at) - peak), 0)
            store(target + at, exponentials, size - at)
            sums, total = carried(sums + exponentials, total, at)
        scale = splat(1 / (total + lane_sum(sums)))
        for at in range(0, size, LANES):
            store(target + at, scale * load(target + at, size - at), size - at)


@Kernel
def softmax_backward(y: Floats, dy: Floats, dx: Floats, rows: int, size: int) -> None:
    for row in range(rows):
        stop = (row + 1) * size
        sums = splat(0)
        total = 0.0
        for at in range(row * size, stop, LANES):
            sums, total = carried(sums + load(y + at, stop - at) * load(dy + at, stop - at), total, at - row * size)
        average = total + lane_sum(sums)
        for at in range(row * size, stop, LANES):
            store(dx + at, load(y + at, stop - at) * (load(dy + at, stop - at) - average), stop - at)


@Kernel
def row_losses(
    y: Floats, target: Floats, weights: Floats, out: Floats, rows: int, size: int, keep: float, spread: float,
    cap: float, kind: Constant, weighted: Constant,
) -> None:  # fmt: skip
    """A smoothed target is `keep`·target + `spread`."""
    for row in range(rows):
        stop = (row + 1) * size
        sums = splat(0)
        total = 0.0
        peak, exponentials = softmax_terms(y + row * size, size) if kind == ENTROPY else (0, 1)
        log_sum = np.log(np.float32(exponentials))
        for at in range(row * size, stop, LANES):
            value = load(y + at, stop - at)
            wanted = keep * load(target + at, stop - at) + spread
            if kind == ENTROPY:
                surprise = (peak - value) + log_sum
                term = wanted * where(surprise > cap, cap, surprise)
            elif kind == BINARY:
                term = softplus(value) - value * wanted
            else:
                term = abs(value - wanted) if kind == MAE else (value - wanted) * (value - wanted)
            sums, total = carried(sums + where(first(stop - at), term, 0), total, at - row * size)
        out[row] = (total + lane_sum(sums)) * (weights[row] if weighted else 1)


@Kernel
def scaled_sum(values: Floats, count: int, scale: float, out: Floats) -> None:
    total = 0.0
    for index in range(count):
        total += values[index]
    out[0] = scale * total


@Kernel
def row_gradients(
    y: Floats, target: Floats, weights: Floats, upstream: Floats, dy: Floats, rows: int, size: int, keep: float,
    spread: float, scale: float, kind: Constant, weighted: Constant,
) -> None:  # fmt: skip
    for row in range(rows):
        stop = (row + 1) * size
        factor = scale * upstream[0] * (weights[row] if weighted else 1)
        peak, exponentials = softmax_terms(y + row * size, size) if kind == ENTROPY else (0, 1)
        sums = splat(0)
        total = 0.0
        for at in range(row * size, stop, LANES):
            sums, total = carried(sums + load(target + at, stop - at), total, at - row * size)
        mass = (keep * (total + lane_sum(sums)) + size * spread) / exponentials
        for at in range(row * size, stop, LANES):
            value = load(y + at, stop - at)
            wanted = keep * load(target + at, stop - at) + spread
            if kind == ENTROPY:
                gradient = mass * exp(value - peak) - wanted
            elif kind == BINARY:
                gradient = logistic(value) - wanted
            else:
                gradient = sign(value - wanted) if kind == MAE else 2 * (value - wanted)
            store(dy + at, factor * gradient, stop - at)


def _work(rows: int, size: int) -> int:
    return rows * (60 + 20 * ceiling(size, LANES))


@planner
def plan_softmax(plan: Plan, shape: Shape, backward: bool) -> None:
    rows, size = shape
    for part, start, count in plan.split(rows, _work(rows, size)):
        buffers = [buffer + start * size for buffer in plan.buffers(2 + backward)]
        part.call(softmax_backward if backward else softmax, *buffers, count, size)


@planner
def plan_loss(plan: Plan, loss: Loss, shape: Shape, scale: float, weighted: bool) -> None:
    rows, size = shape
    y, target, weights, out = plan.buffers(4)
    keep, spread, factor = loss.terms(size)
    values = plan.shared(rows)
    kind = CODE[loss.kind]
    for part, start, count in plan.split(rows, _work(rows, size)):
        at = start * size
        part.call(
            row_losses,
            y + at,
            target + at,
            weights + start,
            values + start,
            count,
            size,
            keep,
            spread,
            loss.cap,
            kind,
            weighted,
        )
    plan.phase()[0].call(scaled_sum, values, rows, scale * factor, out)


@planner
def plan_loss_backward(plan: Plan, loss: Loss, shape: Shape, scale: float, weighted: bool) -> None:
    rows, size = shape
    y, target, weights, upstream, dy = plan.buffers(5)
    keep, spread, factor = loss.terms(size)
    terms = (keep, spread, scale * factor)
    kind = CODE[loss.kind]
    for part, start, count in plan.split(rows, _work(rows, size)):
        at = start * size
        part.call(
            row_gradients, y + at, target + at, weights + start, upstream, dy + at, count, size, *terms, kind, weighted
        )
