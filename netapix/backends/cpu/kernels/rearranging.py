"""Strided copies, and taking rows by index. They move bits, so int32 passes through them too."""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, Ints, Words, load, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import add_run, copy_run, fill_run, transpose_block
from netapix.backends.cpu.kernels.loops import padded, plane, shared_out
from netapix.backends.cpu.runtime.plan import Address, Plan, ceiling, planner
from netapix.backends.types import Loop, Shape, View, fewest_loops

RUNS, REPEATS, TRANSPOSED, SCATTERED = range(4)  # how a plane lies in the source and the target


@Kernel
def copy_planes(
    x: Floats, out: Floats, loops: Words, depth: int, planes: int, rows: int, stride: int, out_stride: int,
    columns: int, step: int, out_step: int, layout: Constant,
) -> None:  # fmt: skip
    for index in range(planes):
        start, _, out_start = plane(index, loops, depth)
        if layout == TRANSPOSED:
            transpose_block(x + start, step, columns, rows, out + out_start, out_stride)
            continue
        for row in range(rows):
            source = x + start + row * stride
            target = out + out_start + row * out_stride
            if layout == RUNS:
                copy_run(source, target, columns)
            elif layout == REPEATS:
                fill_run(target, columns, source[0])
            else:
                for column in range(columns):
                    target[column * out_step] = source[column * step]


@Kernel
def take(x: Floats, length: int, width: int, indices: Ints, picks: int, out: Floats, start: int, count: int) -> None:
    plane = x + start // picks * length * width
    pick = start % picks
    for row in range(start, start + count):
        index = indices[pick]
        target = out + row * width
        if -length <= index < length:
            source = plane + (index + length * (index < 0)) * width
            for at in range(0, width, LANES):
                store(target + at, load(source + at, width - at), width - at)
        else:
            fill_run(target, width, math.nan)
        pick += 1
        if pick == picks:
            plane = plane + length * width
            pick = 0


@Kernel
def scatter_add(
    dy: Floats, indices: Ints, picks: int, dx: Floats, length: int, width: int, start: int, count: int
) -> None:
    """Only `count` rows of `dx` are this call's to write, so no two threads meet and the order is fixed."""
    fill_run(dx + start * width, count * width, 0)
    for outer in range(start // length, (start + count - 1) // length + 1):
        for pick in range(picks):
            index = indices[pick]
            row = outer * length + index + length * (index < 0)
            if -length <= index < length and start <= row < start + count:
                source = dy + (outer * picks + pick) * width
                target = dx + row * width
                add_run(source, target, width)


def copy_view(plan: Plan, x: Address, source: View, shape: Shape, target: View, out: Address) -> None:
    """Add a phase that copies."""
    loops = padded(fewest_loops(shape, source, source, target))
    along = next((loop for loop in loops if loop.a == 1), Loop(0, 0, 0, 0))
    if loops[-1].out == 1 and loops[-1].a in (0, 1):
        layout = RUNS if loops[-1].a else REPEATS
    elif loops[-1].out == 1 and along.length * loops[-1].length >= 4 * LANES:
        layout = TRANSPOSED
        loops.remove(along)
        loops.insert(-1, along)
    else:
        layout = SCATTERED
    operands = x + source.offset, x, out + target.offset
    for part, (start, _, out_start), planes, rows, columns in shared_out(plan, loops, operands, 6):
        sweep = rows.length, rows.a, rows.out, columns.length, columns.a, columns.out
        part.call(copy_planes, start, out_start, *planes, *sweep, layout)


@planner
def plan_copy(plan: Plan, source: View, shape: Shape, target: View) -> None:
    x, out = plan.buffers(2)
    copy_view(plan, x, source, shape, target, out)


@planner
def plan_take(plan: Plan, shape: Shape, picks: int) -> None:
    outer, length, width = shape
    x, indices, out = plan.buffers(3)
    for part, start, count in plan.split(outer * picks, outer * picks * (20 + 6 * width / LANES)):
        part.call(take, x, length, width, indices, picks, out, start, count)


@planner
def plan_scatter_add(plan: Plan, shape: Shape, picks: int) -> None:
    outer, length, width = shape
    dy, indices, dx = plan.buffers(3)
    for part, start, count in plan.split(outer * length, 6 * outer * (length + picks) * ceiling(width, LANES)):
        part.call(scatter_add, dy, indices, picks, dx, length, width, start, count)
