"""Forecasts with their quantiles and known inputs, by every route, and their backtests."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest

import netapix as nx
from netapix.features.series.forecast import MAX_SCALED_TARGET
from netapix.training.job import Job
from netapix.training.loop import Callback
from netapix.training.ranks import Ranks
from netapix.training.request import Request
from netapix.training.session import open_run
from tests.series.support import QUICK, backtest, days, fit, forecasts, saved, shops
from tests.support.networks import ROOT, config

HISTORY = "--history", "data.csv"


def split(frame, count):
    """The rows before a day, and those from it on."""
    is_earlier = frame.day < days(1, count)[0]
    return frame[is_earlier], frame[~is_earlier]


def test_each_series_is_forecast_at_its_own_scale_within_a_band_that_holds(netapix):
    earlier, later = split(shops({"mall": 1e7, "kiosk": 10, "stall": 0.01}, 400), 200)
    assert "does not beat" not in fit(netapix, earlier, "--horizon", 7, "--set", "epochs=10")
    figures = backtest(netapix, later, *HISTORY)
    assert figures["samples"] == len(later)
    assert [entry["series"]["shop"] for entry in figures["by_series"]] == ["mall", "kiosk", "stall"]
    assert all(entry["mae"] < 0.9 * entry["baseline_mae"] for entry in figures["by_series"])
    assert 0.72 < figures["coverage"] < 0.88


def test_a_backtest_s_figures_follow_from_the_forecasts_that_run_gives(netapix):
    frame = shops({"b": 500, "a": 5}, 65).assign(visits=np.random.default_rng(0).poisson(20, 130))
    frame.loc[63, "visits"] = np.nan
    earlier, later = split(frame, 60)
    fit(netapix, earlier, "--horizon", 5, *QUICK, target="sales,visits")
    answers = forecasts(netapix, earlier)
    figures = backtest(netapix, later, *HISTORY, "--once", "--report", "report.html")

    past, truth = (part[["sales", "visits"]].to_numpy().reshape(2, -1, 2) for part in (earlier, later))
    errors = abs(np.array([answer["forecast"] for answer in answers]) - truth)
    scaled = errors / abs(past[:, 7:] - past[:, :-7]).mean(axis=1, keepdims=True)
    lower, upper = (np.array([answer["quantiles"][level] for answer in answers]) for level in ("0.1", "0.9"))
    assert figures["mase"] == pytest.approx(np.nanmean(scaled, axis=1).mean(), rel=1e-4)
    assert figures["coverage"] == pytest.approx(((lower <= truth) & (truth <= upper)).sum() / 19)
    for name, axes in {"by_series": (1, 2), "by_step": (0, 2), "by_target": (0, 1)}.items():
        assert [entry["mae"] for entry in figures[name]] == pytest.approx(np.nanmean(errors, axes), rel=1e-4)
        naive_errors = np.nanmean(abs(past[:, -7:-2] - truth), axes)
        assert [entry["baseline_mae"] for entry in figures[name]] == pytest.approx(naive_errors)
    assert "By step" in Path("report.html").read_text("utf-8")
    # The whole file serves as either part.
    assert backtest(netapix, frame, *HISTORY, "--once")["mase"] == figures["mase"]
    assert backtest(netapix, later, "--history", saved(frame, "all.csv"), "--once")["mase"] == figures["mase"]


def test_the_worst_mistake_names_its_series_step_and_time_once(netapix, refusal):
    earlier, later = split(shops({"mall": 1e6, "kiosk": 10}, 80), 60)
    fit(netapix, earlier, "--horizon", 4, *QUICK)
    later = later.copy()
    later.loc[159, "sales"] = 500
    first, second, *_ = backtest(netapix, later, *HISTORY)["mistakes"]
    assert (first["series"], first["time"], first["truth"]) == ({"shop": "kiosk"}, days(1, 79)[0], 500)
    assert second["truth"] != 500

    assert "left out 32 rows beyond the 4 steps" in backtest(netapix, later, *HISTORY, "--once")["warnings"][0]
    renamed = backtest(netapix, later.rename(columns={"sales": "actual"}), *HISTORY, "--target", "actual")
    assert renamed["mistakes"][0] == first
    other = saved(later.assign(other=1), "other.csv")
    assert "so no other target" in refusal("evaluate", other, "weights/best.npw", "--target", "other")
    assert "no rows that come before" in refusal("evaluate", "data.csv", "weights/best.npw", "--history", other)


def test_train_says_when_the_naive_forecast_is_better(netapix):
    walk = pd.DataFrame({"day": days(200), "sales": np.random.default_rng(0).normal(size=200).cumsum()})
    network = config("[config] time=day target=sales learning=adam epochs=1 [connected]")
    assert (
        "does not beat the naive forecast, which repeats the last value"
        in netapix("train", network, saved(walk)).stderr
    )


def priced(count):
    frame = shops({"a": 100}, count).drop(columns="shop")
    frame["price"] = np.random.default_rng(1).choice([1.0, 2.0], count)
    return frame.assign(sales=frame.sales / frame.price, staff=np.arange(count) % 3)


def with_plan(frame, prices):
    return pd.concat([frame, pd.DataFrame({"day": days(len(prices), len(frame)), "price": prices})])


def test_a_price_that_is_known_ahead_moves_its_own_step(netapix, refusal):
    frame = priced(350)
    fit(netapix, frame, "--horizon", 3, "--future", "price", "--set", "epochs=30")
    (answer,) = forecasts(netapix, with_plan(frame, [1, 2, 1]))
    assert answer["forecast"] == pytest.approx([100, 50, 100], rel=0.15)
    assert answer["times"] == days(3, 350).tolist() and "warnings" not in answer
    for prices, message in [([], "has no row for 2024-12-16"), ([1, 2], "no row for"), ([1, None, 1], "known ahead")]:
        assert message in refusal("run", saved(with_plan(frame, prices), "plan.csv"), "weights/best.npw")


def test_a_plan_that_the_model_cannot_use_is_warned_of(netapix):
    frame = priced(60)
    fit(netapix, frame, *QUICK)
    (answer,) = forecasts(netapix, with_plan(frame, [2]))
    assert "price in the steps to forecast are not used" in answer["warnings"][0]


def test_a_closed_shop_needs_no_plan_and_an_open_one_does(netapix, refusal):
    frame = pd.concat([priced(60).assign(shop="open"), priced(40).assign(shop="closed"), priced(60).assign(shop="too")])
    fit(netapix, frame, "--future", "price", *QUICK)
    plan = pd.DataFrame({"day": days(1, 60)[0], "price": 1, "shop": ["open", "too"]})
    assert [answer["series"]["shop"] for answer in forecasts(netapix, pd.concat([frame, plan]))] == ["open", "too"]
    assert "series too has no row" in refusal("run", saved(pd.concat([frame, plan[:1]]), "p.csv"), "weights/best.npw")


def test_a_bulk_order_is_a_one_off_for_the_model_and_not_for_the_naive_forecast(netapix):
    frame = pd.DataFrame({"day": range(201), "sales": np.random.default_rng(0).poisson(20, 201)})
    fit(netapix, frame[:199], *QUICK)
    frame.loc[199, "sales"] = 1000
    (answer,) = forecasts(netapix, frame[:200])
    assert answer["forecast"][0] == pytest.approx(20, abs=6) and "one-off" in answer["warnings"][0]
    figures = backtest(netapix, frame[199:], *HISTORY, "--report", "report.html")
    assert figures["baseline"]["mae"] == abs(np.diff(frame.sales[198:])).mean()


def test_the_horizon_and_the_quantiles_of_init_s_config_can_be_changed(netapix):
    frame = shops({"a": 5}, 60)
    fit(netapix, frame, *QUICK)
    model = nx.train("net.npx", "data.csv", horizon=3, quantiles="none")
    assert model.forecast(frame).shape == (3, 2)


def test_what_casts_doubt_on_a_backtest_is_said(netapix):
    frame = shops({"a": 5, "b": 50}, 150)
    earlier, later = split(frame, 100)
    fit(netapix, earlier, *QUICK)
    assert "warnings" not in backtest(netapix, later, *HISTORY)
    assert backtest(netapix, split(frame, 90)[1], *HISTORY)["samples"] == 2 * 60
    assert "were trained on" in netapix("train", "net.npx", "data.csv", "--validation", "test.csv", "--out", "x").stderr
    assert "lacks 10 steps after data.csv" in backtest(netapix, split(frame, 110)[1], *HISTORY)["warnings"][0]
    assert backtest(netapix, split(frame, 70)[1])["seen_in_training"] == 2 * (30 - 21)
    wilder = split(shops({"a": 5, "b": 50}, 150, noise=1), 100)[1]
    assert "the band holds" in netapix("evaluate", saved(wilder, "wild.csv"), "weights/best.npw", *HISTORY).stderr


def test_a_model_from_an_earlier_release_keeps_its_order(netapix):
    shutil.unpack_archive(ROOT / "tests/fixtures/v2/kinds/series.zip")
    answers = netapix("run", saved(pd.read_csv("shops.csv")[::-1]), "run/last.npw").stdout
    assert answers.index("north") < answers.index("south")


def test_counts_stay_at_or_above_zero(netapix):
    frame = shops(dict.fromkeys("abcdef", 1), 80)
    frame["sales"] = np.random.default_rng(0).poisson(np.tile(np.linspace(3, 0, 80) ** 2, 6))
    frame.loc[frame.shop == "f", "sales"] = 0
    fit(netapix, frame, "--horizon", 14, *QUICK)
    table = nx.load("weights/best.npw").forecast(frame)
    assert table["quantile_0.1"].max() == 0 <= table.prediction.min() and table.prediction.max() < 2


def test_every_route_names_the_series_in_the_file_s_order_and_a_new_one_stops_none(netapix):
    frame = shops({store: 100 * store for store in (3, 12, 1)}, 40)
    frame["region"] = np.where(frame.shop == 12, "east", "west")
    assert "Constant within a series: region" in fit(netapix, frame, "--horizon", 2, *QUICK)
    frame = pd.concat([pd.DataFrame({"day": days(1, 40), "shop": 7, "region": "east"}), frame])
    model = nx.load("weights/best.npw")
    with pytest.warns(nx.DataWarning, match="series 7 has none"):
        table = model.forecast(frame)
        predictions = model.predict(frame)
        assert isinstance(model.forecast(saved(frame)), pl.DataFrame)
    assert list(table) == ["shop", "time", "prediction", "quantile_0.1", "quantile_0.9"]
    assert table.shop.tolist() == [3, 3, 12, 12, 1, 1] and table.time[1] == pd.Timestamp("2024-02-11")
    np.testing.assert_array_equal(predictions, [[np.nan] * 2, *table.prediction.to_numpy().reshape(3, 2)])

    assert [answer["series"]["shop"] for answer in forecasts(netapix, frame)] == ["3", "12", "1"]
    np.testing.assert_allclose(np.fromfile("output/latest-2.npo", np.float32), predictions[1], rtol=1e-5)
    netapix("run", "latest.csv", "weights/best.npw", "--csv", "ahead.csv", "--skip-bad")
    written = pd.read_csv("ahead.csv")
    assert list(written)[3:] == ["prediction", "error", "quantile_0.1", "quantile_0.9"]
    np.testing.assert_allclose(written["quantile_0.9"], [np.nan, *table["quantile_0.9"]], rtol=1e-5)


@pytest.mark.parametrize(("offset", "options"), [(0, []), (1e10, []), (0, ["--set", "scaling=global"])])
def test_an_export_gives_the_forecast_and_its_quantiles(netapix, offset, options):
    runtime = pytest.importorskip("onnxruntime")
    frame = shops({"mall": 10 if options else 1e7, "kiosk": 10}, 50)
    frame["sales"] += offset
    fit(netapix, frame, "--horizon", 2, "--set", "quantiles=0.9,0.05,0.6,0.2", *QUICK, *options)
    answers = forecasts(netapix, frame)
    netapix("export", "weights/best.npw", "model.onnx", "--quantiles")
    output, bounds = runtime.InferenceSession("model.onnx").run(
        None, {"input": nx.load("weights/best.npw").prepare(frame)}
    )
    np.testing.assert_allclose(
        output - offset, np.array([answer["forecast"] for answer in answers]) - offset, rtol=1e-4
    )
    expected = np.array([list(answer["quantiles"].values()) for answer in answers])
    np.testing.assert_allclose(bounds - offset, expected - offset, rtol=1e-4)
    netapix("import", "model.onnx", "again.npw")
    np.testing.assert_array_equal(nx.load("again.npw").predict(frame), nx.load("weights/best.npw").predict(frame))


def test_a_refit_is_the_run_on_all_samples_and_survives_an_interruption(netapix):
    fit(netapix, shops({"a": 5, "b": 50}, 60), "--set", "epochs=3", "--set", "best=last")
    unbroken = Path("weights/best.npw").read_bytes()
    on_all = nx.train("net.npx", "data.csv", validation=0)
    np.testing.assert_array_equal(nx.load("weights/best.npw").network.flat_weights(), on_all.network.flat_weights())
    np.testing.assert_array_equal(
        nx.train("net.npx", "data.csv").predict("data.csv"), nx.load("weights/best.npw").predict("data.csv")
    )

    class Interrupter(Callback):
        def on_refit(self, done, total):
            self.interrupted = True

    shutil.rmtree("weights")
    with open_run(Request(Path("net.npx"), Path("data.csv")), Path("weights"), callback=Interrupter()) as run:
        assert run.train().reason == "it was interrupted"
    assert Path("weights/best.npw").read_bytes() != unbroken
    other = saved(shops({"a": 5, "b": 50}, 60, seed=1), "other.csv")
    assert "with other data" in netapix("train", "net.npx", other, "--resume", code=1).stderr
    netapix("train", "net.npx", "data.csv", "--resume")
    assert Path("weights/best.npw").read_bytes() == unbroken


def test_a_refit_goes_from_the_starting_weights_to_the_best_epoch_and_keeps_their_caution(netapix):
    fit(netapix, shops({"a": 5, "b": 50}, 60), *QUICK)
    start = nx.load("weights/best.npw")
    assert start.task.target.shrinkage == (0.75,)
    start.task = start.task.with_target(factors=(9.0, 9.0))
    nx.save(start, "start.npw")
    settings = {"schedule": "constant", "warmup": 0, "eta": 0.05}
    with open_run(
        Request(Path("net.npx"), Path("data.csv"), weights=Path("start.npw"), overrides=settings | {"epochs": 30})
    ) as run:
        best_epoch = run.train().state.best_epoch
    assert best_epoch < 30 and run.final_model().task.target.factors == (9, 9)
    on_all = nx.train("net.npx", "data.csv", weights="start.npw", validation=0, epochs=best_epoch, **settings)
    np.testing.assert_array_equal(run.final_model().network.flat_weights(), on_all.network.flat_weights())


def test_training_sees_no_held_out_target_and_none_that_would_swamp_the_loss(netapix):
    frame = shops({"a": 5}, 60)
    frame.loc[30, "sales"] = 1e9
    netapix("init", saved(frame), "--time", "day", "--horizon", 3)
    job = Job(Request(Path("net.npx"), Path("data.csv")), Ranks())
    targets = job.training_objective.samples.targets[job.batches.split.indices().train]
    assert np.isnan(targets[-3:]).tolist() == [[False, False, False], [False, False, True], [False, True, True]]
    assert np.nanmax(targets) == MAX_SCALED_TARGET


def test_a_search_and_separate_validation_end_in_a_calibrated_model(netapix):
    pytest.importorskip("optuna")
    earlier, later = split(shops({"a": 5, "b": 50}, 70), 60)
    fit(netapix, earlier, *QUICK)
    netapix("tune", "net.npx", "data.csv", "--trials", 1)
    assert forecasts(netapix, earlier)[0]["quantiles"]["0.9"] == pytest.approx(
        nx.load("tuned/best.npw").forecast(earlier)["quantile_0.9"][:1].tolist(), rel=1e-5
    )
    for validation in (later, shops({"c": 7}, 40)):
        assert nx.train("net.npx", earlier, validation=validation).task.target.factors


@pytest.mark.parametrize("count", [4, 9, 20])
def test_a_very_short_series_gets_a_sane_forecast(netapix, count):
    frame = pd.DataFrame({"day": pd.date_range("2020", periods=count, freq="MS"), "sales": 100 + np.arange(count) % 3})
    fit(netapix, frame, "--horizon", 12)
    (answer,) = forecasts(netapix, frame)
    assert answer["forecast"] == pytest.approx([101] * 12, abs=4)
