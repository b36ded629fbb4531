"""Multi-label classification: a target of several labels at once, and its metrics."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from netapix import limits
from netapix.backends.types import Array
from netapix.errors import ConfigError, DataError, format_list, pluralize
from netapix.features import scores
from netapix.features.base import InputFeature
from netapix.features.classes import contrast_weights, top_k
from netapix.features.decimals import NumberFormat
from netapix.features.diagnostics import Diagnostics, TableDiagnostics
from netapix.features.metrics import Chart, History, Metrics, PlotContext, TextTable, bootstrap_interval
from netapix.features.scores import DEFAULT_CUTOFF, ClassCounts, format_cutoff
from netapix.features.table.number import read_booleans
from netapix.features.target import Baseline, Head, HeldOut, PredictionView, Target
from netapix.features.threshold import Threshold
from netapix.formats import files
from netapix.spec import Spec

if TYPE_CHECKING:
    from netapix.features.series.backtest import Backtest
    from netapix.formats.tables.table import DataTable

SEPARATORS = ";|, "  # between labels in one cell


def _split(cell: str, separator: str) -> list[str]:
    """Split a cell into labels. It may be written as a Python or JSON list."""
    inner = cell[1:-1] if cell[:1] + cell[-1:] in ("[]", "()", "{}") else cell
    labels = (piece.strip().strip("'\"") for piece in inner.split(separator))
    return [label for label in labels if label]


def _read_lists(table: DataTable, name: str, separator: str) -> list[list[str]]:
    """Each row's labels, from a text or from a typed list."""
    cells = table[name]
    if not cells.has_text:  # a column of Python objects
        _check_lists(table, name)

    def read_cell(cell: Any) -> list[str]:
        if isinstance(cell, str | None):
            return _split(cell or "", separator)
        return [str(label).strip() for label in cell]

    return [read_cell(cell) for cell in cells.objects]


def _check_lists(table: DataTable, name: str) -> None:
    """Raise DataError unless each typed cell is a list of labels, a text or missing."""
    for row, cell in enumerate(table[name].objects):
        if isinstance(cell, str | None):
            continue
        is_list = isinstance(cell, list | tuple | set | np.ndarray)
        if not is_list or not all(isinstance(label, str | int | np.integer) for label in cell):
            raise table.error(name, row, "is not a list of labels")


def guess_separator(table: DataTable, name: str, is_certain: bool = False) -> str | None:
    """The separator between the labels in a column's cells, or None if the cells look like single classes.

    `is_certain` says that the column holds labels, so that only the separator is in doubt.
    """
    if not table[name].has_text:  # Python lists need no splitting, so any separator will do
        _check_lists(table, name)
        return SEPARATORS[0]
    cells = table[name].text.unique().to_list()
    for separator in SEPARATORS:
        label_lists = [_split(cell, separator) for cell in cells]
        splits_a_cell = any(len(labels) > 1 for labels in label_lists)
        if splits_a_cell and (is_certain or _combine_freely(label_lists, separator)):
            return separator
    return SEPARATORS[0] if is_certain else None


def _combine_freely(label_lists: list[list[str]], separator: str) -> bool:
    """True if the pieces of a column's distinct cells look like labels, and not like the words of class names.

    Labels either also occur alone, or form more distinct cells than there are labels.
    """
    singles = {labels[0] for labels in label_lists if len(labels) == 1}
    combinations = [labels for labels in label_lists if len(labels) > 1]
    made_of_singles = sum(set(labels) <= singles for labels in combinations)
    if len(combinations) > 1 and 2 * made_of_singles >= len(combinations):
        return True
    label_count = len({label for labels in label_lists for label in labels})
    cells_per_label = 1 if separator in ";|" else 2  # commas and spaces also occur in names, so ask for more
    return len(label_lists) > cells_per_label * label_count


def are_flags(table: DataTable, names: Sequence[str]) -> bool:
    """True if these columns hold nothing but 0 and 1, or yes and no. Missing cells are allowed."""
    if not all(table[name].has_text for name in names):
        return False
    diagnostics = TableDiagnostics(table)
    columns = (np.nan_to_num(read_booleans(table, name, diagnostics)) for name in names)
    return all(np.isin(column, (0, 1)).all() and not diagnostics.failed.any() for column in columns)


@dataclass(frozen=True, kw_only=True)
class Labels(Target):
    """Any number of labels for each sample, each with its own probability.

    In a table, each label is a column of 0 and 1 or, with a `separator`, one column lists them.
    """

    kind: ClassVar[str] = "labels"
    # The last activation and the loss in the config that `netapix init` writes: sigmoid and binary cross-entropy.
    activation: ClassVar[str] = "logistic"
    loss_name: ClassVar[str] = "binary"
    noun: ClassVar[str] = "labels"
    has_probabilities: ClassVar[bool] = True

    labels: tuple[str, ...] = ()
    separator: str | None = None
    threshold: Threshold | None = None

    @property
    def names(self) -> tuple[str, ...]:
        return self.labels

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        """Empty, since no column of labels is read with a stored decimal mark."""
        return {}

    def validate(self) -> None:
        super().validate()
        are_unique = len(set(self.labels)) == len(self.labels)
        if not are_unique or len(self.labels) != self.spec.size or self.separator == "":
            raise ValueError("its 'labels' do not fit its shapes")
        if len(self.cutoffs) not in (0, len(self.labels)):
            raise ValueError("its 'threshold' does not fit its labels")

    def describe(self) -> str:
        return f"any of {pluralize(len(self.labels), 'label')} ({format_list(self.labels, 6)})"

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"labels": self.labels, "label_separator": self.separator, "threshold": self.cutoffs}

    @classmethod
    def has_value(cls, table: DataTable, columns: tuple[str, ...]) -> Array:
        """A mask of the rows that have a target, before one is fitted. An empty list of labels counts as a target."""
        is_list = len(columns) == 1 and not are_flags(table, columns)
        return np.ones(len(table), bool) if is_list else super().has_value(table, columns)

    def labelled_rows(self, table: DataTable) -> Array:
        """As `has_value`, for a fitted target, whose `separator` already says whether the column holds lists."""
        return np.ones(len(table), bool) if self.separator else Target.has_value(table, self.columns)

    @classmethod
    def from_table(cls, table: DataTable, columns: tuple[str, ...]) -> Self:
        """Create the target from columns of 0 and 1, or from the distinct labels that one column lists."""
        if len(columns) > 1 or are_flags(table, columns):
            return cls(spec=Spec.of(len(columns)), columns=columns, labels=columns)
        separator = guess_separator(table, columns[0], is_certain=True) or SEPARATORS[0]
        distinct_labels = {label for labels in _read_lists(table, columns[0], separator) for label in labels}
        if not 0 < len(distinct_labels) <= limits.CLASSES:
            raise DataError(f"{table.source}: column '{columns[0]}' lists {pluralize(len(distinct_labels), 'label')}")
        labels = tuple(sorted(distinct_labels, key=files.natural_sort_key))
        return cls(spec=Spec.of(len(labels)), columns=columns, labels=labels, separator=separator)

    def read_table(self, table: DataTable, diagnostics: Diagnostics) -> Array:
        """Read the targets as [row, label] of 0 and 1. Bad rows are rejected in `diagnostics`."""
        count = len(self.labels) if self.separator else len(self.columns)
        if count != self.spec.size:
            raise DataError(
                f"{table.source}: the network has {self.spec.size} outputs, but the target is {count}: "
                f"{format_list(self.labels)}"
            )
        if self.separator:
            return self._read_list_column(table, self.separator, diagnostics)
        return self._read_flag_columns(table, diagnostics)

    def _read_flag_columns(self, table: DataTable, diagnostics: Diagnostics) -> Array:
        flags = np.zeros((len(table), len(self.columns)), np.float32)
        for index, name in enumerate(self.columns):
            flags[:, index] = read_booleans(table, name, diagnostics)
            is_invalid = ~np.isin(flags[:, index], (0, 1)) & ~diagnostics.failed
            diagnostics.reject(name, is_invalid, "is neither 0 nor 1, as a label must be")
        return flags

    def _read_list_column(self, table: DataTable, separator: str, diagnostics: Diagnostics) -> Array:
        name = self.columns[0]
        indices = {label: index for index, label in enumerate(self.labels)}
        flags = np.zeros((len(table), len(self.labels)), np.float32)
        for row, labels in enumerate(_read_lists(table, name, separator)):
            if all(label in indices for label in labels):
                flags[row, [indices[label] for label in labels]] = 1
            else:
                diagnostics.reject(name, row, f"has a label that is none of {format_list(self.labels)}")
        return flags

    def reuse_schema(self, previous: Target) -> Target:
        """Keep all labels of the warm-start model's target, `previous`, if the data lists only some of them."""
        if isinstance(previous, Labels) and self.separator and set(self.labels) <= set(previous.labels):
            return self.replace(spec=previous.spec, labels=previous.labels)
        return self

    def check_head(self, head: Head, mixup: bool) -> None:
        super().check_head(head, mixup)
        if head.activation != "logistic":
            raise ConfigError("labels need activation=logistic on the last layer, and activation=binary under [loss]")

    @property
    def cutoffs(self) -> tuple[float, ...]:
        """The probability from which each label is predicted. Without any, a label is if it is likelier than not."""
        return self.threshold.cutoffs if self.threshold else ()

    @property
    def threshold_rule(self) -> str | None:
        return self.threshold.rule if self.threshold else None

    def with_threshold(self, rule: str) -> Self:
        return self.replace(threshold=Threshold.from_rule(rule, len(self.labels)))

    @property
    def needs_calibration(self) -> bool:
        return self.threshold is not None and not self.cutoffs

    def calibrate(self, held_out: HeldOut) -> Self:
        assert self.threshold
        is_true = held_out.targets > DEFAULT_CUTOFF
        return self.replace(threshold=self.threshold.fit(held_out.outputs, is_true, held_out.weights, self.labels))

    def describe_threshold(self) -> str | None:
        if not self.cutoffs:
            return None
        if len(set(self.cutoffs)) == 1:
            return f"The model gives a label from a probability of {format_cutoff(self.cutoffs[0])} on."
        texts = [f"{name} {format_cutoff(cutoff)}" for name, cutoff in zip(self.labels, self.cutoffs, strict=True)]
        return f"The model gives each label from its own probability on: {format_list(texts, 6)}."

    def decide(self, probabilities: Array) -> Array:
        """A mask of the predicted labels, which lie along the last axis."""
        return probabilities >= np.array(self.cutoffs) if self.cutoffs else probabilities > DEFAULT_CUTOFF

    def metrics(self) -> Metrics:
        return LabelMetrics(self)

    def baseline_metrics(self, backtest: Backtest | None) -> Metrics:
        return self.replace(threshold=None).metrics()

    def baseline(self, targets: Array, source: InputFeature, autoencoder: bool) -> Baseline:
        """The dummy predictor to beat, which always gives each label's frequency in `targets`."""
        return super().baseline(targets, source, autoencoder)._replace(name="the labels that most samples have")

    def saliency_weights(self, output: Array) -> Array:
        """The logits' weights for a saliency map: the predicted labels, or else the likeliest, against the mean."""
        chosen = self.decide(output)
        return contrast_weights(chosen if chosen.any() or chosen.size == 1 else output == output.max())

    def names_of(self, mask: Array) -> list[str]:
        return [self.labels[index] for index in np.flatnonzero(mask)]

    def to_json(self, output: Array) -> dict[str, Any]:
        probabilities = dict(zip(self.labels, output.ravel().tolist(), strict=True))
        return {"labels": self.names_of(self.decide(output)), "probabilities": probabilities}

    def likeliest(self, output: Array, count: int) -> dict[str, float]:
        return top_k(self.labels, output.ravel(), count)

    def to_text(self, output: Array, file: Path) -> str:
        fields = self.to_json(output)
        return ", ".join(f"{name} ({fields['probabilities'][name]:.1%})" for name in fields["labels"]) or "no label"

    def to_view(self, output: Array) -> PredictionView:
        fields = self.to_json(output)
        return PredictionView(", ".join(fields["labels"]) or "no label", shares=fields["probabilities"])

    def csv_header(self) -> list[str]:
        return ["prediction", *(f"probability_{name}" for name in self.labels)]

    def csv_rows(self, output: Array) -> list[list[object]]:
        """One row: the predicted labels, and then `output`, which the writer spreads over a cell for each label."""
        return [["; ".join(self.names_of(self.decide(output))), output]]


class LabelMetrics(Metrics):
    """Macro F1, AUC, subset accuracy, and precision and recall by label."""

    main = "f1"  # the metric that `interval` is for
    greater_is_better = True
    displays: ClassVar = scores.DISPLAYS | {"accuracy": scores.DISPLAYS["accuracy"]._replace(title="all labels right")}

    details = ("threshold",)

    def __init__(self, target: Labels) -> None:
        self._target = target
        self._history = History()

    def update(self, outputs: Array, targets: Array) -> None:
        is_true = targets > DEFAULT_CUTOFF
        self._history.append(probabilities=outputs, is_true=is_true, is_predicted=self._target.decide(outputs))

    def _packed_counts(self) -> Array:
        """Each sample's true positives, true labels and predicted labels, as booleans of [sample, 3 * label]."""
        is_true = self._history["is_true"]
        is_predicted = self._history["is_predicted"]
        return ClassCounts(true_positives=is_true & is_predicted, support=is_true, predicted=is_predicted).pack()

    def compute(self) -> dict[str, Any]:
        counts = ClassCounts.unpack(self._packed_counts().sum(axis=0))
        probabilities = self._history["probabilities"]
        is_true = self._history["is_true"]
        values = {
            "accuracy": float((self.sample_errors() == 0).mean()),  # a sample counts only if every label is right
            "auc": scores.macro_average(scores.roc_auc, probabilities, is_true),
            "average_precision": scores.macro_average(scores.average_precision, probabilities, is_true),
            **scores.classification_report(self._target.labels, counts),
        }
        if self._target.cutoffs:
            values["threshold"] = list(self._target.cutoffs)
        return values

    def loss_warning(self, loss: str, baseline_loss: str) -> str | None:
        return scores.LOSS_WARNING.format(loss, baseline_loss, "label")

    def interval(self) -> list[float]:
        """A bootstrap confidence interval of the macro F1."""
        return bootstrap_interval(self._packed_counts(), lambda means: scores.macro_f1(ClassCounts.unpack(means)))

    def describe(self, value: float) -> str:
        return f"scores {value:.2f}"

    @property
    def qualifier(self) -> str:
        return " out of 1 at finding the labels (F1)"

    def sample_errors(self) -> Array:
        """Each sample's absolute error, summed over the labels that it gets wrong."""
        is_true = self._history["is_true"]
        errors = np.maximum(abs(self._history["probabilities"] - is_true), 1e-12)  # a threshold may overrule a 0 or a 1
        return ((is_true != self._history["is_predicted"]) * errors).sum(axis=1)

    def mistake(self, index: int) -> dict[str, Any]:
        return {
            "truth": self._target.names_of(self._history["is_true"][index]),
            "prediction": self._target.names_of(self._history["is_predicted"][index]),
        }

    def tables(self, values: Mapping[str, Any]) -> Iterator[TextTable]:
        yield scores.format_report(values, "label", self._target.title if self._target.separator else "label")

    def plot(self, context: PlotContext, path: Path) -> None:
        from netapix.plotting import charts

        values = self.compute()
        title = f"F1 {values['f1']:.3f} on {len(self._history['is_true']):,} samples"
        bars = {name: values[name] for name in ("precision", "recall")}
        charts.class_metric_bars(values["classes"], values["support"], bars, title, path)

    def charts(self) -> Iterator[Chart]:
        probabilities = self._history["probabilities"]
        is_true = self._history["is_true"]
        if is_true.any():
            yield scores.precision_recall_chart(
                self._target.labels, probabilities, is_true, self._history["is_predicted"]
            )
        yield scores.calibration_chart(probabilities.ravel(), is_true.ravel(), "a label applies")
