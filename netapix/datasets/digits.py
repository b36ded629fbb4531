"""Synthetic digits for the demo: pen strokes, bent and shaken at random."""

from pathlib import Path

import numpy as np

from netapix.backends.types import Array
from netapix.formats import pictures
from netapix.formats.atomic import AtomicDirectory
from netapix.streams import progress

SIDE = 28


def _arc(x: float, y: float, x_radius: float, y_radius: float, start: float, stop: float) -> list[tuple[float, float]]:
    """Points on an ellipse around (x, y), between two angles. Degrees run clockwise from three o'clock."""
    angles = np.radians(np.linspace(start, stop, 14))
    return list(zip(x + x_radius * np.cos(angles), y + y_radius * np.sin(angles), strict=True))


# Each digit's strokes, in a box from -1 to 1 whose y points down.
_STROKES: list[list[list[tuple[float, float]]]] = [
    [_arc(0, 0, 0.6, 1, 0, 360)],
    [[(-0.35, -0.6), (0.1, -1), (0.1, 1)]],
    [[*_arc(0, -0.5, 0.55, 0.5, 180, 390), (-0.6, 1), (0.65, 1)]],
    [_arc(0, -0.52, 0.5, 0.48, 200, 450), _arc(0, 0.48, 0.58, 0.52, 270, 520)],
    [[(0, -1), (-0.65, 0.35), (0.7, 0.35)], [(0.35, -0.4), (0.35, 1)]],
    [[(0.55, -1), (-0.4, -1), *_arc(0, 0.38, 0.6, 0.62, 225, 510)]],
    [[(0.35, -1), (-0.25, -0.4), *_arc(0, 0.45, 0.55, 0.55, 200, -160)]],
    [[(-0.6, -1), (0.6, -1), (-0.15, 1)]],
    [_arc(0, -0.54, 0.45, 0.46, 0, 360), _arc(0, 0.46, 0.55, 0.54, 0, 360)],
    [[*_arc(0, -0.48, 0.55, 0.52, 360, 0), (0.4, 0.5), (0, 1)]],
]


def draw_digit(digit: int, generator: np.random.Generator) -> Array:
    """A noisy grey image of the digit, under a random sine warp and a random affine transform."""
    matrix = np.eye(2) + generator.normal(0, [[0.15, 0.22], [0.14, 0.08]])
    frequencies = generator.normal(0, 2, (2, 2))
    phases = generator.uniform(0, 7, 2)
    shift = generator.normal(0, 0.12, 2)
    pen_width = generator.uniform(1.3, 3.4)
    brightness = generator.uniform(0.6, 1)

    lines = []
    for stroke in _STROKES[digit]:
        points = np.array(stroke)
        points = points + 0.16 * np.sin(points @ frequencies + phases)
        points = points @ matrix.T + shift
        lines.append(SIDE * (0.5 + 0.31 * points))
    pixels = pictures.draw_lines(lines, SIDE, pen_width) * brightness
    return pixels + generator.normal(0, 0.08, pixels.shape)


def draw_digits(folder: Path, count: int, seed: int) -> None:
    """Write `count` images, in a subfolder for each digit."""
    generator = np.random.default_rng(seed)
    with AtomicDirectory(folder) as directory, progress("Drawing digits", count) as advance:
        for index in range(count):
            number, digit = divmod(index, 10)
            picture = pictures.from_floats(draw_digit(digit, generator))
            directory.write(f"{digit}/{number}.png", picture.encode(".png"))
            advance(1)
