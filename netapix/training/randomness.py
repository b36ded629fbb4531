"""Every random choice follows from the seed and the epoch, so resuming needs no generator's state."""

import enum

import numpy as np


class Draw(enum.IntEnum):
    """Keeps the random streams of one seed apart. Their numbers are part of what a seed means."""

    SPLIT = 1
    ORDER = 2
    MOVES = 3
    DROPOUT = 4
    PHOTO = 5
    MIXUP = 6
    VIEWS = 7
    CROPS = 8


def generator(seed: int, draw: Draw, epoch: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(draw, epoch)))
