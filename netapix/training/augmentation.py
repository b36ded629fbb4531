"""Draws how each training image is changed, as the rows that the `augment` kernel takes."""

import numpy as np

from netapix.backends.types import COLOUR, ERASED, SOURCE, UNCHANGED, Array, Shape
from netapix.config.settings import Settings
from netapix.training.randomness import Draw, generator

ERASED_SIDE = (0.15, 0.5)  # as a share of the image's


def draw_augmentations(settings: Settings, shape: Shape, epoch: int, count: int) -> Array:
    size = np.array(shape[:2])
    random = generator(settings.seed, Draw.PHOTO, epoch)
    least = [0, -settings.shift, -settings.shift]
    most = [settings.flip, settings.shift, settings.shift]
    moves = generator(settings.seed, Draw.MOVES, epoch).integers(least, most, (count, 3), np.int32, endpoint=True)

    def around_0(reach: float, *shape: int) -> Array:
        return random.uniform(-reach, reach, (count, *shape))

    # A pixel's place is taken about the centre, mirrored, shrunk to the crop, rotated, and moved to the crop's centre.
    upside_down = random.random(count) < 0.5 * settings.flip_vertical
    signs = 1 - 2 * np.stack([upside_down, moves[:, 0]], axis=1)
    crop = 1 - settings.zoom * (random.random((count, 1)) + around_0(0.2, 2)).clip(0, 1)
    angle = np.radians(around_0(settings.rotate))
    rotation = np.stack([np.cos(angle), -np.sin(angle), np.sin(angle), np.cos(angle)], axis=1).reshape(-1, 2, 2)
    matrix = rotation * (signs * crop)[:, None, :]
    centre = (size - 1) / 2
    offset = centre + around_0(0.5, 2) * (1 - crop) * size - (matrix @ (centre + moves[:, 1:])[..., None])[..., 0]

    rows = np.tile(np.array(UNCHANGED, np.float32), (count, 1))
    rows[:, SOURCE] = np.dstack([matrix, offset]).reshape(count, -1)
    brightness, contrast, saturation = 1 + around_0(settings.colour, 3).T
    gain = brightness * contrast
    rows[:, COLOUR] = np.stack([gain * saturation, gain * (1 - saturation), (1 - contrast) / 2], axis=1)
    sides = np.rint(random.uniform(*ERASED_SIDE, (count, 2)) * size)
    corner = np.rint(random.random((count, 2)) * (size - sides))
    erased = random.random(count) < settings.erase
    rows[erased, ERASED] = np.hstack([corner, corner + sides])[erased]
    return rows
