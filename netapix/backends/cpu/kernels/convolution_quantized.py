"""The plan of a direct convolution with integer products.

The patches of an image overlap, so all its pixels share one scale, and a first phase measures their range. Each thread
then takes its chunks, which are cache-sized pieces of the batch, through quantizing and padding, the product `z`, and
the epilogue. Costs and `work` are estimates in vector instructions.
"""

from netapix.backends.cpu.compiler.arithmetic import DOT_PRODUCTS, Arithmetic
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.chunks import Chunk, ConvShape, ImageView, assign_chunks
from netapix.backends.cpu.kernels.convolution import forward_cost
from netapix.backends.cpu.kernels.epilogue import epilogue
from netapix.backends.cpu.kernels.functions import LINEAR
from netapix.backends.cpu.kernels.product import PANEL_WIDTH, Matrix, matrix, multiply
from netapix.backends.cpu.kernels.quantized_activations import (
    PARAMETER_COUNT,
    RANGE_SIZE,
    choose_parameters,
    dequantize,
    measure_pixels,
    quantize_pixels,
)
from netapix.backends.cpu.kernels.quantized_weights import MAX_DEPTH, WeightLayout
from netapix.backends.cpu.runtime.plan import NULL, Address, Plan, ThreadJob, planner
from netapix.backends.cpu.runtime.sizes import ceil_div, padded_stride, split_into_blocks

MIN_CHANNELS = 16  # fewer, as in a first layer, gain little and lose much
TYPICAL_BATCH = 16  # costs are compared at this size, so that an answer's precision does not depend on its batch
CHUNK_SIZE = 48 * 1024  # words of scratch for one chunk
MEASURED_SIZE = 16 * 1024  # the most floats of an image that one call measures
QUANTIZE_COST = 12  # for each vector of inputs
DEQUANTIZE_COST = 4  # for each vector of outputs


def convolution_layout(arithmetic: Arithmetic, conv: ConvShape) -> WeightLayout | None:
    """The layout of the integer weights, or None if float32 would be as fast, as Winograd often makes it."""
    if conv.groups > 1 or conv.channels < MIN_CHANNELS or conv.filter_size > MAX_DEPTH:
        return None
    taps = conv.window.height * conv.window.width
    layout = WeightLayout(arithmetic, taps, conv.channels, conv.filters, is_rotated=False)
    typical = conv._replace(batch=TYPICAL_BATCH, has_fixed_weights=True)
    return layout if _cost(typical, layout) < forward_cost(typical) else None


def _cost(conv: ConvShape, layout: WeightLayout) -> float:
    input_vectors = conv.batch * conv.height * conv.width * ceil_div(conv.channels, LANES)
    output_vectors = conv.out_pixels * ceil_div(conv.filters, LANES)
    product_cost = DOT_PRODUCTS[layout.arithmetic].cost * layout.depth
    return QUANTIZE_COST * input_vectors + (product_cost + DEQUANTIZE_COST) * output_vectors


@planner
def plan_convolve(plan: Plan, conv: ConvShape, layout: WeightLayout, activation: int, has_bias: bool) -> None:
    """out = activation(max_pool(x ⋆ w) + bias)"""
    _QuantizedConvolution(plan, conv, layout, activation, has_bias).add_phases()


class _QuantizedConvolution:
    """The buffers and the scratch that the calls of one plan share."""

    def __init__(self, plan: Plan, conv: ConvShape, layout: WeightLayout, activation: int, has_bias: bool) -> None:
        self.plan = plan
        self.conv = conv
        self.layout = layout
        self.activation = activation
        self.has_bias = has_bias
        self.x, self.bias, self.out, self.weights, self.gains, self.scales, self.sums = plan.buffers(7)

        self.extent = conv.window.extent()
        self.padded_width = (conv.out_width - 1) * self.extent.stride + self.extent.width
        self.row_stride = padded_stride(self.padded_width * layout.words_per_tap + LANES)  # a vector may run over
        words_per_output_row = self.extent.stride * self.row_stride + conv.out_width * PANEL_WIDTH
        work = _cost(conv, layout)
        thread_count = plan.thread_count_for(work, plan.threads)
        thread_chunks = assign_chunks(conv, thread_count, conv.pool, max_rows=CHUNK_SIZE // words_per_output_row)
        self.job_chunks = plan.split_off_tails(thread_chunks, work)

        chunks = [chunk for chunks in self.job_chunks for chunk in chunks]
        self.padded = plan.scratch(max(chunk.sample_count * self._padded_size(chunk) for chunk in chunks))
        self.z = plan.scratch(max(chunk.sample_count * chunk.rows for chunk in chunks) * conv.out_width * PANEL_WIDTH)
        self.parameters = plan.scratch(max(chunk.sample_count for chunk in chunks) * PARAMETER_COUNT)
        self.parts = list(split_into_blocks(conv.height * conv.width, MEASURED_SIZE // conv.channels))  # of an image
        self.ranges = plan.shared_scratch(conv.batch * len(self.parts) * RANGE_SIZE)

    def add_phases(self) -> None:
        self._measure()
        for job, chunks in zip(self.plan.phase(len(self.job_chunks)), self.job_chunks, strict=True):
            for chunk in chunks:
                patches = self._quantize(job, chunk)
                pixel_count = chunk.sample_count * chunk.rows * self.conv.out_width
                for left, width in self.layout.panels():
                    panel = self.layout.panel_matrix(self.weights, left, width)
                    z = matrix(self.z, pixel_count, panel.width, PANEL_WIDTH)
                    multiply(job, patches, panel, z, arithmetic=self.layout.arithmetic)
                    for index in range(chunk.sample_count):
                        self._write_outputs(job, chunk, index, left, width)

    def _padded_rows(self, chunk: Chunk) -> int:
        return (chunk.rows - 1) * self.extent.stride + self.extent.height

    def _padded_size(self, chunk: Chunk) -> int:
        return self._padded_rows(chunk) * self.row_stride

    def _image(self, sample: int) -> Address:
        return self.x + sample * self.conv.height * self.conv.row_size

    def _measure(self) -> None:
        """Add the phase that writes the range of each part of each image."""
        conv = self.conv
        work = QUANTIZE_COST / 2 * conv.batch * conv.height * conv.row_size / LANES
        for job, start, count in self.plan.parallel_phase(conv.batch * len(self.parts), work):
            for index in range(start, start + count):
                sample, part = divmod(index, len(self.parts))
                first_pixel, pixel_count = self.parts[part]
                pixels = self._image(sample) + first_pixel * conv.channels
                job.call(
                    measure_pixels, pixels, pixel_count, conv.channels, self.gains, self.ranges + index * RANGE_SIZE
                )

    def _quantize(self, job: ThreadJob, chunk: Chunk) -> Matrix:
        """Append the calls that quantize and pad a chunk's input. Returns that as [output pixel, word of a filter]."""
        conv = self.conv
        layout = self.layout
        window = conv.window
        padded = ImageView(self.padded, self._padded_size(chunk), self.row_stride, layout.words_per_tap)
        top_padding = window.top - chunk.top * window.stride  # negative for a band that starts inside the image
        for index in range(chunk.sample_count):
            sample = chunk.first_sample + index
            ranges = self.ranges + sample * len(self.parts) * RANGE_SIZE
            parameters = self.parameters + index * PARAMETER_COUNT
            job.call(choose_parameters, ranges, len(self.parts), layout.taps, parameters, layout.arithmetic)
            job.call(
                quantize_pixels, self._image(sample), conv.height, conv.width, conv.channels, top_padding, window.left,
                self.gains, parameters, padded.sample(index), self._padded_rows(chunk), self.padded_width,
                padded.row_stride, padded.pixel_stride, layout.arithmetic,
            )  # fmt: skip

        samples = (chunk.sample_count, padded.sample_stride)
        rows = (chunk.rows, window.stride * padded.row_stride)
        columns = (conv.out_width, window.stride * padded.pixel_stride)
        tap_rows = (window.height, window.dilation * padded.row_stride)
        tap_columns = (window.width, window.dilation * padded.pixel_stride)
        return Matrix(padded.start, (samples, rows, columns), (tap_rows, tap_columns, (layout.words_per_tap, 1)))

    def _write_outputs(self, job: ThreadJob, chunk: Chunk, index: int, left: int, width: int) -> None:
        """Append the calls that turn one panel of `z` into outputs, for the chunk's sample `index`."""
        conv = self.conv
        pixel_count = chunk.rows * conv.out_width
        z = self.z + index * pixel_count * PANEL_WIDTH
        first_row = (chunk.first_sample + index) * conv.out_height + chunk.top
        out = self.out + first_row * conv.out_width // conv.pool**2 * conv.filters + left
        parameters = self.parameters + index * PARAMETER_COUNT

        def dequantize_into(target: Address, stride: int, activation: int, has_bias: bool) -> None:
            parameter_stride = 0  # all pixels share them
            job.call(
                dequantize, z, PANEL_WIDTH, pixel_count, width, parameters, parameter_stride, self.scales + left,
                self.sums + left, self.bias + left, target, stride, activation, has_bias,
            )  # fmt: skip

        if conv.pool == 1:
            dequantize_into(out, conv.filters, self.activation, self.has_bias)
            return

        dequantize_into(z, PANEL_WIDTH, LINEAR, has_bias=False)
        argmax = NULL
        save_argmax = False
        job.call(
            epilogue, z, conv.out_width * PANEL_WIDTH, PANEL_WIDTH, self.bias + left, chunk.rows // conv.pool,
            conv.out_width // conv.pool, width, out, argmax, conv.filters,
            self.activation, conv.pool, self.has_bias, save_argmax,
        )  # fmt: skip
