"""Pooling and upsampling. Threads share out the rows of whichever image is written."""

from __future__ import annotations

import math

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Constant, Floats, equal, load, maximum, splat, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.runtime.plan import Plan, ceiling, planner
from netapix.backends.types import Shape, Window


@Kernel
def pool(
    x: Floats, out: Floats, winners: Floats, first: int, count: int, height: int, width: int, channels: int,
    rows: int, columns: int, tall: int, wide: int, stride: int, top: int, left: int, scale: float,
    largest: Constant, remember: Constant,
) -> None:  # fmt: skip
    """The maximum, or the scaled sum, of each `tall` by `wide` window, for `count` rows of the small images."""
    for line in range(first, first + count):
        y = line % rows * stride - top
        start_row = max(0, -y)
        stop_row = min(tall, height - y)
        for column in range(columns):
            z = column * stride - left
            start = max(0, -z)
            stop = min(wide, width - z)
            for channel in range(0, channels, LANES):
                corner = x + ((line // rows * height + y) * width + z) * channels + channel
                lanes = channels - channel
                result = splat(-math.inf if largest else 0)
                winner = splat(start_row * wide + start)
                for down in range(start_row, stop_row):
                    tap, row_sum = splat(down * wide + start), splat(0)  # summing by rows keeps the rounding small
                    for across in range(start, stop):
                        value = load(corner + (down * width + across) * channels, lanes)
                        if largest:
                            winner = where(value > result, tap, winner)
                            result = maximum(result, value)
                            tap += 1
                        else:
                            row_sum += value
                    if not largest:
                        result += row_sum
                place = (line * columns + column) * channels + channel
                store(out + place, result if largest else scale * result, lanes)
                if remember:
                    store(winners + place, winner, lanes)


@Kernel
def unpool(
    out: Floats, x: Floats, winners: Floats, first: int, count: int, height: int, width: int, channels: int,
    rows: int, columns: int, tall: int, wide: int, stride: int, top: int, left: int, scale: float,
    largest: Constant,
) -> None:  # fmt: skip
    """The transpose of `pool`, for `count` rows of the large images: each pixel collects from the windows over it."""
    for line in range(first, first + count):
        sample = line // height
        y = line % height + top
        target = out + line * width * channels
        for at in range(0, width * channels, LANES):
            store(target + at, splat(0), width * channels - at)
        for row in range(max(0, (y - tall) // stride + 1), min(rows, y // stride + 1)):
            for column in range(columns):
                z = column * stride - left
                start = max(0, -z)
                stop = min(wide, width - z)
                for channel in range(0, channels, LANES):
                    place = ((sample * rows + row) * columns + column) * channels + channel
                    lanes = channels - channel
                    value = scale * load(x + place, lanes)
                    tap = splat((y - row * stride) * wide + start)
                    for across in range(start, stop):
                        pixel = target + (z + across) * channels + channel
                        share = where(equal(load(winners + place, lanes), tap), value, 0) if largest else value
                        store(pixel, load(pixel, lanes) + share, lanes)
                        tap += 1


@planner
def plan_pool(
    plan: Plan, large: Shape, small: Shape, window: Window, scale: float, largest: bool, remember: bool
) -> None:
    for part, start, count in plan.split(small[0] * small[1], _work(small, window)):
        part.call(pool, *plan.buffers(3), start, count, *large[1:], *small[1:3], *window[:5], scale, largest, remember)


@planner
def plan_unpool(plan: Plan, large: Shape, small: Shape, window: Window, scale: float, largest: bool) -> None:
    for part, start, count in plan.split(large[0] * large[1], _work(small, window)):
        part.call(unpool, *plan.buffers(3), start, count, *large[1:], *small[1:3], *window[:5], scale, largest)


def _work(small: Shape, window: Window) -> int:
    batch, rows, columns, channels = small
    return 4 * batch * rows * columns * ceiling(channels, LANES) * window.height * window.width
