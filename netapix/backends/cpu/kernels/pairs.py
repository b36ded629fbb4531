"""Operands in bfloat16, for processors that multiply it.

A product may take its steps in any order. So each step of the first half shares a word with one of the second, and a
product of such pairs is an ordinary one of half the depth. The depth must be even.
"""

from __future__ import annotations

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Floats, load, paired, store
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.product import Matrix, matrix
from netapix.backends.cpu.runtime.plan import Address, Part


@Kernel
def pair(low: Floats, high: Floats, stride: int, rows: int, columns: int, target: Floats, out_stride: int) -> None:
    for row in range(rows):
        for column in range(0, columns, LANES):
            at = row * stride + column
            lanes = columns - column
            store(target + row * out_stride + column, paired(load(low + at, lanes), load(high + at, lanes)), lanes)


def paired_rows(part: Part, source: Matrix, target: Address, out_stride: int) -> Matrix:
    ((rows, stride),), ((columns, _),) = source.rows, source.columns
    part.call(pair, source.start, source.start + rows // 2 * stride, stride, rows // 2, columns, target, out_stride)
    return matrix(target, rows // 2, columns, out_stride)


def paired_columns(part: Part, source: Matrix, target: Address, out_stride: int) -> Matrix:
    ((rows, stride),), ((columns, _),) = source.rows, source.columns
    part.call(pair, source.start, source.start + columns // 2, stride, rows, columns // 2, target, out_stride)
    return matrix(target, rows, columns // 2, out_stride)
