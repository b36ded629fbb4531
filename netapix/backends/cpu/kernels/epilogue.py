"""The epilogue of a product: max pooling, bias and activation in one pass, and the gradient of all three.

A product `z` lands in a thread's scratch. The epilogue writes the layer's output from there while it is still in
cache, so the full-size result never travels to memory. A tap is a pixel's index within its pooling window.
"""

from __future__ import annotations

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, equal, load, maximum, prefetch, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.functions import LINEAR, activate, activation_gradient, kahan_add
from netapix.backends.cpu.kernels.product import Matrix
from netapix.backends.cpu.runtime.plan import NULL, Address, ThreadJob

PIXEL_BLOCK = 16  # a block's sums stay in registers, while the next block is prefetched in the order of memory


@Kernel
def epilogue(
    z: Floats, row_stride: int, pixel_stride: int, bias: Floats, rows: int, columns: int, channels: int,
    out: Floats, argmax: Floats, out_pixel_stride: int,
    activation: Constant, pool: Constant, has_bias: Constant, save_argmax: Constant,
) -> None:  # fmt: skip
    """out = activation(max_pool(z) + bias), for `rows` by `columns` output pixels.

    `pool` is the window's side and stride, and 1 means no pooling. The first two strides are those of `z`.
    """
    for row in range(rows):
        for column in range(columns):
            window = z + pool * (row * row_stride + column * pixel_stride)
            offset = (row * columns + column) * out_pixel_stride
            for channel in range(0, channels, LANES):
                remaining = channels - channel
                best = load(window + channel)
                best_tap = splat(0)
                for tap in range(1, pool * pool):
                    value = load(window + channel + tap // pool * row_stride + tap % pool * pixel_stride)
                    best_tap = where(value > best, tap, best_tap)
                    best = maximum(best, value)
                if has_bias:
                    best += load(bias + channel, remaining)
                store(out + offset + channel, activate(best, activation), remaining)
                if save_argmax:
                    store(argmax + offset + channel, best_tap, remaining)


@Kernel
def epilogue_backward(
    y: Floats, dy: Floats, argmax: Floats, rows: int, columns: int, channels: int,
    dz: Floats, row_stride: int, pixel_stride: int, db: Floats, db_error: Floats, activation: Constant, pool: Constant,
) -> None:  # fmt: skip
    """The gradient of `epilogue`: write `dz` and add to `db`, in whole vectors. `db_error` is Kahan's compensation."""
    for row in range(rows):
        for start in range(0, columns, PIXEL_BLOCK):
            for channel in range(0, channels, LANES):
                remaining = channels - channel
                total = splat(0)
                for column in range(start, min(start + PIXEL_BLOCK, columns)):
                    offset = (row * columns + column) * channels + channel
                    next_block = (row * columns + start + PIXEL_BLOCK) * channels
                    # One vector further for each turn of the two inner loops, so the next block is fetched in order.
                    prefetch_offset = next_block + PIXEL_BLOCK * channel + (column - start) * LANES
                    prefetch(dy + prefetch_offset)
                    gradient = load(dy + offset, remaining)
                    if activation != LINEAR:
                        prefetch(y + prefetch_offset)
                        gradient = activation_gradient(load(y + offset, remaining), gradient, activation)
                    total += gradient

                    window = dz + pool * (row * row_stride + column * pixel_stride) + channel
                    if pool == 1:
                        store(window, gradient)
                        continue
                    best_tap = load(argmax + offset, remaining)
                    for tap in range(pool * pool):
                        pixel = window + tap // pool * row_stride + tap % pool * pixel_stride
                        store(pixel, where(equal(best_tap, tap), gradient, 0))
                kahan_add(db + channel, db_error + channel, total)


# A dense layer's batch counts as one row of pixels, without pooling.


def dense_epilogue(
    job: ThreadJob, z: Matrix, bias: Address, out: Address, out_stride: int, activation: int, has_bias: bool
) -> None:
    """Append the call for out = activation(z + bias) to a thread's `job`."""
    rows = 1
    row_stride = 0
    pixel_stride = z.row_stride
    argmax = NULL
    pool = 1
    save_argmax = False
    job.call(
        epilogue, z.start, row_stride, pixel_stride, bias, rows, z.height, z.width,
        out, argmax, out_stride, activation, pool, has_bias, save_argmax,
    )  # fmt: skip


def dense_epilogue_backward(
    job: ThreadJob, y: Address, dy: Address, dz: Matrix, db: Address, db_error: Address, activation: int
) -> None:
    """Append the call that writes `dz` from contiguous `y` and `dy`, and adds to `db`."""
    rows = 1
    row_stride = 0
    pixel_stride = dz.row_stride
    argmax = NULL
    pool = 1
    job.call(
        epilogue_backward, y, dy, argmax, rows, dz.height, dz.width,
        dz.start, row_stride, pixel_stride, db, db_error, activation, pool,
    )  # fmt: skip
