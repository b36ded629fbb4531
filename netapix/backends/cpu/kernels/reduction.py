"""Sums, maxima and minima along the middle one of three axes. Sums go in stages, to keep their rounding small.

`plan_reduce` makes each stage a phase: a job of kernel calls for each thread, and then a barrier. The number of threads
follows from an estimate of the `work` in vector instructions.
"""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import (
    Constant,
    Floats,
    Vector,
    equal,
    first_lanes,
    inline,
    lane_max,
    lane_sum,
    load,
    splat,
    store,
    where,
)
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.functions import ADD, MAXIMUM, binary
from netapix.backends.cpu.runtime.plan import Plan, planner
from netapix.backends.cpu.runtime.sizes import ceil_div
from netapix.backends.types import Shape

BLOCK_ROWS = 32  # rows that stay in the first-level cache while the loop goes over the vectors of columns
MAX_STAGE_ROWS = 32 * BLOCK_ROWS  # the most rows that one stage reduces to one row
FLOAT32_RUN = 64 * LANES  # values of a row that are summed in float32

# For the cost model, in vector instructions.
VECTOR_COST = 4  # taking in one vector
ROW_COST = 20  # reducing a row's last vector to one number


@inline
def identity_element(function: int) -> Vector:
    if function == ADD:
        return splat(0)
    return splat(-math.inf if function == MAXIMUM else math.inf)


@Kernel
def reduce_rows(x: Floats, rows: int, size: int, scale: float, out: Floats, function: Constant) -> None:
    """Reduce each contiguous row of `size` values to one."""
    for row in range(rows):
        values = x + row * size
        total = 0.0  # float64
        result = identity_element(function)
        for start in range(0, size, FLOAT32_RUN):
            for i in range(start, min(start + FLOAT32_RUN, size), LANES):
                operand = where(first_lanes(size - i), load(values + i, size - i), identity_element(function))
                result = binary(result, operand, function)
            if function == ADD:
                total = total + lane_sum(result)
                result = splat(0)
        if function != ADD:
            total = lane_max(result) if function == MAXIMUM else -lane_max(-result)
            if lane_sum(where(equal(result, result), 0, 1)) > 0:  # `lane_max` ignores NaN
                total = math.nan
        out[row] = scale * total


@Kernel
def reduce_columns(
    x: Floats,
    rows: int,
    width: int,
    group_rows: int,
    start: int,
    count: int,
    scale: float,
    out: Floats,
    function: Constant,
) -> None:
    """Reduce each group of `group_rows` rows of each [rows, width] plane to one row of `out`.

    This call writes `count` rows of `out`, from row `start` on.
    """
    group_count = (rows + group_rows - 1) // group_rows
    for index in range(start, start + count):
        plane = index // group_count
        first_row = index % group_count * group_rows
        target = out + index * width
        source = x + (plane * rows + first_row) * width
        length = min(group_rows, rows - first_row)
        for block in range(0, length, BLOCK_ROWS):
            is_last_block = block + BLOCK_ROWS >= length
            for i in range(0, width, LANES):
                remaining = width - i
                result = identity_element(function)
                for row in range(block, min(block + BLOCK_ROWS, length)):
                    result = binary(result, load(source + row * width + i, remaining), function)
                if block:  # add what the earlier blocks left
                    result = binary(result, load(target + i, remaining), function)
                store(target + i, scale * result if is_last_block else result, remaining)


@planner
def plan_reduce(plan: Plan, shape: Shape, function: int, scale: float) -> None:
    """Reduce [outer, rows, width] to [outer, width], and multiply by `scale`."""
    outer, rows, width = shape
    x, out = plan.buffers(2)
    if width == 1:
        for job, start, count in plan.parallel_phase(outer, work=outer * (ROW_COST + VECTOR_COST * rows / LANES)):
            job.call(reduce_rows, x + start * rows, count, rows, scale, out + start, function)
        return

    while True:  # each stage is a phase, which leaves one row for each group of rows
        work = VECTOR_COST * outer * rows * ceil_div(width, LANES)
        thread_count = plan.thread_count_for(work, max_pieces=ceil_div(rows, BLOCK_ROWS))
        threads_per_plane = ceil_div(thread_count, outer)
        group_rows = min(MAX_STAGE_ROWS, ceil_div(rows, threads_per_plane))
        group_count = ceil_div(rows, group_rows)
        is_last_stage = group_count == 1
        target = out if is_last_stage else plan.shared_scratch(outer * group_count * width)
        stage_scale = scale if is_last_stage else 1
        for job, start, count in plan.parallel_phase(outer * group_count, work):
            job.call(reduce_columns, x, rows, width, group_rows, start, count, stage_scale, target, function)
        if is_last_stage:
            return
        x = target
        rows = group_count
