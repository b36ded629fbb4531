"""Fused multi-head attention on [sample, position, channel].

Each head reads its channels in place. Its scores are computed for a block of queries at a time, and never leave the
cache. The backward pass recomputes them, which is cheaper than storing them. Rows of scores lie in scratch, padded to
whole vectors, so the kernels may load and store past `size`. In a short sequence, a *group* of heads shares each call.

The `plan_` functions list each thread's kernel calls, which are its job. `work` is an estimate in vector instructions.
"""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, first_lanes, lane_sum, load, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import transpose
from netapix.backends.cpu.kernels.functions import exp
from netapix.backends.cpu.kernels.product import Matrix, matrix, multiply
from netapix.backends.cpu.kernels.rows import row_maximum
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob, planner
from netapix.backends.cpu.runtime.sizes import ceil_div, padded_stride, round_up_to_lanes, split_into_blocks
from netapix.backends.types import Shape

MAX_BLOCK_SCORES = 32 * 1024  # floats in the scores of one block of queries
# For the estimates of `work`: the instructions for one vector of scores, besides those of the matrix products.
SOFTMAX_WORK = 30
SOFTMAX_BACKWARD_WORK = 40


@Kernel
def unnormalized_softmax(
    scores: Floats, stride: int, rows: int, size: int, scale: float, inverse_sums: Floats, length: Floats,
    has_length: Constant,
) -> None:  # fmt: skip
    """exp(scale·(scores - max)) in place, with 1 / each row's sum in `inverse_sums`. Keys from `length` on get 0.

    The caller normalises, as that costs less after the product with v.
    """
    key_count = size
    if has_length and length[0] <= 0:  # an empty sequence weighs all keys alike, which stays finite
        scale = 0
    elif has_length and length[0] < size:
        key_count = math.ceil(length[0])
    for row in range(rows):
        values = scores + row * stride
        lane_sums = splat(0)
        row_max = splat(row_maximum(values, key_count))
        for i in range(0, size, LANES):
            exponentials = where(first_lanes(key_count - i), exp((load(values + i) - row_max) * scale), 0)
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
def scale_heads(x: Floats, stride: int, rows: int, heads: int, head_size: int, factors: Floats) -> None:
    """Multiply each head's channels in each row by its factor. The `factors` are [head, row]."""
    for head in range(heads):
        for row in range(rows):
            factor = factors[head * rows + row]
            for i in range(0, head_size, LANES):
                pointer = x + row * stride + head * head_size + i
                store(pointer, factor * load(pointer, head_size - i), head_size - i)


class _HeadGroups:
    """The division of a batch's heads into groups, and the views of one group as stacks of matrices."""

    def __init__(self, plan: Plan, shape: Shape, heads: int, has_lengths: bool) -> None:
        self._plan = plan
        self._has_lengths = has_lengths
        batch, self.length, self.channels = shape
        self.head_size = self.channels // heads
        self.scale = self.head_size**-0.5
        self.stride = padded_stride(self.length)
        self.block_rows = max(1, min(self.length, MAX_BLOCK_SCORES // self.stride))  # queries at a time

        heads_that_fit = MAX_BLOCK_SCORES // (self.length * self.stride)
        max_size = max(1, min(heads_that_fit, batch * heads // plan.threads))
        self.size = max(size for size in range(1, max_size + 1) if heads % size == 0)  # heads in a group
        self._groups_per_sample = heads // self.size
        self.count = batch * self._groups_per_sample
        self.score_vectors = batch * heads * self.length * ceil_div(self.length, LANES)
        self.inverse_sums = plan.scratch(self.size * self.block_rows)

    def scratch_for_transposed(self) -> Address:
        return self._plan.scratch(self.size * self.head_size * self.stride)

    def scratch_for_scores(self) -> Address:
        return self._plan.scratch(self.size * self.block_rows * self.stride)

    def views(self, buffers: list[Address], group: int) -> list[Matrix]:
        """A group's heads in each buffer, as [head, position, channel]. `group` counts through the whole batch."""
        sample, group_in_sample = divmod(group, self._groups_per_sample)
        offset = sample * self.length * self.channels + group_in_sample * self.size * self.head_size
        stack = ((self.size, self.head_size),)
        return [matrix(buffer + offset, self.length, self.head_size, self.channels, stack) for buffer in buffers]

    def transpose(self, job: ThreadJob, x: Matrix, scratch: Address) -> Matrix:
        """Copy a view to [head, channel, position]. It is widened to whole vectors, so few tiles need compiling."""
        job.call(transpose, x.start, self.channels, self.length, self.size * self.head_size, scratch, self.stride)
        stack = ((self.size, self.head_size * self.stride),)
        return matrix(scratch, self.head_size, round_up_to_lanes(self.length), self.stride, stack)

    def multiply_into_scores(self, job: ThreadJob, a: Matrix, b_t: Matrix, scratch: Address) -> Matrix:
        """a·bᵀ, as [head, query, key]."""
        stack = ((self.size, a.height * self.stride),)
        product = matrix(scratch, a.height, b_t.width, self.stride, stack)
        multiply(job, a, b_t, product)
        return product.column_block(0, self.length)

    def softmax(self, job: ThreadJob, scores: Matrix, lengths: Address, group: int) -> None:
        length = lengths + group // self._groups_per_sample
        job.call(
            unnormalized_softmax, scores.start, self.stride, self.size * scores.height, self.length, self.scale,
            self.inverse_sums, length, self._has_lengths,
        )  # fmt: skip


@planner
def plan_attention(plan: Plan, shape: Shape, heads: int, has_lengths: bool) -> None:
    """softmax(q·kᵀ / √d)·v for each head. The threads divide the groups of the whole batch."""
    lengths, *buffers = plan.buffers(5)
    groups = _HeadGroups(plan, shape, heads, has_lengths)
    k_scratch = groups.scratch_for_transposed()
    p_scratch = groups.scratch_for_scores()

    product_count = 2
    work = groups.score_vectors * (product_count * groups.head_size + SOFTMAX_WORK)
    for job, start, count in plan.parallel_phase(groups.count, work):
        for group in range(start, start + count):
            q, k, v, out = groups.views(buffers, group)
            k_t = groups.transpose(job, k, k_scratch)
            for top, rows in split_into_blocks(groups.length, groups.block_rows):
                out_block = out.row_block(top, rows)
                p = groups.multiply_into_scores(job, q.row_block(top, rows), k_t, p_scratch)
                groups.softmax(job, p, lengths, group)
                multiply(job, p, v, out_block)
                job.call(
                    scale_heads, out_block.start, groups.channels, rows, groups.size, groups.head_size,
                    groups.inverse_sums,
                )  # fmt: skip


@planner
def plan_attention_backward(plan: Plan, shape: Shape, heads: int, has_lengths: bool) -> None:
    """The gradients of q, k and v. Each block of queries recomputes its probabilities `p`."""
    lengths, *buffers = plan.buffers(8)
    groups = _HeadGroups(plan, shape, heads, has_lengths)
    k_scratch = groups.scratch_for_transposed()
    v_scratch = groups.scratch_for_transposed()
    p_scratch = groups.scratch_for_scores()
    dp_scratch = groups.scratch_for_scores()

    product_count = 5
    work = groups.score_vectors * (product_count * groups.head_size + SOFTMAX_BACKWARD_WORK)
    for job, start, count in plan.parallel_phase(groups.count, work):
        for group in range(start, start + count):
            q, k, v, dy, dq, dk, dv = groups.views(buffers, group)
            k_t = groups.transpose(job, k, k_scratch)
            v_t = groups.transpose(job, v, v_scratch)
            for top, rows in split_into_blocks(groups.length, groups.block_rows):
                q_block = q.row_block(top, rows)
                dy_block = dy.row_block(top, rows)

                p = groups.multiply_into_scores(job, q_block, k_t, p_scratch)
                groups.softmax(job, p, lengths, group)
                d_scores = groups.multiply_into_scores(job, dy_block, v_t, dp_scratch)
                job.call(
                    softmax_backward, p.start, d_scores.start, groups.stride, groups.size * rows, groups.length,
                    groups.scale, groups.inverse_sums,
                )  # fmt: skip

                multiply(job, p.transpose(), dy_block, dv, accumulate=top > 0)
                multiply(job, d_scores.transpose(), q_block, dk, accumulate=top > 0)
                multiply(job, d_scores, k, dq.row_block(top, rows))
