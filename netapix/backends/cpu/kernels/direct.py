"""Direct convolution as an implicit GEMM: three matrix products that read the image in place, with no im2col.

It suits every window and grouping; the groups make a batched product. A patch is the input pixels under the filter for
one output, a chunk is a cache-sized piece of the batch, and a job is one thread's list of kernel calls. In a shape such
as [filter][weight], `weight` counts through one filter's values, by row, column and channel.
"""

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import fill, sum_partials, transpose
from netapix.backends.cpu.kernels.chunks import Chunk, ConvShape, ImageView
from netapix.backends.cpu.kernels.product import Axis, Matrix, matrix, multiply
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob
from netapix.backends.cpu.runtime.sizes import CACHE_LINE, ceil_div, padded_stride, round_up_to_lanes, split_into_blocks

CHUNK_SIZE = 48 * 1024  # floats of scratch for one chunk: a fraction of any second-level cache
TRANSPOSE_ROWS = 64  # rows of the weight gradient that are summed and then transposed while they are in cache
MIN_RUN_ADVANTAGE = 1.15  # vectors span runs only if that fills more of their lanes than filters do, by this factor

# For the cost model, in vector instructions for each vector.
PATCH_UPDATE_COST = 4  # adding a product onto a patch of the input gradient
PARTIAL_SUM_COST = 8  # keeping one more partial sum of the weight gradient
PACK_COST = 6  # packing the filters
SUM_COST = 2  # adding one partial sum to the total
WRITE_TOTAL_COST = 4  # writing the total as the weight gradient


def pack_filters(job: ThreadJob, conv: ConvShape, w: Address, start: int, count: int, packed: Address) -> None:
    """Transpose `count` weights of every filter, from w[filter][weight] into zero-padded rows of [weight][filter]."""
    stride = padded_stride(conv.filters)
    if conv.filters % LANES:
        job.call(fill, packed, count * stride, 0)
    job.call(transpose, w + start, conv.filter_size, conv.filters, count, packed, stride)


class Direct:
    """Plans a direct convolution. Its methods, those of `chunks.ConvMethod`, append kernel calls and compute nothing.

    `z` is the output before pooling, bias and activation. Each thread sums the weight gradient into one of the
    `partials`, which `reduce_weight_gradient` adds up. A matrix's axis is a tuple of (count, stride) loops.
    """

    tile_size = 1  # it makes the outputs one by one, where Winograd makes squares
    reads_in_place = True  # an input that needs no padding is not copied

    def __init__(self, plan: Plan, conv: ConvShape) -> None:
        self.plan = plan
        self.conv = conv
        self.window = conv.window.extent()  # the dense window that covers the filter, for the caller's padding
        self.group_channels = conv.channels // conv.groups
        self.group_filters = conv.filters // conv.groups
        self.packed_stride = padded_stride(conv.filters)
        self.padded_filters = round_up_to_lanes(conv.filters) if conv.groups == 1 else self.group_filters

        # A run is a stretch of a patch that is contiguous in the image: a whole row of it, or one pixel's channels.
        self.runs_per_row = 1 if conv.groups == 1 and conv.window.dilation == 1 else conv.window.width
        self.run_length = conv.window.width * self.group_channels // self.runs_per_row

        # The weight gradient's vectors can span filters or runs. Few filters would leave most lanes empty.
        run_utilisation = self.run_length / round_up_to_lanes(self.run_length)
        min_utilisation = MIN_RUN_ADVANTAGE * self.group_filters / round_up_to_lanes(self.group_filters)
        self.vectorises_runs = run_utilisation > min_utilisation

    def cost(self, needs_y: bool, needs_dx: bool, needs_dw: bool) -> float:
        """The estimated vector instructions of the requested passes."""
        conv = self.conv
        patch_vectors = conv.window.height * self.runs_per_row * ceil_div(self.run_length, LANES)
        y_cost = conv.filter_size * ceil_div(self.group_filters, LANES)
        dw_cost = patch_vectors * self.group_filters if self.vectorises_runs else y_cost
        dx_cost = patch_vectors * (self.group_filters + PATCH_UPDATE_COST)
        return conv.out_pixels * conv.groups * (needs_y * y_cost + needs_dw * dw_cost + needs_dx * dx_cost)

    def partial_sum_cost(self) -> float:
        """The estimated cost of keeping one more partial sum of the weight gradient."""
        return PARTIAL_SUM_COST * self.conv.filter_size * ceil_div(self.conv.filters, LANES)

    def max_chunk_rows(self) -> int:
        """The most output rows that fit in one chunk, together with the input that they read."""
        conv = self.conv
        output_floats_per_row = conv.out_width * self.packed_stride
        input_floats_per_row = conv.height * conv.row_size / conv.out_height
        # Every chunk sweeps all the weights, so heavy weights call for larger chunks.
        chunk_size = max(CHUNK_SIZE, 2 * conv.filter_size * self.packed_stride)
        return int(chunk_size / (output_floats_per_row + input_floats_per_row))

    def begin_forward(self, w: Address, largest_chunk: Chunk) -> None:
        """Pack the filters as [weight][filter]."""
        packed_size = self.conv.filter_size * self.packed_stride
        self.packed_w = self.plan.shared_scratch(packed_size)
        work = PACK_COST * packed_size / LANES
        for job, start, count in self.plan.parallel_phase(self.conv.filter_size, work, CACHE_LINE):
            pack_filters(job, self.conv, w, start, count, self.packed_w + start * self.packed_stride)

    def forward(self, job: ThreadJob, chunk: Chunk, x: ImageView, z: ImageView) -> None:
        """z = patches·w"""
        outputs = self._output_matrix(chunk, z, self.padded_filters)
        multiply(job, self._patch_matrix(chunk, x), self._packed_matrix(self.packed_w), outputs)

    def begin_backward(
        self, w: Address, largest_chunk: Chunk, partial_count: int, needs_dx: bool, needs_dw: bool
    ) -> None:
        """Reserve the partial sums of the weight gradient."""
        self.w = w
        self.partial_count = partial_count
        partial_width = self.conv.filters if self.vectorises_runs else self.packed_stride
        self.partial_size = padded_stride(self.conv.filter_size * partial_width)
        self.partials = self.plan.shared_scratch(partial_count * self.partial_size if needs_dw else 0)

    def set_output_gradient(self, job: ThreadJob, chunk: Chunk, dz: ImageView) -> None:
        """Keep a chunk's `dz` for `weight_gradient` and `input_gradient`. It needs no transform here."""
        self.dz = dz

    def weight_gradient(self, job: ThreadJob, partial_index: int, chunk: Chunk, x: ImageView, accumulate: bool) -> None:
        """partial (+)= patchesᵀ·dz, or its transpose if the vectors span runs."""
        partial = self.partials + partial_index * self.partial_size
        patches = self._patch_matrix(chunk, x)
        if self.vectorises_runs:
            dz = self._output_matrix(chunk, self.dz, self.group_filters)
            multiply(job, dz.transpose(), patches, self._filter_matrix(partial), accumulate)
        else:
            dz = self._output_matrix(chunk, self.dz, self.padded_filters)
            multiply(job, patches.transpose(), dz, self._packed_matrix(partial), accumulate)

    def input_gradient(self, job: ThreadJob, chunk: Chunk, dx: ImageView) -> None:
        """Each patch of dx += dz·w"""
        dz = self._output_matrix(chunk, self.dz, self.group_filters)
        patches = self._patch_matrix(chunk, dx)
        accumulate = not self.conv.is_pointwise  # the patches of any other convolution may overlap
        if accumulate and self.group_channels % LANES:
            # A load that overlaps part of a recent store stalls, so a tile's pixels are taken down a column.
            dz = _in_column_order(dz)
            patches = _in_column_order(patches)
        multiply(job, dz, self._filter_matrix(self.w), patches, accumulate)

    def reduce_weight_gradient(self, dw: Address) -> None:
        """Add up the partial sums, and transpose them into the layout of `dw` if they are packed."""
        filter_size = self.conv.filter_size
        filters = self.conv.filters
        work = (SUM_COST * self.partial_count + WRITE_TOTAL_COST) * self.partial_size / LANES
        if self.vectorises_runs:  # the partial sums have the layout of `dw`
            for job, start, count in self.plan.parallel_phase(filters * filter_size, work, CACHE_LINE):
                job.call(sum_partials, self.partials + start, self.partial_size, self.partial_count, count, dw + start)
            return
        for job, start, count in self.plan.parallel_phase(filter_size, work, CACHE_LINE):
            for offset, height in split_into_blocks(count, TRANSPOSE_ROWS, CACHE_LINE):
                rows = self.partials + (start + offset) * self.packed_stride
                job.call(sum_partials, rows, self.partial_size, self.partial_count, height * self.packed_stride, rows)
                job.call(transpose, rows, self.packed_stride, height, filters, dw + start + offset, filter_size)

    def _pixel_axis(self, chunk: Chunk, images: ImageView, step: int) -> Axis:
        """The chunk's output pixels as one matrix axis: three loops of (count, stride), `step` pixels apart."""
        samples = (chunk.sample_count, images.sample_stride)
        rows = (chunk.rows, step * images.row_stride)
        columns = (self.conv.out_width, step * images.pixel_stride)
        return samples, rows, columns

    def _group_axis(self, stride: int) -> Axis:
        return ((self.conv.groups, stride),)

    def _patch_matrix(self, chunk: Chunk, x: ImageView) -> Matrix:
        """The input as [output pixel][weight], with no copy."""
        window = self.conv.window
        window_rows = (window.height, window.dilation * x.row_stride)
        runs = (self.runs_per_row, window.dilation * x.pixel_stride)
        columns = (window_rows, runs, (self.run_length, 1))
        pixels = self._pixel_axis(chunk, x, window.stride)
        return Matrix(x.start, pixels, columns, self._group_axis(self.group_channels))

    def _packed_matrix(self, start: Address) -> Matrix:
        """Packed weights, as [weight][filter]."""
        groups = self._group_axis(self.group_filters)
        return matrix(start, self.conv.filter_size, self.padded_filters, self.packed_stride, groups)

    def _output_matrix(self, chunk: Chunk, z: ImageView, filters: int) -> Matrix:
        """The output as [pixel][filter]."""
        pixels = self._pixel_axis(chunk, z, step=1)
        return Matrix(z.start, pixels, ((filters, 1),), self._group_axis(self.group_filters))

    def _filter_matrix(self, w: Address) -> Matrix:
        """Weights in the layer's own layout, as [filter][weight]."""
        filter_size = self.conv.filter_size
        runs = (self.conv.window.height * self.runs_per_row, self.run_length)
        rows = ((self.group_filters, filter_size),)
        return Matrix(w, rows, (runs, (self.run_length, 1)), self._group_axis(self.group_filters * filter_size))


def _in_column_order(pixels: Matrix) -> Matrix:
    samples, rows, columns = pixels.rows
    return pixels._replace(rows=(samples, columns, rows))
