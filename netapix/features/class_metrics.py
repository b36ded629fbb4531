"""The metrics of a target of classes, with those that only two classes have."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, Protocol

import numpy as np

from netapix.backends.types import Array
from netapix.errors import DataError
from netapix.features import scores
from netapix.features.metrics import (
    Chart,
    Detections,
    History,
    Metrics,
    PlotContext,
    TextTable,
    format_share,
    wilson_interval,
)

MAX_CONFUSION_CLASSES = 2000  # with more, the confusion matrix is left out
MAX_AUC_CLASSES = 200  # with more, the AUC is left out, since it needs every sample's probabilities
MAX_RARE_SHARE = 0.2  # of two classes, one with no more of the samples is rare
MIN_SUPPORT_TO_WARN = 10


class ClassTarget(Protocol):
    """What the metrics need of their target."""

    @property
    def names(self) -> tuple[str, ...]: ...

    @property
    def title(self) -> str: ...

    @property
    def positive_index(self) -> int: ...

    @property
    def cutoff(self) -> float | None: ...

    def probabilities(self, outputs: Array) -> Array: ...

    def decide(self, probabilities: Array) -> Array: ...


class ClassMetrics(Metrics):
    """Accuracy, AUC, precision, recall and F1 by class, and the confusion matrix."""

    main = "accuracy"  # the metric that `interval` gives a 95% confidence interval for
    greater_is_better = True
    displays: ClassVar = {name: scores.DISPLAYS[name] for name in ("accuracy", "f1", "auc")}
    details = "confusion", "thresholds", "threshold"  # fields of `compute` that the baseline's JSON leaves out

    def __init__(self, target: ClassTarget) -> None:
        self._target = target
        self._names = target.names
        self._history = History()

    def update(self, outputs: Array, targets: Array) -> None:
        probabilities = self._target.probabilities(outputs).astype(np.float64)
        true_class = scores.class_indices(targets).astype(np.intp)
        predicted_class = self._target.decide(probabilities)
        samples = np.arange(len(true_class))
        has_auc = len(self._names) <= MAX_AUC_CLASSES
        kept_probabilities = probabilities if has_auc else probabilities[:, :0]  # no columns, to save memory
        self._history.append(
            true_class=true_class,
            predicted_class=predicted_class,
            true_probability=probabilities[samples, true_class],
            confidence=probabilities[samples, predicted_class],
            probabilities=kept_probabilities,
        )

    def _is_correct(self) -> Array:
        return self._history["true_class"] == self._history["predicted_class"]

    def _confusion(self) -> Array:
        """The counts as [true class, predicted class]."""
        count = len(self._names)
        pairs = self._history["true_class"] * count + self._history["predicted_class"]
        return np.bincount(pairs, minlength=count**2).reshape(count, count)

    def compute(self) -> dict[str, Any]:
        class_count = len(self._names)
        true_class = self._history["true_class"]
        probabilities = self._history["probabilities"]
        is_positive = true_class[:, None] == np.arange(probabilities.shape[1])
        counts = scores.ClassCounts.from_indices(true_class, self._history["predicted_class"], class_count)
        values = {
            "accuracy": self._is_correct().mean(),
            "auc": scores.macro_average(scores.roc_auc, probabilities, is_positive),
            **scores.classification_report(self._names, counts),
        }
        if class_count <= MAX_CONFUSION_CLASSES:
            values["confusion"] = self._confusion().tolist()
        return values

    def interval(self) -> list[float]:
        is_correct = self._is_correct()
        return wilson_interval(is_correct.mean(), len(is_correct))

    def describe(self, value: float) -> str:
        return f"is right {format_share(value)} of the time"

    def loss_warning(self, loss: str, baseline_loss: str) -> str | None:
        supports = np.bincount(self._history["true_class"])
        if supports.sum() - supports.max() < MIN_SUPPORT_TO_WARN:  # the baseline knows that, and is hard to beat
            return None
        return scores.LOSS_WARNING.format(loss, baseline_loss, "class")

    def sample_errors(self) -> Array:
        """0 for a correct sample, and 1 plus the predicted class's lead over the true one for a mistake."""
        errors = 1 + self._history["confidence"] - self._history["true_probability"]
        return ~self._is_correct() * np.maximum(errors, 1e-12)  # under a threshold, the lead may be as low as -1

    def mistake(self, index: int) -> dict[str, Any]:
        return {
            "truth": self._names[self._history["true_class"][index]],
            "prediction": self._names[self._history["predicted_class"][index]],
            "probability": float(self._history["confidence"][index]),
        }

    def format_mistake(self, mistake: Mapping[str, Any]) -> str:
        return "said {prediction} ({probability:.1%}), but it is {truth}".format_map(mistake)

    def tables(self, values: Mapping[str, Any]) -> Iterator[TextTable]:
        yield scores.format_report(values, "class", self._target.title)

    @property
    def can_plot(self) -> bool:
        return len(self._names) <= MAX_CONFUSION_CLASSES

    def plot(self, context: PlotContext, path: Path) -> None:
        from netapix.plotting import charts

        if not self.can_plot:
            raise DataError(f"{path}: a confusion matrix is drawn for at most {MAX_CONFUSION_CLASSES:,} classes")
        charts.confusion_matrix(self._confusion(), self._names, self._target.title, path)

    def charts(self) -> Iterator[Chart]:
        yield scores.calibration_chart(self._history["confidence"], self._is_correct(), "the answer is right")


class BinaryMetrics(ClassMetrics):
    """For two classes, also how well the positive one is found at any threshold."""

    displays: ClassVar = scores.DISPLAYS | {"f1": scores.DISPLAYS["f1"]._replace(title="F1, mean of both classes")}

    def __init__(self, target: ClassTarget) -> None:
        super().__init__(target)
        self._positive = target.names[target.positive_index]

    def _scores(self) -> tuple[Array, Array]:
        """Each sample's probability of the positive class, and whether it has that class."""
        index = self._target.positive_index
        return self._history["probabilities"][:, index], self._history["true_class"] == index

    def compute(self) -> dict[str, Any]:
        values = super().compute()
        values["positive"] = self._positive
        values["average_precision"] = scores.average_precision(*self._scores())
        values["thresholds"] = list(scores.threshold_metrics(*self._scores()))
        if self._target.cutoff is not None:
            values["threshold"] = self._target.cutoff
        return values

    def _detections_of(self, index: int) -> Detections:
        confusion = self._confusion()
        counts = confusion[index, index], confusion[index].sum(), confusion[:, index].sum()
        true_positives, support, predicted = map(int, counts)
        return Detections(self._names[index], true_positives, support, predicted, self._target.cutoff is not None)

    def detections(self) -> Detections | None:
        """The counts of the class that has a threshold, or else of a rare one."""
        if self._target.cutoff is not None:
            return self._detections_of(self._target.positive_index)
        supports = self._confusion().sum(axis=1)
        is_rare = 0 < supports.min() <= MAX_RARE_SHARE * supports.sum()
        return self._detections_of(int(supports.argmin())) if is_rare else None

    def warnings(self, baseline_name: str) -> list[str]:
        rare = self.detections()
        if not rare or rare.has_threshold:
            return []
        misses_most = 2 * rare.true_positives < rare.support
        if rare.support < MIN_SUPPORT_TO_WARN or not misses_most:
            return []
        positive_key = "" if rare.name == self._positive else f"positive={rare.name} and "
        return [
            f"the model misses {rare.support - rare.true_positives:,} of the {rare.support:,} that are '{rare.name}'; "
            f"to find more, with more false alarms, train with {positive_key}threshold=recall:0.8 or threshold=f1"
        ]

    def extra_rows(self, values: Mapping[str, Any]) -> dict[str, str]:
        index = self._target.positive_index
        return {f"{name} of '{self._positive}'": f"{values[name][index]:.2%}" for name in ("precision", "recall")}

    def tables(self, values: Mapping[str, Any]) -> Iterator[TextTable]:
        yield from super().tables(values)
        rows = [["--threshold", "precision", "recall", "F1", "accuracy"]]
        highest = self._scores()[0].max()
        for entry in values["thresholds"]:
            precision, *others = (f"{entry[name]:.1%}" for name in ("precision", "recall", "f1", "accuracy"))
            rows.append([f"{entry['threshold']:g}", precision if entry["threshold"] <= highest else "-", *others])
        cutoff = scores.format_cutoff(values.get("threshold", scores.DEFAULT_CUTOFF))
        note = (
            f"The model says that {self._target.title} is '{self._positive}' from a probability of {cutoff} on. "
            "A lower one would miss fewer, and raise more false alarms. Give it to run or serve as --threshold. "
            "A threshold does best on the samples that it was chosen on, be they these or the run's validation data."
        )
        yield TextTable(f"Saying '{self._positive}' from another probability on", rows, note)

    def charts(self) -> Iterator[Chart]:
        probabilities, is_positive = self._scores()
        is_predicted = self._history["predicted_class"] == self._target.positive_index
        if is_positive.any():
            names = [self._positive]
            yield scores.precision_recall_chart(
                names, probabilities[:, None], is_positive[:, None], is_predicted[:, None]
            )
        yield scores.calibration_chart(probabilities, is_positive, f"it is '{self._positive}'")
