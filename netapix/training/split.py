"""Which samples are trained on, and which are held out."""

import numpy as np

from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data.samples import Samples
from netapix.errors import DataError
from netapix.training.randomness import Draw, generator

FEWEST_TO_SPLIT = 20


class Split:
    """The two parts as sample numbers: for each epoch if they rotate, and for each copy of the network with folds."""

    def __init__(self, samples: Samples, settings: Settings, hold_out: bool = True) -> None:
        count = len(samples)
        share = settings.validation
        self.folds = settings.folds
        if share is None:
            share = 0.1 if count >= FEWEST_TO_SPLIT else 0
        self.held = max(1, int(count * share + 1e-9)) if share and hold_out else 0
        self._rotates = settings.holdout == "rotate"
        self._order = generator(settings.seed, Draw.SPLIT).permutation(count).astype(np.int32)
        keys = samples.times if samples.groups is None else samples.groups
        if keys is None and (settings.split_group or settings.split_time):
            raise DataError(f"{samples.source}: split_group and split_time name a column, so they need a table")
        if keys is not None:
            # The latest come first; or else groups do, in the order in which the shuffle meets them.
            met = np.unique(keys[self._order], return_index=True)[1] if samples.groups is not None else None
            keys = -keys if met is None else met[np.unique(keys, return_inverse=True)[1]]
            self._order = self._order[np.argsort(keys[self._order], kind="stable")]
        elif (self.held or self.folds > 1) and samples.labels is not None:
            self._stratify(samples.labels[self._order])
        if self.folds > count:
            raise DataError(f"{samples.source}: {count} samples are too few for folds={self.folds}")
        cuts = np.arange(1, self.folds) * count // self.folds if self.folds > 1 else np.array([self.held])
        if keys is not None and cuts[0]:  # each moves to the nearest place where the key changes
            changes = np.flatnonzero(keys[self._order][1:] != keys[self._order][:-1]) + 1
            cuts = np.unique([changes[abs(changes - cut).argmin()] for cut in cuts if len(changes)])
            if len(cuts) < max(1, self.folds - 1):
                raise DataError(
                    f"{samples.source}: '{settings.split_group or settings.split_time or 'the data'}' has too few "
                    "different "
                    "values to split by"
                )
            self.held = int(cuts[0])
        self._folds = np.split(self._order, cuts) if self.folds > 1 else []
        self.held = max(map(len, self._folds), default=self.held)
        if self.held >= count:
            raise DataError(f"{samples.source}: one sample cannot be both trained on and held out; set validation=0")
        if samples.lead and samples.times is not None and self.held:  # no trained target may lie in the held stretch
            ends = samples.times[self._order] + samples.lead
            clear = (np.arange(count) < self.held) | (ends < samples.times[self._order[: self.held]].min())
            self._order = self._order[clear] if clear.sum() > self.held else self._order
        self.trained = len(self._order) - self.held

    def _stratify(self, labels: Array) -> None:
        """Order the samples so that any stretch has the classes in proportion, and the first has them all."""
        sizes = np.bincount(labels)
        grouped = np.argsort(labels, kind="stable")
        ranks = np.empty(len(labels))
        ranks[grouped] = np.arange(len(labels)) - (np.cumsum(sizes) - sizes)[labels[grouped]]
        turns = np.where(ranks == 0, 0, (ranks + 0.5) / sizes[labels])
        turns[sizes[labels] == 1] = 2  # a class's only sample is needed for training
        self._order = self._order[np.argsort(turns, kind="stable")]
        self.held = max(self.held, int((sizes > 1).sum()))

    def parts(self, epoch: int = 0, fold: int = 0) -> tuple[Array, Array]:
        if self._folds:
            return np.sort(np.concatenate(self._folds[:fold] + self._folds[fold + 1 :])), np.sort(self._folds[fold])
        order = np.roll(self._order, -self.held * epoch) if self._rotates else self._order
        return np.sort(order[self.held :]), np.sort(order[: self.held])

    def learnt_from(self) -> Array:
        """The samples that figures such as a column's mean may be measured on."""
        return np.sort(self._order) if self._folds else self.parts()[0]
