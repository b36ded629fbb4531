"""The learning rate schedule."""

import numpy as np

from netapix.backends.types import Array
from netapix.config.settings import Settings

# OneCycleLR's defaults: `pct_start`, and the first and last rates as shares of the peak.
ONE_CYCLE_WARMUP = 0.3
ONE_CYCLE_START = 1 / 25
ONE_CYCLE_END = 1 / 25e4


class Schedule:
    """The learning rate at each iteration, and the run's `total` number of iterations, if it has one."""

    def __init__(self, settings: Settings, batches_per_epoch: int) -> None:
        self._settings = settings
        limits = [settings.iterations, (settings.epochs or 0) * batches_per_epoch]  # None or 0 sets no limit
        self.total = min(filter(None, limits), default=None)
        is_adaptive = settings.alpha is not None or settings.beta is not None  # the factors of `adapt`
        self.kind = settings.schedule or ("adaptive" if is_adaptive else "constant")
        warmup_is_fraction = settings.warmup < 1
        self._warmup_steps = round(settings.warmup * (self.total or 0) if warmup_is_fraction else settings.warmup)

    def rates(self, base_rate: float, first: int, count: int) -> Array:
        """The rates of `count` iterations from `first` on.

        `cosine` and `onecycle` are PyTorch's CosineAnnealingLR and OneCycleLR, stepped at each iteration. Other
        kinds keep `base_rate`. All but `onecycle`, which has its own rise, start with any linear warm-up.
        """
        steps = np.arange(first, first + count)
        total = self.total or 1
        warmup_steps = self._warmup_steps
        if self.kind == "onecycle":
            peak_step = (warmup_steps or ONE_CYCLE_WARMUP * total) - 1
            last_step = total - 1
            rising = _cosine_anneal(ONE_CYCLE_START, 1, steps, length=peak_step)
            falling = _cosine_anneal(1, ONE_CYCLE_END, steps - peak_step, length=last_step - peak_step)
            return base_rate * np.where(steps <= peak_step, rising, falling)
        decay = np.ones(count)
        if self.kind == "cosine":
            decay = _cosine_anneal(1, 0, np.maximum(steps - warmup_steps, 0), total - warmup_steps)
        warmup = np.minimum(1, (steps + 1) / max(warmup_steps, 1))
        return base_rate * decay * warmup

    def adapt(self, base_rate: float, loss: float, previous_loss: float) -> float:
        """The next epoch's base rate, by the `adaptive` rule of the original C program.

        The rate is multiplied by `alpha` if the loss is above `gamma` times the previous epoch's, and else by `beta`.
        """
        if self.kind != "adaptive":
            return base_rate
        settings = self._settings
        if loss > settings.gamma * previous_loss:
            return base_rate * (0.5 if settings.alpha is None else settings.alpha)
        return base_rate * (1.0 if settings.beta is None else settings.beta)


def _cosine_anneal(start: float, stop: float, steps: Array, length: float) -> Array:
    """Half a cosine wave, from `start` at step 0 to `stop` at step `length`."""
    return stop + (start - stop) * (1 + np.cos(np.pi * steps / max(length, 1e-9))) / 2
