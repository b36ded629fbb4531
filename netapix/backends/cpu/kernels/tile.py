"""The register tile: the one inner loop under every dense layer, convolution and gradient.

    C[c_row[i] + j] (+)= sum over k of A[a_row[i] + a_step[k]] * B[b_step[k] + j]

It keeps `rows` by `columns` sums in vector registers for the whole length of k, so each value that it loads feeds
several multiply-adds. The offset tables are why no operand needs copying into a matrix first: A's rows can be the
pixels of an image and its steps a filter's taps, or the other way round.

It is written as LLVM IR because its loops over rows and vectors must be unrolled, which Python does here.
"""

import contextlib
from collections.abc import Iterator, Sequence

from netapix.backends.cpu.compiler.kernel import machine_code
from netapix.backends.cpu.compiler.target import LANES

UNROLL, AHEAD = 4, 6  # for packed operands: steps in one turn of the loop, and steps of B that are prefetched


def tile(rows: int, columns: int, packed: bool = False, paired: bool = False) -> int:
    """The address of the kernel for this tile shape. Its arguments are

    - `a, b, c`: the operands;
    - `panels, count`: (A, B, C) offsets, for each of which the whole product is done;
    - `row_table, tiles`: (a_row, c_row) pairs, `rows` for each tile;
    - `step_table, steps`: (a_step, b_step) pairs;
    - `accumulate`: whether to add to C. Rows of C may then overlap;
    - `streams`, and for each `address, lines, advance`: cache lines to prefetch before every tile.

    If `packed`, A's steps lie side by side, B's rows follow each other, and the steps are a multiple of `UNROLL`. The
    table is then read only once a turn, and B can be prefetched.

    If `paired`, each value of A and B is two of bfloat16, so a step does the work of two.
    """
    return machine_code("tile", (rows, columns, packed, paired), _generate)


def _generate(symbol: str, shape: Sequence[int]) -> list[str]:
    from netapix.backends.cpu.compiler import emit
    from netapix.backends.cpu.compiler.emit import F32, I64, VECTOR, ZERO, Value

    rows, columns, packed, paired = shape
    turn = UNROLL if packed else 1
    builder, block = emit.entry_point(symbol)
    a, b, c, panels, count, row_table, tiles, step_table, steps, accumulate, streams = (
        emit.element(builder, block, index) for index in range(11)
    )
    # Where each vector of a row starts, and how many lanes it has if not all.
    vectors = [(start, I64(columns - start) if columns - start < LANES else None) for start in range(0, columns, LANES)]
    sums = [[builder.alloca(VECTOR) for _ in vectors] for _ in range(rows)]

    def shifted(pointer: Value, offset: Value) -> Value:
        return builder.gep(pointer, [I64(offset) if isinstance(offset, int) else offset])

    @contextlib.contextmanager
    def each(table: Value, entries: Value, width: int) -> Iterator[Value]:
        """Loop over the entries of a table, of which there is at least one, each `width` words long."""
        start = builder.inttoptr(table, I64.as_pointer())
        end = shifted(start, builder.mul(entries, I64(width)))
        before = builder.block
        body = builder.append_basic_block()
        after = builder.append_basic_block()
        builder.branch(body)
        builder.position_at_end(body)
        entry = builder.phi(start.type)
        entry.add_incoming(start, before)
        yield entry
        following = shifted(entry, width)
        entry.add_incoming(following, builder.block)
        builder.cbranch(builder.icmp_unsigned("!=", following, end), body, after)
        builder.position_at_end(after)

    first_stream = builder.ptrtoint(shifted(block, 11), I64)
    with each(panels, count, 3) as panel:
        a, b, c = (
            shifted(builder.inttoptr(operand, F32.as_pointer()), emit.element(builder, panel, index))
            for index, operand in enumerate((a, b, c))
        )
        with each(row_table, tiles, 2 * rows) as offsets:
            with builder.if_then(builder.icmp_signed("!=", streams, I64(0))), each(first_stream, streams, 3) as stream:
                address, lines, advance = (emit.element(builder, stream, index) for index in range(3))
                with each(address, lines, 8) as line:
                    emit.prefetch(builder, line)
                builder.store(builder.add(address, advance), stream)

            a_rows = [shifted(a, emit.element(builder, offsets, 2 * row)) for row in range(rows)]
            for row_sums in sums:
                for total in row_sums:
                    builder.store(ZERO, total)

            with each(step_table, builder.sdiv(steps, I64(turn)), 2 * turn) as step:
                a_step = emit.element(builder, step, 0)
                b_row = shifted(b, emit.element(builder, step, 1))
                for further in range(turn):
                    b_vectors = [
                        emit.load(builder, shifted(b_row, further * columns + at), lanes) for at, lanes in vectors
                    ]
                    if packed:
                        for line in range(0, columns, 16):
                            emit.prefetch(builder, shifted(b_row, (further + AHEAD) * columns + line), level=1)
                    for a_row, row_sums in zip(a_rows, sums, strict=True):
                        a_value = emit.splat(builder, builder.load(shifted(shifted(a_row, a_step), further)))
                        for b_vector, total in zip(b_vectors, row_sums, strict=True):
                            operands = a_value, b_vector, builder.load(total)
                            builder.store(emit.multiply_add(builder, *operands, bool(paired)), total)

            with builder.if_else(builder.icmp_signed("!=", accumulate, I64(0))) as branches:
                for branch, adding in zip(branches, (True, False), strict=True):
                    with branch:
                        for row, row_sums in enumerate(sums):
                            c_row = shifted(c, emit.element(builder, offsets, 2 * row + 1))
                            for (start, lanes), total in zip(vectors, row_sums, strict=True):
                                place = shifted(c_row, start)
                                value = builder.load(total)
                                if adding:
                                    value = builder.fadd(value, emit.load(builder, place, lanes))
                                emit.store(builder, place, value, lanes)
    builder.ret_void()
    return [str(builder.module)]
