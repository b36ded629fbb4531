"""What feeds a recorded step: its row of the table, its samples, and their augmentation."""

from __future__ import annotations

import math

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import Bytes, Constant, Floats, Ints, inline, load, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import copy_run, fill_run
from netapix.backends.cpu.kernels.functions import ROUNDER
from netapix.backends.cpu.runtime.plan import Plan, planner, whole_vectors
from netapix.backends.types import AUGMENTATION_SIZE, COLOUR, ERASED, Shape

STORED_AS = ("float32", "uint8", "int32")
FLOATS, BYTES, INTS = range(3)
GAIN = COLOUR.start
TOP = ERASED.start


@Kernel
def take_row(table: Ints, cursor: Ints, target: Ints, count: int) -> None:
    row = table + cursor[0] * count
    for at in range(count):
        target[at] = row[at]


@Kernel
def append(value: Floats, cursor: Ints, target: Floats) -> None:
    target[cursor[0]] = value[0]
    cursor[0] += 1


@Kernel
def gather(
    floats: Floats, pixels: Bytes, ints: Ints, stride: int, rows: Ints, count: int, size: int, out: Floats,
    stored_as: Constant,
) -> None:  # fmt: skip
    """The first three arguments are the same samples."""
    for index in range(count):
        start = rows[index] * stride
        target = out + index * size
        if stored_as == FLOATS:
            copy_run(floats + start, target, size)
        else:
            for at in range(size):
                if stored_as == BYTES:
                    target[at] = np.float32(pixels[start + at]) / np.float32(255)  # type: ignore[assignment]
                else:
                    target[at] = ints[start + at]


@inline
def locate(
    start: float, step: float, numbers: Floats, count: int, length: int, places: Floats, pitch: int, rounded: int
) -> None:
    """For `count` places on an axis: the pixel before each, or -1 outside; and, `pitch` on, how far past it lies."""
    for at in range(0, count, LANES):
        place = start + step * load(numbers + at)
        within = where(place < 0, 0, where(place > length - 1, length - 1, place))
        nearest = (within + ROUNDER) - ROUNDER
        if rounded:
            within = nearest
        before = where(nearest > within, nearest - 1, nearest)
        store(places + at, where(place < -0.5, -1, where(place > length - 0.5, -1, before)))
        store(places + pitch + at, within - before)


@Kernel
def warp(
    x: Floats,
    augmentations: Floats,
    out: Floats,
    count: int,
    height: int,
    width: int,
    numbers: Floats,
    places: Floats,
    pitch: int,
    nearest: int,
    channels: Constant,
) -> None:
    """`numbers` counts from 0, and `places` is scratch for four rows."""
    line = width * channels
    for index in range(count):
        image = x + index * height * line
        m = augmentations + index * AUGMENTATION_SIZE
        a = m[0]
        b = m[1]
        c = m[2]
        d = m[3]
        e = m[4]
        f = m[5]
        whole = a == 1 and b == 0 and d == 0 and abs(e) == 1 and c == int(c) and f == int(f)
        for row in range(height):
            target = out + (index * height + row) * line
            if whole:  # a flip and a shift, which only copy
                fill_run(target, line, 0)
                if 0 <= row + c < height:
                    source = image + (row + int(c)) * line
                    step = int(e)
                    origin = int(f)
                    start, stop = (-origin, width - origin) if step > 0 else (origin - width + 1, origin + 1)
                    for column in range(max(0, start), min(width, stop)):
                        copy_run(source + (origin + step * column) * channels, target + column * channels, channels)
                continue
            locate(a * row + c, b, numbers, width, height, places, pitch, nearest)
            locate(d * row + f, e, numbers, width, width, places + 2 * pitch, pitch, nearest)
            for column in range(width):
                top = int(places[column])
                down = places[pitch + column]
                left = int(places[2 * pitch + column])
                across = places[3 * pitch + column]
                pixel = target + column * channels
                above = image + top * line + left * channels
                under = above + (line if down > 0 else 0)
                beside = channels if across > 0 else 0
                for at in range(channels):
                    if top < 0 or left < 0:
                        pixel[at] = 0
                    else:
                        upper = above[at] + across * (above[at + beside] - above[at])
                        lower = under[at] + across * (under[at + beside] - under[at])
                        pixel[at] = upper + down * (lower - upper)


@Kernel
def recolour(images: Floats, augmentations: Floats, count: int, height: int, width: int, channels: Constant) -> None:
    for index in range(count):
        image = images + index * height * width * channels
        own = augmentations + index * AUGMENTATION_SIZE
        gain = own[GAIN]
        mix = np.float32(own[GAIN + 1] / channels)
        offset = own[GAIN + 2]
        if gain != 1 or mix != 0 or offset != 0:
            for pixel in range(height * width):
                values = image + pixel * channels
                total = np.float32(0)
                for channel in range(channels):
                    total += values[channel]
                for channel in range(channels):
                    values[channel] = gain * values[channel] + (mix * total + offset)  # type: ignore[assignment]
        left = int(own[TOP + 1])
        right = min(width, int(own[TOP + 3]))
        for row in range(int(own[TOP]), min(height, int(own[TOP + 2]))):
            fill_run(image + (row * width + left) * channels, (right - left) * channels, 0.5)


@planner
def plan_take_row(plan: Plan, count: int) -> None:
    plan.phase()[0].call(take_row, *plan.buffers(3), count)


@planner
def plan_append(plan: Plan) -> None:
    plan.phase()[0].call(append, *plan.buffers(3))


@planner
def plan_gather(plan: Plan, dtype: str, stride: int, batch: int, size: int) -> None:
    samples, rows, out = plan.buffers(3)
    # Samples come from main memory, so a vector of them is worth many instructions.
    for part, start, count in plan.split(batch, 16 * batch * size / LANES):
        picked = rows + start, count, size, out + start * size
        part.call(gather, samples, samples, samples, stride, *picked, STORED_AS.index(dtype))


@planner
def plan_augment(plan: Plan, shape: Shape, with_colour: bool, nearest: bool) -> None:
    x, augmentations, out = plan.buffers(3)
    size = math.prod(shape[1:])
    pitch = whole_vectors(shape[2])
    numbers = plan.table("numbers", np.arange(pitch, dtype=np.float32))
    places = plan.scratch(4 * pitch)
    for part, start, count in plan.split(shape[0], 20 * math.prod(shape[:3])):
        own = augmentations + start * AUGMENTATION_SIZE
        images = out + start * size
        part.call(warp, x + start * size, own, images, count, *shape[1:3], numbers, places, pitch, nearest, shape[3])
        if with_colour:
            part.call(recolour, images, own, count, *shape[1:])
