"""Splits the samples into a training and a validation part, or into folds."""

from typing import NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data.samples import Samples
from netapix.errors import DataError
from netapix.training.randomness import RandomStream, generator

DEFAULT_VALIDATION_SHARE = 0.1
MIN_SAMPLES_TO_SPLIT = 20  # with fewer samples, none is held out by default


class SplitIndices(NamedTuple):
    train: Array
    validation: Array


class DataSplit:
    """A split that is by group or by time if the samples have those, stratified if they have classes, and else random.

    It puts the samples in one order. The validation part is the start of that order, and folds are consecutive slices.
    With folds, `validation_size` is the size of the largest.
    """

    def __init__(
        self, samples: Samples, settings: Settings, hold_out: bool = True,
        originals: Array | None = None, candidates: Array | None = None,
    ) -> None:  # fmt: skip
        """`originals` has the sample that each is a copy of. Only the mask `candidates` may be held out."""
        self.folds = settings.folds
        self.validation_size = _validation_size(len(samples), settings.validation) if hold_out else 0
        self._rotates = settings.holdout == "rotate"
        self._order = generator(settings.seed, RandomStream.SPLIT).permutation(len(samples)).astype(np.int32)
        self._is_by_time = samples.times is not None
        self._never_held_out = self._order[:0]
        if candidates is not None:
            self._never_held_out = self._order[~candidates[self._order]]
            self._order = self._order[candidates[self._order]]
            self.validation_size = min(self.validation_size, len(self._order) // 2)
        count = len(self._order)

        keys = self._sort_keys(samples, settings)
        if keys is None:
            keys = self._order_at_random(samples, originals)
        if keys is not None:
            self._order = self._order[np.argsort(keys[self._order], kind="stable")]

        if self.folds > count:
            raise DataError(f"{samples.source}: {count} samples are too few for folds={self.folds}")
        cuts = self._cuts(keys, samples, settings)
        self._fold_rows = np.split(self._order, cuts) if self.folds > 1 else []
        self.validation_size = max(map(len, self._fold_rows)) if self._fold_rows else int(cuts[0])
        if self.validation_size >= count:
            raise DataError(f"{samples.source}: one sample cannot be both trained on and held out; set validation=0")

        # With `holdout=latest`, the job hides single targets, so that no sample is lost.
        if samples.target_lead and samples.times is not None and self.validation_size and settings.holdout != "latest":
            self._purge(samples.times, samples.target_lead)
        self._order = np.concatenate([self._order, self._never_held_out])
        self.train_size = len(self._order) - self.validation_size

    @property
    def is_random(self) -> bool:
        """True if it holds samples out for good, and others would do as well."""
        return self.validation_size > 0 and not (self._is_by_time or self._rotates)

    def indices(self, epoch: int = 0, fold: int = 0) -> SplitIndices:
        """The indices of both parts, sorted. They depend on the `epoch` only with `holdout=rotate`."""
        if self._fold_rows:
            trained_on = [*self._fold_rows[:fold], *self._fold_rows[fold + 1 :], self._never_held_out]
            return SplitIndices(np.sort(np.concatenate(trained_on)), np.sort(self._fold_rows[fold]))
        order = np.roll(self._order, -self.validation_size * epoch) if self._rotates else self._order
        return SplitIndices(np.sort(order[self.validation_size :]), np.sort(order[: self.validation_size]))

    def fitting_rows(self) -> Array:
        """The samples that preprocessing may be fitted on: the training part or, with folds, all."""
        return np.sort(self._order) if self._fold_rows else self.indices().train

    def _sort_keys(self, samples: Samples, settings: Settings) -> Array | None:
        """A sort key for each sample, which puts groups in a random order, or else the latest times first.

        Samples with equal keys must stay in one part. None if the samples have neither groups nor times.
        """
        if samples.groups is not None:
            all_rows = np.concatenate([self._order, self._never_held_out])
            _, first_positions = np.unique(samples.groups[all_rows], return_index=True)
            _, group_indices = np.unique(samples.groups, return_inverse=True)
            return first_positions[group_indices]
        if samples.backtest and settings.holdout == "latest":
            return samples.backtest.steps_from_end()
        if samples.times is not None:
            return -samples.times
        if settings.split_group or settings.split_time:
            raise DataError(f"{samples.source}: split_group and split_time name a column, so they need a table")
        return None

    def _order_at_random(self, samples: Samples, originals: Array | None) -> Array | None:
        """Stratify the order if there are classes. With `originals`, return sort keys that put copies beside them."""
        rows = self._order
        if originals is not None:
            self._order = rows[originals[rows] == rows]
        if (self.validation_size or self.folds > 1) and samples.labels is not None:
            self._stratify(samples.labels[self._order])
        if originals is None:
            return None
        positions = np.zeros(len(samples), np.intp)
        positions[self._order] = np.arange(len(self._order))
        self._order = rows
        return positions[originals]

    def _cuts(self, keys: Array | None, samples: Samples, settings: Settings) -> Array:
        """The positions in the order between the folds or, without folds, the one at which the validation part ends."""
        if self.folds > 1:
            cuts = np.arange(1, self.folds) * len(self._order) // self.folds
        else:
            cuts = np.array([self.validation_size])
        holds_out_nothing = cuts[0] == 0
        if keys is None or holds_out_nothing:
            return cuts
        snapped_cuts = _snap_to_key_changes(cuts, keys[self._order])
        if len(snapped_cuts) < len(cuts):
            name = settings.split_group or settings.split_time or "the data"
            remedy = f" into {self.folds} folds; lower folds" if self.folds > 2 else ""
            raise DataError(f"{samples.source}: '{name}' has too few different values to split by{remedy}")
        return snapped_cuts

    def _stratify(self, labels: Array) -> None:
        """Reorder the samples so that any slice has the classes in proportion.

        The order starts with one sample of each class that has several, and the validation part grows to hold those.
        """
        class_sizes = np.bincount(labels)
        class_starts = np.cumsum(class_sizes) - class_sizes
        by_class = np.argsort(labels, kind="stable")
        rank_in_class = np.empty(len(labels))
        rank_in_class[by_class] = np.arange(len(labels)) - class_starts[labels[by_class]]

        # Sorting by each sample's relative position in its class interleaves the classes.
        quantiles = np.where(rank_in_class == 0, 0, (rank_in_class + 0.5) / class_sizes[labels])
        quantiles[class_sizes[labels] == 1] = 2  # last, since a class's only sample is needed for training
        self._order = self._order[np.argsort(quantiles, kind="stable")]
        self.validation_size = max(self.validation_size, int((class_sizes > 1).sum()))

    def _purge(self, times: Array, lead: float) -> None:
        """Drop the training samples whose targets reach into the validation period, unless none would be left.

        `lead` is how far past its own time a forecast's targets reach.
        """
        is_validation = np.arange(len(self._order)) < self.validation_size
        validation_start = times[self._order[: self.validation_size]].min()
        is_clear = is_validation | (times[self._order] + lead < validation_start)
        if is_clear.sum() > self.validation_size:
            self._order = self._order[is_clear]


def _validation_size(count: int, share: float | None) -> int:
    if share is None:
        share = DEFAULT_VALIDATION_SHARE if count >= MIN_SAMPLES_TO_SPLIT else 0
    if not share:
        return 0
    return max(1, int(count * share + 1e-9))  # 100 * 0.29 is just below 29


def _snap_to_key_changes(cuts: Array, sorted_keys: Array) -> Array:
    """Move each cut to the nearest position where the key changes. Cuts that coincide are merged."""
    changes = np.flatnonzero(sorted_keys[1:] != sorted_keys[:-1]) + 1
    if not len(changes):
        return changes
    return np.unique([changes[abs(changes - cut).argmin()] for cut in cuts])
