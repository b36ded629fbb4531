"""Kernels that move rectangular blocks: fills, copies, padding, sums and transpositions."""

from __future__ import annotations

from netapix.backends.cpu.compiler import Kernel
from netapix.backends.cpu.plan import LINE, Plan, planner
from netapix.backends.cpu.simd import Constant, Floats, Ints, inline, load, splat, store, transpose_square
from netapix.backends.cpu.target import LANES
from netapix.backends.types import Shape


@inline
def fill_run(target: Floats, count: int, value: float) -> None:
    for at in range(0, count, LANES):
        store(target + at, splat(value), count - at)


@inline
def copy_run(source: Floats, target: Floats, count: int) -> None:
    whole = count - count % LANES
    for at in range(0, whole, LANES):
        store(target + at, load(source + at))
    store(target + whole, load(source + whole, count - whole), count - whole)


@Kernel
def fill(target: Floats, count: int, value: float) -> None:
    fill_run(target, count, value)


@Kernel
def copy(source: Floats, stride: int, rows: int, columns: int, target: Floats, out_stride: int, add: Constant) -> None:
    for row in range(rows):
        line, out = source + row * stride, target + row * out_stride
        if add:
            for at in range(0, columns, LANES):
                store(out + at, load(out + at, columns - at) + load(line + at, columns - at), columns - at)
        else:
            copy_run(line, out, columns)


@Kernel
def pad(image: Floats, height: int, width: int, top: int, left: int, target: Floats, rows: int, stride: int) -> None:
    """Fill `rows` rows of `target` with the image, moved `top` rows down and `left` values right, among zeros."""
    for row in range(rows):
        out = target + row * stride
        if 0 <= row - top < height:
            fill_run(out, left, 0)
            copy_run(image + (row - top) * width, out + left, width)
            fill_run(out + left + width, stride - left - width, 0)
        else:
            fill_run(out, stride, 0)


@Kernel
def add_up(source: Floats, stride: int, layers: int, count: int, target: Floats) -> None:
    """Sum the threads' partial results, always in the same order."""
    for at in range(0, count, LANES):
        total = load(source + at, count - at)
        for layer in range(1, layers):
            total += load(source + layer * stride + at, count - at)
        store(target + at, total, count - at)


@Kernel
def transpose(source: Floats, stride: int, rows: int, columns: int, target: Floats, out_stride: int) -> None:
    for column in range(0, columns, LANES):
        for row in range(0, rows, LANES):
            square, out = source + row * stride + column, target + column * out_stride + row
            if rows - row >= LANES and columns - column >= LANES:
                transpose_square(square, stride, LANES, LANES, out, out_stride)
            else:
                transpose_square(square, stride, rows - row, columns - column, out, out_stride)


@Kernel
def take_row(table: Ints, cursor: Ints, target: Ints, count: int) -> None:
    row = table + cursor[0] * count
    for at in range(count):
        target[at] = row[at]


@Kernel
def append(value: Floats, cursor: Ints, target: Floats) -> None:
    target[cursor[0]] = value[0]
    cursor[0] += 1


@Kernel
def gather(
    samples: Floats, stride: int, picks: Ints, count: int, height: int, width: int, channels: int, target: Floats
) -> None:
    """With no `channels`, samples are `width` values that are never mirrored or moved."""
    line = width * max(channels, 1)
    for index in range(count):
        pick = picks + 4 * index
        sample, out = samples + pick[0] * stride, target + index * height * line
        mirror, down, right = pick[1], pick[2], pick[3]
        if channels == 0 or (mirror == 0 and down == 0 and right == 0):
            copy_run(sample, out, height * line)
            continue
        fill_run(out, height * line, 0)
        for row in range(max(0, down), min(height, height + down)):
            for column in range(max(0, right), min(width, width + right)):
                origin = width - 1 - (column - right) if mirror else column - right
                copy_run(
                    sample + (row - down) * line + origin * channels, out + row * line + column * channels, channels
                )


@planner
def plan_fill(plan: Plan, size: int, value: float) -> None:
    (out,) = plan.buffers(1)
    for part, start, count in plan.split(size, size / LANES, LINE):
        part.call(fill, out + start, count, value)


@planner
def plan_copy_columns(plan: Plan, shape: Shape, start: int, count: int, out_stride: int, out_start: int) -> None:
    rows, stride = shape
    x, out = plan.buffers(2)
    for part, row, height in plan.split(rows, 2 * rows * (1 + count / LANES)):
        part.call(
            copy, x + row * stride + start, stride, height, count, out + row * out_stride + out_start, out_stride, 0
        )


@planner
def plan_transpose(plan: Plan, rows: int, columns: int) -> None:
    x, out = plan.buffers(2)
    for part, start, count in plan.split(columns, 6 * rows * columns / LANES, LINE):
        part.call(transpose, x + start, columns, rows, count, out + start * rows, rows)


@planner
def plan_take_row(plan: Plan, count: int) -> None:
    plan.phase()[0].call(take_row, *plan.buffers(3), count)


@planner
def plan_append(plan: Plan) -> None:
    plan.phase()[0].call(append, *plan.buffers(3))


@planner
def plan_gather(plan: Plan, stride: int, shape: Shape) -> None:
    samples, picks, out = plan.buffers(3)
    batch, height, width, channels = shape if len(shape) == 4 else (shape[0], 1, shape[1], 0)
    size = height * width * max(channels, 1)
    # Samples come from main memory, so a vector of them is worth many instructions.
    for part, start, count in plan.split(batch, 16 * batch * size / LANES):
        part.call(gather, samples, stride, picks + 4 * start, count, height, width, channels, out + start * size)
