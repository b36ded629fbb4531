"""The scratch memory of a chunked convolution, and the copies between it and the layer's buffers.

A chunk is a cache-sized piece of the batch: some whole samples, or a band of one sample's output rows. A job is one
thread's list of kernel calls, and the jobs of a phase run at the same time. A method is an algorithm, such as Winograd,
which makes its outputs in square tiles. A max pool is fused in, so a band holds whole tiles and whole pool windows.
"""

import itertools
import math

from netapix.backends.cpu.kernels.blocks import ACCUMULATE, copy, fill, pad
from netapix.backends.cpu.kernels.chunks import Chunk, ConvMethod, ConvShape, ImageView, assign_chunks
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob
from netapix.backends.cpu.runtime.sizes import ceil_div, padded_stride


class ConvWorkspace:
    """Each job's chunks, and each thread's scratch: `padded` for a chunk's input, and `z` for its output.

    In the backward pass, the same scratch also holds their gradients. `work` is an estimate in vector instructions, and
    `needs_dw` says that the weight gradient will be computed.
    """

    def __init__(
        self, plan: Plan, conv: ConvShape, method: ConvMethod, work: float, max_threads: int, needs_dw: bool = False
    ) -> None:
        self.plan = plan
        self.conv = conv
        self.method = method

        thread_count = plan.thread_count_for(work, max_threads)
        band_rows = math.lcm(method.tile_size, conv.pool)
        thread_chunks = assign_chunks(conv, thread_count, band_rows, method.max_chunk_rows())
        # Each thread's last chunks become extra jobs, for load balancing. Each job has its own partial sum of the
        # weight gradient, so that the result does not depend on which thread runs it.
        job_overhead = method.partial_sum_cost() if needs_dw else 0
        self.job_chunks = plan.split_off_tails(thread_chunks, work, job_overhead)

        chunks = list(itertools.chain(*self.job_chunks))
        sample_count = max(chunk.sample_count for chunk in chunks)
        out_height = self._round_up_to_tiles(max(chunk.rows for chunk in chunks))
        out_width = self._round_up_to_tiles(conv.out_width)
        self.largest_chunk = Chunk(first_sample=0, sample_count=sample_count, top=0, rows=out_height)
        self.z = self._reserve_images(sample_count, out_height, out_width, padded_stride(conv.filters))

        window = method.window  # the pixels that it reads for one output, which may be more than the filter covers
        rows_read = (conv.out_height - 1) * window.stride + window.height
        columns_read = (out_width - 1) * window.stride + window.width
        padded_height = max(len(self.input_rows(chunk)) for chunk in chunks)
        padded_width = max(columns_read, window.left + conv.width)
        self.padded = self._reserve_images(sample_count, padded_height, padded_width, conv.channels)

        pads_rows = window.top > 0 or rows_read > conv.height
        pads_columns = padded_width > conv.width
        self.reads_in_place = method.reads_in_place and not (pads_rows or pads_columns)

    def input_rows(self, chunk: Chunk) -> range:
        """The input rows, padding included, that a chunk reads. A sample's chunks together leave no row out."""
        window = self.method.window
        start = chunk.top * window.stride - window.top
        last_window_top = start + (self._round_up_to_tiles(chunk.rows) - 1) * window.stride
        # Rows that a long stride skips are included, so that their gradient is written as zero.
        stop = last_window_top + max(window.height, window.stride)
        is_last_band = chunk.top + chunk.rows == self.conv.out_height
        return range(start, max(stop, self.conv.height) if is_last_band else stop)

    def padded_input(self, job: ThreadJob, chunk: Chunk, x: Address) -> ImageView:
        """The chunk's input with its padding: a view of `x` if it can be read in place, and else a copy in `padded`."""
        conv = self.conv
        rows = self.input_rows(chunk)
        image_size = conv.height * conv.row_size
        images = ImageView(x + chunk.first_sample * image_size, image_size, conv.row_size, conv.channels)
        if self.reads_in_place:
            return images._replace(start=images.start + rows.start * conv.row_size)

        top_padding = -rows.start  # negative for a band that starts inside the image
        left_padding_floats = conv.window.left * conv.channels
        for index in range(chunk.sample_count):
            source = (images.sample(index), conv.height, conv.row_size)
            target = (self.padded.sample(index), len(rows), self.padded.row_stride)
            job.call(pad, *source, top_padding, left_padding_floats, *target)
        return self.padded

    def first_output_pixel(self, chunk: Chunk, index: int) -> int:
        """The index, in the layer's pooled output, of the first pixel of the chunk's sample `index`."""
        conv = self.conv
        row = ((chunk.first_sample + index) * conv.out_height + chunk.top) // conv.pool
        return row * (conv.out_width // conv.pool)

    def pooled_size(self, chunk: Chunk) -> tuple[int, int, int]:
        """The rows, columns and channels of each of the chunk's samples in the layer's output."""
        conv = self.conv
        return chunk.rows // conv.pool, conv.out_width // conv.pool, conv.filters

    def output_view(self, buffer: Address, chunk: Chunk) -> ImageView:
        """The chunk in a buffer that has the shape of the layer's output, for a layer without a pool."""
        conv = self.conv
        start = buffer + self.first_output_pixel(chunk, 0) * conv.filters
        row_stride = conv.out_width * conv.filters
        return ImageView(start, conv.out_height * row_stride, row_stride, conv.filters)

    def prefetch_input(self, job: ThreadJob, chunk: Chunk | None, buffer: Address) -> None:
        """Have the next product prefetch the chunk from a buffer that has the shape of the layer's input."""
        if chunk is None:
            return
        conv = self.conv
        rows = self.input_rows(chunk)
        top = max(0, rows.start)
        # One contiguous span, from the first sample's top row to the last sample's bottom row.
        row_count = (chunk.sample_count - 1) * conv.height + min(rows.stop, conv.height) - top
        start = buffer + (chunk.first_sample * conv.height + top) * conv.row_size
        job.prefetch(start, max(1, row_count * conv.row_size))

    def prefetch_output(self, job: ThreadJob, chunk: Chunk | None, *buffers: Address) -> None:
        """As `prefetch_input`, for buffers that have the shape of the layer's output."""
        if chunk is None:
            return
        offset = self.first_output_pixel(chunk, 0) * self.conv.filters
        for buffer in buffers:
            job.prefetch(buffer + offset, chunk.sample_count * math.prod(self.pooled_size(chunk)))

    def _round_up_to_tiles(self, pixels: int) -> int:
        return ceil_div(pixels, self.method.tile_size) * self.method.tile_size

    def _reserve_images(self, sample_count: int, height: int, width: int, pixel_stride: int) -> ImageView:
        row_stride = padded_stride(width * pixel_stride)
        sample_stride = height * row_stride
        return ImageView(self.plan.scratch(sample_count * sample_stride), sample_stride, row_stride, pixel_stride)


class InputGradientWriter:
    """Copies one job's input gradient from the padded scratch to `dx`.

    Adjacent bands of a sample overlap by a halo of a few input rows. The earlier band writes those, and the later one
    adds to them. If the earlier band is another job's, the additions wait in a halo buffer until the phase is over.
    """

    def __init__(self, workspace: ConvWorkspace, job: ThreadJob, first_chunk: Chunk) -> None:
        self.workspace = workspace
        self.conv = workspace.conv
        self.halo_sample = first_chunk.first_sample
        self.halo_rows = self._overlap(first_chunk)
        halo_size = len(self.halo_rows) * self.conv.row_size
        self.halo = workspace.plan.shared_scratch(halo_size)
        if self.halo_rows:
            job.call(fill, self.halo, halo_size, 0)

    def write(self, job: ThreadJob, chunk: Chunk, dx: Address) -> None:
        """Append the copies of one chunk's gradient. From the top, its rows fall into three ranges:

        - deferred: shared with another job's band, and so added to the halo buffer;
        - added: shared with this job's previous band, and so added to `dx`;
        - written: the rest, which overwrite `dx`.
        """
        conv = self.conv
        padded = self.workspace.padded
        input_rows = self.workspace.input_rows(chunk)
        overlap = self._overlap(chunk)
        deferred_rows = range(0)
        if chunk.first_sample == self.halo_sample:  # if bands are thin, later ones than the first reach into the halo
            deferred_rows = range(overlap.start, min(overlap.stop, self.halo_rows.stop))
        added_rows = range(overlap.start + len(deferred_rows), overlap.stop)
        written_rows = range(overlap.start + len(overlap), min(input_rows.stop, conv.height))

        # These origins are where the image's row 0 would be.
        halo_origin = self.halo - self.halo_rows.start * conv.row_size
        padded_offset = conv.window.left * conv.channels - input_rows.start * padded.row_stride
        for index in range(chunk.sample_count):
            padded_origin = padded.sample(index) + padded_offset
            dx_origin = dx + (chunk.first_sample + index) * conv.height * conv.row_size
            self._copy_rows(job, padded_origin, deferred_rows, halo_origin, accumulate=True)
            self._copy_rows(job, padded_origin, added_rows, dx_origin, accumulate=True)
            self._copy_rows(job, padded_origin, written_rows, dx_origin, accumulate=False)

    def add_halo(self, job: ThreadJob, dx: Address) -> None:
        """Make the deferred additions. `job` must belong to a later phase."""
        if self.halo_rows:
            row_size = self.conv.row_size
            target = dx + (self.halo_sample * self.conv.height + self.halo_rows.start) * row_size
            job.call(copy, self.halo, row_size, len(self.halo_rows), row_size, target, row_size, ACCUMULATE)

    def _copy_rows(self, job: ThreadJob, source: Address, rows: range, target: Address, accumulate: bool) -> None:
        if rows:
            source_stride = self.workspace.padded.row_stride
            row_size = self.conv.row_size
            source += rows.start * source_stride
            target += rows.start * row_size
            job.call(copy, source, source_stride, len(rows), row_size, target, row_size, accumulate)

    def _overlap(self, chunk: Chunk) -> range:
        """The image rows that a chunk shares with the band above it."""
        window = self.workspace.method.window
        start = self.workspace.input_rows(chunk).start
        row_count = max(0, window.height - window.stride) if chunk.top else 0
        return range(max(0, start), min(start + row_count, self.conv.height))
