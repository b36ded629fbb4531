"""The plan of a dense layer with integer products, which also serves a convolution with filters of one pixel.

Each thread takes blocks of rows. It quantizes one, multiplies it by every panel of the weights, and turns the sums into
outputs, all while the block is in cache. Costs and `work` are estimates in vector instructions.
"""

import itertools

from netapix.backends.cpu.compiler.arithmetic import DOT_PRODUCTS, Arithmetic
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.dense_packed import MAX_BLOCK_SAMPLES, MIN_THREAD_SAMPLES, MIN_WORK_SAMPLES, ROW_UNIT
from netapix.backends.cpu.kernels.product import PANEL_WIDTH, matrix, multiply
from netapix.backends.cpu.kernels.quantized_activations import PARAMETER_COUNT, dequantize, quantize_rows
from netapix.backends.cpu.kernels.quantized_weights import MAX_DEPTH, WeightLayout
from netapix.backends.cpu.runtime.plan import Plan, planner
from netapix.backends.cpu.runtime.sizes import ceil_div, padded_stride, split_evenly, split_into_blocks

MAX_BLOCK_SIZE = 32 * 1024  # words of quantized input in a block of rows
MIN_OUTPUTS = 16  # with fewer, reading the input takes longer than the product
MIN_GAIN = 1.1  # the speed, over float32's, that is worth the rounding
ROW_COST = 60  # of finding a row's scale
QUANTIZE_COST = {Arithmetic.INT16: 4, Arithmetic.INT8: 10}  # for each vector of inputs


def dense_layout(arithmetic: Arithmetic, in_features: int, out_features: int) -> WeightLayout | None:
    """The layout of the integer weights, or None if float32 would be as fast."""
    if in_features > MAX_DEPTH or out_features < MIN_OUTPUTS:
        return None
    layout = WeightLayout(arithmetic, 1, in_features, out_features, is_rotated=arithmetic is Arithmetic.INT8)
    float_cost = in_features * ceil_div(out_features, LANES)
    return layout if _row_cost(layout) * MIN_GAIN < float_cost else None


def _row_cost(layout: WeightLayout) -> float:
    product_cost = DOT_PRODUCTS[layout.arithmetic].cost * layout.depth * ceil_div(layout.outputs, LANES)
    return ROW_COST + QUANTIZE_COST[layout.arithmetic] * layout.padded_channels / LANES + product_cost


@planner
def plan_dense(plan: Plan, batch: int, layout: WeightLayout, activation: int, has_bias: bool) -> None:
    """out = activation(x·w + bias). The threads divide the rows or, if those are few, the panels."""
    x, bias, out, weights, gains, scales, sums = plan.buffers(7)
    x_stride = padded_stride(layout.depth + LANES)  # a row's last vector may run over
    z_stride = PANEL_WIDTH
    block_rows = max(ROW_UNIT, min(MAX_BLOCK_SIZE // x_stride, MAX_BLOCK_SAMPLES))
    row_scratch = plan.scratch(layout.padded_channels)
    quantized_x = plan.scratch(block_rows * x_stride)
    parameters = plan.scratch(block_rows * PARAMETER_COUNT)
    z = plan.scratch(block_rows * z_stride)

    work = max(batch, MIN_WORK_SAMPLES) * _row_cost(layout)
    thread_count = plan.thread_count_for(work, plan.threads)
    panels = list(layout.panels())
    has_few_rows = batch < MIN_THREAD_SAMPLES * thread_count
    panel_ranges = split_evenly(len(panels), min(thread_count, len(panels)) if has_few_rows else 1)
    row_ranges = split_evenly(batch, 1 if has_few_rows else thread_count)
    thread_blocks = []
    for (first_panel, panel_count), (start, count) in itertools.product(panel_ranges, row_ranges):
        thread_panels = panels[first_panel : first_panel + panel_count]
        blocks = split_into_blocks(count, block_rows, ROW_UNIT)
        thread_blocks.append([(start + offset, rows, thread_panels) for offset, rows in blocks])
    job_blocks = plan.split_off_tails(thread_blocks, work)

    for job, assigned_blocks in zip(plan.phase(len(job_blocks)), job_blocks, strict=True):
        for top, rows, block_panels in assigned_blocks:
            job.call(
                quantize_rows, x + top * layout.channels, rows, layout.channels, layout.padded_channels, gains,
                row_scratch, quantized_x, x_stride, parameters, layout.arithmetic,
            )  # fmt: skip
            x_block = matrix(quantized_x, rows, layout.depth, x_stride)
            for left, width in block_panels:
                panel = layout.panel_matrix(weights, left, width)
                multiply(job, x_block, panel, matrix(z, rows, panel.width, z_stride), arithmetic=layout.arithmetic)
                job.call(
                    dequantize, z, z_stride, rows, width, parameters, PARAMETER_COUNT, scales + left, sums + left,
                    bias + left, out + top * layout.outputs + left, layout.outputs, activation, has_bias,
                )  # fmt: skip
