"""GEMM on strided views: cuts a product C = A·B into microkernel calls that keep their operands in cache.

A *step* is one index k of the inner dimension. A *panel* is a block of the columns of B and C, and a *tile* is some
rows of a panel, which fit the registers. The microkernel finds all three through tables of offsets.

Nothing is computed here: the calls are appended to a *job*, the list of kernel calls that one thread will make.
"""

import functools
from typing import NamedTuple, TypeAlias

import numpy as np

from netapix.backends.cpu.compiler.arithmetic import Arithmetic
from netapix.backends.cpu.compiler.target import LANES, TILE_ROWS
from netapix.backends.cpu.kernels.tile import K_UNROLL, microkernel
from netapix.backends.cpu.runtime.plan import Address, ThreadJob
from netapix.backends.cpu.runtime.sizes import CACHE_LINE, FLOAT_BYTES, WORD_BYTES, ceil_div, split_into_blocks
from netapix.backends.types import Array

# One axis of a matrix, as nested loops of (count, stride), outermost first. The pixels of a batch of images are one
# axis with three loops.
Axis: TypeAlias = tuple[tuple[int, int], ...]

MAX_TILE_VECTORS = len(TILE_ROWS)  # TILE_ROWS[n - 1] is the height of a tile that is n vectors wide
PANEL_SIZE = 1024 * LANES  # floats of B that the tiles of one call sweep: it stays in the first two levels of cache
PANEL_WIDTH = LANES * MAX_TILE_VECTORS
_PAIR_BYTES = 2 * WORD_BYTES  # an entry of the row table or the step table


class Matrix(NamedTuple):
    """A view of memory as a matrix, or as a `stack` of them. As B or C, its innermost column loop needs stride 1."""

    start: Address
    rows: Axis
    columns: Axis
    stack: Axis = ()

    # These are for a plain matrix, whose axes have one loop each.

    @property
    def height(self) -> int:
        count, _ = self.rows[0]
        return count

    @property
    def width(self) -> int:
        count, _ = self.columns[0]
        return count

    @property
    def row_stride(self) -> int:
        _, stride = self.rows[0]
        return stride

    @property
    def column_stride(self) -> int:
        _, stride = self.columns[0]
        return stride

    def block(self, top: int, height: int, left: int, width: int) -> "Matrix":
        start = self.start + top * self.row_stride + left * self.column_stride
        return Matrix(start, ((height, self.row_stride),), ((width, self.column_stride),), self.stack)

    def row_block(self, top: int, height: int) -> "Matrix":
        return self.block(top, height, 0, self.width)

    def column_block(self, left: int, width: int) -> "Matrix":
        return self.block(0, self.height, left, width)

    def transpose(self) -> "Matrix":
        return self._replace(rows=self.columns, columns=self.rows)


def matrix(start: Address, rows: int, columns: int, stride: int, stack: Axis = ()) -> Matrix:
    """A row-major matrix whose rows lie `stride` apart."""
    return Matrix(start, ((rows, stride),), ((columns, 1),), stack)


def multiply(
    job: ThreadJob, a: Matrix, b: Matrix, c: Matrix, accumulate: bool = False,
    arithmetic: Arithmetic = Arithmetic.FLOAT32,
) -> None:  # fmt: skip
    """Append the calls for C = A·B, or C += A·B. The `arithmetic` says what the 32-bit words of A and B hold.

    The calls also prefetch, a little before each tile, any memory that was queued with `job.prefetch`.
    """
    tables, calls = _tile_product(_layout(a), _layout(b), _layout(c), arithmetic)
    job.plan.keep_alive[id(tables)] = tables
    total_tiles = sum(call.tile_count for call in calls)
    tiles_done = 0
    for call in calls:
        streams = _prefetch_streams(job, tiles_done, total_tiles)
        adds_to_c = accumulate or call.is_continuation
        stream_count = len(job.pending_prefetches)
        job.call_entry(call.entry, a.start, b.start, c.start, *call.tables, adds_to_c, stream_count, *streams)
        tiles_done += call.tile_count
    job.pending_prefetches.clear()


def axis_offsets(axis: Axis) -> Array:
    """The offset of every position along an axis."""
    offsets = np.zeros(1, np.int64)
    for count, stride in axis:
        offsets = (offsets[:, None] + stride * np.arange(count)).ravel()
    return offsets


class _Layout(NamedTuple):
    """A `Matrix` without its address, by which tables are cached."""

    rows: Axis
    columns: Axis
    stack: Axis


def _layout(view: Matrix) -> _Layout:
    return _Layout(view.rows, view.columns, view.stack)


def _prefetch_streams(job: ThreadJob, tiles_done: int, total_tiles: int) -> list[Address | int]:
    """The microkernel's (address, line count, advance in bytes) for each pending prefetch, after `tiles_done`."""
    arguments: list[Address | int] = []
    for start, size, stride in job.pending_prefetches:
        if stride:  # a row of `size` floats for each tile
            floats_per_tile = size
            advance = stride
        else:  # `size` contiguous floats in all, spread evenly over the tiles
            floats_per_tile = ceil_div(size, total_tiles)
            advance = floats_per_tile
        address = start + tiles_done * advance
        lines_per_tile = ceil_div(floats_per_tile, CACHE_LINE)
        arguments += [address, lines_per_tile, FLOAT_BYTES * advance]
    return arguments


class _Pieces(NamedTuple):
    """`repeats` consecutive pieces of one size."""

    start: int
    size: int
    repeats: int


def _split_in_two_sizes(total: int, max_size: int) -> list[_Pieces]:
    """Cut `total` into the fewest pieces of at most `max_size`, whose sizes differ by at most one."""
    count = ceil_div(total, max_size)
    size, larger_count = divmod(total, count)
    larger = _Pieces(0, size + 1, larger_count)
    smaller = _Pieces(larger_count * (size + 1), size, count - larger_count)
    return [pieces for pieces in (larger, smaller) if pieces.repeats]


def _split_into_panels(columns: int) -> list[_Pieces]:
    """Cut the columns into panels of nearly equal width. Only the last may end within a vector."""
    vector_groups = _split_in_two_sizes(ceil_div(columns, LANES), MAX_TILE_VECTORS)
    groups = [_Pieces(start * LANES, size * LANES, repeats) for start, size, repeats in vector_groups]
    if columns % LANES:
        start, width, repeats = groups.pop()
        last_start = start + width * (repeats - 1)
        groups += [_Pieces(start, width, repeats - 1), _Pieces(last_start, columns - last_start, 1)]
    return [group for group in groups if group.repeats]


class _MicrokernelCall(NamedTuple):
    entry: int
    tables: tuple[int, ...]  # the address and the count of its panels, of its tiles in a panel, and of its steps
    tile_count: int
    is_continuation: bool  # it adds to what an earlier call summed over other steps


def _panel_tables(a: _Layout, b: _Layout, c: _Layout, groups: list[_Pieces]) -> list[Array]:
    """For each group of equally wide panels, the offsets in (A, B, C) of each of them in each matrix of the stack."""
    stack_offsets = np.stack(np.broadcast_arrays(*map(axis_offsets, (a.stack, b.stack, c.stack))), axis=1)
    # The outer loops over the columns give contiguous runs, which are treated like further matrices of the stack.
    b_runs = axis_offsets(b.columns[:-1])
    c_runs = axis_offsets(c.columns[:-1])
    run_offsets = np.stack([np.zeros_like(b_runs), b_runs, c_runs], axis=1)
    origins = (stack_offsets[:, None] + run_offsets).reshape(-1, 1, 3)

    tables = []
    for start, width, repeats in groups:
        first_columns = start + width * np.arange(repeats)
        panel_offsets = first_columns[:, None] * [0, 1, 1]  # a panel moves B and C, but not A
        tables.append((origins + panel_offsets).reshape(-1, 3))
    return tables


def _store_tables(tables: list[Array]) -> tuple[Array, list[int]]:
    """One array that holds all these int64 tables, and the address of each within it."""
    storage = np.concatenate([table.ravel() for table in tables])
    table_starts = np.cumsum([0, *(table.size for table in tables[:-1])])
    return storage, (storage.ctypes.data + WORD_BYTES * table_starts).tolist()


def _is_packed(step_table: Array, groups: list[_Pieces]) -> bool:
    """True if the microkernel may unroll its loop over the steps, reading the step table once in `K_UNROLL` steps.

    For that, each step within such a run must move one value on in A, and one panel's width on in B.
    """
    if len(step_table) % K_UNROLL or len(groups) > 1:
        return False
    runs = step_table.reshape(-1, K_UNROLL, 2)
    return bool((np.diff(runs, axis=1) == (1, groups[0].size)).all())


@functools.lru_cache(maxsize=1024)
def _tile_product(a: _Layout, b: _Layout, c: _Layout, arithmetic: Arithmetic) -> tuple[Array, list[_MicrokernelCall]]:
    """The offset tables of a product in one array, and the calls that point into it.

    A microkernel is compiled for one tile shape, so each block of steps gets a call for each width and height of tile.
    """
    run_length, _ = b.columns[-1]  # the number of contiguous columns
    groups = _split_into_panels(run_length)

    row_table = np.stack([axis_offsets(a.rows), axis_offsets(c.rows)], axis=1)
    step_table = np.stack([axis_offsets(a.columns), axis_offsets(b.rows)], axis=1)
    panel_tables = _panel_tables(a, b, c, groups)
    storage, addresses = _store_tables([row_table, step_table, *panel_tables])
    rows_address, steps_address, *panel_addresses = addresses

    is_packed = _is_packed(step_table, groups)
    widest_panel = groups[0].size
    max_steps = PANEL_SIZE // max(widest_panel, LANES)

    calls = []
    for first_step, step_count in split_into_blocks(len(step_table), max_steps, K_UNROLL if is_packed else 1):
        steps = (steps_address + _PAIR_BYTES * first_step, step_count)
        for group, panel_table, panel_address in zip(groups, panel_tables, panel_addresses, strict=True):
            panels = (panel_address, len(panel_table))
            max_height = TILE_ROWS[ceil_div(group.size, LANES) - 1]
            for first_row, height, repeats in _split_in_two_sizes(len(row_table), max_height):
                rows = (rows_address + _PAIR_BYTES * first_row, repeats)
                entry = microkernel(height, group.size, is_packed, arithmetic)
                tile_count = len(panel_table) * repeats
                tables = (*panels, *rows, *steps)
                calls.append(_MicrokernelCall(entry, tables, tile_count, is_continuation=first_step > 0))
    return storage, calls
