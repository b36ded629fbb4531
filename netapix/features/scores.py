"""Classification metrics that the multi-class, multi-label and mask targets share."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.features.metrics import Display, TextTable

THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
DISPLAYS = {
    "accuracy": Display("accuracy", "{:.2%}".format),
    "f1": Display("F1", "{:.4f}".format, "F1 is 1 if nothing is missed or falsely claimed; rare classes count fully."),
    "auc": Display("AUC", "{:.4f}".format, "AUC is 1 if the probabilities rank all samples rightly, and 0.5 by luck."),
}


class ClassCounts(NamedTuple):
    """The counts that precision, recall, F1 and IoU follow from. The last axis of each is the class."""

    true_positives: Array
    support: Array  # samples that have the class
    predicted: Array  # samples that are predicted to have it

    @staticmethod
    def from_indices(true_class: Array, predicted_class: Array, class_count: int) -> "ClassCounts":
        is_correct = true_class == predicted_class
        return ClassCounts(
            true_positives=np.bincount(true_class[is_correct], minlength=class_count),
            support=np.bincount(true_class, minlength=class_count),
            predicted=np.bincount(predicted_class, minlength=class_count),
        )

    @staticmethod
    def unpack(packed: Array) -> "ClassCounts":
        return ClassCounts(*np.split(packed, 3, axis=-1))

    def pack(self) -> Array:
        """Concatenate the three counts along the class axis, so that they can be summed or resampled as one array."""
        return np.concatenate(self, axis=-1)


def roc_auc(scores: Array, is_positive: Array) -> float | None:
    """The area under the ROC curve, by the Mann-Whitney U statistic. None unless both classes occur."""
    if is_positive.all() or not is_positive.any():
        return None
    _, inverse, counts = np.unique(scores, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - (counts - 1) / 2)[inverse]  # ties get their mean rank
    positives = int(is_positive.sum())
    negatives = len(scores) - positives
    u_statistic = ranks[is_positive].sum() - positives * (positives + 1) / 2
    return float(u_statistic / (positives * negatives))


def macro_auc(scores: Array, is_positive: Array) -> float | None:
    """The mean one-vs-rest AUC, over the classes that have one. Both arrays are [sample, class]."""
    by_class = [auc for auc in map(roc_auc, scores.T, is_positive.T) if auc is not None]
    return sum(by_class) / len(by_class) if by_class else None


def macro_f1(counts: ClassCounts) -> float:
    """The mean F1 of the classes that occur or are predicted."""
    totals = counts.support + counts.predicted
    if not totals.any():
        return 1.0
    is_present = totals > 0
    return float((2 * counts.true_positives[is_present] / totals[is_present]).mean())


def classification_report(names: Sequence[str], counts: ClassCounts) -> dict[str, Any]:
    """The macro F1, and each class's support, precision, recall and F1. A division by zero gives 0."""
    true_positives, support, predicted = counts
    return {
        "f1": macro_f1(counts),
        "classes": list(names),
        "support": support.astype(int).tolist(),
        "precision": (true_positives / np.maximum(predicted, 1)).tolist(),
        "recall": (true_positives / np.maximum(support, 1)).tolist(),
        "f1_by_class": (2 * true_positives / np.maximum(support + predicted, 1)).tolist(),
    }


def format_report(values: Mapping[str, Any], noun: str, target_name: str) -> TextTable:
    """A `classification_report` as a table of text. `noun` is "class" or "label"."""
    rows = [[target_name, "samples", "precision", "recall", "F1"]]
    columns = (values[name] for name in ("classes", "support", "precision", "recall", "f1_by_class"))
    for name, support, precision, recall, f1 in zip(*columns, strict=True):
        rows.append([name, f"{support:,}", f"{precision:.1%}", f"{recall:.1%}" if support else "-", f"{f1:.3f}"])
    note = (
        f"Precision is how often the model is right when it says a {noun}. "
        f"Recall is how many of the samples with that {noun} it finds."
    )
    return TextTable(f"By {noun}", rows, note)


def threshold_metrics(scores: Array, is_positive: Array) -> Iterator[dict[str, float]]:
    """Precision, recall, F1 and accuracy at each decision threshold."""
    support = int(is_positive.sum())
    for threshold in THRESHOLDS:
        is_predicted = scores >= threshold
        predicted = int(is_predicted.sum())
        true_positives = int((is_predicted & is_positive).sum())
        yield {
            "threshold": threshold,
            "precision": true_positives / max(predicted, 1),
            "recall": true_positives / max(support, 1),
            "f1": 2 * true_positives / max(predicted + support, 1),
            "accuracy": float((is_predicted == is_positive).mean()),
        }
