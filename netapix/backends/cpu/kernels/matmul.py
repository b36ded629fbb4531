"""Batched matrix products."""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import copy
from netapix.backends.cpu.kernels.product import PANEL_WIDTH, Matrix, matrix, multiply, offsets_of, transposed
from netapix.backends.cpu.kernels.rearranging import copy_view
from netapix.backends.cpu.runtime.plan import Address, Part, Plan, ceiling, planner, runs
from netapix.backends.types import Shape, View, fewest_loops

SMALL = 64 * 1024  # values of B, up to which it is used where it lies
BLOCK_ROWS = 96
BLOCK_DEPTH = 256
BLOCK_COLUMNS = 512


def multiply_in_blocks(part: Part, a: Matrix, b: Matrix, c: Matrix, packed: Address) -> None:
    """C = A·B for plain matrices. Each block of B is packed into narrow panels, and serves every row of A."""
    ((rows, a_stride),), ((depth, a_step),), ((_, b_stride),), ((columns, _),) = a.rows, a.columns, b.rows, b.columns
    c_stride = c.rows[0][1]
    for left, width in runs(columns, BLOCK_COLUMNS, PANEL_WIDTH):
        for top, steps in runs(depth, BLOCK_DEPTH):
            panels = [(at, min(PANEL_WIDTH, width - at)) for at in range(0, width, PANEL_WIDTH)]
            for at, wide in panels:
                part.call(
                    copy,
                    b.start + top * b_stride + left + at,
                    b_stride,
                    steps,
                    wide,
                    packed + at * steps,
                    PANEL_WIDTH,
                    False,
                )
            for first_row, height in runs(rows, BLOCK_ROWS):
                values = Matrix(
                    a.start + first_row * a_stride + top * a_step, ((height, a_stride),), ((steps, a_step),)
                )
                for at, wide in panels:
                    sums = matrix(c.start + first_row * c_stride + left + at, height, wide, c_stride)
                    multiply(part, values, matrix(packed + at * steps, steps, wide, PANEL_WIDTH), sums, top > 0)


@planner
def plan_matmul(plan: Plan, a_shape: Shape, b_shape: Shape, transpose_a: bool, transpose_b: bool, shape: Shape) -> None:
    a, b, out = plan.buffers(3)
    rows, columns = shape[-2:]
    depth = a_shape[-2 if transpose_a else -1]
    if transpose_b:  # the tile reads B's rows as vectors
        turned = b
        b = plan.shared(math.prod(b_shape))
        stack = math.prod(b_shape[:-2]), depth, columns
        copy_view(plan, turned, View(0, (depth * columns, 1, depth)), stack, View.contiguous(stack), b)
    batch = shape[:-2]
    views = (View(0, View.contiguous(own, shape).strides[:-2]) for own in (a_shape, b_shape, shape))
    loops = fewest_loops(batch, *views)
    left = transposed(matrix(a, depth, rows, rows)) if transpose_a else matrix(a, rows, depth, depth)
    operands = left, matrix(b, depth, columns, columns), matrix(out, rows, columns, columns)
    work = math.prod(shape[:-1]) * depth * ceiling(columns, LANES)

    if loops and loops[0].length >= plan.threads:
        shares = [
            (part, [loops[0]._replace(length=count), *loops[1:]], [start * stride for stride in loops[0][1:]], rows)
            for part, start, count in plan.split(loops[0].length, work)
        ]
    else:
        shares = [
            (part, loops, [start * left.rows[0][1], 0, start * columns], count)
            for part, start, count in plan.split(rows, work)
        ]
    packed = plan.scratch(BLOCK_DEPTH * BLOCK_COLUMNS) if depth * columns > SMALL and rows > 12 else None
    for part, own_loops, offsets, height in shares:
        own = [operand._replace(start=operand.start + at) for operand, at in zip(operands, offsets, strict=True)]
        own[0], own[2] = (view._replace(rows=((height, view.rows[0][1]),)) for view in (own[0], own[2]))
        stacks = [tuple((loop.length, loop[side]) for loop in own_loops) for side in (1, 2, 3)]
        if packed is None:
            x, w, y = (view._replace(stack=stack) for view, stack in zip(own, stacks, strict=True))
            multiply(part, x, w, y)
            continue
        for starts in zip(*(offsets_of(stack).tolist() for stack in stacks), strict=True):
            x, w, y = (view._replace(start=view.start + at) for view, at in zip(own, starts, strict=True))
            multiply_in_blocks(part, x, w, y, packed)
