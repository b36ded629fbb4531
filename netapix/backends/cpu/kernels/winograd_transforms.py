"""The kernels of Winograd's convolution: 6x6 patches, filters and output tiles, to and from their values at 36 points.

A filter `g` slides over a patch `d` as z = Aᵀ·m·A, where m = u ⊙ v, u = G·g·Gᵀ and v = Bᵀ·d·B (Lavin and Gray, 2016).
A, B and G are constant matrices: `apply_b` multiplies by B, `apply_bt` by Bᵀ, and so on. Each kernel applies one down
the columns and then along the rows, with a vector of channels for each value.

In `u`, `v` and `m`, the points lie `point_stride` apart, row by row. In `v` and `m`, tiles lie `tile_stride` apart.
A tap is a position in a filter. `remaining` is the number of channels left, which may be less than a vector.
"""

from __future__ import annotations

from typing import TypeAlias

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, Vector, inline, load, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.winograd_matrices import (
    Vectors,
    apply_a,
    apply_at,
    apply_b,
    apply_bt,
    apply_g,
    apply_gt,
)

# The rounding error that an exact zero can come out as, relative to the tile's values at four of its points.
RELATIVE_NOISE = 2.0**-18

Grid: TypeAlias = tuple[Vectors, ...]  # a tuple of columns


@inline
def load_six(source: Floats, step: int) -> Vectors:
    return (
        load(source), load(source + step), load(source + 2 * step),
        load(source + 3 * step), load(source + 4 * step), load(source + 5 * step),
    )  # fmt: skip


@inline
def store_six(target: Floats, step: int, values: Vectors) -> None:
    for index, value in enumerate(values):
        store(target + index * step, value)


@inline
def row_of_six(grid: Grid, row: int) -> Vectors:
    return grid[0][row], grid[1][row], grid[2][row], grid[3][row], grid[4][row], grid[5][row]


@Kernel
def transform_input(
    image: Floats,
    row_stride: int,
    pixel_stride: int,
    tile_rows: int,
    tile_columns: int,
    tile_size: int,
    v: Floats,
    tile_stride: int,
    point_stride: int,
) -> None:
    """v = Bᵀ·d·B for each patch d of the image. The patches overlap, and start `tile_size` pixels apart."""
    for row in range(tile_rows):
        for column in range(tile_columns):
            for channel in range(0, pixel_stride, LANES):
                d = image + tile_size * (row * row_stride + column * pixel_stride) + channel
                out = v + (row * tile_columns + column) * tile_stride + channel
                grid = (
                    apply_bt(load_six(d, row_stride)),
                    apply_bt(load_six(d + pixel_stride, row_stride)),
                    apply_bt(load_six(d + 2 * pixel_stride, row_stride)),
                    apply_bt(load_six(d + 3 * pixel_stride, row_stride)),
                    apply_bt(load_six(d + 4 * pixel_stride, row_stride)),
                    apply_bt(load_six(d + 5 * pixel_stride, row_stride)),
                )
                store_six(out, point_stride, apply_bt(row_of_six(grid, 0)))
                store_six(out + 6 * point_stride, point_stride, apply_bt(row_of_six(grid, 1)))
                store_six(out + 12 * point_stride, point_stride, apply_bt(row_of_six(grid, 2)))
                store_six(out + 18 * point_stride, point_stride, apply_bt(row_of_six(grid, 3)))
                store_six(out + 24 * point_stride, point_stride, apply_bt(row_of_six(grid, 4)))
                store_six(out + 30 * point_stride, point_stride, apply_bt(row_of_six(grid, 5)))


@inline
def add_six(target: Floats, step: int, values: Vectors, remaining: int) -> None:
    for index, value in enumerate(values):
        store(target + index * step, load(target + index * step, remaining) + value, remaining)


@Kernel
def transform_input_backward(
    dv: Floats, tile_stride: int, point_stride: int, tile_rows: int, tile_columns: int, tile_size: int, image: Floats,
    row_stride: int, channels: int, has_partial_vector: Constant,
) -> None:  # fmt: skip
    """Add B·dv·Bᵀ onto each patch of the image."""
    for row in range(tile_rows):
        for column in range(tile_columns):
            for channel in range(0, channels, LANES):
                points = dv + (row * tile_columns + column) * tile_stride + channel
                remaining = channels - channel if has_partial_vector else LANES
                out = image + tile_size * (row * row_stride + column * channels) + channel
                grid = (
                    apply_b(load_six(points, 6 * point_stride)),
                    apply_b(load_six(points + point_stride, 6 * point_stride)),
                    apply_b(load_six(points + 2 * point_stride, 6 * point_stride)),
                    apply_b(load_six(points + 3 * point_stride, 6 * point_stride)),
                    apply_b(load_six(points + 4 * point_stride, 6 * point_stride)),
                    apply_b(load_six(points + 5 * point_stride, 6 * point_stride)),
                )
                add_six(out, channels, apply_b(row_of_six(grid, 0)), remaining)
                add_six(out + row_stride, channels, apply_b(row_of_six(grid, 1)), remaining)
                add_six(out + 2 * row_stride, channels, apply_b(row_of_six(grid, 2)), remaining)
                add_six(out + 3 * row_stride, channels, apply_b(row_of_six(grid, 3)), remaining)
                add_six(out + 4 * row_stride, channels, apply_b(row_of_six(grid, 4)), remaining)
                add_six(out + 5 * row_stride, channels, apply_b(row_of_six(grid, 5)), remaining)


@inline
def store_outputs(target: Floats, step: int, points: Vectors, tile_size: int, noise: Vector) -> None:
    """Store the `tile_size` outputs of Aᵀ·points, as zero where they are below the `noise`."""
    for index, value in enumerate(apply_at(points, tile_size)):
        if index < tile_size:
            store(target + index * step, where(abs(value) < noise, 0, value))


@Kernel
def transform_output(
    m: Floats,
    tile_stride: int,
    point_stride: int,
    tile_rows: int,
    tile_columns: int,
    filters: int,
    z: Floats,
    row_stride: int,
    tile_size: Constant,
) -> None:
    """z = Aᵀ·m·A. Pixels lie `tile_stride` apart in `z`, as tiles do in `m`.

    A result that is lost in the rounding becomes zero. A blank background then stays exactly blank, as it does in a
    direct convolution, and does not switch half of the ReLUs on.
    """
    for row in range(tile_rows):
        for column in range(tile_columns):
            for channel in range(0, filters, LANES):
                points = m + (row * tile_columns + column) * tile_stride + channel
                out = z + tile_size * (row * row_stride + column * tile_stride) + channel
                column1 = load_six(points + point_stride, 6 * point_stride)
                column2 = load_six(points + 2 * point_stride, 6 * point_stride)
                noise = RELATIVE_NOISE * (abs(column1[1]) + abs(column1[2]) + abs(column2[1]) + abs(column2[2]))
                grid = (
                    apply_at(load_six(points, 6 * point_stride), tile_size),
                    apply_at(column1, tile_size),
                    apply_at(column2, tile_size),
                    apply_at(load_six(points + 3 * point_stride, 6 * point_stride), tile_size),
                    apply_at(load_six(points + 4 * point_stride, 6 * point_stride), tile_size),
                    apply_at(load_six(points + 5 * point_stride, 6 * point_stride), tile_size),
                )
                store_outputs(out, tile_stride, row_of_six(grid, 0), tile_size, noise)
                store_outputs(out + row_stride, tile_stride, row_of_six(grid, 1), tile_size, noise)
                if tile_size > 2:
                    store_outputs(out + 2 * row_stride, tile_stride, row_of_six(grid, 2), tile_size, noise)
                if tile_size > 3:
                    store_outputs(out + 3 * row_stride, tile_stride, row_of_six(grid, 3), tile_size, noise)


@inline
def load_four(source: Floats, step: int, count: int) -> Vectors:
    """Four values, of which those from `count` on are zero."""
    zero = splat(0)
    return (
        load(source) if count > 0 else zero,
        load(source + step) if count > 1 else zero,
        load(source + 2 * step) if count > 2 else zero,
        load(source + 3 * step) if count > 3 else zero,
    )


@inline
def row_of_four(grid: Grid, row: int) -> Vectors:
    return grid[0][row], grid[1][row], grid[2][row], grid[3][row]


@Kernel
def transform_output_backward(
    dz: Floats, row_stride: int, pixel_stride: int, height: int, width: int, filters: int, dm: Floats, tile_stride: int,
    point_stride: int, tile_size: Constant,
) -> None:  # fmt: skip
    """dm = A·dz·Aᵀ for the tiles that cover `height` by `width` pixels. Pixels beyond those count as zero."""
    for top in range(0, height, tile_size):
        for left in range(0, width, tile_size):
            rows = min(height - top, tile_size)
            columns = min(width - left, tile_size)
            for channel in range(0, filters, LANES):
                y = dz + top * row_stride + left * pixel_stride + channel
                out = dm + channel
                grid = (
                    apply_a(load_four(y, row_stride, rows), tile_size),
                    apply_a(load_four(y + pixel_stride, row_stride, rows if columns > 1 else 0), tile_size),
                    apply_a(load_four(y + 2 * pixel_stride, row_stride, rows if columns > 2 else 0), tile_size),
                    apply_a(load_four(y + 3 * pixel_stride, row_stride, rows if columns > 3 else 0), tile_size),
                )
                store_six(out, point_stride, apply_a(row_of_four(grid, 0), tile_size))
                store_six(out + 6 * point_stride, point_stride, apply_a(row_of_four(grid, 1), tile_size))
                store_six(out + 12 * point_stride, point_stride, apply_a(row_of_four(grid, 2), tile_size))
                store_six(out + 18 * point_stride, point_stride, apply_a(row_of_four(grid, 3), tile_size))
                store_six(out + 24 * point_stride, point_stride, apply_a(row_of_four(grid, 4), tile_size))
                store_six(out + 30 * point_stride, point_stride, apply_a(row_of_four(grid, 5), tile_size))
            dm += tile_stride


@inline
def transform_taps(source: Floats, step: int, count: int, remaining: int) -> Vectors:
    """G times a column of three taps, of which those from `count` on are zero."""
    zero = splat(0)
    first = load(source, remaining) if count > 0 else zero
    second = load(source + step, remaining) if count > 1 else zero
    third = load(source + 2 * step, remaining) if count > 2 else zero
    return apply_g((first, second, third, zero))


@Kernel
def transform_filters(
    w: Floats, tap_row_stride: int, tap_column_stride: int, w_stride: int, kernel_height: int, kernel_width: int,
    rows: int, columns: int, u: Floats, u_stride: int, point_stride: int,
) -> None:  # fmt: skip
    """u = G·g·Gᵀ, for a matrix of `rows` by `columns` kernels of up to 3x3 taps."""
    for row in range(rows):
        for column in range(0, columns, LANES):
            g = w + row * w_stride + column
            out = u + row * u_stride + column
            remaining = columns - column
            middle_taps = kernel_height if kernel_width > 1 else 0
            right_taps = kernel_height if kernel_width > 2 else 0
            left = transform_taps(g, tap_row_stride, kernel_height, remaining)
            middle = transform_taps(g + tap_column_stride, tap_row_stride, middle_taps, remaining)
            right = transform_taps(g + 2 * tap_column_stride, tap_row_stride, right_taps, remaining)
            grid = (left, middle, right, right)  # the fourth is ignored
            store_six(out, point_stride, apply_g(row_of_four(grid, 0)))
            store_six(out + 6 * point_stride, point_stride, apply_g(row_of_four(grid, 1)))
            store_six(out + 12 * point_stride, point_stride, apply_g(row_of_four(grid, 2)))
            store_six(out + 18 * point_stride, point_stride, apply_g(row_of_four(grid, 3)))
            store_six(out + 24 * point_stride, point_stride, apply_g(row_of_four(grid, 4)))
            store_six(out + 30 * point_stride, point_stride, apply_g(row_of_four(grid, 5)))


@inline
def store_taps(target: Floats, step: int, points: Vectors, count: int, remaining: int, accumulate: int) -> None:
    """Store, or add, the first `count` taps of Gᵀ·points."""
    for index, value in enumerate(apply_gt(points)):
        if index < count:
            pointer = target + index * step
            store(pointer, value + load(pointer, remaining) if accumulate else value, remaining)


@Kernel
def transform_filters_backward(
    du: Floats, u_stride: int, point_stride: int, dw: Floats, tap_row_stride: int, tap_column_stride: int,
    w_stride: int, kernel_height: int, kernel_width: int, rows: int, columns: int, accumulate: int,
) -> None:  # fmt: skip
    """dw (+)= Gᵀ·du·G. An axis' last point affects only the third tap, so for a shorter filter it may be garbage."""
    for row in range(rows):
        for column in range(0, columns, LANES):
            points = du + row * u_stride + column
            g = dw + row * w_stride + column
            remaining = columns - column
            grid = (
                apply_gt(load_six(points, 6 * point_stride)),
                apply_gt(load_six(points + point_stride, 6 * point_stride)),
                apply_gt(load_six(points + 2 * point_stride, 6 * point_stride)),
                apply_gt(load_six(points + 3 * point_stride, 6 * point_stride)),
                apply_gt(load_six(points + 4 * point_stride, 6 * point_stride)),
                apply_gt(load_six(points + 5 * point_stride, 6 * point_stride)),
            )
            middle_taps = kernel_width if kernel_height > 1 else 0
            bottom_taps = kernel_width if kernel_height > 2 else 0
            middle = g + tap_row_stride
            bottom = g + 2 * tap_row_stride
            store_taps(g, tap_column_stride, row_of_six(grid, 0), kernel_width, remaining, accumulate)
            store_taps(middle, tap_column_stride, row_of_six(grid, 1), middle_taps, remaining, accumulate)
            store_taps(bottom, tap_column_stride, row_of_six(grid, 2), bottom_taps, remaining, accumulate)
