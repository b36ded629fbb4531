"""The plan of a batched matrix product: each thread's list of kernel calls, which is its job.

A `Matrix` is a view of memory, made by `matrix(start, rows, columns, row stride)`. Its `stack` is the (count, stride)
loops over a batch of them. To *pack* B is to copy a block of it into narrow, contiguous panels of columns.
"""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import OVERWRITE, copy
from netapix.backends.cpu.kernels.product import PANEL_WIDTH, Matrix, axis_offsets, matrix, multiply
from netapix.backends.cpu.kernels.rearranging import add_copy_phase
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob, planner
from netapix.backends.cpu.runtime.sizes import ceil_div, split_into_blocks
from netapix.backends.types import Loop, Shape, View, coalesce_loops

# B is used in place, without packing, if it is this small or if A has this few rows.
MAX_UNPACKED_SIZE = 64 * 1024
MAX_UNPACKED_ROWS = 12
# The cache blocks, which BLIS calls MC, KC and NC.
BLOCK_M = 96
BLOCK_K = 256
BLOCK_N = 512


@planner
def plan_matmul(
    plan: Plan, a_shape: Shape, b_shape: Shape, transpose_a: bool, transpose_b: bool, out_shape: Shape
) -> None:
    """C = A·B over the last two axes, with the others broadcast. A is [m, k] and B is [k, n] once transposed."""
    a_start, b_start, c_start = plan.buffers(3)
    m, n = out_shape[-2:]
    k = a_shape[-2] if transpose_a else a_shape[-1]
    if transpose_b:  # the microkernel reads B's rows as vectors, so it needs a transposed copy
        untransposed_b = b_start
        b_start = plan.shared_scratch(math.prod(b_shape))
        shape = (math.prod(b_shape[:-2]), k, n)
        transposed_view = View(offset=0, strides=(k * n, 1, k))
        add_copy_phase(plan, untransposed_b, transposed_view, shape, View.contiguous(shape), b_start)

    a = matrix(a_start, k, m, m).transpose() if transpose_a else matrix(a_start, m, k, k)
    b = matrix(b_start, k, n, n)
    c = matrix(c_start, m, n, n)
    batch_loops = _batch_loops(a_shape, b_shape, out_shape)
    work = math.prod(out_shape[:-1]) * k * ceil_div(n, LANES)
    needs_packing = k * n > MAX_UNPACKED_SIZE and m > MAX_UNPACKED_ROWS
    packed = plan.scratch(BLOCK_K * BLOCK_N) if needs_packing else None

    if batch_loops and batch_loops[0].length >= plan.threads:  # the threads divide the batch
        outer, *inner = batch_loops
        for job, start, count in plan.parallel_phase(outer.length, work):
            job_a = _shift(a, start * outer.a_stride)
            job_b = _shift(b, start * outer.b_stride)
            job_c = _shift(c, start * outer.out_stride)
            _multiply_batch(job, job_a, job_b, job_c, [outer._replace(length=count), *inner], packed)
    else:  # they divide the rows
        for job, start, count in plan.parallel_phase(m, work):
            _multiply_batch(job, a.row_block(start, count), b, c.row_block(start, count), batch_loops, packed)


def _batch_loops(a_shape: Shape, b_shape: Shape, out_shape: Shape) -> list[Loop]:
    """The fewest loops over all but the last two axes, outermost first. A broadcast operand has a stride of 0."""
    views = [View.contiguous(shape, broadcast_to=out_shape) for shape in (a_shape, b_shape, out_shape)]
    batch_views = [View(offset=0, strides=view.strides[:-2]) for view in views]
    return coalesce_loops(out_shape[:-2], *batch_views)


def _multiply_batch(job: ThreadJob, a: Matrix, b: Matrix, c: Matrix, loops: list[Loop], packed: Address | None) -> None:
    """C = A·B at every position of the batch `loops`. `packed` is scratch for B, if that is to be packed."""
    a_stack = tuple((loop.length, loop.a_stride) for loop in loops)
    b_stack = tuple((loop.length, loop.b_stride) for loop in loops)
    c_stack = tuple((loop.length, loop.out_stride) for loop in loops)
    if packed is None:
        multiply(job, a._replace(stack=a_stack), b._replace(stack=b_stack), c._replace(stack=c_stack))
        return
    offsets = [axis_offsets(stack).tolist() for stack in (a_stack, b_stack, c_stack)]
    for a_offset, b_offset, c_offset in zip(*offsets, strict=True):
        _multiply_packed(job, _shift(a, a_offset), _shift(b, b_offset), _shift(c, c_offset), packed)


def _multiply_packed(job: ThreadJob, a: Matrix, b: Matrix, c: Matrix, packed: Address) -> None:
    """C = A·B for plain matrices. Each block of B is packed into narrow panels, and serves every row of A."""
    for block_left, block_width in split_into_blocks(b.width, BLOCK_N, PANEL_WIDTH):
        for k_start, k_count in split_into_blocks(a.width, BLOCK_K):
            panels = {}  # by their first column in B
            for offset in range(0, block_width, PANEL_WIDTH):
                width = min(PANEL_WIDTH, block_width - offset)
                source = b.block(k_start, k_count, block_left + offset, width)
                panel = matrix(packed + offset * k_count, k_count, width, PANEL_WIDTH)
                job.call(copy, source.start, source.row_stride, k_count, width, panel.start, PANEL_WIDTH, OVERWRITE)
                panels[block_left + offset] = panel

            for top, height in split_into_blocks(a.height, BLOCK_M):
                a_block = a.block(top, height, k_start, k_count)
                for left, panel in panels.items():
                    multiply(job, a_block, panel, c.block(top, height, left, panel.width), accumulate=k_start > 0)


def _shift(view: Matrix, offset: int) -> Matrix:
    return view._replace(start=view.start + offset)
