"""The learning rate at each iteration."""

import numpy as np

from netapix.backends.types import Array
from netapix.config.settings import Settings


class Schedule:
    def __init__(self, settings: Settings, per_epoch: int) -> None:
        self._settings = settings
        limits = [limit for limit in (settings.iterations, (settings.epochs or 0) * per_epoch) if limit]
        self.total = min(limits, default=None)
        self.kind = settings.schedule or (
            "constant" if settings.alpha is None and settings.beta is None else "adaptive"
        )
        self._warmup = round(settings.warmup * (self.total or 0) if settings.warmup < 1 else settings.warmup)

    def rates(self, base: float, first: int, count: int) -> Array:
        """`cosine` and `onecycle` are PyTorch's CosineAnnealingLR and OneCycleLR, stepped each iteration."""
        steps = np.arange(first, first + count)
        total = self.total or 1
        warmup = self._warmup
        if self.kind == "onecycle":
            peak = (warmup or 0.3 * total) - 1
            rising = _ease(1 / 25, 1, steps, peak)
            falling = _ease(1, 1 / 25e4, steps - peak, total - 1 - peak)
            return base * np.where(steps <= peak, rising, falling)
        shape = _ease(1, 0, np.maximum(steps - warmup, 0), total - warmup) if self.kind == "cosine" else np.ones(count)
        return base * shape * np.minimum(1, (steps + 1) / max(warmup, 1))

    def adapted(self, base: float, error: float, previous: float) -> float:
        """The classic rule, applied after each epoch."""
        alpha = self._settings.alpha
        beta = self._settings.beta
        if self.kind != "adaptive":
            return base
        if error > self._settings.gamma * previous:
            return base * (0.5 if alpha is None else alpha)
        return base * (1.0 if beta is None else beta)


def _ease(start: float, stop: float, steps: Array, length: float) -> Array:
    return stop + (start - stop) * (1 + np.cos(np.pi * steps / max(length, 1e-9))) / 2
