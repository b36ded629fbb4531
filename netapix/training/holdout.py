"""`Holdout`: what a run validates on, chosen so that none of it has been learnt, as a copy or by the starting weights.

A *digest* is a hash of one sample's input. What the starting weights have *learnt* is their digests: none for a run
from scratch, and None if they are unknown.
"""

import functools
from pathlib import Path

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data import leakage
from netapix.data.copies import find_originals
from netapix.data.samples import Samples
from netapix.errors import DataError, pluralize
from netapix.features.image import ImageInput
from netapix.features.task import Task
from netapix.features.threshold import MIN_SUPPORT
from netapix.training import folder
from netapix.training.split import MIN_SAMPLES_TO_SPLIT, DataSplit

# The best epoch, the calibration and the threshold all go by the held-out samples. New ones alone can carry that if
# they are this share of the data, or so many; and the same share of each class, or `MIN_SUPPORT` of it.
MIN_NEW_SHARE = 0.2
ENOUGH_NEW = 1000
MAX_SKEW = 0.1  # the total variation distance between their classes' shares and those of all samples
_REMEDY = "for honest figures, train without starting weights, or give --validation that they never saw"


def read_learnt(weights: Path) -> Array | None:
    """The digests of all that these `weights` were trained on, or None unless their run's folder has them."""
    run_folder = weights.parent
    if not (folder.is_run_file(weights.name) and (run_folder / leakage.FILE).is_file()):
        return None
    inherited = leakage.read(run_folder, leakage.LEARNT_FILE)
    if inherited is None and folder.starting_weights(run_folder):  # that run had a start of unknown history
        return None
    if weights.name == folder.INITIAL:
        return leakage.NO_DIGESTS if inherited is None else inherited
    return leakage.read(run_folder)


def have_same_digests(first: Task, second: Task) -> bool:
    """True if both read a sample to the same values."""
    return _digest_settings(first) == _digest_settings(second)


def _digest_settings(task: Task) -> list[object]:
    image = task.inputs.get(ImageInput.kind)
    decoding = [image.resize, image.fast_decoding, image.shrink] if isinstance(image, ImageInput) else []
    return [task.input_sizes, task.columns, *decoding]


class Holdout:
    """A `split` of the samples, and their `groups`: a patient or a set of copies, and else a group for each sample."""

    def __init__(
        self, samples: Samples, settings: Settings, has_separate_validation: bool, learnt: Array | None, is_legacy: bool
    ) -> None:
        """`is_legacy` keeps the split of earlier releases, which knew nothing of copies or of starting weights."""
        self.learnt = learnt
        self._samples = samples
        self._settings = settings
        self._has_separate_validation = has_separate_validation
        self.split = DataSplit(samples, settings, hold_out=not has_separate_validation)
        self.groups = np.arange(len(samples)) if samples.groups is None else samples.groups
        if self.split.is_random and not is_legacy:
            self._split_honestly()

    @functools.cached_property
    def digests(self) -> Array:
        return leakage.digests(self._samples)

    def seen_digests(self) -> Array:
        """Those of all inputs that the run's weights will have seen, in it or before it."""
        return np.union1d(self.digests, leakage.NO_DIGESTS if self.learnt is None else self.learnt)

    @functools.cached_property
    def _is_learnt(self) -> Array | None:
        """A mask of the samples that the starting weights have seen, or None if that is unknown.

        If none matches, they may yet be the same ones, only rounded or saved in another way.
        """
        if self.learnt is None:
            return None
        if not len(self.learnt):
            return np.zeros(len(self._samples), bool)
        is_learnt = np.isin(leakage.by_sample(self._samples, self.digests), self.learnt)
        return is_learnt if is_learnt.any() else None

    def _held_out_rows(self) -> Array:
        return np.concatenate([self.split.indices(fold=fold).validation for fold in range(self.split.folds)])

    @property
    def may_be_learnt(self) -> bool:
        """True unless the held-out samples are known to be new to the weights."""
        if self._settings.holdout == "rotate":
            return True
        if self._has_separate_validation:
            return False
        return self._is_learnt is None or bool(self._is_learnt[self._held_out_rows()].any())

    def warn_if_learnt(self, weights: Path | None) -> None:
        """Warn if the starting weights have seen held-out samples, or if the history of `weights` is unknown."""
        rows = self._held_out_rows()
        if self._has_separate_validation or not len(rows):
            return
        if self._is_learnt is not None and self._is_learnt[rows].any():
            notices.warn(
                f"the starting weights have already seen {self._is_learnt[rows].sum():,} of the {len(rows):,} held-out "
                f"samples, so validation flatters the model, and misleads any threshold; {_REMEDY}"
            )
        elif self._is_learnt is None and weights:
            notices.warn(
                f"{weights}: if these weights were trained on any of this data, "
                f"validation flatters the model; {_REMEDY}"
            )

    def _split_honestly(self) -> None:
        """Keep copies together and, if enough samples are new, hold out only those."""
        samples = self._samples
        originals = find_originals(samples, self.digests) if samples.groups is None else None
        groups = self.groups if originals is None else originals
        copy_count = len(np.unique(self.groups)) - len(np.unique(groups))
        is_new = self._new_samples_to_hold_out(groups)
        if not copy_count and is_new is None:
            return
        try:
            self.split = DataSplit(samples, self._settings, not self._has_separate_validation, originals, is_new)
        except DataError:  # too few groups are left
            return
        self.groups = groups
        if copy_count:
            notices.note(
                f"{samples.source}: {copy_count:,} of {pluralize(len(samples), 'sample')} repeat another's input, "
                "so each is held out together with its copies."
            )
        if is_new is not None:
            notices.note(f"Only the {is_new.sum():,} samples that are new to the starting weights are validated on.")

    def _new_samples_to_hold_out(self, groups: Array) -> Array | None:
        """A mask of the samples whose groups the starting weights have not seen, if those can stand for all.

        They cannot if they lack a class: validating on one new class would favour a model that says nothing else.
        """
        if self._has_separate_validation or self._is_learnt is None or not self._is_learnt.any():
            return None
        is_new = ~np.isin(groups, groups[self._is_learnt])
        if is_new.sum() < max(MIN_SAMPLES_TO_SPLIT, min(ENOUGH_NEW, MIN_NEW_SHARE * len(is_new))):
            return None
        labels = self._samples.labels
        if labels is None:
            return is_new
        counts = np.bincount(labels)
        new_counts = np.bincount(labels, is_new)
        has_each_class = (new_counts >= np.minimum(MIN_SUPPORT, MIN_NEW_SHARE * counts).astype(int)).all()
        skew = abs(new_counts / new_counts.sum() - counts / counts.sum()).sum() / 2
        return is_new if has_each_class and skew <= MAX_SKEW else None
