"""Classification metrics that classes and labels share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from netapix.backends.types import Array
from netapix.features.metrics import Display, TextTable

THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
DISPLAYS = {
    "accuracy": Display("accuracy", "{:.2%}".format),
    "f1": Display("F1", "{:.4f}".format),
    "auc": Display("AUC", "{:.4f}".format),
}


def roc_auc(scores: Array, positive: Array) -> float | None:
    """The chance that a positive sample outscores a negative one, a tie counting half. It needs some of both."""
    if positive.all() or not positive.any():
        return None
    _, inverse, counts = np.unique(scores, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[inverse]
    positives = int(positive.sum())
    return float((ranks[positive].sum() - positives * (positives + 1) / 2) / (positives * (len(scores) - positives)))


def macro_auc(scores: Array, positive: Array) -> float | None:
    """The mean AUC of the columns that have one."""
    by_column = [auc for auc in map(roc_auc, scores.T, positive.T) if auc is not None]
    return sum(by_column) / len(by_column) if by_column else None


def macro_f1(true_positives: Array, support: Array, predicted: Array) -> float:
    """The mean F1 of the classes that occur or are predicted."""
    totals = support + predicted
    return float((2 * true_positives[totals > 0] / totals[totals > 0]).mean()) if totals.any() else 1.0


def by_class(names: Sequence[str], true_positives: Array, support: Array, predicted: Array) -> dict[str, Any]:
    """A class that is never predicted has a precision of 0, and one that never occurs a recall of 0."""
    return {
        "f1": macro_f1(true_positives, support, predicted),
        "classes": list(names),
        "support": support.astype(int).tolist(),
        "precision": (true_positives / np.maximum(predicted, 1)).tolist(),
        "recall": (true_positives / np.maximum(support, 1)).tolist(),
        "f1_by_class": (2 * true_positives / np.maximum(support + predicted, 1)).tolist(),
    }


def by_class_table(values: Mapping[str, Any], noun: str) -> TextTable:
    """What `by_class` gave, for people."""
    rows = [[noun, "samples", "precision", "recall", "F1"]]
    columns = (values[name] for name in ("classes", "support", "precision", "recall", "f1_by_class"))
    for name, support, precision, recall, f1 in zip(*columns, strict=True):
        rows.append([name, f"{support:,}", f"{precision:.1%}", f"{recall:.1%}" if support else "-", f"{f1:.3f}"])
    return TextTable(f"By {noun}", rows)


def at_thresholds(scores: Array, positive: Array) -> Iterator[dict[str, float]]:
    """Precision and recall at each decision threshold."""
    support = int(positive.sum())
    for threshold in THRESHOLDS:
        is_predicted = scores >= threshold
        predicted = int(is_predicted.sum())
        true_positives = int((is_predicted & positive).sum())
        yield {
            "threshold": threshold,
            "precision": true_positives / max(predicted, 1),
            "recall": true_positives / max(support, 1),
            "f1": 2 * true_positives / max(predicted + support, 1),
            "accuracy": float((is_predicted == positive).mean()),
        }
