"""Roughly how long a config will train on this machine."""

import time

import numpy as np

from netapix.config.parsing import Config
from netapix.errors import counted
from netapix.machine import usable_cores
from netapix.model.building import build
from netapix.pretrained.sources import open_backbone
from netapix.recipes.recipe import Recipe

SHARE_OF_BLAS = 0.7  # what a whole network reaches of a bare product's speed
START_SECONDS = 3


def operations_per_second() -> float:
    """NumPy's, since our own kernels may not be compiled yet. Small products, on one core, time steadily."""
    squares = np.ones((16, 64, 64), np.float32)
    best = float("inf")
    for _ in range(20):
        started = time.perf_counter()
        squares @ squares
        best = min(best, time.perf_counter() - started)
    return usable_cores() * 2 * 16 * 64**3 / best


def duration(config: Config, recipe: Recipe) -> str:
    settings = config.settings
    graph = build(config, recipe.task, open_backbone).graph
    once = 0
    each_epoch = 0
    for vertex, operations in graph.training_operations().items():
        if operations == graph.operations(vertex) and not settings.augmentations:  # a frozen start
            once += operations
        else:
            each_epoch += operations * max(1, settings.folds - 1)
    epochs = settings.epochs or (settings.iterations or 1) * settings.batch / recipe.samples
    seconds = START_SECONDS + recipe.samples * (once + each_epoch * epochs) / (SHARE_OF_BLAS * operations_per_second())
    if seconds < 50:
        return "under a minute"
    return f"about {counted(round(seconds / 60), 'minute')}" if seconds < 5400 else f"about {seconds / 3600:.0f} hours"
