"""`Model.forecast`: the forecasts of a table's series as the columns of a frame, named as in `run --csv`."""

import contextlib
from collections.abc import Sequence

import numpy as np

from netapix.backends.types import Array
from netapix.features.series.forecast import Forecast
from netapix.features.series.timelines import Timeline
from netapix.inference.query import Query


def forecast_columns(target: Forecast, query: Query, outputs: Sequence[Array | None]) -> dict[str, Array]:
    """A row for each step of each series that has an output."""
    assert query.table
    forecasts = [(query.origin(sample), output) for sample, output in enumerate(outputs) if output is not None]
    result_names = [*target.csv_header(), *target.appended_csv_header()]

    columns: dict[str, Array] = {}
    for name in forecasts[0][0].ids:
        labels = np.array([origin.ids[name] for origin, _ in forecasts]).repeat(target.horizon)
        is_typed_number = query.table[name].declared_kind == "number"
        columns[f"{name}_given" if name in result_names else name] = _to_numbers(labels) if is_typed_number else labels

    steps = np.arange(target.horizon)
    times = [_times(origin.timeline, origin.start + steps) for origin, _ in forecasts if origin.timeline]
    values = np.concatenate([target.lines(output) for _, output in forecasts], axis=1)  # [line, row, target]
    lines = values.swapaxes(1, 2).reshape(-1, values.shape[1])
    return columns | dict(zip(result_names, [np.concatenate(times), *lines], strict=True))


def _times(timeline: Timeline, steps: Array) -> Array:
    """The times of these steps as datetime64; as numbers without dates; or as text, to keep an offset from UTC."""
    if timeline.clock.counts_elapsed_time and not np.isnan(timeline.offsets).all():
        return np.array(timeline.format_times(steps))
    times = timeline.times_at(steps)
    if timeline.clock.unit != "number":
        return np.rint(1e6 * times).astype("datetime64[us]")
    return times if timeline.clock.step % 1 or (times % 1).any() else times.astype(np.int64)


def _to_numbers(labels: Array) -> Array:
    """Labels in the type that they came in, so that the frame can be joined to the user's. `007` stays text."""
    with contextlib.suppress(ValueError, OverflowError):
        numbers = labels.astype(np.int64)
        return numbers if (numbers.astype(str) == labels).all() else labels
    with contextlib.suppress(ValueError):
        return labels.astype(float) if any("." in label for label in labels) else labels
    return labels
