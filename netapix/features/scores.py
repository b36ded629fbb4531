"""Classification metrics that the multi-class, multi-label and mask targets share."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.features.metrics import Chart, Display, TextTable, wilson_interval

DEFAULT_CUTOFF = 0.5
THRESHOLDS = (0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9, 0.95)
DISPLAYS = {
    "accuracy": Display("accuracy", "{:.2%}".format),
    "f1": Display("F1", "{:.4f}".format, "F1 is 1 if nothing is missed or falsely claimed; rare classes count fully."),
    "auc": Display("AUC", "{:.4f}".format, "AUC is 1 if the probabilities rank all samples rightly, and 0.5 by luck."),
    "average_precision": Display(
        "average precision",
        "{:.4f}".format,
        "Average precision is the mean height of the precision-recall curve; by luck, it is the share of cases.",
    ),
}
CALIBRATION_BINS = 10
MIN_SAMPLES_PER_BIN = 10
MAX_CURVES = 6  # of the commonest labels
LOSS_WARNING = (
    "do not rely on the model's probabilities for this data: its loss is {}, "
    "and it would be {} if it always gave each {}'s share"
)


def class_indices(rows: Array) -> Array:
    """The class of each row. A row is a network's outputs, a one-hot target, or a class index as one int32."""
    if rows.dtype == np.int32:
        return rows[:, 0]
    if rows.shape[1] == 1:
        return (rows[:, 0] > 0.5).astype(np.intp)
    return rows.argmax(axis=1)


def format_cutoff(cutoff: float) -> str:
    """A probability as a percentage, with enough digits to tell it from 0 and from 1."""
    digits = 3 if cutoff < 0.999 else 7
    return f"{100 * cutoff:.{digits}g}%"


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


class PrecisionRecallCurve(NamedTuple):
    """The results of predicting a class from each of its distinct probabilities on, from the highest down."""

    precision: Array
    recall: Array
    thresholds: Array
    predicted: Array  # the number of samples at or above each threshold


def precision_recall_curve(scores: Array, is_positive: Array, weights: Array | None = None) -> PrecisionRecallCurve:
    """The curve of one class, of which there must be a sample."""
    order = np.argsort(-scores, kind="stable")
    scores = scores[order].astype(np.float64)
    weights = np.ones(len(scores)) if weights is None else weights[order].astype(np.float64)
    last_of_ties = np.flatnonzero(np.append(scores[1:] != scores[:-1], True))
    true_positives = np.cumsum(weights * is_positive[order])[last_of_ties]
    precision = true_positives / np.cumsum(weights)[last_of_ties]
    return PrecisionRecallCurve(precision, true_positives / true_positives[-1], scores[last_of_ties], last_of_ties + 1)


def average_precision(scores: Array, is_positive: Array) -> float | None:
    """Σ (recallₙ - recallₙ₋₁)·precisionₙ, as in scikit-learn. None unless the class occurs."""
    if not is_positive.any():
        return None
    curve = precision_recall_curve(scores, is_positive)
    return float(np.diff(curve.recall, prepend=0) @ curve.precision)


def macro_average(metric: Callable[[Array, Array], float | None], scores: Array, is_positive: Array) -> float | None:
    """The mean of a one-vs-rest metric, over the classes that have it. Both arrays are [sample, class]."""
    by_class = [value for value in map(metric, scores.T, is_positive.T) if value is not None]
    return sum(by_class) / len(by_class) if by_class else None


class CalibrationCurve(NamedTuple):
    """For samples of similar probabilities: their mean probability, the share that came true, and their number."""

    probability: Array
    frequency: Array
    samples: Array


def calibration_curve(probabilities: Array, is_true: Array) -> CalibrationCurve:
    """Bins that hold equal sums of p·(1 - p), so that the many samples that are all but certain share a few of them."""
    order = np.argsort(probabilities, kind="stable")
    probabilities = probabilities[order].astype(np.float64).clip(0, 1)
    bin_count = max(1, min(CALIBRATION_BINS, len(order) // MIN_SAMPLES_PER_BIN))
    variance = np.cumsum(probabilities * (1 - probabilities) + 1e-3)
    starts = np.searchsorted(variance, np.linspace(0, variance[-1], bin_count, endpoint=False))
    starts = np.unique(np.searchsorted(probabilities, probabilities[starts]))  # ties stay in one bin
    counts = np.diff(starts, append=len(order))
    frequencies = np.add.reduceat(is_true[order].astype(np.float64), starts) / counts
    return CalibrationCurve(np.add.reduceat(probabilities, starts) / counts, frequencies, counts)


def calibration_chart(probabilities: Array, is_true: Array, claim: str) -> Chart:
    """A reliability diagram. `claim` is what the probabilities are of, as in "the answer is right"."""

    def draw(path: Path) -> None:
        from netapix.plotting import curves

        probability, frequency, count = calibration_curve(probabilities, is_true)
        intervals = np.array(list(map(wilson_interval, frequency, count)))
        curves.calibration(probability, frequency, intervals, claim, path)

    note = (
        "Each dot is a group of samples with similar probabilities, and its line is how far chance may have moved it. "
        "Probabilities can be taken at their word where those lines cross the diagonal."
    )
    return Chart("Whether the probabilities hold", note, draw)


def precision_recall_chart(names: Sequence[str], scores: Array, is_positive: Array, is_predicted: Array) -> Chart:
    """The curves of the commonest classes, of which some must occur. The arrays are [sample, class]."""

    def draw(path: Path) -> None:
        from netapix.plotting import curves

        supports = is_positive.sum(axis=0)
        lines = []
        for index in np.argsort(-supports, kind="stable")[: min(MAX_CURVES, np.count_nonzero(supports))]:
            curve = precision_recall_curve(scores[:, index], is_positive[:, index])
            are_right = is_positive[is_predicted[:, index], index]
            point = (are_right.sum() / supports[index], are_right.mean()) if len(are_right) else None
            lines.append(curves.PrecisionRecallLine(names[index], curve.recall, curve.precision, point))
        curves.precision_recall(lines, path)

    note = (
        "A line shows every choice of threshold: a lower one finds more, and is right less often. "
        "Its dot is the choice in use, and its right end is what guessing would give."
    )
    return Chart("Precision against recall", note, draw)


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
