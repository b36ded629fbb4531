"""Classification: a target of one class for each sample."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np

from netapix import limits
from netapix.autograd.losses import one_hot
from netapix.autograd.tensor import Tensor
from netapix.backends.formulas import log_softmax
from netapix.backends.types import Array
from netapix.errors import ConfigError, DataError, format_list
from netapix.features.base import InputFeature
from netapix.features.class_metrics import BinaryMetrics, ClassMetrics
from netapix.features.decimals import NumberFormat
from netapix.features.diagnostics import Diagnostics
from netapix.features.metrics import Metrics
from netapix.features.scores import class_indices, format_cutoff
from netapix.features.table.spelling import LabelMatcher, count_labels
from netapix.features.target import NO_THRESHOLD, Baseline, HeldOut, PredictionView, Target, constant_baseline
from netapix.features.threshold import Threshold
from netapix.formats import files
from netapix.formats.raw import as_floats
from netapix.spec import Spec
from netapix.streams import block_slices

if TYPE_CHECKING:
    from netapix.features.series.backtest import Backtest
    from netapix.formats.tables.table import DataTable

NO_BY_YES = {"1": "0", "yes": "no", "true": "false", "y": "n", "t": "f", "positive": "negative"}
MAX_POSITIVE_SHARE = 1 / 3  # a class with less of the samples is the one that people look for
MAX_MIXED_CLASSES = 20  # up to this many, a word among numbers is a class, like "3+" beside 0, 1 and 2; beyond, a typo
ALWAYS_ALLOWED_CLASSES = 50  # a table may have more classes only if it has two rows for each on average


def default_positive(names: Sequence[str], counts: Array) -> str:
    """Of two classes, the one that says yes; or else one that is clearly the rarer; or else the second."""
    for name, other in (names, names[::-1]):
        if NO_BY_YES.get(name.lower()) == other.lower():
            return name
    return names[0] if counts[0] < MAX_POSITIVE_SHARE * counts.sum() else names[1]


def contrast_weights(chosen: Array) -> Array:
    """Saliency weights that contrast the `chosen` logits with the mean logit. A single logit gets ±1."""
    return 2.0 * chosen - 1 if chosen.size == 1 else chosen - 1 / chosen.size


def top_k(names: Sequence[str], probabilities: Array, count: int) -> dict[str, float]:
    """The `count` highest probabilities by name, highest first."""
    return {names[index]: float(probabilities[index]) for index in np.argsort(-probabilities, kind="stable")[:count]}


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
    has_probabilities: ClassVar[bool] = True

    classes: tuple[str, ...] = ()  # the class names; the original C program's files store none
    logits: bool = False  # True if the network ends without a softmax
    positive: str | None = None  # of two classes, the one that a threshold is for; by default the second
    threshold: Threshold | None = None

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
        are_two = len(self.names) == 2
        if self.positive is not None and not (are_two and self.positive in self.names):
            raise ValueError("its 'positive' is none of two classes")
        if self.threshold and not (are_two and len(self.threshold.cutoffs) <= 1):
            raise ValueError("its 'threshold' does not fit its classes")

    def describe(self) -> str:
        return f"one of {len(self.names)} classes ({format_list(self.names, 6)})"

    def summary(self) -> dict[str, Any]:
        fields = {"classes": self.classes, "logits": self.logits, "positive": self.positive, "threshold": self.cutoff}
        return super().summary() | fields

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
                f"but the network has {self.spec.size} outputs; set output={len(self.names)} on its last layer"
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

    # The threshold

    @property
    def positive_index(self) -> int:
        return 1 if self.positive is None else self.names.index(self.positive)

    @property
    def cutoff(self) -> float | None:
        """The probability from which the positive class is predicted, or None if the likeliest class is."""
        return self.threshold.cutoffs[0] if self.threshold and self.threshold.cutoffs else None

    def with_positive(self, name: str) -> Self:
        """Return a copy with this positive class, in any case of letters. Raises ConfigError if there is none."""
        matches = [name] if name in self.names else [other for other in self.names if other.lower() == name.lower()]
        if len(matches) != 1:
            raise ConfigError(f"positive={name} is none of the classes {format_list(self.names)}")
        return self.replace(positive=matches[0])

    @property
    def threshold_rule(self) -> str | None:
        return self.threshold.rule if self.threshold else None

    def with_threshold(self, rule: str) -> Self:
        if len(self.names) != 2:
            raise ConfigError(f"{NO_THRESHOLD}, and there are {len(self.names):,} classes")
        return self.replace(threshold=Threshold.from_rule(rule, 1), positive=self.names[self.positive_index])

    @property
    def needs_calibration(self) -> bool:
        return self.threshold is not None and not self.threshold.cutoffs

    def calibrate(self, held_out: HeldOut) -> Self:
        assert self.threshold
        index = self.positive_index
        probabilities = self.probabilities(held_out.outputs)[:, [index]]
        is_positive = class_indices(held_out.targets)[:, None] == index
        return self.replace(
            threshold=self.threshold.fit(probabilities, is_positive, held_out.weights, [self.names[index]])
        )

    def describe_threshold(self) -> str | None:
        if self.cutoff is None:
            return None
        return f"The model says '{self.positive}' from a probability of {format_cutoff(self.cutoff)} on."

    def decide(self, probabilities: Array) -> Array:
        """The index of each sample's predicted class, from [sample, class]."""
        if self.cutoff is None:
            return probabilities.argmax(axis=1)
        is_positive = probabilities[:, self.positive_index].astype(np.float64) >= self.cutoff
        return np.where(is_positive, self.positive_index, 1 - self.positive_index)

    # Evaluation

    def probabilities(self, outputs: Array) -> Array:
        """Convert a network's outputs to probabilities, as [sample, class]."""
        outputs = outputs.reshape(-1, self.spec.size)
        if self.logits:
            outputs = np.exp(log_softmax(outputs))
        return outputs if self.spec.size > 1 else np.hstack([1 - outputs, outputs])

    def metrics(self) -> Metrics:
        return BinaryMetrics(self) if len(self.names) == 2 else ClassMetrics(self)

    def baseline_metrics(self, backtest: Backtest | None) -> Metrics:
        return self.replace(threshold=None).metrics()

    def baseline(self, targets: Array, source: InputFeature, autoencoder: bool) -> Baseline:
        """A baseline that predicts the class frequencies of `targets` for every sample."""
        indices = np.concatenate([class_indices(as_floats(targets[block])) for block in block_slices(*targets.shape)])
        counts = np.bincount(indices, minlength=len(self.names))
        priors = counts[-self.spec.size :] / len(indices)  # a single output is the second class's prior
        output = np.log(priors + 1e-30) if self.logits else priors
        return constant_baseline("the commonest class", output)

    def saliency_weights(self, output: Array) -> Array:
        (index,) = self.decide(self.probabilities(output))
        chosen = np.full(output.shape, index) if output.size == 1 else to_one_hot(index, output.size)
        return contrast_weights(chosen.reshape(output.shape))

    # Predictions

    def to_json(self, output: Array) -> dict[str, Any]:
        probabilities = self.probabilities(output)
        (index,) = self.decide(probabilities)
        return {"label": self.names[index], "probability": float(probabilities[0, index].clip(0, 1))}

    def likeliest(self, output: Array, count: int) -> dict[str, float]:
        (probabilities,) = self.probabilities(output).clip(0, 1)
        return top_k(self.names, probabilities, count)

    def to_text(self, output: Array, file: Path) -> str:
        return "{label} ({probability:.1%})".format_map(self.to_json(output))

    def to_view(self, output: Array) -> PredictionView:
        fields = self.to_json(output)
        (probabilities,) = self.probabilities(output).clip(0, 1).tolist()
        return PredictionView(fields["label"], fields["probability"], dict(zip(self.names, probabilities, strict=True)))

    def csv_header(self) -> list[str]:
        return ["prediction", *(f"probability_{name}" for name in self.names)]

    def csv_rows(self, output: Array) -> list[list[object]]:
        probabilities = self.probabilities(output)
        (index,) = self.decide(probabilities)
        return [[self.names[index], probabilities[0]]]

    def appended_csv_header(self) -> list[str]:
        return ["probability"]

    def appended_csv_cells(self, output: Array, row: int) -> list[object]:
        probabilities = self.probabilities(output)
        return [probabilities[0, self.decide(probabilities)]]
