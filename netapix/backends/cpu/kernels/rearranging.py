"""Strided copies, `take` and `scatter_add`. The first two only move bits, so int32 passes through them too.

The `plan_` functions divide the rows among threads, by an estimate of the `work` in vector instructions.
"""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, Ints, Words, load, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import add_row, copy_row, fill_row, transpose_block
from netapix.backends.cpu.kernels.loops import at_least_2d, parallel_sweeps, plane_offsets
from netapix.backends.cpu.runtime.plan import Address, Plan, planner
from netapix.backends.cpu.runtime.sizes import ceil_div
from netapix.backends.types import Shape, View, coalesce_loops

CONTIGUOUS, BROADCAST, TRANSPOSED, STRIDED = range(4)  # how the rows of a plane lie in the source
MIN_TRANSPOSED_PLANE = 4 * LANES  # values; a smaller plane is copied one value at a time

# For the cost model, in vector instructions.
VECTOR_COST = 6  # moving one vector
LOOKUP_COST = 20  # finding the row that an index names


@Kernel
def copy_planes(
    x: Floats, out: Floats, loops: Words, loop_count: int, plane_count: int, rows: int, stride: int, out_stride: int,
    columns: int, step: int, out_step: int, layout: Constant,
) -> None:  # fmt: skip
    """Copy planes of `rows` by `columns`: the two innermost axes. `loops` is a table of the outer ones.

    A `stride` leads to the next row, and a `step` to the next column.
    """
    for index in range(plane_count):
        start, _, out_start = plane_offsets(index, loops, loop_count)
        if layout == TRANSPOSED:
            transpose_block(x + start, step, columns, rows, out + out_start, out_stride)
            continue
        for row in range(rows):
            source = x + start + row * stride
            target = out + out_start + row * out_stride
            if layout == CONTIGUOUS:
                copy_row(source, target, columns)
            elif layout == BROADCAST:
                fill_row(target, columns, source[0])
            else:
                for column in range(columns):
                    target[column * out_step] = source[column * step]


@Kernel
def take(
    x: Floats, length: int, width: int, indices: Ints, index_count: int, out: Floats, start: int, count: int
) -> None:
    """out[outer, position] = x[outer, indices[position]], where `x` is [outer, length, width].

    This call writes `count` rows of `out`, from row `start` on. An index that is out of range gives NaN.
    """
    x_rows = x + start // index_count * length * width
    position = start % index_count
    for row in range(start, start + count):
        index = indices[position]
        target = out + row * width
        if -length <= index < length:
            source = x_rows + (index + length * (index < 0)) * width  # a negative index counts from the end
            for i in range(0, width, LANES):
                store(target + i, load(source + i, width - i), width - i)
        else:
            fill_row(target, width, math.nan)
        position += 1
        if position == index_count:
            x_rows = x_rows + length * width
            position = 0


@Kernel
def scatter_add(
    dy: Floats, indices: Ints, index_count: int, dx: Floats, length: int, width: int, start: int, count: int
) -> None:
    """The gradient of `take`. A call writes only `count` rows of `dx`, so threads never race and the order is fixed."""
    fill_row(dx + start * width, count * width, 0)
    for outer in range(start // length, (start + count - 1) // length + 1):
        for position in range(index_count):
            index = indices[position]
            row = outer * length + index + length * (index < 0)
            if -length <= index < length and start <= row < start + count:
                source = dy + (outer * index_count + position) * width
                target = dx + row * width
                add_row(source, target, width)


def add_copy_phase(plan: Plan, x: Address, source: View, shape: Shape, target: View, out: Address) -> None:
    """Add a phase that copies a strided view of `x` to a strided view of `out`."""
    loops = at_least_2d(coalesce_loops(shape, source, source, target))  # of a loop's two inputs, only `a` is used
    inner = loops[-1]
    source_inner = next((loop for loop in loops if loop.a_stride == 1), None)  # contiguous in the source
    if inner.out_stride == 1 and inner.a_stride == 1:
        layout = CONTIGUOUS
    elif inner.out_stride == 1 and inner.a_stride == 0:
        layout = BROADCAST
    elif inner.out_stride == 1 and source_inner and source_inner.length * inner.length >= MIN_TRANSPOSED_PLANE:
        layout = TRANSPOSED
        loops.remove(source_inner)  # it becomes the plane's rows
        loops.insert(-1, source_inner)
    else:
        layout = STRIDED

    operands = (x + source.offset, x, out + target.offset)  # the second is unused
    for job, starts, outer_loops, rows, columns in parallel_sweeps(plan, loops, operands, VECTOR_COST):
        x_start, _, out_start = starts
        loop_table, loop_count, plane_count = outer_loops
        job.call(
            copy_planes, x_start, out_start,
            loop_table, loop_count, plane_count,
            rows.length, rows.a_stride, rows.out_stride,
            columns.length, columns.a_stride, columns.out_stride,
            layout,
        )  # fmt: skip


@planner
def plan_copy(plan: Plan, source: View, shape: Shape, target: View) -> None:
    x, out = plan.buffers(2)
    add_copy_phase(plan, x, source, shape, target, out)


@planner
def plan_take(plan: Plan, shape: Shape, index_count: int) -> None:
    outer, length, width = shape
    x, indices, out = plan.buffers(3)
    row_count = outer * index_count
    for job, start, count in plan.parallel_phase(
        row_count, work=row_count * (LOOKUP_COST + VECTOR_COST * width / LANES)
    ):
        job.call(take, x, length, width, indices, index_count, out, start, count)


@planner
def plan_scatter_add(plan: Plan, shape: Shape, index_count: int) -> None:
    outer, length, width = shape
    dy, indices, dx = plan.buffers(3)
    work = VECTOR_COST * outer * (length + index_count) * ceil_div(width, LANES)
    for job, start, count in plan.parallel_phase(outer * length, work):
        job.call(scatter_add, dy, indices, index_count, dx, length, width, start, count)
