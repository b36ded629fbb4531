"""The GEMM microkernel: the one inner loop under every dense layer, convolution and gradient.

    C[c_row[i] + j] (+)= sum over k of A[a_row[i] + a_step[k]] * B[b_step[k] + j]

It keeps a tile of `rows` by `columns` accumulators in vector registers for the whole length of k, so each value that
it loads feeds several multiply-adds. The offset tables are why no operand needs an im2col copy: A's rows can be the
pixels of an image and its steps along k the positions in a filter, or the other way round.

It is written as LLVM IR because its loops over rows and vectors must be unrolled, which Python does here.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

from netapix.backends.cpu.compiler.arithmetic import Arithmetic
from netapix.backends.cpu.compiler.kernel import IrKernel
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.runtime.sizes import CACHE_LINE

Value: TypeAlias = Any  # llvmlite has no types

K_UNROLL = 4  # for packed operands: the steps in one iteration of the loop over k
PREFETCH_DISTANCE = 6  # for packed operands: how many steps ahead B is prefetched
_FIXED_ARGUMENT_COUNT = 11  # the arguments before the prefetch streams
_WORDS_PER_CACHE_LINE = 8  # a word is an int64

# The words of one entry in each of the tables that `microkernel` describes.
_PANEL_WORDS = 3
_PANEL_A, _PANEL_B, _PANEL_C = range(_PANEL_WORDS)
_ROW_WORDS = 2
_ROW_A, _ROW_C = range(_ROW_WORDS)
_STEP_WORDS = 2
_STEP_A, _STEP_B = range(_STEP_WORDS)
_STREAM_WORDS = 3
_STREAM_ADDRESS, _STREAM_LINE_COUNT, _STREAM_BYTES_PER_TILE = range(_STREAM_WORDS)


def microkernel(rows: int, columns: int, is_packed: bool, arithmetic: Arithmetic) -> int:
    """The entry of the kernel for this tile shape. Its arguments are

    - `a, b, c`: the operands;
    - `panel_table, panel_count`: (A, B, C) offsets, one entry for each panel: a repeat of the whole product;
    - `row_table, tile_count`: (a_row, c_row) pairs, `rows` for each tile;
    - `step_table, step_count`: (a_step, b_step) pairs;
    - `accumulate`: whether to add to C. Rows of C may then overlap;
    - `stream_count`, and for each stream `address, line_count, bytes_per_tile`. A stream is a run of cache lines, which
      is prefetched before every tile and then moves on.

    If `is_packed`, the steps come in runs of `K_UNROLL`, within which A's are adjacent and B's rows follow each other.
    The step table is then read only once a run, and B can be prefetched.

    In any `arithmetic` but float32, a value of A or B is a word of two or four numbers, so a step does the work of as
    many. Integer products leave int32 in C.
    """
    return gemm.entry(rows, columns, int(is_packed), int(arithmetic))


@IrKernel
def gemm(symbol: str, constants: Sequence[int]) -> list[str]:
    """The LLVM IR of one `microkernel`. The helpers come first, and its outer loops at the end."""
    from netapix.backends.cpu.compiler import emit
    from netapix.backends.cpu.compiler.emit import F32, I64, VECTOR, ZERO, load_element

    rows, columns, is_packed, arithmetic_code = constants
    arithmetic = Arithmetic(arithmetic_code)
    unroll = K_UNROLL if is_packed else 1
    builder, argument_block = emit.entry_point(symbol)
    arguments = [load_element(builder, argument_block, index) for index in range(_FIXED_ARGUMENT_COUNT)]
    a, b, c, panel_table, panel_count, row_table, tile_count, step_table, step_count, accumulate, stream_count = (
        arguments
    )
    # For each vector of a row: its first column, and its number of lanes if it is partial.
    vectors = [(start, I64(columns - start) if columns - start < LANES else None) for start in range(0, columns, LANES)]
    accumulators = [[builder.alloca(VECTOR) for _ in vectors] for _ in range(rows)]

    def offset_by(pointer: Value, offset: Value) -> Value:
        return builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])

    @contextlib.contextmanager
    def for_each(table: Value, entry_count: Value, entry_words: int) -> Iterator[Value]:
        """Emit a loop over a table, which has at least one entry, and yield the pointer to the current one."""
        start = builder.inttoptr(table, I64.as_pointer())
        end = offset_by(start, builder.mul(entry_count, I64(entry_words)))
        preheader = builder.block
        body = builder.append_basic_block()
        exit_block = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        entry = builder.phi(start.type)
        entry.add_incoming(start, preheader)
        yield entry
        next_entry = offset_by(entry, entry_words)
        entry.add_incoming(next_entry, builder.block)
        builder.cbranch(builder.icmp_unsigned("!=", next_entry, end), body, exit_block)
        builder.position_at_end(exit_block)

    def prefetch_streams(stream_table: Value) -> None:
        has_streams = builder.icmp_signed("!=", stream_count, I64(0))
        with builder.if_then(has_streams), for_each(stream_table, stream_count, _STREAM_WORDS) as stream:
            address = load_element(builder, stream, _STREAM_ADDRESS)
            line_count = load_element(builder, stream, _STREAM_LINE_COUNT)
            bytes_per_tile = load_element(builder, stream, _STREAM_BYTES_PER_TILE)
            with for_each(address, line_count, _WORDS_PER_CACHE_LINE) as line:
                emit.prefetch(builder, line)
            builder.store(builder.add(address, bytes_per_tile), stream)  # the next tile's address replaces this one's

    def compute_tile(a_panel: Value, b_panel: Value, row_offsets: Value) -> None:
        a_rows = [
            offset_by(a_panel, load_element(builder, row_offsets, _ROW_WORDS * row + _ROW_A)) for row in range(rows)
        ]
        for row_accumulators in accumulators:
            for accumulator in row_accumulators:
                builder.store(ZERO, accumulator)
        with for_each(step_table, builder.sdiv(step_count, I64(unroll)), _STEP_WORDS * unroll) as step:
            a_step = load_element(builder, step, _STEP_A)
            b_row = offset_by(b_panel, load_element(builder, step, _STEP_B))
            for k in range(unroll):
                rank_one_update(a_rows, a_step, b_row, k)

    def rank_one_update(a_rows: list[Value], a_step: Value, b_row: Value, k: int) -> None:
        """Add one column of A times one row of B to the accumulators. `k` counts the steps of an unrolled iteration."""
        b_vectors = [emit.load(builder, offset_by(b_row, k * columns + start), lanes) for start, lanes in vectors]
        if is_packed:
            for start in range(0, columns, CACHE_LINE):
                emit.prefetch(builder, offset_by(b_row, (k + PREFETCH_DISTANCE) * columns + start), level=1)
        for a_row, row_accumulators in zip(a_rows, accumulators, strict=True):
            a_value = emit.splat(builder, builder.load(offset_by(offset_by(a_row, a_step), k)))
            for b_vector, accumulator in zip(b_vectors, row_accumulators, strict=True):
                total = emit.multiply_add(builder, a_value, b_vector, builder.load(accumulator), arithmetic)
                builder.store(total, accumulator)

    def store_tile(c_panel: Value, row_offsets: Value, adds_to_c: bool) -> None:
        for row, row_accumulators in enumerate(accumulators):
            c_row = offset_by(c_panel, load_element(builder, row_offsets, _ROW_WORDS * row + _ROW_C))
            for (start, lanes), accumulator in zip(vectors, row_accumulators, strict=True):
                pointer = offset_by(c_row, start)
                value = builder.load(accumulator)
                if adds_to_c:
                    value = emit.add(builder, value, emit.load(builder, pointer, lanes), arithmetic)
                emit.store(builder, pointer, value, lanes)

    stream_table = builder.ptrtoint(offset_by(argument_block, _FIXED_ARGUMENT_COUNT), I64)
    with for_each(panel_table, panel_count, _PANEL_WORDS) as panel:
        a_panel = offset_by(builder.inttoptr(a, F32.as_pointer()), load_element(builder, panel, _PANEL_A))
        b_panel = offset_by(builder.inttoptr(b, F32.as_pointer()), load_element(builder, panel, _PANEL_B))
        c_panel = offset_by(builder.inttoptr(c, F32.as_pointer()), load_element(builder, panel, _PANEL_C))
        with for_each(row_table, tile_count, _ROW_WORDS * rows) as row_offsets:
            prefetch_streams(stream_table)
            compute_tile(a_panel, b_panel, row_offsets)
            with builder.if_else(builder.icmp_signed("!=", accumulate, I64(0))) as (add_branch, overwrite_branch):
                with add_branch:
                    store_tile(c_panel, row_offsets, adds_to_c=True)
                with overwrite_branch:
                    store_tile(c_panel, row_offsets, adds_to_c=False)
    builder.ret_void()
    return [str(builder.module)]
