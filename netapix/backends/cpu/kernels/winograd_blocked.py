"""Winograd's convolution for layers whose weights are larger than their images, such as a network's last ones.

Transformed weights are four times as large, and would have to come from memory. So here the images are transformed
first, and the weights a block at a time, just before their product. The threads divide the filters in the forward pass
and the channels in the backward pass, so each weight and each gradient belongs to one thread. Each thread transforms
the images for itself, which costs less than fetching them from another core.

A tile is 4x4 outputs, and its `POINT_COUNT` points are the `PATCH_SIZE`² (6x6) values of its transform. `v` is the
transformed input, `u` the transformed filters, and `m` their product. `z` is `m` transformed back to pixels, from which
the epilogue (pooling, bias and activation) makes the output. A leading `d` marks a gradient.

A stride s splits a filter into pieces. The piece (top, left) has the taps (filter positions) at (top + s·i, left + s·j)
and meets only every s-th pixel, over which it slides at stride 1. The convolution is the sum over the pieces. A piece
with fewer than three taps along an axis is zero at that axis' last point, which is then left out.

A plan lists each thread's kernel calls, which are its job. `job.prefetch` has the job's next product fetch some memory:
`size` floats or, with a `stride`, rows of that size.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels import winograd_transforms as transforms
from netapix.backends.cpu.kernels.blocks import OVERWRITE, copy, copy_pixels, fill, transpose
from netapix.backends.cpu.kernels.chunks import ConvShape
from netapix.backends.cpu.kernels.epilogue import epilogue, epilogue_backward
from netapix.backends.cpu.kernels.product import Matrix, matrix, multiply
from netapix.backends.cpu.kernels.winograd_matrices import PATCH_SIZE, POINT_COUNT
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob
from netapix.backends.cpu.runtime.sizes import ceil_div, padded_stride, round_up_to_lanes, split_into_blocks

KERNEL_SIZE = 3  # the most taps of a piece along an axis
TILE_SIZE = 4  # outputs along an axis
BLOCK_SIZE = 64  # channels or filters; it is also the row stride of `u`, `v` and `m`
MIN_BLOCK_SIZE = 2 * LANES
MAX_TILES = 80  # tiles at a time: one block of `v` and one of `u` then fill a second-level cache
TRANSFORM_COST = 300  # vector instructions for one vector of channels of one tile
WEIGHT_TRANSFORM_TILES = 8  # in the cost model, transforming the weights counts as multiplying this many more tiles
PRODUCT_COST_FACTOR = 1.15  # the cost model's instructions for one multiply-add of vectors


class FilterRange(NamedTuple):
    start: int
    size: int


class _Pixels(NamedTuple):
    start: Address
    row_stride: int
    pixel_stride: int


class _Points(NamedTuple):
    """A matrix for each point."""

    start: Address
    row_stride: int
    point_stride: int


class _WeightLayout(NamedTuple):
    """A block of the weights where it lies in `w` or `dw`, as the arguments of the filter transforms."""

    tap_row_stride: int
    tap_column_stride: int
    filter_stride: int
    kernel_height: int
    kernel_width: int
    filters: int
    channels: int


class ChannelBlock(NamedTuple):
    """A range of channels of one piece of the filters. The piece starts at the tap (top, left)."""

    top: int
    left: int
    kernel_height: int
    kernel_width: int
    first_channel: int
    channels: int

    @property
    def point_grid(self) -> tuple[int, int]:
        """The rows and columns of points at which the piece is not zero."""
        rows = PATCH_SIZE - 1 if self.kernel_height < KERNEL_SIZE else PATCH_SIZE
        columns = PATCH_SIZE - 1 if self.kernel_width < KERNEL_SIZE else PATCH_SIZE
        return rows, columns

    @property
    def point_count(self) -> int:
        return math.prod(self.point_grid)


class BlockedWinograd:
    """Fills in a convolution's whole plan. The other algorithms, the `ConvMethod`s, handle one chunk at a time."""

    def __init__(self, plan: Plan, conv: ConvShape) -> None:
        self.plan = plan
        self.conv = conv
        self.stride = conv.window.stride
        self.tile_grid = (ceil_div(conv.out_height, TILE_SIZE), ceil_div(conv.out_width, TILE_SIZE))
        self.tiles_per_sample = math.prod(self.tile_grid)
        self.sample_ranges = list(split_into_blocks(conv.batch, MAX_TILES // self.tiles_per_sample))
        self.pooled_size = (conv.out_height // conv.pool, conv.out_width // conv.pool)

        # The strides of `v` and `m`, which are [point][sample][tile][channel or filter].
        self.sample_stride = self.tiles_per_sample * BLOCK_SIZE
        self.point_stride = padded_stride(max(count for _, count in self.sample_ranges) * self.sample_stride)

    def cost(self, needs_y: bool, needs_dx: bool, needs_dw: bool) -> float:
        """The estimated vector instructions, counting idle threads as busy. Infinite if the shape is unsupported."""
        if not self._is_supported():
            return math.inf
        conv = self.conv
        threads = self.plan.threads
        pass_count = needs_y + needs_dx + needs_dw
        tile_count = conv.batch * self.tiles_per_sample
        divided_size = conv.filters if needs_y else conv.channels  # the axis that the threads divide
        undivided_size = conv.channels if needs_y else conv.filters

        busy_threads = min(threads, ceil_div(divided_size, MIN_BLOCK_SIZE))
        channel_vectors = self.stride**2 * conv.channels / LANES
        filter_vectors = conv.filters / LANES
        # Every busy thread repeats the transform of the undivided axis: the input's, or else the output gradient's.
        if needs_y:
            transformed_vectors = busy_threads * channel_vectors + filter_vectors
        else:  # the input is transformed for `dw`, and its gradient is transformed back for `dx`
            transformed_vectors = pass_count * channel_vectors + busy_threads * filter_vectors

        pieces = self._channel_blocks(start=0, count=1)  # a single channel has one block for each piece
        point_count = sum(piece.point_count for piece in pieces)
        busiest_thread_size = ceil_div(divided_size, threads * MIN_BLOCK_SIZE) * MIN_BLOCK_SIZE
        divided_vectors = threads * busiest_thread_size / LANES
        # Each range of samples transforms the weights anew.
        effective_tiles = tile_count + WEIGHT_TRANSFORM_TILES * len(self.sample_ranges)
        product_cost = (
            PRODUCT_COST_FACTOR * pass_count * point_count * undivided_size * divided_vectors * effective_tiles
        )
        return tile_count * (TRANSFORM_COST * transformed_vectors) + product_cost

    def _is_supported(self) -> bool:
        conv = self.conv
        window = conv.window
        # Along each axis, every piece needs from 1 to `KERNEL_SIZE` taps.
        min_size = max(self.stride, KERNEL_SIZE)
        splits_into_pieces = all(
            min_size <= size <= KERNEL_SIZE * self.stride for size in (window.height, window.width)
        )
        is_plain = conv.groups == 1 and window.dilation == 1
        has_small_images = self.tiles_per_sample <= MAX_TILES
        has_enough_channels = conv.channels >= MIN_BLOCK_SIZE
        return splits_into_pieces and is_plain and has_small_images and has_enough_channels

    # The forward pass

    def forward(self, activation: int, has_bias: bool, save_argmax: bool) -> None:
        """Fill in the plan of out = activation(max_pool(x ⋆ w) + bias)."""
        plan = self.plan
        conv = self.conv
        x, w, bias, out, argmax = plan.buffers(5)
        self._reserve_scratch()
        v_blocks = {block: self._reserve_points() for block in self._channel_blocks(0, conv.channels)}
        m = self._reserve_points()
        z = plan.scratch(TILE_SIZE**2 * self.sample_stride)
        tile_rows, tile_columns = self.tile_grid
        z_stride = TILE_SIZE * tile_columns * BLOCK_SIZE
        work = self.cost(needs_y=True, needs_dx=False, needs_dw=False)
        if conv.has_fixed_weights:
            self._pack_fixed_weights(w, list(v_blocks), work)

        def write_output(job: ThreadJob, sample_m: Address, filters: FilterRange, sample: int) -> None:
            """Transform one sample's part of `m` to `z`, and take that through the epilogue to `out`."""
            job.call(
                transforms.transform_output, sample_m, BLOCK_SIZE, self.point_stride, tile_rows, tile_columns,
                filters.size, z, z_stride, TILE_SIZE,
            )  # fmt: skip
            offset = sample * math.prod(self.pooled_size) * conv.filters + filters.start
            job.call(
                epilogue, z, z_stride, BLOCK_SIZE, bias + filters.start, *self.pooled_size, filters.size,
                out + offset, argmax + offset, conv.filters, activation, conv.pool, has_bias, save_argmax,
            )  # fmt: skip

        jobs = plan.parallel_phase(conv.filters, work, MIN_BLOCK_SIZE)
        for (job, start, count), (first_sample, sample_count) in itertools.product(jobs, self.sample_ranges):
            for index in range(sample_count):
                for block, v in v_blocks.items():
                    self._transform_input(job, x, first_sample + index, block, v + index * self.sample_stride)

            for filters in _filter_ranges(start, count):
                self._multiply_forward(job, v_blocks, sample_count * self.tiles_per_sample, w, filters, m)
                for index in range(sample_count):
                    write_output(job, m + index * self.sample_stride, filters, first_sample + index)

    def _pack_fixed_weights(self, w: Address, blocks: list[ChannelBlock], work: float) -> None:
        """Add a phase that packs all the weights. As they are fixed, it runs once for many calls of the plan."""
        for job, start, count in self.plan.parallel_phase(self.conv.filters, work, MIN_BLOCK_SIZE):
            for filters, block in itertools.product(_filter_ranges(start, count), blocks):
                packed = self.plan.shared_scratch(_packed_size(block))
                self._pack_weights(job, w, filters, block, packed)
                self.packed_weights[filters, block] = packed
        self.plan.end_packing()

    def _multiply_forward(
        self, job: ThreadJob, v_blocks: dict[ChannelBlock, Address], tile_count: int, w: Address, filters: FilterRange,
        m: Address,
    ) -> None:  # fmt: skip
        """m = Σ v·u over all the channel blocks, for one range of filters."""
        blocks = list(v_blocks)
        width = round_up_to_lanes(filters.size)
        if blocks[0].point_count < POINT_COUNT:  # the first product overwrites only its own points
            job.call(fill, m, POINT_COUNT * self.point_stride, 0)

        for block, next_block in itertools.zip_longest(blocks, blocks[1:]):
            tap_stride = block.channels * BLOCK_SIZE
            # This block's product prefetches the weights of the next.
            if self.conv.has_fixed_weights:
                packed = self.packed_weights[filters, block]
                next_packed = packed + _packed_size(block)  # the blocks were reserved in this order
                job.prefetch(next_packed, size=KERNEL_SIZE**2 * tap_stride)
            else:
                packed = self.packing_scratch
                self._pack_weights(job, w, filters, block, packed)
                if next_block is None:
                    next_offset = self._weight_offset(filters.start + filters.size, blocks[0])
                else:
                    next_offset = self._weight_offset(filters.start, next_block)
                job.prefetch(w + next_offset, size=BLOCK_SIZE, stride=self.conv.channels)

            tap_row_stride = block.kernel_width * tap_stride
            job.call(
                transforms.transform_filters, packed, tap_row_stride, tap_stride, BLOCK_SIZE,
                block.kernel_height, block.kernel_width, block.channels, filters.size,
                self.u, BLOCK_SIZE, self.u_point_stride,
            )  # fmt: skip

            v_stack = _point_stack(v_blocks[block], self.point_stride, block, tile_count, block.channels)
            u_stack = _point_stack(self.u, self.u_point_stride, block, block.channels, width)
            m_stack = _point_stack(m, self.point_stride, block, tile_count, width)
            multiply(job, v_stack, u_stack, m_stack, accumulate=block is not blocks[0])

    def _pack_weights(
        self, job: ThreadJob, w: Address, filters: FilterRange, block: ChannelBlock, packed: Address
    ) -> None:
        """Transpose a block of the weights into [tap][channel][filter]."""
        start = w + self._weight_offset(filters.start, block)
        tap_row_stride, tap_column_stride, filter_stride = self._weight_strides()
        taps = itertools.product(range(block.kernel_height), range(block.kernel_width))
        for tap, (row, column) in enumerate(taps):
            source = start + row * tap_row_stride + column * tap_column_stride
            target = packed + tap * block.channels * BLOCK_SIZE
            job.call(transpose, source, filter_stride, filters.size, block.channels, target, BLOCK_SIZE)

    # The backward pass

    def backward(self, activation: int, needs_dx: bool, needs_dw: bool, needs_db: bool) -> None:
        """Fill in the plan of the gradients of `forward`."""
        plan = self.plan
        conv = self.conv
        x, w, y, argmax, dy, dx, dw, db = plan.buffers(8)
        self._reserve_scratch()
        dm_ranges = {filters: self._reserve_points() for filters in _filter_ranges(0, conv.filters)}
        v = self._reserve_points() if needs_dw else None
        dv = self._reserve_points() if needs_dx else None
        pixel_stride = padded_stride(conv.filters)
        row_stride = conv.out_width * pixel_stride
        dz = plan.scratch(conv.out_height * conv.out_width * pixel_stride)
        db_sum = plan.scratch(2 * pixel_stride)
        db_error = db_sum + pixel_stride  # the compensation term of the Kahan sum

        def transform_output_gradient(job: ThreadJob, sample: int, index: int) -> None:
            """Take one sample's gradient back through the epilogue, and to position `index` of `dm`."""
            offset = sample * math.prod(self.pooled_size) * conv.filters
            job.call(
                epilogue_backward, y + offset, dy + offset, argmax + offset, *self.pooled_size, conv.filters,
                dz, row_stride, pixel_stride, db_sum, db_error, activation, conv.pool,
            )  # fmt: skip
            for filters, dm in dm_ranges.items():
                job.call(
                    transforms.transform_output_backward, dz + filters.start, row_stride, pixel_stride,
                    conv.out_height, conv.out_width, filters.size,
                    dm + index * self.sample_stride, BLOCK_SIZE, self.point_stride, TILE_SIZE,
                )  # fmt: skip

        work = self.cost(needs_y=False, needs_dx=True, needs_dw=True)
        for job, start, count in plan.parallel_phase(conv.channels, work, MIN_BLOCK_SIZE):
            job.call(fill, db_sum, 2 * pixel_stride, 0)
            for first_sample, sample_count in self.sample_ranges:
                samples = list(enumerate(range(first_sample, first_sample + sample_count)))
                tile_count = sample_count * self.tiles_per_sample
                for index, sample in samples:
                    transform_output_gradient(job, sample, index)
                for block in self._channel_blocks(start, count):
                    if v is not None:
                        for index, sample in samples:
                            self._transform_input(job, x, sample, block, v + index * self.sample_stride)
                    self._multiply_backward(
                        job, dm_ranges, tile_count, block, w, dw, v, dv, accumulate_dw=first_sample > 0
                    )
                    if dv is not None:
                        for index, sample in samples:
                            self._write_input_gradient(job, dv + index * self.sample_stride, block, dx, sample)
            if needs_db and start == 0:  # every job has summed the whole of `db`, so only the first copies it out
                job.call(copy, db_sum, 0, 1, conv.filters, db, 0, OVERWRITE)  # one row, so no strides

    def _multiply_backward(
        self, job: ThreadJob, dm_ranges: dict[FilterRange, Address], tile_count: int, block: ChannelBlock, w: Address,
        dw: Address, v: Address | None, dv: Address | None, accumulate_dw: bool,
    ) -> None:  # fmt: skip
        """For one channel block: `dw` from du = dmᵀ·v, if there is a `v`, and dv = Σ dm·u, if there is a `dv`."""
        conv = self.conv
        width = round_up_to_lanes(block.channels)
        u = _Points(self.u, row_stride=BLOCK_SIZE, point_stride=self.u_point_stride)  # it holds du, and then u
        if dv is not None and block.point_count < POINT_COUNT:  # the products write only the block's own points
            job.call(fill, dv, POINT_COUNT * self.point_stride, 0)

        for filters, dm in dm_ranges.items():
            offset = self._weight_offset(filters.start, block)
            layout = _WeightLayout(
                *self._weight_strides(), block.kernel_height, block.kernel_width, filters.size, block.channels
            )
            dm_stack = _point_stack(dm, self.point_stride, block, tile_count, filters.size)
            u_stack = _point_stack(self.u, self.u_point_stride, block, filters.size, width)
            if v is not None:
                # If both products run, the first prefetches `w` and the second `dw`.
                next_buffer = dw if dv is None else w
                job.prefetch(next_buffer + offset, size=block.channels, stride=conv.channels)
                v_stack = _point_stack(v, self.point_stride, block, tile_count, width)
                multiply(job, dm_stack.transpose(), v_stack, u_stack)
                job.call(transforms.transform_filters_backward, *u, dw + offset, *layout, accumulate_dw)
            if dv is not None:
                job.call(transforms.transform_filters, w + offset, *layout, *u)
                next_buffer = w if v is None else dw
                next_offset = self._weight_offset(filters.start + filters.size, block)
                job.prefetch(next_buffer + next_offset, size=block.channels, stride=conv.channels)
                dv_stack = _point_stack(dv, self.point_stride, block, tile_count, width)
                multiply(job, dm_stack, u_stack, dv_stack, accumulate=filters.start > 0)

    def _write_input_gradient(self, job: ThreadJob, dv: Address, block: ChannelBlock, dx: Address, sample: int) -> None:
        """Transform one sample's `dv` back to pixels, and copy them to the block's part of `dx`."""
        padded = self._clear_padded(job, block)
        has_partial_vector = False  # the pixels of `padded` are whole vectors
        job.call(
            transforms.transform_input_backward, dv, BLOCK_SIZE, self.point_stride, *self.tile_grid, TILE_SIZE,
            *padded, has_partial_vector,
        )  # fmt: skip
        in_image, in_padded, size = self._block_pixels(dx, sample, block, padded)
        job.call(copy_pixels, *in_padded, *size, *in_image)

    # What both passes use

    def _channel_blocks(self, start: int, count: int) -> list[ChannelBlock]:
        """The blocks that cover `count` channels from `start` on, for each of the stride² pieces."""
        window = self.conv.window
        blocks = []
        for offset, channels in split_into_blocks(count, BLOCK_SIZE, LANES):
            for top, left in itertools.product(range(self.stride), repeat=2):
                kernel_height = ceil_div(window.height - top, self.stride)
                kernel_width = ceil_div(window.width - left, self.stride)
                blocks.append(ChannelBlock(top, left, kernel_height, kernel_width, start + offset, channels))
        return blocks

    def _reserve_scratch(self) -> None:
        conv = self.conv
        tile_rows, tile_columns = self.tile_grid
        # `padded` holds one block of one sample among its padding. It covers the patches, and the whole image.
        image_height = ceil_div(conv.height + conv.window.top, self.stride)
        image_width = ceil_div(conv.width + conv.window.left, self.stride)
        self.padded_height = max(TILE_SIZE * tile_rows + KERNEL_SIZE - 1, image_height)
        self.padded_width = max(TILE_SIZE * tile_columns + KERNEL_SIZE - 1, image_width)
        self.padded = self.plan.scratch(self.padded_height * padded_stride(self.padded_width * BLOCK_SIZE))

        self.u_point_stride = padded_stride(BLOCK_SIZE * BLOCK_SIZE)
        self.u = self.plan.scratch(POINT_COUNT * self.u_point_stride)
        self.packing_scratch = self.plan.scratch(KERNEL_SIZE**2 * BLOCK_SIZE**2)
        self.packed_weights: dict[tuple[FilterRange, ChannelBlock], Address] = {}  # only if they are fixed

    def _reserve_points(self) -> Address:
        """Reserve scratch for one block of `v` or `m`, or of a gradient of theirs."""
        return self.plan.scratch(POINT_COUNT * self.point_stride)

    def _weight_offset(self, first_filter: int, block: ChannelBlock) -> int:
        """Where a block starts in the weights, which are [filter][row][column][channel]."""
        conv = self.conv
        tap = block.top * conv.window.width + block.left
        return first_filter * conv.filter_size + tap * conv.channels + block.first_channel

    def _weight_strides(self) -> tuple[int, int, int]:
        """The strides in the weights between a piece's rows, between its columns, and between filters."""
        conv = self.conv
        return self.stride * conv.window.width * conv.channels, self.stride * conv.channels, conv.filter_size

    def _transform_input(self, job: ThreadJob, x: Address, sample: int, block: ChannelBlock, v: Address) -> None:
        """Pad one sample's pixels for a channel block, and transform them into `v`."""
        padded = self._clear_padded(job, block)
        in_image, in_padded, size = self._block_pixels(x, sample, block, padded)
        job.call(copy_pixels, *in_image, *size, *in_padded)
        job.call(transforms.transform_input, *padded, *self.tile_grid, TILE_SIZE, v, BLOCK_SIZE, self.point_stride)

    def _clear_padded(self, job: ThreadJob, block: ChannelBlock) -> _Pixels:
        """Zero `padded`, and return it with its strides for this block."""
        pixel_stride = round_up_to_lanes(block.channels)
        row_stride = padded_stride(self.padded_width * pixel_stride)
        job.call(fill, self.padded, self.padded_height * row_stride, 0)
        return _Pixels(self.padded, row_stride, pixel_stride)

    def _block_pixels(
        self, images: Address, sample: int, block: ChannelBlock, padded: _Pixels
    ) -> tuple[_Pixels, _Pixels, tuple[int, int, int]]:
        """The pixels that a block's piece slides over: in `images`, in `padded`, and as (rows, columns, channels)."""
        conv = self.conv
        window = conv.window
        # A piece meets every `stride`-th pixel from its first tap on. `window.top` and `window.left` are the padding.
        rows = range((block.top - window.top) % self.stride, conv.height, self.stride)
        columns = range((block.left - window.left) % self.stride, conv.width, self.stride)

        first_pixel = (sample * conv.height + rows.start) * conv.width + columns.start
        image_start = images + first_pixel * conv.channels + block.first_channel
        in_image = _Pixels(image_start, self.stride * conv.row_size, self.stride * conv.channels)

        top = (rows.start + window.top) // self.stride
        left = (columns.start + window.left) // self.stride
        in_padded = padded._replace(start=padded.start + top * padded.row_stride + left * padded.pixel_stride)
        return in_image, in_padded, (len(rows), len(columns), block.channels)


def _filter_ranges(start: int, count: int) -> list[FilterRange]:
    return [FilterRange(start + offset, size) for offset, size in split_into_blocks(count, BLOCK_SIZE, LANES)]


def _packed_size(block: ChannelBlock) -> int:
    return block.kernel_height * block.kernel_width * block.channels * BLOCK_SIZE


def _point_stack(start: Address, point_stride: int, block: ChannelBlock, rows: int, columns: int) -> Matrix:
    """A stack with one matrix for each point at which the block's filters are not zero."""
    point_rows, point_columns = block.point_grid
    stack = ((point_rows, PATCH_SIZE * point_stride), (point_columns, point_stride))  # two loops of (count, stride)
    return matrix(start, rows, columns, BLOCK_SIZE, stack)
