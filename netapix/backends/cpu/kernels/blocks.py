"""Kernels that move rectangular blocks: fills, copies, padding, sums and transpositions."""

from __future__ import annotations

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, inline, load, splat, store, transpose_square
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.runtime.plan import LINE, Plan, planner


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


@inline
def add_run(source: Floats, target: Floats, count: int) -> None:
    if count <= 4:  # a vector load stalls on a recent store to part of it
        for at in range(count):
            target[at] += source[at]
        return
    for at in range(0, count, LANES):
        store(target + at, load(target + at, count - at) + load(source + at, count - at), count - at)


@Kernel
def fill(target: Floats, count: int, value: float) -> None:
    fill_run(target, count, value)


@Kernel
def copy(source: Floats, stride: int, rows: int, columns: int, target: Floats, out_stride: int, add: Constant) -> None:
    for row in range(rows):
        line = source + row * stride
        out = target + row * out_stride
        if add:
            for at in range(0, columns, LANES):
                store(out + at, load(out + at, columns - at) + load(line + at, columns - at), columns - at)
        else:
            copy_run(line, out, columns)


@Kernel
def copy_pixels(
    source: Floats, stride: int, pitch: int, rows: int, columns: int, channels: int, target: Floats, out_stride: int,
    out_pitch: int,
) -> None:  # fmt: skip
    for row in range(rows):
        for column in range(columns):
            pixel = source + row * stride + column * pitch
            out = target + row * out_stride + column * out_pitch
            for at in range(0, channels, LANES):
                store(out + at, load(pixel + at, channels - at), channels - at)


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


@inline
def transpose_block(source: Floats, stride: int, rows: int, columns: int, target: Floats, out_stride: int) -> None:
    for column in range(0, columns, LANES):
        for row in range(0, rows, LANES):
            square = source + row * stride + column
            out = target + column * out_stride + row
            if rows - row >= LANES and columns - column >= LANES:
                transpose_square(square, stride, LANES, LANES, out, out_stride)
            else:
                transpose_square(square, stride, rows - row, columns - column, out, out_stride)


@Kernel
def transpose(source: Floats, stride: int, rows: int, columns: int, target: Floats, out_stride: int) -> None:
    transpose_block(source, stride, rows, columns, target, out_stride)


@planner
def plan_fill(plan: Plan, size: int, value: float) -> None:
    (out,) = plan.buffers(1)
    for part, start, count in plan.split(size, size / LANES, LINE):
        part.call(fill, out + start, count, value)
