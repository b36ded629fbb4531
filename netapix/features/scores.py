"""Figures that several kinds of target share."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from netapix.backends.types import Array

MOST_RANKED = 200  # classes, up to which every sample's probabilities are kept for the AUC
THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)


def auc(scores: Array, positive: Array) -> float | None:
    """The chance that a positive sample outscores a negative one, a tie counting half. It needs some of both."""
    if positive.all() or not positive.any():
        return None
    _, places, counts = np.unique(scores, return_inverse=True, return_counts=True)
    ranks, count = (np.cumsum(counts) - (counts - 1) / 2)[places], int(positive.sum())
    return float((ranks[positive].sum() - count * (count + 1) / 2) / (count * (len(scores) - count)))


def mean_auc(scores: Array, positive: Array) -> float | None:
    """Over the columns that have one."""
    found = [own for pair in zip(scores.T, positive.T, strict=True) if (own := auc(*pair)) is not None]
    return sum(found) / len(found) if found else None


def mean_f1(hits: Array, occurring: Array, claimed: Array) -> float:
    """Over the classes that occur or are claimed."""
    seen = occurring + claimed > 0
    return float((2 * hits[seen] / (occurring + claimed)[seen]).mean()) if seen.any() else 1.0


def by_class(names: Sequence[str], hits: Array, occurring: Array, claimed: Array) -> dict[str, Any]:
    """A class that is never said has a precision of 0, and one that never occurs a recall of 0."""
    return {
        "f1": mean_f1(hits, occurring, claimed),
        "classes": list(names),
        "support": occurring.astype(int).tolist(),
        "precision": (hits / np.maximum(claimed, 1)).tolist(),
        "recall": (hits / np.maximum(occurring, 1)).tolist(),
        "f1_by_class": (2 * hits / np.maximum(occurring + claimed, 1)).tolist(),
    }


def at_thresholds(scores: Array, positive: Array) -> Iterator[dict[str, float]]:
    """What it would give to say the class from each probability on."""
    for threshold in THRESHOLDS:
        said = scores >= threshold
        hits, claimed, occurring = int((said & positive).sum()), int(said.sum()), int(positive.sum())
        yield {
            "threshold": threshold,
            "precision": hits / max(claimed, 1),
            "recall": hits / max(occurring, 1),
            "f1": 2 * hits / max(claimed + occurring, 1),
            "accuracy": float((said == positive).mean()),
        }
