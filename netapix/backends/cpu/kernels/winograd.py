"""Winograd's convolution for 3x3, 4x4 and 5x5 filters at stride 1, with both of its gradients.

Each 6x6 input patch d and each filter g is transformed into 36 values, or *points*: v = Bᵀ·d·B and u = G·g·Gᵀ. At each
point, the convolution is one matrix product m = v·u, of [tile][channel] with [channel][filter], and Aᵀ·m·A is a *tile*
of outputs. That is a quarter of the multiplications for 3x3, and a little over a third for 5x5.

A *tap* is one position in a filter. An axis of a `Matrix` is a tuple of (count, stride) loops, and its `stack` axis
runs over the points. A *chunk* is the output rows, of one sample or of several, that a thread computes at a time. `z`
is the output before pooling, bias and activation.
"""

import math
from collections.abc import Callable

from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.chunks import Chunk, ConvShape, ImageView
from netapix.backends.cpu.kernels.direct import pack_filters
from netapix.backends.cpu.kernels.product import Matrix, matrix, multiply
from netapix.backends.cpu.kernels.winograd_matrices import PATCH_SIZE, POINT_COUNT, filter_transform_matrix
from netapix.backends.cpu.kernels.winograd_transforms import (
    transform_input,
    transform_input_backward,
    transform_output,
    transform_output_backward,
)
from netapix.backends.cpu.runtime.plan import Address, Plan, ThreadJob
from netapix.backends.cpu.runtime.sizes import ceil_div, padded_stride, round_up_to_lanes, split_into_blocks
from netapix.backends.types import Window

KERNEL_SIZES = (3, 4, 5)
CHUNK_SIZE = 32 * 1024  # floats of scratch for one chunk's `v` and `m`
MAX_CACHED_SIZE = 512 * 1024  # floats of transformed weights that the caches keep at hand
MAX_DEPTH_FOR_CHUNKS = 256  # beyond this many channels and filters, the smallest chunk grows no further

# For the cost model: the vector instructions that transform one vector of channels of one tile. They count for more
# than their arithmetic, as they move memory.
INPUT_TRANSFORM_COST = 260
OUTPUT_TRANSFORM_COST = 220
PARTIAL_SUM_OVERHEAD = 8  # for each vector of a partial sum, on top of one multiply-add for each tap
# The products' slowdown, and the cost of one thread's reading all the transformed weights, in tiles. Both depend on
# whether those weights fit the cache.
CACHED_SLOWDOWN = 1.15
UNCACHED_SLOWDOWN = 1.3
CACHED_READ_TILES = 12
UNCACHED_READ_TILES = 36
FIXED_WEIGHT_READ_TILES = 24  # in inference they come from RAM, because the other layers have evicted them


def is_supported(window: Window) -> bool:
    return window.stride == 1 and window.height == window.width and window.height in KERNEL_SIZES


class Winograd:
    """Plans a Winograd convolution. Its methods compute nothing: they append kernel calls to the plan or to a job.

    The caller follows the protocol `ConvMethod`. It calls `begin_forward`, and then `forward` for each chunk. Or it
    calls `begin_backward`; `set_output_gradient`, `weight_gradient` and `input_gradient` for each chunk; and at last
    `reduce_weight_gradient`. In the backward pass, the scratch matrices `v` and `m` also hold their own gradients.
    """

    reads_in_place = False  # the caller always copies the input, since whole patches and vectors are read past its edge

    def __init__(self, plan: Plan, conv: ConvShape) -> None:
        self.plan = plan
        self.conv = conv
        self.window = conv.window
        kernel_size = conv.window.height
        self.tile_size = PATCH_SIZE + 1 - kernel_size
        self.tap_count = kernel_size**2
        self.tile_columns = ceil_div(conv.out_width, self.tile_size)
        self.channel_stride = padded_stride(conv.channels)
        self.filter_stride = padded_stride(conv.filters)
        g = plan.table(("g", kernel_size), filter_transform_matrix(kernel_size))
        self.g = matrix(g, POINT_COUNT, self.tap_count, self.tap_count)

    def cost(self, needs_y: bool, needs_dx: bool, needs_dw: bool) -> float:
        """The estimated vector instructions of the requested passes."""
        conv = self.conv
        channel_vectors = ceil_div(conv.channels, LANES)
        filter_vectors = ceil_div(conv.filters, LANES)
        tile_count = conv.batch * ceil_div(conv.out_height, self.tile_size) * self.tile_columns
        pass_count = needs_y + needs_dx + needs_dw
        transform_cost = INPUT_TRANSFORM_COST * pass_count * channel_vectors + OUTPUT_TRANSFORM_COST * filter_vectors
        product_cost = needs_y * conv.channels * filter_vectors + (needs_dx + needs_dw) * conv.filters * channel_vectors

        fits_cache = POINT_COUNT * conv.channels * conv.filters <= MAX_CACHED_SIZE
        slowdown = CACHED_SLOWDOWN if fits_cache else UNCACHED_SLOWDOWN
        # The products are charged for extra tiles, which stand for reading the weights and for transforming them.
        if conv.has_fixed_weights:
            effective_tiles = max(tile_count, FIXED_WEIGHT_READ_TILES)
        else:
            reading_tiles = CACHED_READ_TILES if fits_cache else UNCACHED_READ_TILES
            effective_tiles = tile_count + self.tap_count + reading_tiles * self.plan.threads
        return tile_count * transform_cost + slowdown * POINT_COUNT * product_cost * effective_tiles

    def partial_sum_cost(self) -> float:
        """The estimated cost of keeping one more partial sum of the weight gradient."""
        vector_count = POINT_COUNT * self.conv.filters * ceil_div(self.conv.channels, LANES)
        return vector_count * (self.tap_count + PARTIAL_SUM_OVERHEAD)

    def max_chunk_rows(self) -> int:
        """The most output rows in a chunk: whole rows of tiles, about as many as fill `CHUNK_SIZE`."""
        tiles_in_cache = CHUNK_SIZE // (POINT_COUNT * (self.channel_stride + self.filter_stride))
        # Every chunk sweeps 36 matrices of weights, so heavy weights call for larger chunks.
        depth = min(self.channel_stride, self.filter_stride, MAX_DEPTH_FOR_CHUNKS)
        min_tiles = 3 * depth // 4
        tile_rows = ceil_div(max(tiles_in_cache, min_tiles), self.tile_columns)
        return self.tile_size * tile_rows

    def begin_forward(self, w: Address, largest_chunk: Chunk) -> None:
        """Reserve scratch, and transform the filters into `u`, which is [point][channel][filter].

        `self.g` maps a filter's flattened taps to its points, so G·g·Gᵀ is one product for `LANES` channels at a time.
        """
        conv = self.conv
        stride = self.filter_stride
        self._reserve_tiles(largest_chunk)
        self.u = _reserve_points(self.plan.shared_scratch, conv.channels, round_up_to_lanes(conv.filters), stride)
        tap_stride = LANES * stride
        packed = self.plan.scratch(self.tap_count * tap_stride)  # [tap][channel][filter]
        for job, start, count in self.plan.parallel_phase(conv.channels, self._filter_transform_work(), LANES):
            for offset, channel_count in split_into_blocks(count, LANES, LANES):
                channel = start + offset
                for tap in range(self.tap_count):
                    first_weight = tap * conv.channels + channel  # within each filter, which is [tap][channel]
                    pack_filters(job, conv, w, first_weight, channel_count, packed + tap * tap_stride)
                columns = ((channel_count, stride), *self.u.columns)
                taps = Matrix(packed, rows=((self.tap_count, tap_stride),), columns=columns)
                points = Matrix(self.u.start + channel * stride, rows=self.u.stack, columns=columns)
                multiply(job, self.g, taps, points)

    def forward(self, job: ThreadJob, chunk: Chunk, x: ImageView, z: ImageView) -> None:
        """z = Aᵀ·(v·u)·A, where `v` is transformed from the padded `x`."""
        conv = self.conv
        self._transform_input(job, chunk, x)
        v = self._chunk_view(self.v, chunk, conv.channels)
        m = self._chunk_view(self.m, chunk, round_up_to_lanes(conv.filters))
        multiply(job, v, self.u, m)
        for index in range(chunk.sample_count):
            tiles = self._sample_tiles(self.m, chunk, index)
            job.call(
                transform_output,
                *tiles,
                *self._tile_grid(chunk),
                conv.filters,
                z.sample(index),
                z.row_stride,
                self.tile_size,
            )

    def begin_backward(
        self, w: Address, largest_chunk: Chunk, partial_count: int, needs_dx: bool, needs_dw: bool
    ) -> None:
        """Reserve scratch with `partial_count` partial sums of du, and transform the filters if `dx` needs them.

        Here `u` and the partial sums are [point][filter][channel].
        """
        conv = self.conv
        self._reserve_tiles(largest_chunk)
        if needs_dw:
            padded_channels = round_up_to_lanes(conv.channels)
            self.partials = [
                _reserve_points(self.plan.shared_scratch, conv.filters, padded_channels, self.channel_stride)
                for _ in range(partial_count)
            ]
        if needs_dx:
            self.u = _reserve_points(self.plan.shared_scratch, conv.filters, conv.channels, self.channel_stride)
            for job, start, count in self.plan.parallel_phase(conv.filters, self._filter_transform_work()):
                multiply(job, self.g, self._filter_taps(w, start, count), self._filter_points(self.u, start, count))

    def set_output_gradient(self, job: ThreadJob, chunk: Chunk, dz: ImageView) -> None:
        """dm = A·dz·Aᵀ, which stays in `m` for the chunk's weight gradient and input gradient."""
        size = (chunk.rows, self.conv.out_width, self.conv.filters)
        for index in range(chunk.sample_count):
            pixels = (dz.sample(index), dz.row_stride, dz.pixel_stride)
            tiles = self._sample_tiles(self.m, chunk, index)
            job.call(transform_output_backward, *pixels, *size, *tiles, self.tile_size)

    def weight_gradient(self, job: ThreadJob, partial_index: int, chunk: Chunk, x: ImageView, accumulate: bool) -> None:
        """du = dmᵀ·v, written to one of the partial sums or, with `accumulate`, added to it."""
        self._transform_input(job, chunk, x)
        v = self._chunk_view(self.v, chunk, round_up_to_lanes(self.conv.channels))
        dm = self._chunk_view(self.m, chunk, self.conv.filters)
        multiply(job, dm.transpose(), v, self.partials[partial_index], accumulate)

    def input_gradient(self, job: ThreadJob, chunk: Chunk, dx: ImageView) -> None:
        """dv = dm·u, and then B·dv·Bᵀ is added onto each patch of `dx`."""
        channels = self.conv.channels
        dm = self._chunk_view(self.m, chunk, self.conv.filters)
        dv = self._chunk_view(self.v, chunk, channels)
        multiply(job, dm, self.u, dv)
        has_partial_vector = channels % LANES > 0
        for index in range(chunk.sample_count):
            tiles = self._sample_tiles(self.v, chunk, index)
            pixels = (dx.sample(index), dx.row_stride, channels, has_partial_vector)
            job.call(transform_input_backward, *tiles, *self._tile_grid(chunk), self.tile_size, *pixels)

    def reduce_weight_gradient(self, dw: Address) -> None:
        """dw = Σ Gᵀ·du·G, over the partial sums of du."""
        work = len(self.partials) * self._filter_transform_work()
        for job, start, count in self.plan.parallel_phase(self.conv.filters, work):
            taps = self._filter_taps(dw, start, count)
            for index, partial in enumerate(self.partials):
                points = self._filter_points(partial, start, count)
                multiply(job, self.g.transpose(), points, taps, accumulate=index > 0)

    def _filter_taps(self, w: Address, first_filter: int, filter_count: int) -> Matrix:
        """Some filters of `w`, as [tap][filter and channel]."""
        conv = self.conv
        columns = ((filter_count, conv.filter_size), (conv.channels, 1))
        return Matrix(w + first_filter * conv.filter_size, rows=((self.tap_count, conv.channels),), columns=columns)

    def _filter_points(self, u: Matrix, first_filter: int, filter_count: int) -> Matrix:
        """Some filters of `u`, as [point][filter and channel]."""
        columns = ((filter_count, self.channel_stride), (self.conv.channels, 1))
        return Matrix(u.start + first_filter * self.channel_stride, rows=u.stack, columns=columns)

    def _filter_transform_work(self) -> float:
        return POINT_COUNT * self.tap_count * self.conv.channels * self.conv.filters / LANES

    def _tile_grid(self, chunk: Chunk) -> tuple[int, int]:
        """The rows and columns of tiles in each of the chunk's samples."""
        return ceil_div(chunk.rows, self.tile_size), self.tile_columns

    def _tile_count(self, chunk: Chunk) -> int:
        return chunk.sample_count * math.prod(self._tile_grid(chunk))

    def _reserve_tiles(self, largest_chunk: Chunk) -> None:
        tile_count = self._tile_count(largest_chunk)
        self.v = _reserve_points(self.plan.scratch, tile_count, self.conv.channels, self.channel_stride)
        self.m = _reserve_points(self.plan.scratch, tile_count, self.conv.filters, self.filter_stride)

    def _chunk_view(self, points: Matrix, chunk: Chunk, columns: int) -> Matrix:
        """The rows of `v` or `m` that hold this chunk's tiles."""
        return points.block(0, self._tile_count(chunk), 0, columns)

    def _sample_tiles(self, points: Matrix, chunk: Chunk, index: int) -> tuple[Address, int, int]:
        """Where one sample's tiles start in `v` or `m`, with the `tile_stride` and the `point_stride` there."""
        ((_, point_stride),) = points.stack
        first_tile = index * math.prod(self._tile_grid(chunk))
        return points.start + first_tile * points.row_stride, points.row_stride, point_stride

    def _transform_input(self, job: ThreadJob, chunk: Chunk, x: ImageView) -> None:
        for index in range(chunk.sample_count):
            pixels = (x.sample(index), x.row_stride, x.pixel_stride)
            tiles = self._sample_tiles(self.v, chunk, index)
            job.call(transform_input, *pixels, *self._tile_grid(chunk), self.tile_size, *tiles)


def _reserve_points(reserve: Callable[[int], Address], rows: int, columns: int, row_stride: int) -> Matrix:
    """Scratch for a stack of matrices, one at each point."""
    point_stride = padded_stride(rows * row_stride)
    return matrix(reserve(POINT_COUNT * point_stride), rows, columns, row_stride, ((POINT_COUNT, point_stride),))
