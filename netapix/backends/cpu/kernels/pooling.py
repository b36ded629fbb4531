"""Max and sum pooling, and their transposes. A tap is a pixel's index within its window, and is what `argmax` holds.

The `plan_` functions divide the rows of whichever image is written among the threads. An `image_row` counts through the
whole batch, as sample·height + row. `top` and `left` are the padding.
"""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, equal, load, maximum, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.runtime.plan import Plan, planner
from netapix.backends.cpu.runtime.sizes import ceil_div
from netapix.backends.types import Shape, Window


@Kernel
def pool(
    x: Floats, out: Floats, argmax: Floats, first_image_row: int, count: int, height: int, width: int, channels: int,
    pooled_height: int, pooled_width: int, kernel_height: int, kernel_width: int, stride: int, top: int, left: int,
    scale: float, is_max: Constant, save_argmax: Constant,
) -> None:  # fmt: skip
    """The maximum, or the scaled sum, of each window, for `count` rows of the pooled images.

    A window's corner is at (y0, x0), which may be on the padding, and (ky, kx) is a position within it.
    """
    for image_row in range(first_image_row, first_image_row + count):
        sample = image_row // pooled_height
        y0 = image_row % pooled_height * stride - top
        ky_start = max(0, -y0)
        ky_stop = min(kernel_height, height - y0)
        for column in range(pooled_width):
            x0 = column * stride - left
            kx_start = max(0, -x0)
            kx_stop = min(kernel_width, width - x0)
            for channel in range(0, channels, LANES):
                window = x + ((sample * height + y0) * width + x0) * channels + channel
                remaining = channels - channel
                result = splat(-math.inf if is_max else 0)
                best_tap = splat(ky_start * kernel_width + kx_start)
                for ky in range(ky_start, ky_stop):
                    tap = splat(ky * kernel_width + kx_start)
                    row_sum = splat(0)  # summing by rows keeps the rounding small
                    for kx in range(kx_start, kx_stop):
                        value = load(window + (ky * width + kx) * channels, remaining)
                        if is_max:
                            best_tap = where(value > result, tap, best_tap)
                            result = maximum(result, value)
                            tap += 1
                        else:
                            row_sum += value
                    if not is_max:
                        result += row_sum
                offset = (image_row * pooled_width + column) * channels + channel
                store(out + offset, result if is_max else scale * result, remaining)
                if save_argmax:
                    store(argmax + offset, best_tap, remaining)


@Kernel
def unpool(
    out: Floats, x: Floats, argmax: Floats, first_image_row: int, count: int, height: int, width: int, channels: int,
    pooled_height: int, pooled_width: int, kernel_height: int, kernel_width: int, stride: int, top: int, left: int,
    scale: float, is_max: Constant,
) -> None:  # fmt: skip
    """The transpose of `pool`, for `count` rows of the full-size images: each pixel sums over the windows on it.

    Here `x` is the pooled image, and `out` the full-size one. With `is_max`, a window adds only to its `argmax` pixel.
    """
    for image_row in range(first_image_row, first_image_row + count):
        sample = image_row // height
        padded_row = image_row % height + top
        target = out + image_row * width * channels
        for i in range(0, width * channels, LANES):
            store(target + i, splat(0), width * channels - i)

        # The pooled rows whose windows cover this row.
        row_start = max(0, (padded_row - kernel_height) // stride + 1)
        row_stop = min(pooled_height, padded_row // stride + 1)
        for row in range(row_start, row_stop):
            for column in range(pooled_width):
                x0 = column * stride - left
                kx_start = max(0, -x0)
                kx_stop = min(kernel_width, width - x0)
                for channel in range(0, channels, LANES):
                    offset = ((sample * pooled_height + row) * pooled_width + column) * channels + channel
                    remaining = channels - channel
                    value = scale * load(x + offset, remaining)
                    tap = splat((padded_row - row * stride) * kernel_width + kx_start)
                    for kx in range(kx_start, kx_stop):
                        pixel = target + (x0 + kx) * channels + channel
                        contribution = value
                        if is_max:
                            contribution = where(equal(load(argmax + offset, remaining), tap), value, 0)
                        store(pixel, load(pixel, remaining) + contribution, remaining)
                        tap += 1


@planner
def plan_pool(
    plan: Plan, shape: Shape, pooled_shape: Shape, window: Window, scale: float = 1, is_max: bool = False,
    save_argmax: bool = False,
) -> None:  # fmt: skip
    batch, pooled_height, _, _ = pooled_shape
    geometry = _geometry(shape, pooled_shape, window)
    for job, start, count in plan.parallel_phase(batch * pooled_height, _work(pooled_shape, window)):
        job.call(pool, *plan.buffers(3), start, count, *geometry, scale, is_max, save_argmax)


@planner
def plan_unpool(
    plan: Plan, shape: Shape, pooled_shape: Shape, window: Window, scale: float = 1, is_max: bool = False
) -> None:
    batch, height, _, _ = shape
    geometry = _geometry(shape, pooled_shape, window)
    for job, start, count in plan.parallel_phase(batch * height, _work(pooled_shape, window)):
        job.call(unpool, *plan.buffers(3), start, count, *geometry, scale, is_max)


def _geometry(shape: Shape, pooled_shape: Shape, window: Window) -> tuple[int, ...]:
    """The kernels' arguments from `height` to `left`."""
    _, height, width, channels = shape
    _, pooled_height, pooled_width, _ = pooled_shape
    sizes = (height, width, channels, pooled_height, pooled_width)
    return *sizes, window.height, window.width, window.stride, window.top, window.left


def _work(pooled_shape: Shape, window: Window) -> int:
    """An estimate of the vector instructions."""
    batch, height, width, channels = pooled_shape
    return 4 * batch * height * width * ceil_div(channels, LANES) * window.height * window.width
