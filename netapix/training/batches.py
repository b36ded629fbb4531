"""Which samples go where. Every choice follows from the seed and the epoch, so resuming needs no generator's state."""

import enum

import numpy as np

from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.errors import DataError
from netapix.model.settings import Settings

FEWEST_TO_SPLIT = 20


class Draw(enum.IntEnum):
    """Keeps the random streams of one seed apart. Their numbers are part of what a seed means."""

    SPLIT = 1
    ORDER = 2
    MOVES = 3
    DROPOUT = 4


def generator(seed: int, draw: Draw, epoch: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(draw, epoch)))


class Split:
    """The training part and the held-out part, as sample numbers."""

    def __init__(self, samples: Samples, settings: Settings, hold_out: bool = True) -> None:
        count, share = len(samples), settings.validation
        share = 0.1 * (count >= FEWEST_TO_SPLIT) if share is None else share
        self.held = max(1, int(count * share + 1e-9)) if share and hold_out else 0
        self._rotates = settings.holdout == "rotate"
        self._order = generator(settings.seed, Draw.SPLIT).permutation(count).astype(np.int32)
        if self.held and samples.labels is not None:
            self._stratify(samples.labels[self._order])
        if self.held >= count:
            raise DataError(f"{samples.source}: one sample cannot be both trained on and held out; set validation=0")
        self.trained = count - self.held

    def _stratify(self, labels: Array) -> None:
        """Order the samples so that any stretch has the classes in proportion, and the first has them all."""
        sizes, grouped = np.bincount(labels), np.argsort(labels, kind="stable")
        ranks = np.empty(len(labels))
        ranks[grouped] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[grouped]]
        turns = np.where(ranks == 0, 0, (ranks + 0.5) / sizes[labels])
        turns[sizes[labels] == 1] = 2  # a class's only sample is needed for training
        self._order = self._order[np.argsort(turns, kind="stable")]
        self.held = max(self.held, int((sizes > 1).sum()))

    def parts(self, epoch: int) -> tuple[Array, Array]:
        order = np.roll(self._order, -self.held * epoch) if self._rotates else self._order
        return np.sort(order[self.held :]), np.sort(order[: self.held])


class Batches:
    """The batches of each epoch."""

    def __init__(self, split: Split, settings: Settings) -> None:
        self.split, self._settings = split, settings
        self.size = split.trained if settings.learning == "lbfgs" else min(settings.batch, split.trained)
        self.full, rest = divmod(split.trained, self.size)
        self.short = 0 if settings.learning == "gradient" else rest  # samples in a last short batch
        self.per_epoch = self.full + bool(self.short)
        self._epoch = -1

    def take(self, epoch: int, first: int, count: int) -> tuple[Array, Array]:
        """Up to `count` batches of one size: picks as [batch, sample, 4] for `gather`, and a dropout seed for each."""
        if epoch != self._epoch:
            self._draw(epoch)
        count = min(count, self.full - first) if first < self.full else 1
        return self._picks[first * self.size : (first + count) * self.size].reshape(count, -1, 4), self._seeds[
            first : first + count
        ]

    def _draw(self, epoch: int) -> None:
        settings, (order, _) = self._settings, self.split.parts(epoch)
        self._epoch, self._picks = epoch, np.zeros((len(order), 4), np.int32)
        self._picks[:, 0] = (
            generator(settings.seed, Draw.ORDER, epoch).permutation(order) if settings.shuffle else order
        )
        if settings.flip or settings.shift:
            least, most = [0, -settings.shift, -settings.shift], [settings.flip, settings.shift, settings.shift]
            self._picks[:, 1:] = generator(settings.seed, Draw.MOVES, epoch).integers(
                least, most, (len(order), 3), np.int32, endpoint=True
            )
        self._seeds = generator(settings.seed, Draw.DROPOUT, epoch).integers(2**31, size=self.per_epoch, dtype=np.int32)


def unmoved(numbers: Array) -> Array:
    """Picks that fetch these samples as they are."""
    picks = np.zeros((len(numbers), 4), np.int32)
    picks[:, 0] = numbers
    return picks
