"""The plans of a dense layer for ordinary batch sizes. A plan lists each thread's kernel calls, which are its job.

With such batches the weights are most of the memory traffic, so each thread keeps to the same rows of them in both
gradients, the update and, if there are enough inputs, the forward pass. The weights then never move between cores,
unless they exceed the cache anyway. `work` is an estimate in vector instructions, and a phase ends with a barrier.
"""

from collections.abc import Sequence

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import OVERWRITE, copy, fill, sum_partials, transpose
from netapix.backends.cpu.kernels.dense_packed import MAX_BLOCK_SAMPLES, MAX_CACHED_WEIGHTS, ROW_UNIT
from netapix.backends.cpu.kernels.epilogue import dense_epilogue, dense_epilogue_backward
from netapix.backends.cpu.kernels.product import Matrix, matrix, multiply
from netapix.backends.cpu.kernels.updates import call_update
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob, planner
from netapix.backends.cpu.runtime.sizes import (
    CACHE_LINE,
    CONFLICTING_STRIDE,
    ceil_div,
    padded_stride,
    round_up_to_lanes,
    split_evenly,
    split_into_blocks,
)
from netapix.backends.types import Shape, Update

# A block of the weights, which stays in the second-level cache while the batch passes.
BLOCK_ROWS = 256
BLOCK_COLUMNS = 256
MAX_GRADIENT_BLOCK = 64 * 1024  # floats of the weight gradient at a time
MAX_UNPACKED_BATCH = 12  # up to here, copying the weights never pays
MIN_SPLIT_K_ROWS = 128  # the fewest rows of the weights for each thread, if the threads divide the inputs
MIN_SPLIT_K_ROWS_PER_SAMPLE = 2  # and the fewest in all, for each sample of the batch
MAX_OUTPUTS_PER_SAMPLE = 4  # with more outputs for each sample of the batch, the threads divide those, and not samples
COLUMN_UNIT = 4 * CACHE_LINE  # a block's width is a multiple of this

# For the cost model, in vector instructions for each vector of outputs.
EPILOGUE_COST = 4
EPILOGUE_BACKWARD_COST = 8


@planner
def plan_dense(plan: Plan, batch: int, weight_shape: Shape, activation: int, has_bias: bool) -> None:
    """out = activation(x·w + bias): one phase for the product `z`, and one for the epilogue."""
    in_features, out_features = weight_shape
    x_start, w_start, bias, out = plan.buffers(4)
    x = matrix(x_start, batch, in_features, in_features)
    w = matrix(w_start, in_features, out_features, out_features)
    work = batch * in_features * ceil_div(out_features, LANES)
    thread_count = plan.thread_count_for(work, plan.threads)
    exceeds_cache = in_features * out_features > MAX_CACHED_WEIGHTS * thread_count
    # At such a stride the rows of the weights compete for the same cache sets, so each block is copied first.
    needs_packing = out_features % CONFLICTING_STRIDE == 0 and batch > MAX_UNPACKED_BATCH
    packed = plan.scratch(BLOCK_ROWS * padded_stride(BLOCK_COLUMNS)) if needs_packing else None

    # With many inputs, the threads divide them (split-k): each makes a partial sum of z from its rows of the weights.
    splits_k = in_features >= max(MIN_SPLIT_K_ROWS * thread_count, MIN_SPLIT_K_ROWS_PER_SAMPLE * batch)
    has_few_outputs = out_features <= MAX_OUTPUTS_PER_SAMPLE * batch
    partial_count = thread_count if splits_k else 1
    z_stride = padded_stride(out_features)
    partial_size = padded_stride(batch * z_stride)
    z = matrix(plan.shared_scratch(partial_count * partial_size), batch, out_features, z_stride)

    if partial_count > 1:
        for index, (job, start, count) in enumerate(plan.parallel_phase(in_features, work)):
            job_x = x.column_block(start, count)
            job_w = w.row_block(start, count)
            partial_z = z._replace(start=z.start + index * partial_size)
            _multiply_in_blocks(job, job_x, job_w, partial_z, packed, exceeds_cache)
    elif has_few_outputs:  # the threads divide the samples
        for job, start, count in plan.parallel_phase(batch, work):
            job_x = x.row_block(start, count)
            _multiply_in_blocks(job, job_x, w, z.row_block(start, count), packed, exceeds_cache)
    else:  # they divide the outputs
        for job, start, count in plan.parallel_phase(out_features, work, CACHE_LINE):
            job_w = w.column_block(start, count)
            _multiply_in_blocks(job, x, job_w, z.column_block(start, count), packed, exceeds_cache)

    for job, start, count in plan.parallel_phase(batch, work=EPILOGUE_COST * partial_count * batch * z_stride / LANES):
        job_z = z.row_block(start, count)
        if partial_count > 1:
            job.call(sum_partials, job_z.start, partial_size, partial_count, count * z_stride, job_z.start)
        dense_epilogue(job, job_z, bias, out + start * out_features, out_features, activation, has_bias)


def _multiply_in_blocks(
    job: ThreadJob, x: Matrix, w: Matrix, z: Matrix, packed: Address | None, exceeds_cache: bool
) -> None:
    """z = x·w, a block of the weights at a time. `packed` is scratch for that block, if it is to be copied first."""
    max_depth = BLOCK_ROWS if packed is not None or exceeds_cache else w.height
    for left, width in split_into_blocks(w.width, BLOCK_COLUMNS, COLUMN_UNIT):
        for top, depth in split_into_blocks(w.height, max_depth):
            w_block = w.block(top, depth, left, width)
            if exceeds_cache:
                job.prefetch(w_block.start + depth * w.row_stride, width, w.row_stride)  # the next block
            if packed is not None:
                job.call(copy, w_block.start, w.row_stride, depth, width, packed, padded_stride(width), OVERWRITE)
                w_block = matrix(packed, depth, width, padded_stride(width))
            for first_sample, sample_count in split_into_blocks(x.height, MAX_BLOCK_SAMPLES):
                x_block = x.block(first_sample, sample_count, top, depth)
                z_block = z.block(first_sample, sample_count, left, width)
                multiply(job, x_block, w_block, z_block, accumulate=top > 0)


@planner
def plan_dense_backward(
    plan: Plan, batch: int, weight_shape: Shape, activation: int, needs_dx: bool, needs_dw: bool, needs_db: bool,
    update: Update | None,
) -> None:  # fmt: skip
    """dx, dw and db from `dy`. It first computes `dz`, the gradient before the activation.

    With an `update`, each block of the weight gradient is applied at once, and `dw` is not written. The last four
    buffers are then the optimizer's.
    """
    in_features, out_features = weight_shape
    x, w, y, dy, dx, dw, db, coefficients, clip_factor, moment1, moment2 = plan.buffers(11)
    dz_stride = padded_stride(out_features)
    batch_stride = padded_stride(batch)  # of the transposed matrices, which have a column for each sample
    dz = matrix(plan.shared_scratch(batch * dz_stride), batch, out_features, dz_stride)
    dz_t_size = out_features * batch_stride if needs_dx else 0
    dz_t = matrix(plan.shared_scratch(dz_t_size), out_features, batch, batch_stride)

    db_partials, db_partial_count = _add_dz_phase(plan, y, dy, activation, dz, dz_t if needs_dx else None)

    # Then the threads divide the rows of the weights, and take each block through dw, dx and the update.
    block_rows = max(ROW_UNIT, min(BLOCK_ROWS, MAX_GRADIENT_BLOCK // out_features))
    exceeds_cache = in_features * out_features > MAX_CACHED_WEIGHTS * plan.threads
    dx_scratch = plan.scratch(block_rows * batch_stride if needs_dx else 0)
    dw_scratch = plan.scratch(0 if update is None else block_rows * out_features)
    x_scratch = plan.scratch(block_rows * batch_stride if exceeds_cache else 0)
    prefetched_buffers = [w] if needs_dx or update is not None else []
    if update is not None and update.momentum:
        prefetched_buffers.append(moment1)
    if update is not None and update.beta2:
        prefetched_buffers.append(moment2)

    work = batch * in_features * ceil_div(out_features, LANES) * (needs_dx + needs_dw)
    block_lists = _assign_row_blocks(plan, in_features, block_rows, work, exceeds_cache)
    jobs = plan.phase(len(block_lists))
    if needs_db:
        jobs[0].call(sum_partials, db_partials, dz_stride, db_partial_count, out_features, db)
    for job, blocks in zip(jobs, block_lists, strict=True):
        for top, height in blocks:
            offset = top * out_features
            if needs_dw:  # dw = xᵀ·dz
                x_t = matrix(x + top, batch, height, in_features).transpose()
                if exceeds_cache:  # the samples then lie so far apart that each would evict the one before
                    job.call(transpose, x + top, in_features, batch, height, x_scratch, batch_stride)
                    x_t = matrix(x_scratch, height, batch, batch_stride)
                    for buffer in prefetched_buffers:
                        job.prefetch(buffer + offset, height * out_features)
                dw_start = dw + offset if update is None else dw_scratch
                multiply(job, x_t, dz, matrix(dw_start, height, out_features, out_features))
            if needs_dx:  # dx = dz·wᵀ would need the weights transposed, but dxᵀ = w·dzᵀ reads them as they lie
                w_block = matrix(w + offset, height, out_features, out_features)
                multiply(job, w_block, dz_t, matrix(dx_scratch, height, batch, batch_stride))
                job.call(transpose, dx_scratch, batch_stride, height, batch, dx + top, in_features)
            if update is not None:
                state = (w + offset, moment1 + offset, moment2 + offset)
                call_update(job, update, height * out_features, coefficients, clip_factor, dw_scratch, *state)


def _add_dz_phase(
    plan: Plan, y: Address, dy: Address, activation: int, dz: Matrix, dz_t: Matrix | None
) -> tuple[Address, int]:
    """Add a phase in which the threads divide the samples, to write `dz` and its transpose `dz_t`.

    Each thread also sums its rows of `dz`, for the bias gradient. Returns those partial sums and their number.
    """
    out_features = dz.width
    work = EPILOGUE_BACKWARD_COST * dz.height * dz.row_stride / LANES
    jobs = plan.parallel_phase(dz.height, work, unit=CACHE_LINE)
    db_partials = plan.shared_scratch(len(jobs) * dz.row_stride)
    db_error = plan.scratch(dz.row_stride)  # the compensation term of the Kahan sum
    for index, (job, start, count) in enumerate(jobs):
        job_dz = dz.row_block(start, count)
        db_partial = db_partials + index * dz.row_stride
        offset = start * out_features
        job.call(fill, db_partial, round_up_to_lanes(out_features), 0)
        job.call(fill, db_error, round_up_to_lanes(out_features), 0)
        dense_epilogue_backward(job, y + offset, dy + offset, job_dz, db_partial, db_error, activation)
        if dz_t is not None:
            job.call(transpose, job_dz.start, dz.row_stride, count, out_features, dz_t.start + start, dz_t.row_stride)
    return db_partials, len(jobs)


def _assign_row_blocks(
    plan: Plan, row_count: int, block_rows: int, work: float, exceeds_cache: bool
) -> Sequence[Sequence[tuple[int, int]]]:
    """Each job's blocks of the weights, as (first row, height). They are load-balanced only if `exceeds_cache`."""
    block_lists = []
    for start, count in split_evenly(row_count, plan.thread_count_for(work, row_count)):
        blocks = split_into_blocks(count, block_rows, ROW_UNIT)
        block_lists.append([(start + offset, height) for offset, height in blocks])
    return plan.split_off_tails(block_lists, work) if exceeds_cache else block_lists
