"""`Metrics`: an accumulator of how well some outputs match their targets, and how to show that."""

import abc
import math
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.errors import DataError

RESAMPLES = 1000
MAX_GROUPS = 500  # of samples that are resampled together
Z_95 = 1.96


def format_value(value: object) -> str:
    if isinstance(value, list):
        return ", ".join(map(format_value, value)) or "none"
    if isinstance(value, float):  # millions are written out
        return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:,.6g}"
    return str(value)


class Display(NamedTuple):
    """How a metric is shown to people."""

    title: str
    formatter: Callable[[Any], str] = format_value

    def format(self, value: float | None) -> str:
        return "-" if value is None else self.formatter(value)


class TextTable(NamedTuple):
    title: str
    rows: list[list[str]]  # the first is the header


class Example(NamedTuple):
    """One sample, to draw. Images run from 0 to 1; a mask has each pixel's class, and -1 for one to ignore."""

    image: Array | None  # the input, if it is one
    output: Array
    truth: Array


class PlotContext(NamedTuple):
    """What a plot may need besides its own accumulator."""

    example: Callable[[int], Example]
    baseline: "Metrics"
    baseline_name: str
    times: Array | None = None  # of the samples of a series
    series: Array | None = None  # the number of each one's series


class Metrics(abc.ABC):
    main: ClassVar[str]  # the name of the metric that matters most
    displays: ClassVar[Mapping[str, Display]]  # the scalars of `compute` that people are shown
    details: ClassVar[tuple[str, ...]] = ()  # fields of `compute` that are too long to give for the baseline too

    @abc.abstractmethod
    def update(self, outputs: Array, targets: Array) -> None:
        """Add a batch. Both are [sample, value] in the user's units."""

    @abc.abstractmethod
    def compute(self) -> dict[str, Any]:
        """The fields of `evaluate --json`."""

    @abc.abstractmethod
    def sample_errors(self) -> Array:
        """Above 0 for each sample that is a mistake, and higher for a worse one."""

    @abc.abstractmethod
    def mistake(self, index: int) -> dict[str, Any]:
        """What `evaluate --json` says of one sample. By default people are shown its `truth` and `prediction`."""

    def interval(self) -> list[float] | None:
        """The 95% confidence interval of the main metric."""
        return None

    def format_mistake(self, mistake: Mapping[str, Any]) -> str:
        return f"said {format_value(mistake['prediction'])}, but it is {format_value(mistake['truth'])}"

    def extra_rows(self, values: Mapping[str, Any]) -> dict[str, str]:
        """Further lines of the main table, by title, from what `compute` gave."""
        return {}

    def tables(self, values: Mapping[str, Any]) -> Iterator[TextTable]:
        """Tables that follow the main one."""
        return iter(())

    @property
    def can_plot(self) -> bool:
        return type(self).plot is not Metrics.plot

    def plot(self, context: PlotContext, path: Path) -> None:
        raise DataError(f"{path}: this kind of target has no plot")


class History:
    """Arrays with a row for each sample, which grow batch by batch."""

    def __init__(self) -> None:
        self._batches: dict[str, list[Array]] = {}

    def append(self, **arrays: Array) -> None:
        for name, values in arrays.items():
            self._batches.setdefault(name, []).append(np.array(values))  # a view would keep its whole batch alive

    def __getitem__(self, name: str) -> Array:
        if len(self._batches[name]) > 1:
            self._batches[name] = [np.concatenate(self._batches[name])]
        return self._batches[name][0]


def wilson_interval(share: float, count: int) -> list[float]:
    centre = share + Z_95**2 / (2 * count)
    reach = Z_95 * math.sqrt(share * (1 - share) / count + Z_95**2 / (4 * count**2))
    return [min(1, max(0, end / (1 + Z_95**2 / count))) for end in (centre - reach, centre + reach)]


def bootstrap_interval(
    terms: Array, statistic: Callable[[Array], float] = np.mean, in_time_order: bool = False
) -> list[float]:
    """The 95% interval of a `statistic` of the means of [sample, term], from resampling groups of samples."""
    count = len(terms)
    generator = np.random.default_rng(0)
    # Neighbours in a series err alike, so they are resampled together.
    order = np.arange(count) if in_time_order else generator.permutation(count)
    groups = max(count // 30, min(count, 10)) if in_time_order else count
    starts = np.linspace(0, count, min(MAX_GROUPS, groups), endpoint=False).astype(int)
    sums = np.add.reduceat(np.column_stack([terms, np.ones(count)])[order], starts)
    totals = generator.multinomial(len(sums), np.full(len(sums), 1 / len(sums)), RESAMPLES) @ sums
    return np.quantile([statistic(total[:-1] / total[-1]) for total in totals], [0.025, 0.975]).tolist()
