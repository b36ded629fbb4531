"""The batches of each epoch."""

from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array, Shape
from netapix.config.settings import Settings
from netapix.data.crops import Crops
from netapix.data.samples import Samples
from netapix.training.augmentation import draw_augmentations
from netapix.training.randomness import Draw, generator
from netapix.training.split import Split


class Batch(NamedTuple):
    """What there is to say about each sample of a batch."""

    rows: Array  # its number
    cached_rows: Array | None = None  # which view of it to take from the cache
    weights: Array | None = None  # on its loss
    augmentations: Array | None = None
    mixes: Array | None = None  # how much of the sample at the other end of the batch is blended in
    moves: Array | None = None  # of a crop on its image, as shares of its sides


class Batches:
    def __init__(self, split: Split, settings: Settings, shape: Shape, weights: Array | None, samples: Samples) -> None:
        """`shape` is that of an input image, and `weights` has one for each of the samples."""
        self.split = split
        self._settings = settings
        self._shape = shape
        self._weights = weights
        self._count = len(samples)
        self._are_crops = isinstance(samples.first_input, Crops)
        self.size = split.trained if settings.learning == "lbfgs" else min(settings.batch, split.trained)
        self.full, rest = divmod(split.trained, self.size)
        self.short = 0 if settings.learning == "gradient" else rest  # samples in a last short batch
        self.per_epoch = self.full + bool(self.short)
        self._epoch = -1

    def take(self, epoch: int, first: int, count: int) -> tuple[Batch, Array]:
        """Up to `count` batches of one size, with the axes [update, fold, sample], and a dropout seed for each."""
        if epoch != self._epoch:
            self._draw(epoch)
        count = min(count, self.full - first) if first < self.full else 1

        def cut(values: Array) -> Array:
            part = values[:, first * self.size : (first + count) * self.size]
            return part.reshape(len(part), count, -1, *part.shape[2:]).swapaxes(0, 1)

        parts = {name: cut(values) for name, values in self._drawn._asdict().items() if values is not None}
        return Batch(**parts), self._seeds[first : first + count]

    def _draw(self, epoch: int) -> None:
        settings = self._settings
        split = self.split
        order = generator(self._settings.seed, Draw.ORDER, epoch)
        parts = [split.parts(epoch, fold)[0] for fold in range(split.folds)]
        rows = np.stack([(order.permutation(part) if settings.shuffle else part)[: split.trained] for part in parts])
        drawn = Batch(rows, weights=None if self._weights is None else self._weights[rows])
        if settings.views:
            views = generator(settings.seed, Draw.VIEWS, epoch).integers(
                settings.views, size=rows.shape, dtype=np.int32
            )
            drawn = drawn._replace(cached_rows=rows + views * self._count)
        elif settings.augmentations:
            changes = draw_augmentations(settings, self._shape, epoch, rows.size)
            drawn = drawn._replace(augmentations=changes.reshape(*rows.shape, -1))
        if self._are_crops:
            moves = generator(settings.seed, Draw.CROPS, epoch).uniform(-0.5, 0.5, (*rows.shape, 2))
            drawn = drawn._replace(moves=moves.astype(np.float32))
        if settings.mixup:
            shares = generator(settings.seed, Draw.MIXUP, epoch).beta(settings.mixup, settings.mixup, rows.shape)
            drawn = drawn._replace(mixes=np.minimum(shares, 1 - shares).astype(np.float32))
        self._epoch = epoch
        self._drawn = drawn
        self._seeds = generator(settings.seed, Draw.DROPOUT, epoch).integers(2**31, size=self.per_epoch, dtype=np.int32)
