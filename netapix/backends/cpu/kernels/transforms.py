"""The kernels of Winograd's convolution: 6x6 patches to and from their values at 36 points.

In one dimension, a filter `g` slides over 6 values `d` as Aᵀ[(G·g) ⊙ (Bᵀ·d)]: 6 products in place of 12 for a filter
of 3 or 4, or 10 for one of 5. Two dimensions apply each matrix down the columns and then along the rows. The backward
pass is the same formula read from right to left, with A and B.

The points are 0, ±2/3, ±3/2 and infinity. The customary ±1 and ±2 cost as much and round several times worse.
"""

from __future__ import annotations

from typing import TypeAlias

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, Vector, inline, load, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.types import Array

P = 2 / 3
Q = 3 / 2
PP = P * P
QQ = Q * Q
AT_P, AT_Q = 1 / (2 * PP * (PP - QQ)), 1 / (2 * QQ * (QQ - PP))  # G is A with its rows scaled by these
SIDE = 6
POINTS = 36
NOISE = 2.0**-18  # relative to a patch's values at the inner points: what rounding can leave of an exact zero

Six: TypeAlias = tuple[Vector, ...]
Grid: TypeAlias = tuple[Six, ...]


def filter_transform(size: int) -> Array:
    """G ⊗ G: [point][tap]."""
    points = np.array([0, P, -P, Q, -Q])
    gaps = (points[:, None] - points + np.eye(5)).prod(axis=1)
    g = np.vstack([points[:, None] ** np.arange(size) / gaps[:, None], np.eye(size)[-1]])
    return np.kron(g, g).astype(np.float32)


@inline
def b_transposed(d: Six) -> Six:
    p_even = d[4] - QQ * d[2]
    p_odd = d[3] - QQ * d[1]
    q_even = d[4] - PP * d[2]
    q_odd = d[3] - PP * d[1]
    zero = d[0] + d[4] - (PP + QQ) * d[2]
    infinity = d[1] + d[5] - (PP + QQ) * d[3]
    return zero, p_even + P * p_odd, p_even - P * p_odd, q_even + Q * q_odd, q_even - Q * q_odd, infinity


@inline
def b(v: Six) -> Six:
    p_even = v[1] + v[2]
    p_odd = v[1] - v[2]
    q_even = v[3] + v[4]
    q_odd = v[3] - v[4]
    return (
        v[0],
        v[5] - Q * p_odd - P * q_odd,
        -(PP + QQ) * v[0] - QQ * p_even - PP * q_even,
        P * p_odd + Q * q_odd - (PP + QQ) * v[5],
        v[0] + p_even + q_even,
        v[5],
    )


@inline
def a_transposed(m: Six, results: int) -> Six:
    """The first `results` values count. The last of them takes the point at infinity."""
    p_even = m[1] + m[2]
    p_odd = m[1] - m[2]
    q_even = m[3] + m[4]
    q_odd = m[3] - m[4]
    second = P * p_odd + Q * q_odd
    third = PP * p_even + QQ * q_even
    if results == 2:
        second += m[5]
    if results == 3:
        third += m[5]
    return m[0] + p_even + q_even, second, third, m[5] + PP * P * p_odd + QQ * Q * q_odd


@inline
def a(y: Six, results: int) -> Six:
    if results == 2:
        return y[0], y[0] + P * y[1], y[0] - P * y[1], y[0] + Q * y[1], y[0] - Q * y[1], y[1]
    p_even = y[0] + PP * y[2]
    p_odd = y[1] + PP * y[3]
    q_even = y[0] + QQ * y[2]
    q_odd = y[1] + QQ * y[3]
    if results == 3:
        return y[0], p_even + P * y[1], p_even - P * y[1], q_even + Q * y[1], q_even - Q * y[1], y[2]
    return y[0], p_even + P * p_odd, p_even - P * p_odd, q_even + Q * q_odd, q_even - Q * q_odd, y[3]


@inline
def read(source: Floats, step: int) -> Six:
    return (
        load(source), load(source + step), load(source + 2 * step),
        load(source + 3 * step), load(source + 4 * step), load(source + 5 * step),
    )  # fmt: skip


@inline
def write(target: Floats, step: int, values: Six) -> None:
    for index, value in enumerate(values):
        store(target + index * step, value)


@inline
def row_of(columns: Grid, row: int) -> Six:
    return columns[0][row], columns[1][row], columns[2][row], columns[3][row], columns[4][row], columns[5][row]


@Kernel
def to_points(
    image: Floats, stride: int, channels: int, down: int, across: int, results: int, v: Floats, pitch: int, gap: int
) -> None:
    """Bᵀ·d·B for `down` by `across` patches, `results` pixels apart. Patches lie `pitch` apart in `v`, points `gap`."""
    for row in range(down):
        for column in range(across):
            for channel in range(0, channels, LANES):
                d = image + results * (row * stride + column * channels) + channel
                out = v + (row * across + column) * pitch + channel
                columns = (
                    b_transposed(read(d, stride)),
                    b_transposed(read(d + channels, stride)),
                    b_transposed(read(d + 2 * channels, stride)),
                    b_transposed(read(d + 3 * channels, stride)),
                    b_transposed(read(d + 4 * channels, stride)),
                    b_transposed(read(d + 5 * channels, stride)),
                )
                write(out, gap, b_transposed(row_of(columns, 0)))
                write(out + 6 * gap, gap, b_transposed(row_of(columns, 1)))
                write(out + 12 * gap, gap, b_transposed(row_of(columns, 2)))
                write(out + 18 * gap, gap, b_transposed(row_of(columns, 3)))
                write(out + 24 * gap, gap, b_transposed(row_of(columns, 4)))
                write(out + 30 * gap, gap, b_transposed(row_of(columns, 5)))


@inline
def add_row(target: Floats, step: int, values: Six, lanes: int) -> None:
    for index, value in enumerate(values):
        store(target + index * step, load(target + index * step, lanes) + value, lanes)


@Kernel
def to_points_backward(
    dv: Floats, pitch: int, gap: int, down: int, across: int, results: int, image: Floats, stride: int, channels: int,
    ragged: Constant,
) -> None:  # fmt: skip
    """Add B·dv·Bᵀ onto the patches, which overlap."""
    for row in range(down):
        for column in range(across):
            for channel in range(0, channels, LANES):
                v = dv + (row * across + column) * pitch + channel
                lanes = channels - channel if ragged else LANES
                out = image + results * (row * stride + column * channels) + channel
                columns = (
                    b(read(v, 6 * gap)),
                    b(read(v + gap, 6 * gap)),
                    b(read(v + 2 * gap, 6 * gap)),
                    b(read(v + 3 * gap, 6 * gap)),
                    b(read(v + 4 * gap, 6 * gap)),
                    b(read(v + 5 * gap, 6 * gap)),
                )
                add_row(out, channels, b(row_of(columns, 0)), lanes)
                add_row(out + stride, channels, b(row_of(columns, 1)), lanes)
                add_row(out + 2 * stride, channels, b(row_of(columns, 2)), lanes)
                add_row(out + 3 * stride, channels, b(row_of(columns, 3)), lanes)
                add_row(out + 4 * stride, channels, b(row_of(columns, 4)), lanes)
                add_row(out + 5 * stride, channels, b(row_of(columns, 5)), lanes)


@inline
def write_results(target: Floats, step: int, values: Six, results: int, noise: Vector) -> None:
    for index, value in enumerate(values):
        if index < results:
            store(target + index * step, where(abs(value) < noise, 0, value))


@Kernel
def from_points(
    m: Floats, pitch: int, gap: int, down: int, across: int, filters: int, z: Floats, stride: int, results: Constant
) -> None:
    """Aᵀ·m·A. Pixels lie `pitch` apart in `z`, as patches do in `m`.

    A result that is lost in the rounding becomes zero. A blank background then stays exactly blank, as it does in a
    direct convolution, and does not switch half of the ReLUs on.
    """
    for row in range(down):
        for column in range(across):
            for channel in range(0, filters, LANES):
                v = m + (row * across + column) * pitch + channel
                out = z + results * (row * stride + column * pitch) + channel
                second = read(v + gap, 6 * gap)
                third = read(v + 2 * gap, 6 * gap)
                noise = NOISE * (abs(second[1]) + abs(second[2]) + abs(third[1]) + abs(third[2]))
                columns = (
                    a_transposed(read(v, 6 * gap), results),
                    a_transposed(second, results),
                    a_transposed(third, results),
                    a_transposed(read(v + 3 * gap, 6 * gap), results),
                    a_transposed(read(v + 4 * gap, 6 * gap), results),
                    a_transposed(read(v + 5 * gap, 6 * gap), results),
                )
                write_results(out, pitch, a_transposed(row_of(columns, 0), results), results, noise)
                write_results(out + stride, pitch, a_transposed(row_of(columns, 1), results), results, noise)
                if results > 2:
                    write_results(out + 2 * stride, pitch, a_transposed(row_of(columns, 2), results), results, noise)
                if results > 3:
                    write_results(out + 3 * stride, pitch, a_transposed(row_of(columns, 3), results), results, noise)


@inline
def read_some(source: Floats, step: int, count: int) -> Six:
    """Four values, of which those from `count` on are zero."""
    zero = splat(0)
    return (
        load(source) if count > 0 else zero,
        load(source + step) if count > 1 else zero,
        load(source + 2 * step) if count > 2 else zero,
        load(source + 3 * step) if count > 3 else zero,
    )


@inline
def four_of(columns: Grid, row: int) -> Six:
    return columns[0][row], columns[1][row], columns[2][row], columns[3][row]


@Kernel
def from_points_backward(
    dz: Floats, stride: int, step: int, rows: int, width: int, filters: int, dm: Floats, pitch: int, gap: int,
    results: Constant,
) -> None:  # fmt: skip
    """A·dz·Aᵀ for the patches that cover `rows` by `width` pixels. Pixels beyond those count as zero."""
    for top in range(0, rows, results):
        for left in range(0, width, results):
            height = min(rows - top, results)
            length = min(width - left, results)
            for channel in range(0, filters, LANES):
                y = dz + top * stride + left * step + channel
                out = dm + channel
                columns = (
                    a(read_some(y, stride, height), results),
                    a(read_some(y + step, stride, height if length > 1 else 0), results),
                    a(read_some(y + 2 * step, stride, height if length > 2 else 0), results),
                    a(read_some(y + 3 * step, stride, height if length > 3 else 0), results),
                )
                write(out, gap, a(four_of(columns, 0), results))
                write(out + 6 * gap, gap, a(four_of(columns, 1), results))
                write(out + 12 * gap, gap, a(four_of(columns, 2), results))
                write(out + 18 * gap, gap, a(four_of(columns, 3), results))
                write(out + 24 * gap, gap, a(four_of(columns, 4), results))
                write(out + 30 * gap, gap, a(four_of(columns, 5), results))
            dm += pitch


@inline
def scaled(v: Six) -> Six:
    return v[0], AT_P * v[1], AT_P * v[2], AT_Q * v[3], AT_Q * v[4], v[5]


@inline
def g_of(source: Floats, step: int, count: int, lanes: int) -> Six:
    """G times three taps, of which those from `count` on are zero."""
    zero = splat(0)
    first = load(source, lanes) if count > 0 else zero
    second = load(source + step, lanes) if count > 1 else zero
    third = load(source + 2 * step, lanes) if count > 2 else zero
    return scaled(a((first, second, third, zero), 3))


@Kernel
def filter_points(
    w: Floats, down: int, across: int, stride: int, tall: int, wide: int, rows: int, columns: int, u: Floats,
    pitch: int, gap: int,
) -> None:  # fmt: skip
    """G·g·Gᵀ for `rows` by `columns` filters of up to 3x3, whose taps lie `down` and `across` apart."""
    for row in range(rows):
        for column in range(0, columns, LANES):
            g = w + row * stride + column
            out = u + row * pitch + column
            lanes = columns - column
            left = g_of(g, down, tall, lanes)
            middle = g_of(g + across, down, tall if wide > 1 else 0, lanes)
            right = g_of(g + 2 * across, down, tall if wide > 2 else 0, lanes)
            both = left, middle, right, right
            write(out, gap, scaled(a(four_of(both, 0), 3)))
            write(out + 6 * gap, gap, scaled(a(four_of(both, 1), 3)))
            write(out + 12 * gap, gap, scaled(a(four_of(both, 2), 3)))
            write(out + 18 * gap, gap, scaled(a(four_of(both, 3), 3)))
            write(out + 24 * gap, gap, scaled(a(four_of(both, 4), 3)))
            write(out + 30 * gap, gap, scaled(a(four_of(both, 5), 3)))


@inline
def write_taps(target: Floats, step: int, points: Six, count: int, lanes: int, add: int) -> None:
    for index, value in enumerate(a_transposed(scaled(points), 3)):
        if index < count:
            store(target + index * step, value + load(target + index * step, lanes) if add else value, lanes)


@Kernel
def filter_points_backward(
    du: Floats, pitch: int, gap: int, dw: Floats, down: int, across: int, stride: int, tall: int, wide: int, rows: int,
    columns: int, add: int,
) -> None:  # fmt: skip
    """Gᵀ·du·G. The last point of an axis reaches only its third tap, so without one it may hold anything."""
    for row in range(rows):
        for column in range(0, columns, LANES):
            v = du + row * pitch + column
            g = dw + row * stride + column
            lanes = columns - column
            halves = (
                a_transposed(scaled(read(v, 6 * gap)), 3),
                a_transposed(scaled(read(v + gap, 6 * gap)), 3),
                a_transposed(scaled(read(v + 2 * gap, 6 * gap)), 3),
                a_transposed(scaled(read(v + 3 * gap, 6 * gap)), 3),
                a_transposed(scaled(read(v + 4 * gap, 6 * gap)), 3),
                a_transposed(scaled(read(v + 5 * gap, 6 * gap)), 3),
            )
            write_taps(g, across, row_of(halves, 0), wide, lanes, add)
            write_taps(g + down, across, row_of(halves, 1), wide if tall > 1 else 0, lanes, add)
            write_taps(g + 2 * down, across, row_of(halves, 2), wide if tall > 2 else 0, lanes, add)
