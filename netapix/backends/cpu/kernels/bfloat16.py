"""Packs the operands of a matrix product as pairs of bfloat16, for processors that multiply those.

A·B may sum over k in any order, so element k shares a 32-bit word with element k + K/2. The packed product is then an
ordinary one with the inner dimension K/2. K must be even.
"""

from __future__ import annotations

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Floats, load, pack_bfloat16, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.product import Matrix, matrix
from netapix.backends.cpu.runtime.plan import Address, ThreadJob


@Kernel
def pack_pairs(low: Floats, high: Floats, stride: int, rows: int, columns: int, out: Floats, out_stride: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            offset = row * stride + column
            remaining = columns - column
            pairs = pack_bfloat16(load(low + offset, remaining), load(high + offset, remaining))
            store(out + row * out_stride + column, pairs, remaining)


def pack_row_pairs(job: ThreadJob, source: Matrix, out: Address, out_stride: int) -> Matrix:
    """Pair each row of the upper half with one of the lower, and return the result, which is half as high."""
    height = source.height // 2
    lower_half = source.start + height * source.row_stride
    job.call(pack_pairs, source.start, lower_half, source.row_stride, height, source.width, out, out_stride)
    return matrix(out, height, source.width, out_stride)


def pack_column_pairs(job: ThreadJob, source: Matrix, out: Address, out_stride: int) -> Matrix:
    """Pair each column of the left half with one of the right, and return the result, which is half as wide."""
    width = source.width // 2
    right_half = source.start + width
    job.call(pack_pairs, source.start, right_half, source.row_stride, source.height, width, out, out_stride)
    return matrix(out, source.height, width, out_stride)
