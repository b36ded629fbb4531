"""A table in time order, of which each sample is a window; and the forecast that follows from one."""

import dataclasses
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.errors import DataError, listing
from netapix.features.clock import FEATURES, Clock, calendar
from netapix.features.columns.base import Column
from netapix.features.columns.category import Category
from netapix.features.columns.number import Number
from netapix.features.numbers import Numbers
from netapix.features.table import KINDS, TableInput
from netapix.formats.description import Scaling
from netapix.spec import Spec

if TYPE_CHECKING:
    from netapix.formats.table import Table


class Timeline(NamedTuple):
    """One series, with a row for each step that has one."""

    names: dict[str, str]  # the cells that tell it from the others
    rows: Array  # of the table
    times: Array
    slots: Array  # steps since its first
    values: Array  # [row, channel], with NaN for a gap


def runs_of(table: "Table", time: Column, keys: Sequence[str]) -> Iterator[tuple[dict[str, str], Array, Array]]:
    """Each series' names, and its rows and their times in time order. Rows without a time are left out."""
    times = time.read(table).reshape(len(table), -1)[:, 0]
    labels = [table.labels(name) for name in keys]
    groups = [own.rank("dense").to_numpy() for own in labels]
    order = np.lexsort((times, *groups[::-1]))
    order = order[~np.isnan(times[order])]
    if not len(order):
        raise DataError(f"{table.source}: no row has a value for {time.name}")
    cuts = np.flatnonzero(sum((np.diff(own[order]) != 0 for own in groups), np.zeros(len(order) - 1))) + 1
    for rows in np.split(order, cuts):
        yield {name: own[int(rows[0])] for name, own in zip(keys, labels, strict=True)}, rows, times[rows]


@dataclass(frozen=True)
class Series:
    """How a table becomes samples. A sample is a `window` of channels, and then the calendar of the step after it."""

    time: Column
    keys: tuple[str, ...]
    channels: tuple[Column, ...]  # the targets come first; a last channel flags the steps that were filled in
    targets: int
    clock: Clock
    window: int
    horizon: int
    features: tuple[str, ...] = ()  # of the calendar
    season: int = 1  # the naive forecast repeats the value of so many steps before

    def stored(self) -> dict[str, Any]:
        time, *channels = ({"name": column.name} | column.stored() for column in (self.time, *self.channels))
        return vars(self) | {"time": time, "channels": channels, "clock": dataclasses.asdict(self.clock)}

    @staticmethod
    def of(stored: Mapping[str, Any], inputs: int) -> "Series":
        """Raises ValueError if it is malformed."""
        try:
            time, *channels = (
                KINDS[own.pop("kind")](**own) for own in map(dict, (stored["time"], *stored["channels"]))
            )
            parts = {"time": time, "channels": tuple(channels), "clock": Clock(**stored["clock"])}
            series = Series(**{**stored, **parts, "keys": tuple(stored["keys"]), "features": tuple(stored["features"])})
            counts = series.targets, series.window, series.horizon, series.season
            if (
                all(type(count) is int and count > 0 for count in counts)
                and series.season <= series.window
                and series.size == inputs
                and series.clock.step > 0 <= series.clock.seconds
            ):
                return series
        except (KeyError, TypeError):
            pass
        raise ValueError("its 'series' is malformed")

    @property
    def widths(self) -> list[int]:
        return [len(column.values) if isinstance(column, Category) else 1 for column in self.channels]

    @property
    def window_spec(self) -> Spec:
        return Spec.of(self.window, sum(self.widths) + 1)

    @property
    def size(self) -> int:
        return self.window_spec.size + sum(FEATURES[name] for name in self.features)

    def timelines(self, table: "Table") -> list[Timeline]:
        """It says what it had to mend."""
        columns = [column.read(table)[:, None] for column in self.channels]
        pairs = zip(self.channels, columns, strict=True)
        values = np.hstack(
            [
                own == 1 + np.arange(len(column.values)) if isinstance(column, Category) else own
                for column, own in pairs
            ],
            dtype=float,
        )
        found, mended, timed = [], Counter[str](), 0
        for names, rows, times in runs_of(table, self.time, self.keys):
            slots = self.clock.slots(times, times[0])
            is_last, own = np.append(np.diff(slots) > 0, True), np.nan_to_num(values[rows], nan=np.inf)
            dropped = np.flatnonzero(~is_last)
            same = np.equal(own[dropped], own[dropped + 1]).all(axis=1)
            line = Timeline(names, rows[is_last], times[is_last], slots[is_last], values[rows[is_last]])
            mended["put the rows in time order"] |= bool((np.diff(line.rows) < 0).any())
            mended["dropped {} repeated rows"] += int(np.sum(same))
            mended["dropped {} rows for a later one of the same step"] += int((~same).sum())
            mended["filled {} missing steps from the step before"] += int(line.slots[-1]) + 1 - len(line.rows)
            mended["filled {} empty cells from the row before"] += int(np.isnan(line.values).sum())
            found.append(line)
            timed += len(rows)
        mended["left out {} rows without a time"] = len(table) - timed
        if said := [text.format(f"{count:,}") for text, count in mended.items() if count]:
            notices.note(f"{table.source}: {'; '.join(said)}")
        return found

    def windows(self, line: Timeline, slots: Array, times: Array) -> Array:
        """The samples that forecast from these steps on. Each step in a window takes the latest row up to it."""
        places = np.where(np.isnan(line.values), 0, np.arange(len(line.rows))[:, None])
        filled = np.take_along_axis(line.values, np.maximum.accumulate(places), 0)
        wanted = slots[:, None] + np.arange(-self.window, 0)
        rows = (np.searchsorted(line.slots, wanted, "right") - 1).clip(0)
        flags = (line.slots[rows] != wanted) | np.isnan(line.values[rows, : self.targets]).any(axis=2)
        windows = np.concatenate([filled[rows], flags[..., None]], axis=2)
        return np.hstack([windows.reshape(len(slots), -1), calendar(times, self.features)])

    def futures(self, line: Timeline, slots: Array) -> Array:
        """The targets from these steps on, with NaN where there is none."""
        wanted = slots[:, None] + np.arange(self.horizon)
        rows = np.searchsorted(line.slots, wanted).clip(max=len(line.slots) - 1)
        return np.where((line.slots[rows] == wanted)[..., None], line.values[rows, : self.targets], np.nan).reshape(
            len(slots), -1
        )

    def naive(self, inputs: Array) -> Array:
        windows = inputs[:, : self.window_spec.size].reshape(len(inputs), self.window, -1)
        return np.nan_to_num(windows[:, np.arange(self.horizon) % self.season - self.season, : self.targets]).reshape(
            len(inputs), -1
        )


@dataclass(frozen=True)
class SeriesInput(TableInput):
    series: Series = field(kw_only=True)

    def described(self) -> dict[str, Any]:
        return super().described() | {"series": self.series.stored()}

    def measured(self, values: Array, rows: Array) -> Self:
        """One scaling for each number, from the training windows' last steps, which lie before their targets."""
        series, (window, channels) = self.series, self.series.window_spec.shape
        last, figures = values[rows, (window - 1) * channels : window * channels], np.tile([0.0, 1.0], (channels, 1))
        for column, stop in zip(series.channels, itertools.accumulate(series.widths), strict=True):
            if isinstance(column, Number) and len(own := last[:, stop - 1][~np.isnan(last[:, stop - 1])]):
                figures[stop - 1] = own.mean(dtype=float), own.std(dtype=float) if own.std(dtype=float) > 1e-30 else 1
        figures = np.vstack(
            [np.tile(figures, (window, 1)), np.tile([0.0, 1.0], (self.spec.size - window * channels, 1))]
        )
        return self.replace(scaling=Scaling(*map(tuple, figures.T.tolist())))

    def target_scaling(self) -> Scaling | None:
        """That of the same columns in the window, so that a network can carry their level over."""
        series = self.series
        return self.scaling and Scaling(*(figure[: series.targets] * series.horizon for figure in self.scaling))

    def places(self) -> dict[str, Array]:
        series, spec = self.series, self.series.window_spec
        parts = np.split(np.arange(spec.size).reshape(spec.shape), np.cumsum(series.widths), axis=1)
        found = {column.name: own.ravel() for column, own in zip(series.channels, parts, strict=False)}
        return found | ({series.time.name: np.arange(spec.size, self.spec.size)} if series.features else {})

    def latest(self, table: "Table") -> Iterator[tuple[Timeline, Array, Array]]:
        """For each series: the times after its last row, and the sample that forecasts them."""
        series, table.usual_decimal = self.series, table.usual_decimal or self.decimal
        for line in series.timelines(table):
            # Rows that are laid out ahead, with no target yet, are the ones to forecast.
            if not len(known := np.flatnonzero(~np.isnan(line.values[:, : series.targets]).all(axis=1))):
                raise DataError(f"{table.source}: a forecast needs earlier values of {series.channels[0].name}")
            line = Timeline(line.names, *(own[: known[-1] + 1] for own in line[1:]))
            if line.slots[-1] + 1 < series.window:
                which = f"series {listing(list(line.names.values()))}" if line.names else "it"
                notices.warn(
                    f"{table.source}: the model goes by {series.window} steps, and {which} has {line.slots[-1] + 1}"
                )
            times = series.clock.after(line.times[-1], np.arange(1, series.horizon + 1))
            yield line, times, series.windows(line, line.slots[-1:] + 1, times[:1])[0]

    def read(self, table: "Table", otherwise: tuple[str, ...] | None = None) -> Array:
        return np.stack([values for _, _, values in self.latest(table)])


@dataclass(frozen=True)
class Forecast(Numbers):
    """Step by step, and within a step column by column. Its targets may have gaps."""

    in_order = True

    def _steps(self, output: Array) -> Array:
        return output.reshape(-1, len(self.columns or ()))

    def compare(self, outputs: Array, targets: Array) -> Array:
        """The mean absolute and squared error; then the truth and the forecast of the first target's first step."""
        misses = outputs.astype(np.float64) - targets
        return np.column_stack([np.nanmean(abs(misses), 1), np.nanmean(misses**2, 1), targets[:, 0], outputs[:, 0]])

    def figures(self, compared: Array, targets: Array) -> dict[str, Any]:
        return {"mae": compared[:, 0].mean(), "rmse": math.sqrt(compared[:, 1].mean())}

    def answer(self, output: Array) -> dict[str, Any]:
        steps = self._steps(output)
        return {"forecast": (steps[:, 0] if steps.shape[1] == 1 else steps).tolist()}

    def rows(self, output: Array) -> list[dict[str, Any]]:
        return [self.cells(step) for step in self._steps(output)]

    def in_words(self, output: Array, file: object) -> str:
        columns = zip(self.columns or (), self._steps(output).T.tolist(), strict=True)
        return "; ".join(f"{name} {listing([f'{value:.7g}' for value in values], 24)}" for name, values in columns)
