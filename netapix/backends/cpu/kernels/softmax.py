"""Softmax and its gradient, a row at a time.

Sums run in float32 lanes, which `flush_sums` moves into a float64 `total` now and then, to keep long rows accurate.
The `plan_` functions divide the rows among threads; a `job` collects one thread's kernel calls.
"""

from __future__ import annotations

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Floats, first_lanes, lane_sum, load, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.functions import exp
from netapix.backends.cpu.kernels.rows import flush_sums, row_maximum, softmax_work
from netapix.backends.cpu.runtime.plan import Plan, planner


@Kernel
def softmax(x: Floats, out: Floats, rows: int, size: int) -> None:
    """out = exp(x - max) / Σ exp(x - max), for each row."""
    for row in range(rows):
        x_row = x + row * size
        out_row = out + row * size
        lane_sums = splat(0)
        total = 0.0
        row_max = row_maximum(x_row, size)
        for i in range(0, size, LANES):
            exponentials = where(first_lanes(size - i), exp(load(x_row + i, size - i) - row_max), 0)
            store(out_row + i, exponentials, size - i)
            lane_sums, total = flush_sums(lane_sums + exponentials, total, i)

        scale = splat(1 / (total + lane_sum(lane_sums)))
        for i in range(0, size, LANES):
            store(out_row + i, scale * load(out_row + i, size - i), size - i)


@Kernel
def softmax_backward(y: Floats, dy: Floats, dx: Floats, rows: int, size: int) -> None:
    """dx = y·(dy - Σ y·dy)"""
    for row in range(rows):
        start = row * size
        stop = (row + 1) * size
        lane_sums = splat(0)
        total = 0.0
        for i in range(start, stop, LANES):
            products = load(y + i, stop - i) * load(dy + i, stop - i)
            lane_sums, total = flush_sums(lane_sums + products, total, i - start)

        dot_product = total + lane_sum(lane_sums)
        for i in range(start, stop, LANES):
            store(dx + i, load(y + i, stop - i) * (load(dy + i, stop - i) - dot_product), stop - i)


@planner
def plan_softmax(plan: Plan, rows: int, size: int) -> None:
    x, out = plan.buffers(2)
    for job, start, count in plan.parallel_phase(rows, softmax_work(rows, size)):
        offset = start * size
        job.call(softmax, x + offset, out + offset, count, size)


@planner
def plan_softmax_backward(plan: Plan, rows: int, size: int) -> None:
    y, dy, dx = plan.buffers(3)
    for job, start, count in plan.parallel_phase(rows, softmax_work(rows, size)):
        offset = start * size
        job.call(softmax_backward, y + offset, dy + offset, dx + offset, count, size)
