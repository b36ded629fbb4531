"""The plans of a dense layer whose weights are worth packing: for a very tall batch, or for many calls.

Packing copies the weights into panels, the narrow strips of columns that the GEMM microkernel reads. A plan lists each
thread's kernel calls, which are its job, and `work` is an estimate in vector instructions. `z` is the product x·w, and
the *epilogue* adds the bias and activates. bfloat16 values are packed in pairs along the axis that a product sums over,
so that axis must have an even length. A `padded_stride` is a row length rounded up to avoid cache conflicts.
"""

from netapix.backends.cpu.compiler.arithmetic import Arithmetic
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.bfloat16 import pack_column_pairs, pack_row_pairs
from netapix.backends.cpu.kernels.blocks import ACCUMULATE, OVERWRITE, copy, fill, sum_partials
from netapix.backends.cpu.kernels.epilogue import dense_epilogue, dense_epilogue_backward
from netapix.backends.cpu.kernels.panels import Panel, multiply_panels, pack_panels
from netapix.backends.cpu.kernels.product import PANEL_WIDTH, Matrix, matrix, multiply
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob, planner
from netapix.backends.cpu.runtime.sizes import (
    CACHE_LINE,
    ceil_div,
    padded_stride,
    round_up_to_lanes,
    split_evenly,
    split_into_blocks,
)
from netapix.backends.types import Shape

MIN_TALL_SAMPLES = 192  # samples for each thread, from which a batch counts as tall
MIN_THREAD_SAMPLES = 12  # with fewer for each thread, the threads divide the outputs instead
MAX_BLOCK_SAMPLES = 256
MAX_BLOCK_SIZE = 48 * 1024  # floats of input and output in a block of samples
ROW_UNIT = 24  # blocks are cut at multiples of this, which the microkernel's usual tile heights divide
MAX_CACHED_WEIGHTS = 128 * 1024  # weights that stay in a core's cache from one training step to the next
MIN_WORK_SAMPLES = 8  # a smaller batch counts as this much work, since reading the weights is then the cost
MIN_BACKWARD_BLOCK_SAMPLES = 4 * ROW_UNIT
MAX_BACKWARD_BLOCK_SIZE = 2 * MAX_BLOCK_SIZE


def is_tall(batch: int, threads: int) -> bool:
    """True if the batch has many rows for each thread, as when each position of a transformer is a row."""
    return batch >= MIN_TALL_SAMPLES * threads


@planner
def plan_dense(plan: Plan, batch: int, weight_shape: Shape, activation: int, has_bias: bool, bf16: bool) -> None:
    """Pack the weights. Then take each block of samples through the product and the epilogue while it is in cache."""
    in_features, out_features = weight_shape
    x, w, bias, out = plan.buffers(4)
    work = max(batch, MIN_WORK_SAMPLES) * in_features * ceil_div(out_features, LANES)
    thread_count = plan.thread_count_for(work, plan.threads)
    sample_range_count, column_range_count = _divide_among_threads(batch, weight_shape, thread_count)
    column_ranges = list(split_evenly(out_features, column_range_count, LANES))
    sample_ranges = list(split_evenly(batch, sample_range_count))

    is_bf16 = bf16 and in_features % 2 == 0
    panel_lists = pack_panels(plan, w, in_features, out_features, column_ranges, is_bf16=is_bf16)
    plan.end_packing(layout=(*column_ranges, is_bf16))  # with fixed weights, the calls up to here run only once

    z_stride = padded_stride(max(width for _, width in column_ranges))
    rows_that_fit = min(MAX_BLOCK_SIZE // (in_features + z_stride), MAX_BLOCK_SAMPLES)
    block_rows = max(rows_that_fit, ROW_UNIT)
    z = plan.scratch(block_rows * z_stride)
    bf16_stride = padded_stride(in_features // 2)
    bf16_scratch = plan.scratch(block_rows * bf16_stride if is_bf16 else 0)

    thread_blocks = []
    for range_index in range(column_range_count):
        for start, count in sample_ranges:
            blocks = split_into_blocks(count, block_rows, ROW_UNIT)
            thread_blocks.append([(range_index, start + offset, rows) for offset, rows in blocks])
    # A thread's last blocks may become extra jobs, for whichever thread is free first.
    job_blocks = plan.split_off_tails(thread_blocks, work)

    for job, assigned_blocks in zip(plan.phase(len(job_blocks)), job_blocks, strict=True):
        for range_index, first_sample, rows in assigned_blocks:
            left, width = column_ranges[range_index]
            x_block = matrix(x + first_sample * in_features, rows, in_features, in_features)
            if is_bf16:
                x_block = pack_column_pairs(job, x_block, bf16_scratch, bf16_stride)
            panels = [_widen_to_lanes(panel) for panel in panel_lists[range_index]]
            multiply_panels(job, x_block, panels, z, z_stride, is_bf16=is_bf16)
            target = out + first_sample * out_features + left
            dense_epilogue(
                job, matrix(z, rows, width, z_stride), bias + left, target, out_features, activation, has_bias
            )


def _divide_among_threads(batch: int, weight_shape: Shape, thread_count: int) -> tuple[int, int]:
    """How many ranges to cut the samples into, and how many to cut the output columns into. One of the two is 1.

    The threads divide the samples, unless those are few or the weights outweigh them.
    """
    in_features, out_features = weight_shape
    has_few_samples = batch < MIN_THREAD_SAMPLES * thread_count
    has_heavy_weights = batch < out_features and in_features * out_features > MAX_CACHED_WEIGHTS
    if has_few_samples or has_heavy_weights:
        return 1, min(thread_count, ceil_div(out_features, LANES))
    return thread_count, 1


def _widen_to_lanes(panel: Panel) -> Panel:
    """The panel widened to whole vectors, which are quicker. The extra columns of the result land in scratch."""
    values = panel.values
    return Panel(panel.first_column, matrix(values.start, values.height, values.row_stride, values.row_stride))


@planner
def plan_dense_backward(
    plan: Plan, batch: int, weight_shape: Shape, activation: int, needs_dx: bool, needs_dw: bool, needs_db: bool,
    bf16: bool,
) -> None:  # fmt: skip
    """Each thread takes its samples in blocks: dz = dy·activation', then dw += xᵀ·dz and dx = dz·wᵀ.

    It keeps partial sums of `dw` and `db`, which a last phase adds up.
    """
    in_features, out_features = weight_shape
    x, w, y, dy, dx, dw, db = plan.buffers(7)
    is_dx_bf16 = bf16 and out_features % 2 == 0
    w_t_panels: list[Panel] = []
    if needs_dx:
        (w_t_panels,) = pack_panels(plan, w, out_features, in_features, is_transposed=True, is_bf16=is_dx_bf16)

    dz_stride = padded_stride(out_features)
    x_stride = padded_stride(in_features)
    rows_that_fit = min(MAX_BACKWARD_BLOCK_SIZE // (x_stride + dz_stride), MAX_BLOCK_SAMPLES)
    block_rows = max(rows_that_fit, MIN_BACKWARD_BLOCK_SAMPLES)
    db_error = plan.scratch(dz_stride)  # the compensation term of the Kahan sum by which the epilogue adds up `db`
    dz_scratch = plan.scratch(block_rows * dz_stride)
    x_scratch = plan.scratch(block_rows * x_stride)
    bf16_scratch = plan.scratch(block_rows * dz_stride if bf16 else 0)

    product_work = batch * in_features * ceil_div(out_features, LANES)
    jobs = plan.parallel_phase(batch, work=product_work * (needs_dx + needs_dw))
    dw_size = padded_stride(in_features * out_features)
    dw_partial_count = len(jobs) - 1 if needs_dw else 0  # the first job sums into `dw` itself
    dw_partials = plan.shared_scratch(dw_partial_count * dw_size)
    db_partials = plan.shared_scratch(len(jobs) * dz_stride)

    for index, (job, start, count) in enumerate(jobs):
        db_partial = db_partials + index * dz_stride
        dw_start = dw if index == 0 else dw_partials + (index - 1) * dw_size
        dw_partial = matrix(dw_start, in_features, out_features, out_features)
        job.call(fill, db_partial, round_up_to_lanes(out_features), 0)
        job.call(fill, db_error, round_up_to_lanes(out_features), 0)
        for offset, rows in split_into_blocks(count, block_rows, ROW_UNIT):
            x_offset = (start + offset) * in_features
            y_offset = (start + offset) * out_features
            dz = matrix(dz_scratch, rows, out_features, dz_stride)
            dense_epilogue_backward(job, y + y_offset, dy + y_offset, dz, db_partial, db_error, activation)
            if needs_dw:
                x_block = matrix(x + x_offset, rows, in_features, in_features)
                pair_scratch = bf16_scratch if bf16 and rows % 2 == 0 else None
                _weight_gradient(job, x_block, dz, dw_partial, x_scratch, pair_scratch, accumulate=offset > 0)
            if needs_dx:
                if is_dx_bf16:
                    dz = pack_column_pairs(job, dz, bf16_scratch, padded_stride(out_features // 2))
                multiply_panels(job, dz, w_t_panels, dx + x_offset, in_features, is_bf16=is_dx_bf16)

    reduction_work = len(jobs) * 4 * dw_size / LANES if needs_dw else 0
    for job, start, count in plan.parallel_phase(in_features * out_features, reduction_work, CACHE_LINE):
        for index in range(dw_partial_count):
            partial = dw_partials + index * dw_size
            job.call(copy, partial + start, 0, 1, count, dw + start, 0, ACCUMULATE)  # one row, so no strides
        if needs_db and start == 0:  # the first job sums all of it
            job.call(sum_partials, db_partials, dz_stride, len(jobs), out_features, db)


def _weight_gradient(
    job: ThreadJob, x: Matrix, dz: Matrix, dw: Matrix, x_scratch: Address, bf16_scratch: Address | None,
    accumulate: bool,
) -> None:  # fmt: skip
    """dw (+)= xᵀ·dz for one block of samples. With `bf16_scratch` for dz, the product is in bfloat16."""
    x_stride = padded_stride(x.width)
    arithmetic = Arithmetic.FLOAT32 if bf16_scratch is None else Arithmetic.BFLOAT16
    if bf16_scratch is None:
        job.call(copy, x.start, x.row_stride, x.height, x.width, x_scratch, x_stride, OVERWRITE)
        x = matrix(x_scratch, x.height, x.width, x_stride)
    else:
        x = pack_row_pairs(job, x, x_scratch, x_stride)
        dz = pack_row_pairs(job, dz, bf16_scratch, dz.row_stride)
    for left, width in split_into_blocks(dz.width, PANEL_WIDTH, LANES):
        dz_panel = dz.column_block(left, width)
        dw_panel = dw.column_block(left, width)
        multiply(job, x.transpose(), dz_panel, dw_panel, accumulate, arithmetic)
