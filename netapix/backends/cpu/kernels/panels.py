"""Weights packed into panels, as in BLIS: contiguous strips of columns, as wide as the microkernel's widest tile.

The functions here compute nothing: they append kernel calls to a *plan*, which is a sequence of phases with a *job*
for each thread. `matrix(start, height, width, row_stride)` describes floats at an address.
"""

from collections.abc import Sequence
from typing import NamedTuple

from netapix.backends.cpu.compiler.arithmetic import Arithmetic
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.bfloat16 import pack_column_pairs, pack_row_pairs
from netapix.backends.cpu.kernels.blocks import OVERWRITE, copy, transpose
from netapix.backends.cpu.kernels.product import PANEL_WIDTH, Matrix, matrix, multiply
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob
from netapix.backends.cpu.runtime.sizes import round_up_to_lanes, split_into_blocks


class Panel(NamedTuple):
    first_column: int  # within its range of columns
    values: Matrix


def pack_panels(
    plan: Plan, w: Address, rows: int, columns: int, column_ranges: Sequence[tuple[int, int]] = (),
    is_transposed: bool = False, is_bf16: bool = False,
) -> list[list[Panel]]:  # fmt: skip
    """Add a phase that packs a matrix of `rows` by `columns`. If `is_transposed`, `w` holds its transpose.

    Returns the panels of each of the `column_ranges`, which are (start, width). By default, one range has all columns.
    """
    depth = rows // 2 if is_bf16 else rows  # a panel's height; two bfloat16 rows share one row of 32-bit words
    bf16_scratch = plan.scratch(PANEL_WIDTH * depth if is_bf16 and is_transposed else 0)
    panel_lists = []
    targets = []  # every panel, with its first column in the whole matrix
    for range_start, range_width in column_ranges or [(0, columns)]:
        panels = []
        for left, width in split_into_blocks(range_width, PANEL_WIDTH, LANES):
            stride = round_up_to_lanes(width)
            values = matrix(plan.shared_scratch(depth * stride), depth, width, stride)
            panels.append(Panel(left, values))
            targets.append((range_start + left, values))
        panel_lists.append(panels)

    for job, start, count in plan.parallel_phase(len(targets), work=4 * rows * columns / LANES):
        for left, target in targets[start : start + count]:
            if is_transposed:
                source = matrix(w + left * rows, target.width, rows, rows)
                if is_bf16:
                    source = pack_column_pairs(job, source, bf16_scratch, depth)
                job.call(transpose, source.start, depth, target.width, depth, target.start, target.row_stride)
            elif is_bf16:
                pack_row_pairs(job, matrix(w + left, rows, target.width, columns), target.start, target.row_stride)
            else:
                job.call(copy, w + left, columns, rows, target.width, target.start, target.row_stride, OVERWRITE)
    return panel_lists


def multiply_panels(
    job: ThreadJob, a: Matrix, panels: Sequence[Panel], c: Address, c_stride: int, accumulate: bool = False,
    is_bf16: bool = False,
) -> None:  # fmt: skip
    """C = A·B, or C += A·B, where B is packed in `panels`."""
    arithmetic = Arithmetic.BFLOAT16 if is_bf16 else Arithmetic.FLOAT32
    for first_column, b in panels:
        multiply(job, a, b, matrix(c + first_column, a.height, b.width, c_stride), accumulate, arithmetic)
