"""`Metrics`, the accumulator that each kind of target implements, and confidence intervals."""

import abc
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.errors import DataError, pluralize

BOOTSTRAP_RESAMPLES = 1000
MAX_BOOTSTRAP_GROUPS = 500  # samples are resampled in groups, which bounds the work
SERIES_BLOCK_SAMPLES = 30  # consecutive samples in a group of the block bootstrap
MIN_SERIES_BLOCKS = 10  # a short series gets shorter groups, so as to have this many
FEW_SAMPLES = 20  # on fewer, one sample moves an accuracy by over five points
Z_95 = 1.96


def format_value(value: object) -> str:
    """A number, a list or a label as text for people."""
    if isinstance(value, list):
        return ", ".join(map(format_value, value)) or "none"
    if isinstance(value, float):  # millions are written out
        return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:,.6g}"
    return str(value)


def format_share(share: float) -> str:
    """A share as a percentage that rounds to 0% or 100% only if it is that."""
    if 0 < share < 0.0005:
        return "under 0.1%"
    return "over 99.9%" if 0.9995 <= share < 1 else f"{share:.1%}"


def format_contrast(prediction: object, truth: object) -> str:
    """A wrong prediction beside the truth, with all their digits if they would otherwise look the same."""
    texts = [format_value(prediction), format_value(truth)]
    if isinstance(prediction, float) and isinstance(truth, float) and texts[0] == texts[1]:
        texts = [f"{prediction:,.12g}", f"{truth:,.12g}"]
    return "said {}, but it is {}".format(*texts)


class Display(NamedTuple):
    """A metric's title and number format. `meaning` is a sentence that explains it in the report."""

    title: str
    formatter: Callable[[Any], str] = format_value
    meaning: str = ""

    def format(self, value: float | None) -> str:
        return "-" if value is None else self.formatter(value)


class TextTable(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header
    note: str = ""  # explains its terms in the report


class Chart(NamedTuple):
    """A further picture for the report."""

    title: str
    note: str
    draw: Callable[[Path], None]


@dataclass(frozen=True)
class Detections:
    """How one class was found, where that says more than the accuracy."""

    name: str
    true_positives: int
    support: int
    predicted: int
    has_threshold: bool

    def describe(self) -> str:
        """In plain words, to follow "the model"."""
        false_alarms = pluralize(self.predicted - self.true_positives, "false alarm")
        return f"finds {self.true_positives:,} of the {self.support:,} that are '{self.name}', with {false_alarms}"


@dataclass(frozen=True)
class MainScore:
    """The main metric of a model and of its baseline, on the same samples."""

    samples: int
    value: float
    baseline_value: float
    baseline_name: str
    seen_in_training: int = 0  # samples of which an exact copy was trained on
    detections: Detections | None = None


class Example(NamedTuple):
    """One sample with its prediction, for a plot or a report.

    Image values run from 0 to 1. A mask has each pixel's class, and -1 for a pixel to ignore.
    """

    image: Array | None  # the input, if it is an image
    output: Array
    truth: Array


class PlotContext(NamedTuple):
    """What a plot may need besides its own accumulator."""

    example: Callable[[int], Example]
    baseline: "Metrics"
    baseline_name: str


class Metrics(abc.ABC):
    """Accumulates a target's metrics over batches, as in torchmetrics: `update` for each batch, then `compute`."""

    main: ClassVar[str]  # the name of the main metric, which gets a confidence interval
    greater_is_better: ClassVar[bool | None] = None  # of the main metric; None if the kind does not say
    displays: ClassVar[Mapping[str, Display]]  # the scalars of `compute` that people are shown
    details: ClassVar[tuple[str, ...]] = ()  # long fields of `compute`, which the baseline's JSON leaves out

    @abc.abstractmethod
    def update(self, outputs: Array, targets: Array) -> None:
        """Add a batch. `outputs` and `targets` are [sample, value], in the user's units."""

    @abc.abstractmethod
    def compute(self) -> dict[str, Any]:
        """The fields of `evaluate --json`."""

    @abc.abstractmethod
    def sample_errors(self) -> Array:
        """An error for each sample so far: 0 if it is correct, and higher for a worse mistake."""

    @abc.abstractmethod
    def mistake(self, index: int) -> dict[str, Any]:
        """One sample's entry among the mistakes of `evaluate --json`.

        The default `format_mistake` needs its `truth` and `prediction`.
        """

    def worst(self, count: int) -> list[int]:
        """The indices of up to `count` mistakes, worst first."""
        errors = self.sample_errors()
        ranking = np.argsort(-errors, kind="stable")[:count]
        return [index for index in ranking.tolist() if errors[index] > 0]

    def warnings(self, baseline_name: str) -> list[str]:
        """What the metrics say against relying on the model."""
        return []

    def loss_warning(self, loss: str, baseline_loss: str) -> str | None:
        """What it means if the model's loss is above the baseline's. None if the two cannot be compared."""
        return None

    def detections(self) -> Detections | None:
        return None

    def interval(self) -> list[float] | None:
        """The 95% confidence interval of the main metric."""
        return None

    def describe(self, value: float) -> str:
        """A value of the main metric in plain words, to follow "the model"."""
        display = self.displays[self.main]
        return f"gets {display.format(value)} as its {display.title}"

    @property
    def qualifier(self) -> str:
        """What completes `describe` at its first use, such as the metric's name in brackets."""
        return ""

    def is_no_better(self, score: MainScore) -> bool:
        """True if the baseline's figure is known to be as good as the model's."""
        if self.greater_is_better is None:
            return False
        return score.value <= score.baseline_value if self.greater_is_better else score.value >= score.baseline_value

    def verdict(self, score: MainScore, interval: Sequence[float] | None = None) -> str:
        """How good a model is beside its baseline, in plain sentences that follow "On 100 samples, "."""
        subject = f"the model {score.detections.describe()}. In all, it" if score.detections else "the model"
        text = (
            f"{subject} {self.describe(score.value)}{self.qualifier}. "
            f"Simply answering with {score.baseline_name} {self.describe(score.baseline_value)}."
        )
        gives_up_accuracy = score.detections and score.detections.has_threshold
        if self.greater_is_better is None or gives_up_accuracy:
            return text
        if self.is_no_better(score):
            return f"{text} So the model is no better than that."
        if interval:
            low, high = interval
            is_doubtful = low <= score.baseline_value <= high
        else:
            is_doubtful = score.samples < FEW_SAMPLES
        if is_doubtful:
            return f"{text} With so few samples, the model's lead could be chance."
        return text

    def format_mistake(self, mistake: Mapping[str, Any]) -> str:
        return format_contrast(mistake["prediction"], mistake["truth"])

    def extra_rows(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Further rows of the main table, by title. `values` is the result of `compute`."""
        return {}

    def tables(self, values: Mapping[str, Any]) -> Iterator[TextTable]:
        """Tables that follow the main one."""
        return iter(())

    @property
    def can_plot(self) -> bool:
        return type(self).plot is not Metrics.plot

    def plot(self, context: PlotContext, path: Path) -> None:
        raise DataError(f"{path}: this kind of target has no plot")

    def charts(self) -> Iterator[Chart]:
        return iter(())


class History:
    """Named arrays with a row for each sample, which grow batch by batch."""

    def __init__(self) -> None:
        self._batches: dict[str, list[Array]] = {}

    def append(self, **arrays: Array) -> None:
        for name, values in arrays.items():
            self._batches.setdefault(name, []).append(np.array(values))  # a view would keep its whole batch alive

    def __getitem__(self, name: str) -> Array:
        if len(self._batches[name]) > 1:
            self._batches[name] = [np.concatenate(self._batches[name])]
        return self._batches[name][0]


def wilson_bounds(proportions: Array, counts: Array, z: float) -> tuple[Array, Array]:
    """The ends of Wilson's score intervals of `z` standard errors, for `proportions` among so many samples."""
    centres = proportions + z**2 / (2 * counts)
    margins = z * np.sqrt(proportions * (1 - proportions).clip(0) / counts + z**2 / (4 * counts**2))
    denominators = 1 + z**2 / counts
    return (centres - margins) / denominators, (centres + margins) / denominators


def wilson_interval(proportion: float, count: int) -> list[float]:
    """The Wilson score interval, at 95%, of a `proportion` among `count` samples."""
    ends = wilson_bounds(np.array(proportion, float), np.array(count, float), Z_95)
    return [min(1, max(0, float(end))) for end in ends]


def bootstrap_interval(
    terms: Array, statistic: Callable[[Array], float] = np.mean, in_time_order: bool = False
) -> list[float]:
    """The 95% bootstrap interval of `statistic(terms.mean(axis=0))`, where `terms` is [sample, term]."""
    sample_count = len(terms)
    generator = np.random.default_rng(0)
    if in_time_order:  # a block bootstrap, since neighbours in a series have correlated errors
        order = np.arange(sample_count)
        group_count = max(sample_count // SERIES_BLOCK_SAMPLES, min(sample_count, MIN_SERIES_BLOCKS))
    else:
        order = generator.permutation(sample_count)
        group_count = sample_count
    group_count = min(MAX_BOOTSTRAP_GROUPS, group_count)

    group_starts = np.linspace(0, sample_count, group_count, endpoint=False).astype(int)
    terms_and_ones = np.column_stack([terms, np.ones(sample_count)])  # the ones count each resample's size
    group_sums = np.add.reduceat(terms_and_ones[order], group_starts)
    draws = generator.multinomial(group_count, np.full(group_count, 1 / group_count), BOOTSTRAP_RESAMPLES)
    totals = draws @ group_sums
    means = totals[:, :-1] / totals[:, -1:]
    return np.quantile([statistic(mean) for mean in means], [0.025, 0.975]).tolist()
