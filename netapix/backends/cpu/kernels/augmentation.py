"""Image augmentation: an affine warp, then colour jitter and erasing. `backends.types` lays out the parameters.

`plan_augment` lists each thread's kernel calls, which are its job.
"""

from __future__ import annotations

import numpy as np

from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.compiler.simd import ROUNDING_BIAS, Constant, Floats, inline, load, store, where
from netapix.backends.cpu.compiler.target import LANES
from netapix.backends.cpu.kernels.blocks import copy_row, fill_row
from netapix.backends.cpu.runtime.plan import Plan, planner
from netapix.backends.cpu.runtime.sizes import round_up_to_lanes
from netapix.backends.types import AUGMENTATION_SIZE, COLOUR, ERASED, ERASED_GREY, SOURCE, Shape

# The columns of an image's parameters. Its pixel at (row, column) is sampled at (y, x).
Y_PER_ROW, Y_PER_COLUMN, Y_SHIFT, X_PER_ROW, X_PER_COLUMN, X_SHIFT = range(SOURCE.start, SOURCE.stop)
GAIN, MIX, OFFSET = range(COLOUR.start, COLOUR.stop)
ERASED_TOP, ERASED_LEFT, ERASED_BOTTOM, ERASED_RIGHT = range(ERASED.start, ERASED.stop)

PIXEL_COST = 20  # the estimated instructions for one pixel, which decide how many threads are used


@inline
def split_coordinates(
    start: float, step: float, columns: Floats, count: int, length: int, out: Floats, stride: int, nearest: int
) -> None:
    """Split the coordinates start + step·column, on an axis of this `length`, into two rows of `out`.

    The first row gets their floors, or -1 outside the image, and the second their fractions. With `nearest`, they are
    rounded first, so that every fraction is 0.
    """
    for i in range(0, count, LANES):
        coordinate = start + step * load(columns + i)
        clamped = where(coordinate < 0, 0, where(coordinate > length - 1, length - 1, coordinate))
        rounded = (clamped + ROUNDING_BIAS) - ROUNDING_BIAS  # the sum is too large for a float32 to keep a fraction
        if nearest:
            clamped = rounded
        floor = where(rounded > clamped, rounded - 1, rounded)
        store(out + i, where(coordinate < -0.5, -1, where(coordinate > length - 0.5, -1, floor)))
        store(out + stride + i, clamped - floor)


@inline
def shift_row(source: Floats, target: Floats, width: int, channels: int, origin: int, step: int) -> None:
    """target[column] = source[origin + step·column], where that lies in the row. `step` is 1 or -1."""
    start = -origin if step > 0 else origin - width + 1
    for column in range(max(0, start), min(width, start + width)):
        copy_row(source + (origin + step * column) * channels, target + column * channels, channels)


@inline
def interpolate_row(image: Floats, target: Floats, width: int, channels: int, coordinates: Floats, stride: int) -> None:
    """Sample one row bilinearly. `coordinates` has four rows: y's floors and fractions, and then x's."""
    row_size = width * channels
    for column in range(width):
        top = int(coordinates[column])
        y_fraction = coordinates[stride + column]
        left = int(coordinates[2 * stride + column])
        x_fraction = coordinates[3 * stride + column]
        pixel = target + column * channels
        above = image + top * row_size + left * channels
        # A neighbour with no weight may lie past the image's edge, so it is not read.
        below = above + (row_size if y_fraction > 0 else 0)
        right = channels if x_fraction > 0 else 0
        for channel in range(channels):
            if top < 0 or left < 0:
                pixel[channel] = 0
            else:
                upper = above[channel] + x_fraction * (above[channel + right] - above[channel])
                lower = below[channel] + x_fraction * (below[channel + right] - below[channel])
                pixel[channel] = upper + y_fraction * (lower - upper)


@Kernel
def warp(
    x: Floats, augmentations: Floats, out: Floats, count: int, height: int, width: int, columns: Floats,
    coordinates: Floats, stride: int, nearest: int, channels: Constant,
) -> None:  # fmt: skip
    """Warp `count` images. `columns` holds 0, 1, 2, ..., and `coordinates` is scratch of four rows, `stride` apart."""
    row_size = width * channels
    for index in range(count):
        image = x + index * height * row_size
        parameters = augmentations + index * AUGMENTATION_SIZE
        y_per_row = parameters[Y_PER_ROW]
        y_per_column = parameters[Y_PER_COLUMN]
        y_shift = parameters[Y_SHIFT]
        x_per_row = parameters[X_PER_ROW]
        x_per_column = parameters[X_PER_COLUMN]
        x_shift = parameters[X_SHIFT]
        is_identity_or_flip = y_per_row == 1 and y_per_column == 0 and x_per_row == 0 and abs(x_per_column) == 1
        moves_whole_pixels = is_identity_or_flip and y_shift == int(y_shift) and x_shift == int(x_shift)

        for row in range(height):
            target = out + (index * height + row) * row_size
            if moves_whole_pixels:  # nothing to interpolate
                fill_row(target, row_size, 0)
                if 0 <= row + y_shift < height:
                    source = image + (row + int(y_shift)) * row_size
                    shift_row(source, target, width, channels, int(x_shift), int(x_per_column))
                continue
            y_start = y_per_row * row + y_shift
            split_coordinates(y_start, y_per_column, columns, width, height, coordinates, stride, nearest)
            x_start = x_per_row * row + x_shift
            split_coordinates(x_start, x_per_column, columns, width, width, coordinates + 2 * stride, stride, nearest)
            interpolate_row(image, target, width, channels, coordinates, stride)


@Kernel
def recolour(images: Floats, augmentations: Floats, count: int, height: int, width: int, channels: Constant) -> None:
    """Colour jitter and erasing, in place. A value becomes gain·value + mix·(its pixel's mean) + offset."""
    for index in range(count):
        image = images + index * height * width * channels
        parameters = augmentations + index * AUGMENTATION_SIZE
        gain = parameters[GAIN]
        mix = np.float32(parameters[MIX] / channels)
        offset = parameters[OFFSET]
        if gain != 1 or mix != 0 or offset != 0:
            for pixel in range(height * width):
                values = image + pixel * channels
                total = np.float32(0)
                for channel in range(channels):
                    total += values[channel]
                for channel in range(channels):
                    values[channel] = gain * values[channel] + (mix * total + offset)  # type: ignore[assignment]

        left = int(parameters[ERASED_LEFT])
        right = min(width, int(parameters[ERASED_RIGHT]))
        for row in range(int(parameters[ERASED_TOP]), min(height, int(parameters[ERASED_BOTTOM]))):
            fill_row(image + (row * width + left) * channels, (right - left) * channels, ERASED_GREY)


@planner
def plan_augment(plan: Plan, shape: Shape, with_colour: bool, nearest: bool) -> None:
    """Warp each image and, if `with_colour`, jitter and erase it. The threads divide the batch."""
    x, augmentations, out = plan.buffers(3)
    batch, height, width, channels = shape
    image_size = height * width * channels
    stride = round_up_to_lanes(width)
    columns = plan.table("columns", np.arange(stride, dtype=np.float32))
    coordinates = plan.scratch(4 * stride)
    for job, start, count in plan.parallel_phase(batch, work=PIXEL_COST * batch * height * width):
        parameters = augmentations + start * AUGMENTATION_SIZE
        source = x + start * image_size
        target = out + start * image_size
        job.call(
            warp, source, parameters, target, count, height, width, columns, coordinates, stride, nearest, channels
        )
        if with_colour:
            job.call(recolour, target, parameters, count, height, width, channels)
