"""Chooses what a run holds out, so that no validation sample has been learnt: as a copy, or by the starting weights.

A *digest* is a hash of one sample's input.
"""

from pathlib import Path
from typing import NamedTuple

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
from netapix.training.split import MIN_SAMPLES_TO_SPLIT, DataSplit

MIN_NEW_PER_CLASS = 2  # one to hold out, and one to train on
MIN_INPUTS = 20  # an input that makes up more than one part in so many is common, and no accident of copying


class Holdout(NamedTuple):
    split: DataSplit
    groups: Array  # each sample's group, such as a patient or a set of copies; a lone sample has one of its own


def read_learnt(weights: Path, start_task: Task, task: Task) -> Array | None:
    """The digests of what the starting `weights` were trained on. None if unknown, or if `task` reads differently."""
    return leakage.read(weights.parent) if _reading(start_task) == _reading(task) else None


def _reading(task: Task) -> list[object]:
    """What a digest depends on, besides the data."""
    image = task.inputs.get(ImageInput.kind)
    decoding = [image.resize, image.fast_decoding, image.shrink] if isinstance(image, ImageInput) else []
    return [task.input_sizes, task.columns, *decoding]


def read_learnt_of_backbone(weights: Path, digests: Array) -> Array | None:
    """As `read_learnt`, for a `[pretrained]` file. It may have read its inputs differently, so only a match counts."""
    learnt = leakage.read(weights.parent)
    return learnt if learnt is not None and np.isin(digests, learnt).any() else None


def honest_holdout(
    samples: Samples, settings: Settings, hold_out: bool, digests: Array, learnt: Array
) -> Holdout | None:
    """A split that keeps copies together and, if enough samples are new, holds out none of the `learnt` digests.

    None if the plain split will do, or if no other can be made.
    """
    digests = leakage.by_sample(samples, digests)
    groups = samples.groups
    originals = None
    if groups is None:
        groups = originals = find_originals(samples, digests, max_copies=max(2, len(samples) // MIN_INPUTS))
    is_new = ~np.isin(groups, groups[np.isin(digests, learnt)])
    candidates = is_new if _can_validate_on(is_new, samples, settings) else None
    copy_count = 0 if originals is None else len(samples) - len(np.unique(originals))
    if not copy_count and candidates is None:
        return None
    try:
        split = DataSplit(samples, settings, hold_out, originals, candidates)
    except DataError:  # too few groups are left
        return None
    if copy_count:
        notices.note(
            f"{samples.source}: {copy_count:,} of {pluralize(len(samples), 'sample')} repeat another's input, "
            "so each is held out together with its copies."
        )
    if candidates is not None:
        notices.note(f"Only the {is_new.sum():,} samples that are new to the starting weights are validated on.")
    return Holdout(split, groups)


def plain_holdout(samples: Samples, settings: Settings, hold_out: bool) -> Holdout:
    """The split that knows nothing of copies or of starting weights."""
    groups = np.arange(len(samples)) if samples.groups is None else samples.groups
    return Holdout(DataSplit(samples, settings, hold_out), groups)


def _can_validate_on(is_new: Array, samples: Samples, settings: Settings) -> bool:
    """True if only some samples are new, and those can stand for all.

    They cannot if they lack a class: validating on one new class would favour a model that says nothing else.
    """
    if is_new.all() or is_new.sum() < max(MIN_SAMPLES_TO_SPLIT, settings.folds):
        return False
    if samples.labels is None:
        return True
    class_sizes = np.bincount(samples.labels)
    new_sizes = np.bincount(samples.labels[is_new], minlength=len(class_sizes))
    is_too_small_to_matter = class_sizes * is_new.mean() < MIN_NEW_PER_CLASS
    return bool(((new_sizes >= MIN_NEW_PER_CLASS) | is_too_small_to_matter).all())
