"""Times as people write them, and the columns that tell series apart. None of it needs a trained network."""

from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

from netapix.config.settings import Settings
from netapix.data.source import ReadOptions
from netapix.data.sources import open_source
from netapix.errors import NetapixError
from tests.series.support import days, saved, shops

DAILY = pd.date_range(end="2023-12-31", periods=60)
MONTHLY = pd.date_range(end="2023-12-01", periods=60, freq="MS")
QUARTERLY = pd.period_range(end="2023Q4", periods=40, freq="Q")
WEEKLY = pd.date_range(end="2023-12-25", periods=120, freq="W-MON")
HOURLY = pd.date_range(end="2023-12-31 23:00", periods=60, freq="h")
OFFICE_HOURS = pd.date_range("2023-11-27 09:00", periods=200, freq="bh")
TENTHS = pd.date_range("2024-01-01", periods=51, freq="100ms")
MONTH_FORMS = "%Y%m", "%b %Y", "%b-%y", "%m/%Y", "%Y.%m"


def timeline_of(columns, as_file=True, **keys):
    frame = pd.DataFrame({name: list(values) for name, values in columns.items()})
    frame["y"] = np.arange(len(frame))
    settings = Settings(time=",".join(columns), target="y", **keys)
    (timeline,) = open_source(Path(saved(frame)) if as_file else frame, ReadOptions(settings)).timelines
    return timeline


def next_times(timeline):
    """It also checks that every row is a step of its own, in order and without a gap."""
    count = len(timeline.rows)
    assert timeline.step_indices.tolist() == timeline.targets[:, 0].tolist() == list(range(count))
    return timeline.format_times(count + np.arange(2))


@pytest.mark.parametrize("as_file", [True, False])
@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"t": DAILY.strftime("%Y%m%d").astype(int)}, ["2024-01-01", "2024-01-02"]),
        ({"t": DAILY.strftime("%Y%m%d").astype(float)}, ["2024-01-01", "2024-01-02"]),
        ({"day": DAILY.day, "month": DAILY.month, "year": DAILY.year}, ["2024-01-01", "2024-01-02"]),
        ({"year": MONTHLY.year, "month": MONTHLY.month}, ["2024-01-01", "2024-02-01"]),
        ({"Jahr": MONTHLY.year, "Monat": MONTHLY.month}, ["2024-01-01", "2024-02-01"]),
        ({"year": MONTHLY.year, "month": MONTHLY.strftime("%B")}, ["2024-01-01", "2024-02-01"]),
        *(({"t": MONTHLY.strftime(form)}, ["2024-01-01", "2024-02-01"]) for form in MONTH_FORMS),
        *(({"t": QUARTERLY.strftime(form)}, ["2024-01-01", "2024-04-01"]) for form in ["%YQ%q", "Q%q %Y", "%Y-Q%q"]),
        ({"year": QUARTERLY.year, "period": QUARTERLY.quarter}, ["2024-01-01", "2024-04-01"]),
        ({"t": WEEKLY.strftime("%G-W%V")}, ["2024-01-01", "2024-01-08"]),
        ({"year": WEEKLY.isocalendar().year, "week": WEEKLY.isocalendar().week}, ["2024-01-01", "2024-01-08"]),
        ({"date": HOURLY.date, "time": HOURLY.strftime("%H:%M")}, ["2024-01-01 00:00:00", "2024-01-01 01:00:00"]),
        ({"date": HOURLY.normalize(), "hr": HOURLY.hour}, ["2024-01-01 00:00:00", "2024-01-01 01:00:00"]),
        ({"t": OFFICE_HOURS}, ["2024-01-01 09:00:00", "2024-01-01 10:00:00"]),
        ({"t": HOURLY[-1] - pd.to_timedelta([7 * week + day for week in range(20) for day in (2, 4, 6)][::-1], "D")},
         ["2024-01-01 23:00:00", "2024-01-03 23:00:00"]),
        ({"t": range(200_001, 200_046)}, ["200046", "200047"]),
        ({"t": pd.date_range(end="2023-12-15", periods=48, freq="SMS")}, ["2024-01-01", "2024-01-15"]),
        ({"t": pd.date_range(end="2024-02-15", periods=48, freq="SME")}, ["2024-02-29", "2024-03-15"]),
        ({"t": pd.date_range(end="2023-12-18", periods=48, freq="14D")}, ["2024-01-01", "2024-01-15"]),
        ({"t": MONTHLY[:-10] + pd.Timedelta(days=27)}, ["2023-03-28", "2023-04-28"]),
        ({"t": pd.date_range(end="2023-02-28", periods=48, freq="ME")}, ["2023-03-31", "2023-04-30"]),
        ({"t": TENTHS}, ["2024-01-01 00:00:05.100", "2024-01-01 00:00:05.200"]),
        ({"t": range(200_001, 200_301)}, ["200301", "200302"]),
        ({"t": range(1960, 2024)}, ["2024", "2025"]),
    ],
)  # fmt: skip
def test_the_times_go_on(columns, expected, as_file):
    assert next_times(timeline_of(columns, as_file)) == expected


def test_summer_time_neither_loses_an_hour_nor_moves_a_day():
    hours = pd.date_range("2024-10-26", periods=48, freq="h", tz="Europe/Berlin")
    assert next_times(timeline_of({"t": hours})) == ["2024-10-27 23:00:00+01:00", "2024-10-28 00:00:00+01:00"]
    midnights = pd.date_range("2024-10-01", periods=40, tz="Europe/Berlin")
    assert next_times(timeline_of({"t": midnights})) == ["2024-11-10", "2024-11-11"]


def test_a_typed_time_keeps_its_offset():
    times = pl.Series(pd.date_range("2024-10-26", periods=48, freq="h").to_numpy())
    frame = pl.DataFrame({"t": times.dt.replace_time_zone("UTC").dt.convert_time_zone("Europe/Berlin"), "y": range(48)})
    (timeline,) = open_source(frame, ReadOptions(Settings(time="t", target="y"))).timelines
    assert next_times(timeline)[0] == "2024-10-28 01:00:00+01:00"


def test_a_format_and_a_step_overrule_the_guess():
    assert next_times(timeline_of({"t": DAILY.strftime("%d|%m|%Y")}, time_format="%d|%m|%Y"))[0] == "2024-01-01"
    seconds = 1_704_067_200 + 3600 * np.arange(-30, 0)
    assert next_times(timeline_of({"t": seconds}, time_format="%s"))[0] == "2024-01-01 00:00:00"
    assert timeline_of({"t": DAILY[::2]}, step="1 day").step_indices.tolist() == list(range(0, 60, 2))


@pytest.mark.parametrize(
    ("times", "keys", "message"),
    [
        (HOURLY, {"step": "day"}, "share a step of 1 day"),
        (DAILY, {"step": "fortnight"}, "write it like"),
        (range(50), {"step": "day"}, "the step is a number too"),
        (DAILY, {"time_format": "%d.%m"}, "needs a year"),
        ([f"{year}/{year - 1999:02}" for year in range(2000, 2012)], {}, "fiscal year"),
        ([*WEEKLY.strftime("%G-W%V"), "2023-W53"], {}, "'2023-W53' is not a date"),
        (DAILY.strftime("%d|%m|%Y"), {}, "give their form"),
        (DAILY.strftime("%b-%d")[-31:], {}, "four digits"),
        (pd.date_range("1960", periods=240, freq="MS").strftime("%b-%y"), {}, "four digits"),
        ([*DAILY.strftime("%Y%m%d"), "20231232"], {}, "'20231232' is not a date"),
    ],
)
def test_doubtful_times_are_refused(times, keys, message):
    with pytest.raises(NetapixError, match=message):
        timeline_of({"t": times}, **keys)


@pytest.mark.parametrize(
    ("times", "step"),
    [(days(400), "1 day"), (range(400), "1"), (pd.date_range("1980", periods=400, freq="MS"), "1 month")],
)
def test_steps_that_are_mostly_left_out_are_still_steps(netapix, times, step):
    frame = pd.DataFrame({"day": times, "sales": 1})[np.random.default_rng(0).random(400) < 0.25]
    said = netapix("init", saved(frame), "--time", "day").stderr
    assert f"steps of {step} have no row" in said and "If they mean 0, add their rows" in said


def test_series_that_take_turns_are_pointed_out_and_weekdays_are_not(netapix):
    frame = pd.DataFrame({"day": days(90), "weekday": pd.to_datetime(days(90)).day_name(), "sales": range(90)})
    assert "series=" not in netapix("init", saved(frame), "--time", "day").stderr
    frame.insert(1, "meter", ["a", "b", "c"] * 30)
    assert "--set series=meter" in netapix("init", saved(frame), "--time", "day", "--force").stderr


def test_a_config_without_duplicates_keeps_a_correction_but_not_a_second_series():
    frame = shops({"a": 1, "b": 2}, 30)
    options = ReadOptions(Settings(time="day", target="sales", ignore="shop"))
    assert open_source(frame[:31], options).timelines[0].targets[0, 0] == frame.sales[30]
    with pytest.raises(NetapixError, match="share a time but differ"):
        open_source(frame[:40], options)


def initialised(netapix, frame, *options):
    netapix("init", saved(frame), "--time", "day", "--target", "sales", "--force", *options)
    return [line.partition("  #")[0] for line in Path("net.npx").read_text().splitlines()]


def test_a_shop_that_opens_late_is_a_series_of_its_own(netapix):
    frame = shops({"north": 100, "south": 10})
    assert "series=shop" in initialised(netapix, frame[(frame.shop == "north") | (frame.day >= "2024-05-10")])


def test_the_key_is_the_column_that_gives_the_fewest_series(netapix):
    frame = shops({1: 5, 2: 50}, 60)
    frame.insert(1, "price", np.repeat([10, 11, 20, 21], 30))
    assert "series=shop" in initialised(netapix, frame)


def test_three_keys_are_found_and_too_few_are_refused(netapix, refusal):
    parts = [shops({"a": 1, "b": 2}, 30, seed).assign(item=seed % 2, size="SL"[seed // 2]) for seed in range(4)]
    assert "series=shop,size,item" in initialised(netapix, pd.concat(parts))
    message = refusal("init", "data.csv", "--time", "day", "--target", "sales", "--set", "series=shop,size")
    assert "share a time but differ" in message and "(item?)" in message


def test_a_column_that_parts_two_rows_by_chance_is_no_key(netapix, refusal):
    frame = pd.DataFrame({"day": days(60), "sky": ["sun", "sun", "rain"] * 20, "sales": range(60)})
    frame.loc[60] = frame.day[30], "rain", 99
    assert "duplicates=mean" in refusal("init", saved(frame), "--time", "day", "--target", "sales")
    assert not any(line.startswith("series=") for line in initialised(netapix, frame, "--set", "duplicates=mean"))
    settings = Settings(time="day", target="sales", duplicates="mean")
    assert open_source(frame, ReadOptions(settings)).timelines[0].targets[30, 0] == (30 + 99) / 2


@pytest.mark.parametrize("period", [1, 4, 12])
def test_a_season_is_found_without_dates(netapix, period):
    generator = np.random.default_rng(period)
    sales = np.resize(generator.normal(0, 5, period), 200) + generator.normal(size=200)
    assert f"season={period}" in initialised(netapix, pd.DataFrame({"day": range(200), "sales": sales}))
