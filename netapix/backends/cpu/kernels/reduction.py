"""Sums, maxima and minima along the middle one of three axes. Sums go in stages, to keep their rounding small."""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import (
    Constant,
    Floats,
    Vector,
    equal,
    first,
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
from netapix.backends.cpu.runtime.plan import Plan, ceiling, planner
from netapix.backends.types import Shape

BLOCK = 32  # rows that stay in the first-level cache while each vector of columns has its turn
STAGE = 32 * BLOCK  # rows that one stage brings down to one
RUN = 64 * LANES  # values of a row that are summed in float32


@inline
def neutral(kind: int) -> Vector:
    return splat(0 if kind == ADD else -math.inf if kind == MAXIMUM else math.inf)


@Kernel
def along_rows(x: Floats, rows: int, size: int, scale: float, out: Floats, kind: Constant) -> None:
    for row in range(rows):
        line = x + row * size
        total = 0.0
        result = neutral(kind)
        for start in range(0, size, RUN):
            for at in range(start, min(start + RUN, size), LANES):
                result = binary(result, where(first(size - at), load(line + at, size - at), neutral(kind)), kind)
            if kind == ADD:
                total = total + lane_sum(result)
                result = splat(0)
        if kind != ADD:
            total = lane_max(result) if kind == MAXIMUM else -lane_max(-result)
            if lane_sum(where(equal(result, result), 0, 1)) > 0:  # the instruction passes over NaN
                total = math.nan
        out[row] = scale * total


@Kernel
def down_columns(
    x: Floats, rows: int, width: int, height: int, start: int, count: int, scale: float, out: Floats, kind: Constant
) -> None:
    """Each `height` rows of each plane become one row of `out`, of which this call makes `count`."""
    stages = (rows + height - 1) // height
    for index in range(start, start + count):
        top = index % stages * height
        target = out + index * width
        source = x + (index // stages * rows + top) * width
        length = min(height, rows - top)
        for block in range(0, length, BLOCK):
            for at in range(0, width, LANES):
                lanes = width - at
                result = neutral(kind)
                for row in range(block, min(block + BLOCK, length)):
                    result = binary(result, load(source + row * width + at, lanes), kind)
                if block:
                    result = binary(result, load(target + at, lanes), kind)
                store(target + at, result if block + BLOCK < length else scale * result, lanes)


@planner
def plan_reduce(plan: Plan, shape: Shape, kind: int, scale: float) -> None:
    outer, rows, width = shape
    x, out = plan.buffers(2)
    if width == 1:
        for part, start, count in plan.split(outer, outer * (20 + 4 * rows / LANES)):
            part.call(along_rows, x + start * rows, count, rows, scale, out + start, kind)
        return
    while True:
        work = 4 * outer * rows * ceiling(width, LANES)
        sharing = ceiling(plan.threads_for(work, ceiling(rows, BLOCK)), outer)
        height = min(STAGE, ceiling(rows, sharing))
        stages = ceiling(rows, height)
        target = plan.shared(outer * stages * width) if stages > 1 else out
        for part, start, count in plan.split(outer * stages, work):
            part.call(down_columns, x, rows, width, height, start, count, 1 if stages > 1 else scale, target, kind)
        if stages == 1:
            return
        x = target
        rows = stages
