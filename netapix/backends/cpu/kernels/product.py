"""Tiling: cuts a matrix product into calls of the register tile that keep their operands in cache."""

import functools
from typing import NamedTuple, TypeAlias

import numpy as np

from netapix.backends.cpu.compiler.target import LANES, TILE_ROWS
from netapix.backends.cpu.kernels.tile import UNROLL, tile
from netapix.backends.cpu.runtime.plan import LINE, Address, Part, ceiling, runs
from netapix.backends.types import Array

# Nested loops as (count, stride), outermost first. The pixels of a batch of images are one axis with three loops.
Axis: TypeAlias = tuple[tuple[int, int], ...]

PANEL = 1024 * LANES  # floats of B that the tiles of one call sweep: it stays in the first two levels of cache
PANEL_WIDTH = LANES * len(TILE_ROWS)  # of the widest tile


class Matrix(NamedTuple):
    """A view of memory as a matrix, or a `stack` of them. The last loop over B's and C's columns has stride 1."""

    start: Address
    rows: Axis
    columns: Axis
    stack: Axis = ()


def matrix(start: Address, rows: int, columns: int, stride: int, stack: Axis = ()) -> Matrix:
    """A row-major matrix."""
    return Matrix(start, ((rows, stride),), ((columns, 1),), stack)


def transposed(view: Matrix) -> Matrix:
    return view._replace(rows=view.columns, columns=view.rows)


def multiply(part: Part, a: Matrix, b: Matrix, c: Matrix, accumulate: bool = False, paired: bool = False) -> None:
    """C = A·B, or C += A·B."""
    tables, calls = _tiling(a[1:], b[1:], c[1:], paired)
    part.plan.kept[id(tables)] = tables
    tiles = sum(call.tiles for call in calls)
    done = 0
    for call in calls:
        streams: list[Address | int] = []
        for start, floats, stride in part.expected:
            advance = stride or ceiling(floats, tiles)
            streams += start + done * advance, ceiling(floats if stride else advance, LINE), 4 * advance
        adds = accumulate or call.continues
        part.call_address(call.tile, a.start, b.start, c.start, *call.tables, adds, len(part.expected), *streams)
        done += call.tiles
    part.expected.clear()


def offsets_of(axis: Axis) -> Array:
    offsets = np.zeros(1, np.int64)
    for count, stride in axis:
        offsets = (offsets[:, None] + stride * np.arange(count)).ravel()
    return offsets


def _even(total: int, most: int) -> list[tuple[int, int, int]]:
    """Cut `total` into the fewest pieces of at `most`, in at most two sizes: (start, size, how many of that size)."""
    count = ceiling(total, most)
    size, larger = divmod(total, count)
    return [group for group in ((0, size + 1, larger), (larger * (size + 1), size, count - larger)) if group[2]]


def _panels(columns: int) -> list[tuple[int, int, int]]:
    """Cut a row into strips of nearly equal width, as (start, width, how many). The last may end within a vector."""
    groups = [
        (start * LANES, size * LANES, count) for start, size, count in _even(ceiling(columns, LANES), len(TILE_ROWS))
    ]
    if columns % LANES:
        start, width, count = groups.pop()
        last = start + width * (count - 1)
        groups += [(start, width, count - 1), (last, columns - last, 1)]
    return [group for group in groups if group[2]]


_Layout: TypeAlias = tuple[Axis, Axis, Axis]


class _TileCall(NamedTuple):
    tile: int
    tables: tuple[int, ...]
    tiles: int
    continues: bool  # the sums of an earlier call


@functools.lru_cache(maxsize=1024)
def _tiling(a: _Layout, b: _Layout, c: _Layout, paired: bool) -> tuple[Array, list[_TileCall]]:
    """The offset tables of a product, and the calls that point into them."""
    a_rows, a_columns, a_stack = a
    b_rows, b_columns, b_stack = b
    c_rows, c_columns, c_stack = c
    rows = np.stack([offsets_of(a_rows), offsets_of(c_rows)], axis=1)
    steps = np.stack([offsets_of(a_columns), offsets_of(b_rows)], axis=1)
    stacks = np.stack(np.broadcast_arrays(offsets_of(a_stack), offsets_of(b_stack), offsets_of(c_stack)), axis=1)
    b_runs = offsets_of(b_columns[:-1])
    column_runs = np.stack([0 * b_runs, b_runs, offsets_of(c_columns[:-1])], axis=1)
    origins = (stacks[:, None] + column_runs).reshape(-1, 1, 3)

    groups = _panels(b_columns[-1][0])
    panels = [origins + (start + width * np.arange(count))[:, None] * [0, 1, 1] for start, width, count in groups]
    tables = np.concatenate([table.ravel() for table in (rows, steps, *panels)])
    rows_at, steps_at, *panels_at = (
        tables.ctypes.data + 8 * np.cumsum([0, rows.size, steps.size, *(table.size for table in panels)])
    ).tolist()

    calls = []
    packed = len(steps) % UNROLL == 0 and len(groups) == 1 and bool((np.diff(steps, axis=0) == (1, groups[0][1])).all())
    for first_step, depth in runs(len(steps), PANEL // max(groups[0][1], LANES), UNROLL if packed else 1):
        for (_, width, _), table, table_at in zip(groups, panels, panels_at, strict=False):
            for first_row, height, tiles in _even(len(rows), TILE_ROWS[ceiling(width, LANES) - 1]):
                arguments = (
                    table_at,
                    table.size // 3,
                    rows_at + 16 * first_row,
                    tiles,
                    steps_at + 16 * first_step,
                    depth,
                )
                calls.append(
                    _TileCall(tile(height, width, packed, paired), arguments, table.size // 3 * tiles, first_step > 0)
                )
    return tables, calls
