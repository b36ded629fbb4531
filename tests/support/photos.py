"""Small image files."""

from pathlib import Path

import numpy as np
from PIL import Image

COLOURS = {"blue": (30, 40, 220), "green": (30, 200, 40), "red": (220, 40, 30)}
CONFIG = (
    "[config]\nwidth=6\nheight=4\nchannels=3\nlearning=adam\neta=0.02\nepochs=20\n[connected]\nactivation=softmax\n"
)


def save(path, pixels, **options):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    image = pixels if isinstance(pixels, Image.Image) else Image.fromarray(np.asarray(pixels, np.uint8))
    image.save(path, **options)
    return Path(path)


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(256, size=shape, dtype=np.uint8)


def photos(folder="photos", colours=COLOURS, count=8):
    """Write a folder for each of the `colours`, with noisy images of random sizes."""
    generator = np.random.default_rng(0)
    for name, colour in colours.items():
        for index in range(count):
            height, width = generator.integers(3, 40, 2)
            save(f"{folder}/{name}/{index}.png", colour + generator.integers(-30, 30, (height, width, 3)))
    return folder


def floats(path):
    return np.fromfile(path, "<f4")
