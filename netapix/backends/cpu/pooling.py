"""Pooling and upsampling. Threads share out the rows of whichever image is written."""

from __future__ import annotations

from netapix.backends.cpu.compiler import Kernel
from netapix.backends.cpu.plan import Plan, ceiling, planner
from netapix.backends.cpu.simd import Constant, Floats, equal, load, maximum, splat, store, where
from netapix.backends.cpu.target import LANES
from netapix.backends.types import Shape, Window


@Kernel
def pool(
    x: Floats, out: Floats, winners: Floats, first: int, count: int, height: int, width: int, channels: int,
    rows: int, columns: int, tall: int, wide: int, stride: int, scale: float, largest: Constant, remember: Constant,
) -> None:  # fmt: skip
    """The maximum, or the scaled sum, of each `tall` by `wide` window, for `count` rows of the small images."""
    for line in range(first, first + count):
        top = x + (line // rows * height + line % rows * stride) * width * channels
        for column in range(columns):
            for channel in range(0, channels, LANES):
                corner, lanes = top + column * stride * channels + channel, channels - channel
                result, winner, tap = load(corner, lanes) if largest else splat(0), splat(0), splat(0)
                for down in range(tall):
                    for across in range(wide):
                        value = load(corner + (down * width + across) * channels, lanes)
                        winner = where(value > result, tap, winner)
                        result = maximum(result, value) if largest else result + value
                        tap += 1
                place = (line * columns + column) * channels + channel
                store(out + place, result if largest else scale * result, lanes)
                if remember:
                    store(winners + place, winner, lanes)


@Kernel
def unpool(
    out: Floats, x: Floats, winners: Floats, first: int, count: int, height: int, width: int, channels: int,
    rows: int, columns: int, tall: int, wide: int, stride: int, scale: float, largest: Constant,
) -> None:  # fmt: skip
    """The transpose of `pool`, for `count` rows of the large images: each pixel collects from the windows over it."""
    for line in range(first, first + count):
        sample, y = line // height, line % height
        target = out + line * width * channels
        for at in range(0, width * channels, LANES):
            store(target + at, splat(0), width * channels - at)
        for row in range(max(0, (y - tall) // stride + 1), min(rows, y // stride + 1)):
            for column in range(columns):
                for channel in range(0, channels, LANES):
                    place, lanes = ((sample * rows + row) * columns + column) * channels + channel, channels - channel
                    value, tap = scale * load(x + place, lanes), splat((y - row * stride) * wide)
                    for across in range(wide):
                        pixel = target + (column * stride + across) * channels + channel
                        share = where(equal(load(winners + place, lanes), tap), value, 0) if largest else value
                        store(pixel, load(pixel, lanes) + share, lanes)
                        tap += 1


@planner
def plan_pool(
    plan: Plan, large: Shape, small: Shape, window: Window, scale: float, largest: bool, remember: bool
) -> None:
    for part, start, count in plan.split(small[0] * small[1], _work(small, window)):
        part.call(pool, *plan.buffers(3), start, count, *large[1:], *small[1:3], *window[:3], scale, largest, remember)


@planner
def plan_unpool(plan: Plan, large: Shape, small: Shape, window: Window, scale: float, largest: bool) -> None:
    for part, start, count in plan.split(large[0] * large[1], _work(small, window)):
        part.call(unpool, *plan.buffers(3), start, count, *large[1:], *small[1:3], *window[:3], scale, largest)


def _work(small: Shape, window: Window) -> int:
    batch, rows, columns, channels = small
    return 4 * batch * rows * columns * ceiling(channels, LANES) * window.height * window.width
