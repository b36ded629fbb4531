"""Notices rare classes and labels, which a model seldom says unless it is given a threshold."""

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.errors import format_list
from netapix.features.class_metrics import MAX_RARE_SHARE
from netapix.features.classes import Classes, default_positive
from netapix.features.labels import Labels
from netapix.features.metrics import format_share
from netapix.features.target import Target
from netapix.formats import npx

MAX_RARE_RATIO = 0.1  # of a rare class's samples to the commonest one's, or of a rare label's to all
MAX_NAMED = 5


def advise_on_rare_classes(target: Target, targets: Array, settings: Settings) -> list[str]:
    """Say what to do about any rare class, and return the config's lines for it. `targets` are [sample, value].

    No threshold is chosen, since only the user knows what a miss costs. Raises ConfigError if theirs does not apply.
    """
    if settings.threshold:
        target.with_threshold(settings.threshold)
    if isinstance(target, Labels):
        return _advise_on_labels(target, targets.mean(axis=0), settings)
    if not isinstance(target, Classes):
        return []
    counts = np.bincount(targets[:, 0], minlength=len(target.names))
    if len(counts) == 2:
        return _advise_on_two_classes(target, counts, settings)
    rare = np.flatnonzero(counts <= MAX_RARE_RATIO * counts.max())
    if len(rare):
        names = format_list([f"'{target.names[index]}' ({counts[index]:,})" for index in rare], MAX_NAMED)
        notices.note(
            f"Rare classes: {names}. The model will seldom say these, so go by their recall, and not by the accuracy. "
            "More samples of them help most; balance=1 with calibrate=0 has them said more often."
        )
    return []


def _advise_on_two_classes(target: Classes, counts: Array, settings: Settings) -> list[str]:
    positive = target.with_positive(settings.positive or default_positive(target.names, counts)).positive
    assert positive
    share = counts.min() / counts.sum()
    lines = []
    if positive != target.names[1]:
        lines.append(f"positive={npx.quote(positive)}  # the class that a threshold is for")
    if share > MAX_RARE_SHARE or settings.threshold:
        return lines
    rare = target.names[counts.argmin()]
    positive_key = "" if rare == positive else f"positive={rare} and "
    notices.note(
        f"'{rare}' is rare: {counts.min():,} of {counts.sum():,} ({format_share(share)}). The model will say it only "
        f"where it is likelier than not, and so may miss most. To find more, set {positive_key}threshold=recall:0.8 "
        "in the config, or threshold=f1 for a balance of misses and false alarms."
    )
    return [*lines, "# threshold=recall:0.8  # would find 80% of the positive class; or f1, precision:0.9, or 0.2"]


def _advise_on_labels(target: Labels, shares: Array, settings: Settings) -> list[str]:
    rare = np.flatnonzero(shares <= MAX_RARE_RATIO)
    if settings.threshold or not len(rare):
        return []
    names = format_list([f"'{target.labels[index]}' ({format_share(shares[index])})" for index in rare], MAX_NAMED)
    notices.note(f"Rare labels: {names}. The model may miss most of them; threshold=f1 in the config finds more.")
    return ["# threshold=f1  # would give each label its own; or recall:0.8, precision:0.9, or a probability"]
