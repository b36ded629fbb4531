"""Kernels that move rectangular blocks of floats: fills, copies, padding, sums and transpositions.

Strides count floats. `load` and `store` move one vector of `LANES` floats, or fewer if their last argument is smaller.
"""

from __future__ import annotations

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, inline, load, splat, store, transpose_square
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.runtime.plan import Plan, planner
from netapix.backends.cpu.runtime.sizes import CACHE_LINE

# The values of `accumulate` in `copy`, since a kernel call takes no keywords.
OVERWRITE = False
ACCUMULATE = True
_MAX_SCALAR_ROW = 4  # `add_row` adds this many floats one by one: a vector load stalls on a recent store to part of it


@inline
def fill_row(target: Floats, count: int, value: float) -> None:
    for i in range(0, count, LANES):
        store(target + i, splat(value), count - i)


@inline
def copy_row(source: Floats, target: Floats, count: int) -> None:
    tail_start = count - count % LANES
    for i in range(0, tail_start, LANES):
        store(target + i, load(source + i))
    store(target + tail_start, load(source + tail_start, count - tail_start), count - tail_start)


@inline
def add_row(source: Floats, target: Floats, count: int) -> None:
    if count <= _MAX_SCALAR_ROW:
        for i in range(count):
            target[i] += source[i]
        return
    for i in range(0, count, LANES):
        store(target + i, load(target + i, count - i) + load(source + i, count - i), count - i)


@Kernel
def fill(target: Floats, count: int, value: float) -> None:
    fill_row(target, count, value)


@Kernel
def copy(
    source: Floats, stride: int, rows: int, columns: int, target: Floats, out_stride: int, accumulate: Constant
) -> None:
    """Copy a block of `rows` by `columns`, or add it to the target."""
    for row in range(rows):
        source_row = source + row * stride
        target_row = target + row * out_stride
        if accumulate:
            for i in range(0, columns, LANES):
                total = load(target_row + i, columns - i) + load(source_row + i, columns - i)
                store(target_row + i, total, columns - i)
        else:
            copy_row(source_row, target_row, columns)


@Kernel
def copy_pixels(
    source: Floats, stride: int, pixel_stride: int, rows: int, columns: int, channels: int, target: Floats,
    out_stride: int, out_pixel_stride: int,
) -> None:  # fmt: skip
    """Copy `channels` values of each pixel, between images with any row and pixel strides."""
    for row in range(rows):
        for column in range(columns):
            pixel = source + row * stride + column * pixel_stride
            out = target + row * out_stride + column * out_pixel_stride
            for i in range(0, channels, LANES):
                store(out + i, load(pixel + i, channels - i), channels - i)


@Kernel
def pad(image: Floats, height: int, width: int, top: int, left: int, target: Floats, rows: int, stride: int) -> None:
    """Write `rows` rows of `stride` floats: zeros, with the image `top` rows down and `left` floats in."""
    for row in range(rows):
        out = target + row * stride
        if 0 <= row - top < height:
            fill_row(out, left, 0)
            copy_row(image + (row - top) * width, out + left, width)
            fill_row(out + left + width, stride - left - width, 0)
        else:
            fill_row(out, stride, 0)


@Kernel
def sum_partials(source: Floats, stride: int, partial_count: int, count: int, target: Floats) -> None:
    """Sum the threads' partial results, which lie `stride` apart, always in the same order."""
    for i in range(0, count, LANES):
        total = load(source + i, count - i)
        for partial in range(1, partial_count):
            total += load(source + partial * stride + i, count - i)
        store(target + i, total, count - i)


@inline
def transpose_block(source: Floats, stride: int, rows: int, columns: int, target: Floats, out_stride: int) -> None:
    """Transpose a block in squares of `LANES`. Whole squares get a call of their own, whose sizes are constants."""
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
    for job, start, count in plan.parallel_phase(size, work=size / LANES, unit=CACHE_LINE):
        job.call(fill, out + start, count, value)
