"""Fused multi-head attention on [sample, position, channel].

Each head reads its channels in place. Its scores are computed for a block of queries at a time, and never leave the
cache. The backward pass recomputes them, which is cheaper than storing them. Rows of scores lie in scratch, padded to
whole vectors, so the softmax kernels may load and store past `size`.

The `plan_` functions list each thread's kernel calls, which are its job. `work` is an estimate in vector instructions.
"""

from __future__ import annotations

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Floats, first_lanes, lane_sum, load, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import transpose
from netapix.backends.cpu.kernels.functions import exp
from netapix.backends.cpu.kernels.product import Matrix, matrix, multiply
from netapix.backends.cpu.kernels.rows import row_maximum
from netapix.backends.cpu.runtime.plan import Address, Plan, planner
from netapix.backends.cpu.runtime.sizes import ceil_div, padded_stride, split_into_blocks
from netapix.backends.types import Shape

MAX_BLOCK_SCORES = 32 * 1024  # floats in the scores of one block of queries
# For the estimates of `work`: the instructions for one vector of scores, besides those of the matrix products.
SOFTMAX_WORK = 30
SOFTMAX_BACKWARD_WORK = 40


@Kernel
def unnormalized_softmax(scores: Floats, stride: int, rows: int, size: int, scale: float, inverse_sums: Floats) -> None:
    """exp(scale·(scores - max)) in place, with 1 / each row's sum in `inverse_sums`.

    The caller normalises, as that costs less after the product with v.
    """
    for row in range(rows):
        values = scores + row * stride
        lane_sums = splat(0)
        row_max = splat(row_maximum(values, size))
        for i in range(0, size, LANES):
            exponentials = where(first_lanes(size - i), exp((load(values + i) - row_max) * scale), 0)
            store(values + i, exponentials)
            lane_sums += exponentials
        inverse_sums[row] = 1 / lane_sum(lane_sums)


@Kernel
def softmax_backward(
    p: Floats, dp: Floats, stride: int, rows: int, size: int, scale: float, inverse_sums: Floats
) -> None:
    """In place: normalise `p` into probabilities, and replace their gradient `dp` by the scores' gradient."""
    for row in range(rows):
        p_row = p + row * stride
        dp_row = dp + row * stride
        inverse_sum = splat(inverse_sums[row])
        lane_sums = splat(0)
        for i in range(0, size, LANES):
            store(p_row + i, load(p_row + i) * inverse_sum)
            lane_sums += load(p_row + i) * load(dp_row + i, size - i)
        dot_product = splat(lane_sum(lane_sums))
        for i in range(0, size, LANES):
            store(dp_row + i, scale * load(p_row + i) * (load(dp_row + i) - dot_product))


@Kernel
def scale_rows(x: Floats, stride: int, rows: int, size: int, factors: Floats) -> None:
    for row in range(rows):
        for i in range(0, size, LANES):
            pointer = x + row * stride + i
            store(pointer, factors[row] * load(pointer, size - i), size - i)


@planner
def plan_attention(plan: Plan, shape: Shape, heads: int) -> None:
    """softmax(q·kᵀ / √d)·v for each head. The threads divide the heads of the whole batch."""
    batch, length, channels = shape
    head_size = channels // heads
    scale = head_size**-0.5
    stride = padded_stride(length)
    block_rows = _block_rows(length)
    k_t = matrix(plan.scratch(head_size * stride), head_size, length, stride)
    scores = plan.scratch(block_rows * stride)
    inverse_sums = plan.scratch(block_rows)

    score_vectors = batch * heads * length * ceil_div(length, LANES)
    product_count = 2
    work = score_vectors * (product_count * head_size + SOFTMAX_WORK)
    for job, start, count in plan.parallel_phase(batch * heads, work):
        for head_index in range(start, start + count):
            q, k, v, out = _head_views(plan.buffers(4), shape, heads, head_index)
            job.call(transpose, k.start, channels, length, head_size, k_t.start, stride)
            for top, rows in split_into_blocks(length, block_rows):
                p = matrix(scores, rows, length, stride)
                out_block = out.row_block(top, rows)
                multiply(job, q.row_block(top, rows), k_t, p)
                job.call(unnormalized_softmax, p.start, stride, rows, length, scale, inverse_sums)
                multiply(job, p, v, out_block)
                job.call(scale_rows, out_block.start, channels, rows, head_size, inverse_sums)


@planner
def plan_attention_backward(plan: Plan, shape: Shape, heads: int) -> None:
    """The gradients of q, k and v. Each block of queries recomputes its probabilities `p`."""
    batch, length, channels = shape
    head_size = channels // heads
    scale = head_size**-0.5
    stride = padded_stride(length)
    block_rows = _block_rows(length)
    k_t = matrix(plan.scratch(head_size * stride), head_size, length, stride)
    v_t = matrix(plan.scratch(head_size * stride), head_size, length, stride)
    scores = plan.scratch(block_rows * stride)
    score_gradients = plan.scratch(block_rows * stride)
    inverse_sums = plan.scratch(block_rows)

    score_vectors = batch * heads * length * ceil_div(length, LANES)
    product_count = 5
    work = score_vectors * (product_count * head_size + SOFTMAX_BACKWARD_WORK)
    for job, start, count in plan.parallel_phase(batch * heads, work):
        for head_index in range(start, start + count):
            q, k, v, dy, dq, dk, dv = _head_views(plan.buffers(7), shape, heads, head_index)
            job.call(transpose, k.start, channels, length, head_size, k_t.start, stride)
            job.call(transpose, v.start, channels, length, head_size, v_t.start, stride)
            for top, rows in split_into_blocks(length, block_rows):
                q_block = q.row_block(top, rows)
                dy_block = dy.row_block(top, rows)
                p = matrix(scores, rows, length, stride)
                d_scores = matrix(score_gradients, rows, length, stride)

                multiply(job, q_block, k_t, p)
                job.call(unnormalized_softmax, p.start, stride, rows, length, scale, inverse_sums)
                multiply(job, dy_block, v_t, d_scores)
                job.call(softmax_backward, p.start, d_scores.start, stride, rows, length, scale, inverse_sums)

                multiply(job, p.transpose(), dy_block, dv, accumulate=top > 0)
                multiply(job, d_scores.transpose(), q_block, dk, accumulate=top > 0)
                multiply(job, d_scores, k, dq.row_block(top, rows))


def _block_rows(length: int) -> int:
    """The number of queries whose scores are made at a time."""
    return max(1, min(length, MAX_BLOCK_SCORES // padded_stride(length)))


def _head_views(buffers: list[Address], shape: Shape, heads: int, head_index: int) -> list[Matrix]:
    """One head of one sample in each buffer, as [position, channel]. `head_index` counts through the whole batch."""
    _, length, channels = shape
    head_size = channels // heads
    sample, head = divmod(head_index, heads)
    offset = sample * length * channels + head * head_size
    return [matrix(buffer + offset, length, head_size, channels) for buffer in buffers]
