"""Classification: a target of one class for each sample, and its metrics."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from netapix import limits
from netapix.autograd.losses import one_hot
from netapix.autograd.tensor import Tensor
from netapix.backends.formulas import log_softmax
from netapix.backends.types import Array
from netapix.errors import DataError, format_list
from netapix.features import scores
from netapix.features.base import InputFeature
from netapix.features.decimals import NumberFormat
from netapix.features.diagnostics import Diagnostics
from netapix.features.metrics import History, Metrics, PlotContext, TextTable, format_share, wilson_interval
from netapix.features.table.spelling import LabelMatcher, count_labels
from netapix.features.target import Baseline, PredictionView, Target, constant_baseline
from netapix.formats import files
from netapix.formats.raw import as_floats
from netapix.spec import Spec
from netapix.streams import block_slices

if TYPE_CHECKING:
    from netapix.formats.tables.table import DataTable

MAX_CONFUSION_CLASSES = 2000  # with more, the confusion matrix is left out
MAX_AUC_CLASSES = 200  # with more, the AUC is left out, since it needs every sample's probabilities
MAX_MIXED_CLASSES = 20  # up to this many, a word among numbers is a class, like "3+" beside 0, 1 and 2; beyond, a typo
ALWAYS_ALLOWED_CLASSES = 50  # a table may have more classes only if it has two rows for each on average


def class_indices(rows: Array) -> Array:
    """The class of each row. A row is a network's outputs, a one-hot target, or a class index as one int32."""
    if rows.dtype == np.int32:
        return rows[:, 0]
    if rows.shape[1] == 1:
        return (rows[:, 0] > 0.5).astype(np.intp)
    return rows.argmax(axis=1)


def contrast_weights(output: Array, chosen: Array) -> Array:
    """Saliency weights that contrast the `chosen` logits with the mean logit. A single logit gets ±1."""
    if output.size == 1:
        return np.where(output < 0.5, -1.0, 1.0)
    return chosen - 1 / output.size


def to_one_hot(indices: Array | int, size: int) -> Array:
    return (np.asarray(indices)[..., None] == np.arange(size)).astype(np.float32)


@dataclass(frozen=True, kw_only=True)
class Classes(Target):
    """One class for each sample, which is stored as its index.

    Two classes may share a single output, which is then the probability of the second.
    """

    kind: ClassVar[str] = "classes"
    activation: ClassVar[str] = "softmax"
    loss_name: ClassVar[str] = "entropy"
    noun: ClassVar[str] = "class"

    classes: tuple[str, ...] = ()  # the class names; the original C program's files store none
    logits: bool = False  # True if the network ends without a softmax

    @staticmethod
    def from_names(classes: Sequence[str]) -> Classes:
        return Classes(spec=Spec.of(len(classes)), classes=tuple(classes))

    @staticmethod
    def from_target(target: Target) -> Classes:
        """Return `target` if it is a `Classes`, and else a `Classes` of the same shape without names."""
        return target if isinstance(target, Classes) else Classes(spec=target.spec)

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """The class names, or else "0", "1" and so on. A single output stands for two classes."""
        return self.classes or tuple(map(str, range(max(2, self.spec.size))))

    @property
    def is_shape_only(self) -> bool:
        """True without class names, when the network or the data may still turn it into another kind of target."""
        return not self.classes

    @property
    def number_formats(self) -> dict[str, NumberFormat]:
        """Empty, since its column's cells are matched as labels, even if they are numbers."""
        return {}

    @property
    def fits_outputs(self) -> bool:
        """True if the network has an output for each class, or a single one for two."""
        is_binary = len(self.names) == 2 and self.spec.size == 1
        return is_binary or len(self.names) == self.spec.size

    def validate(self) -> None:
        super().validate()
        if not self.fits_outputs or len(set(self.classes)) < len(self.classes):
            raise ValueError("its 'classes' do not fit its shapes")

    def describe(self) -> str:
        return f"one of {len(self.names)} classes ({format_list(self.names, 6)})"

    def summary(self) -> dict[str, Any]:
        return super().summary() | {"classes": self.classes, "logits": self.logits}

    # Reading

    @classmethod
    def from_table(cls, table: DataTable, columns: tuple[str, ...]) -> Self:
        """Create the target from the distinct values of one column, in natural or numeric order."""
        if len(columns) > 1:
            raise DataError(f"{table.source}: classes come from one column, not from {format_list(columns)}")
        (name,) = columns
        decimal = table.decimals.get(name)
        classes = sorted(count_labels(table[name], decimal), key=files.natural_sort_key)
        if table[name].is_numeric:
            invalid = table[name].to_numbers(decimal or ".").invalid
            if not invalid.any():
                classes.sort(key=float)
            elif len(classes) > MAX_MIXED_CLASSES:
                return cls.from_table(table.filter(~invalid), columns)  # `read_table` rejects those rows
        max_classes = min(limits.CLASSES, max(ALWAYS_ALLOWED_CLASSES, len(table) // 2))
        if len(classes) > max_classes:
            raise DataError(
                f"{table.source}: column '{name}' has {len(classes):,} different values, too many for classes; "
                "predicting a number takes a numeric column and the msqe or mae loss"
            )
        return cls(spec=Spec.of(len(classes)), columns=columns, decimal=decimal, classes=tuple(classes))

    def labelled_rows(self, table: DataTable) -> Array:
        """A mask of the rows that have a target. A cell like `None` or `NA` is missing, unless it names a class."""
        from netapix.formats.tables.parsing import is_missing

        if len(self.columns) != 1:  # such as one-hot columns, which are plain numbers
            return super().labelled_rows(table)
        cells = table[self.columns[0]]
        is_class = LabelMatcher(self.names).find(cells, self.decimal) >= 0
        return is_class | ~cells.matches(is_missing)

    def read_table(self, table: DataTable, diagnostics: Diagnostics) -> Array:
        """Read the class indices as int32 [row, 1], or one-hot columns as they are. Unknown classes are rejected."""
        if len(self.columns) > 1:  # a column of 0 and 1 for each class
            return super().read_table(table, diagnostics)
        self._check_outputs(table.source)
        (name,) = self.columns
        indices = LabelMatcher(self.names).find(table[name], self.decimal)
        is_unknown = indices < 0
        if is_unknown.any() and table[name].is_numeric:
            is_invalid = table[name].to_numbers(self.decimal or ".").invalid
            diagnostics.reject(name, is_unknown & is_invalid, "is not a number")
        problem = f"is a class that the network does not know; it has {format_list(self.names)}"
        diagnostics.reject(name, is_unknown & ~diagnostics.failed, problem)
        return indices.clip(0).astype(np.int32)[:, None]

    def indices_of(self, names: Sequence[str], source: str) -> Array:
        """This target's index for each of a data set's class `names`, which may be fewer or in another order.

        A target without names takes them in the order given. Raises DataError for a class that it does not have.
        """
        target = self if self.classes else self.replace(classes=tuple(names))
        indices = {name: index for index, name in enumerate(target.classes)}
        unknown = [name for name in names if name not in indices]
        if unknown:
            raise DataError(
                f"{source}: the network does not know the classes {format_list(unknown)}; "
                f"it has {format_list(target.classes)}"
            )
        target._check_outputs(source)
        return np.array([indices[name] for name in names], np.int32)

    def _check_outputs(self, source: object) -> None:
        if not self.fits_outputs:
            raise DataError(
                f"{source}: there are {len(self.names)} classes ({format_list(self.names)}), "
                f"but the network has {self.spec.size} outputs"
            )

    # Training

    def reuse_schema(self, previous: Target) -> Target:
        """Keep the classes of the warm-start model's target, `previous`, in order, unless the data has a new one."""
        if isinstance(previous, Classes) and self.classes and set(self.classes) <= set(previous.classes):
            return self.replace(spec=previous.spec, classes=previous.classes)
        return self

    def warm_start(self, previous: Target) -> Target:
        """Take the class names of the warm-start model's target, `previous`, if the data gives none."""
        if isinstance(previous, Classes) and not self.classes:
            return self.replace(classes=previous.classes)
        return self

    def output_size(self, loss_name: str | None) -> int:
        """The default size of the last layer: an output for each class, or one for two under the binary loss."""
        return 1 if loss_name == "binary" and len(self.classes) == 2 else self.spec.size

    def expand(self, targets: Tensor) -> Tensor:
        """One-hot encode a batch of class indices. A batch as wide as the output is returned as it is."""
        return one_hot(targets.reshape(-1), self.spec.size) if targets.shape[1] < self.spec.size else targets

    # Evaluation

    def probabilities(self, outputs: Array) -> Array:
        """Convert a network's outputs to probabilities, as [sample, class]."""
        outputs = outputs.reshape(-1, self.spec.size)
        if self.logits:
            outputs = np.exp(log_softmax(outputs))
        return outputs if self.spec.size > 1 else np.hstack([1 - outputs, outputs])

    def metrics(self) -> Metrics:
        return ClassMetrics(self)

    def baseline(self, targets: Array, source: InputFeature, autoencoder: bool) -> Baseline:
        """A baseline that predicts the class frequencies of `targets` for every sample."""
        indices = np.concatenate([class_indices(as_floats(targets[block])) for block in block_slices(*targets.shape)])
        counts = np.bincount(indices, minlength=len(self.names))
        priors = counts[-self.spec.size :] / len(indices)  # a single output is the second class's prior
        output = np.log(priors + 1e-30) if self.logits else priors
        return constant_baseline("the commonest class", output)

    def saliency_weights(self, output: Array) -> Array:
        return contrast_weights(output, chosen=output == output.max())

    # Predictions

    def to_json(self, output: Array) -> dict[str, Any]:
        (probabilities,) = self.probabilities(output)
        return {"label": self.names[probabilities.argmax()], "probability": float(probabilities.max().clip(0, 1))}

    def to_text(self, output: Array, file: Path) -> str:
        return "{label} ({probability:.1%})".format_map(self.to_json(output))

    def to_view(self, output: Array) -> PredictionView:
        fields = self.to_json(output)
        (probabilities,) = self.probabilities(output).clip(0, 1).tolist()
        return PredictionView(fields["label"], fields["probability"], dict(zip(self.names, probabilities, strict=True)))

    def csv_header(self) -> list[str]:
        return ["prediction", *(f"probability_{name}" for name in self.names)]

    def csv_rows(self, output: Array) -> list[list[object]]:
        (probabilities,) = self.probabilities(output)
        return [[self.names[probabilities.argmax()], probabilities]]


class ClassMetrics(Metrics):
    """Accuracy, AUC, precision, recall and F1 by class, and the confusion matrix."""

    main = "accuracy"  # the metric that `interval` gives a 95% confidence interval for
    greater_is_better = True
    displays: ClassVar = scores.DISPLAYS
    details = "confusion", "thresholds"  # long fields of `compute`, which the baseline's JSON leaves out

    def __init__(self, target: Classes) -> None:
        self._target = target
        self._names = target.names
        self._history = History()

    def update(self, outputs: Array, targets: Array) -> None:
        probabilities = self._target.probabilities(outputs).astype(np.float64)
        true_class = class_indices(targets).astype(np.intp)
        has_auc = len(self._names) <= MAX_AUC_CLASSES
        kept_probabilities = probabilities if has_auc else probabilities[:, :0]  # no columns, to save memory
        self._history.append(
            true_class=true_class,
            predicted_class=probabilities.argmax(axis=1),
            true_probability=probabilities[np.arange(len(true_class)), true_class],
            confidence=probabilities.max(axis=1),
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
            "auc": scores.macro_auc(probabilities, is_positive),
            **scores.classification_report(self._names, counts),
        }
        if class_count <= MAX_CONFUSION_CLASSES:
            values["confusion"] = self._confusion().tolist()
        if class_count == 2:
            values["thresholds"] = list(scores.threshold_metrics(probabilities[:, 1], true_class == 1))
        return values

    def interval(self) -> list[float]:
        is_correct = self._is_correct()
        return wilson_interval(is_correct.mean(), len(is_correct))

    def describe(self, value: float) -> str:
        return f"is right {format_share(value)} of the time"

    def sample_errors(self) -> Array:
        """0 for a correct sample, and 1 plus the predicted class's lead over the true one for a mistake."""
        return ~self._is_correct() * (1 + self._history["confidence"] - self._history["true_probability"])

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
        if "thresholds" in values:
            rows = [["from", "precision", "recall", "F1", "accuracy"]]
            for entry in values["thresholds"]:
                percentages = (f"{entry[name]:.1%}" for name in ("precision", "recall", "f1", "accuracy"))
                rows.append([f"{entry['threshold']:.0%}", *percentages])
            note = (
                f"The model says that {self._target.title} is '{self._names[1]}' from a probability of 50% on. "
                "A lower one would miss fewer, and raise more false alarms."
            )
            yield TextTable(f"Saying '{self._names[1]}' from another probability on", rows, note)

    @property
    def can_plot(self) -> bool:
        return len(self._names) <= MAX_CONFUSION_CLASSES

    def plot(self, context: PlotContext, path: Path) -> None:
        from netapix.plotting import charts

        if not self.can_plot:
            raise DataError(f"{path}: a confusion matrix is drawn for at most {MAX_CONFUSION_CLASSES:,} classes")
        charts.confusion_matrix(self._confusion(), self._names, self._target.title, path)
