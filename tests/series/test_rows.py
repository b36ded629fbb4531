"""A series' rows with gaps, repeats and late starts."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from tests.support import tasks


def trained(netapix, columns, *options):
    printed = netapix("init", tasks.table("load.csv", columns), "--time", "time", "--target", "load", *options).stderr
    netapix("train", "net.npx", "load.csv")
    return " ".join(printed.split())


def evaluate(netapix, columns, *options):
    return json.loads(
        netapix("evaluate", tasks.table("new.csv", columns), "weights/best.npw", "--json", *options).stdout
    )


def forecasts(netapix, columns):
    lines = netapix("run", tasks.table("latest.csv", columns), "weights/best.npw", "--json").stdout.splitlines()
    return [json.loads(line) for line in lines]


def rows_of(columns, rows):
    return {name: values[rows] for name, values in columns.items()}


def test_a_series_with_gaps_beats_its_naive_forecast(netapix):
    columns = tasks.load(1920)
    generator = np.random.default_rng(0)
    columns["load"] = np.where(generator.random(1920) < 0.03, "", columns["load"].astype(str))
    printed = trained(netapix, rows_of(columns, np.delete(np.arange(1920), range(300, 330))), "--horizon", "3")
    assert "30 missing steps" in printed and "empty cells" in printed
    metrics = evaluate(netapix, tasks.load(400, 1920, seed=1), "--plot", "plot.png", "--history", "load.csv")
    assert metrics["mae"] < metrics["baseline"]["mae"] and Path("plot.png").exists()
    (answer,) = forecasts(netapix, tasks.load(200, 1920, seed=1))
    assert answer["warnings"] == ["the model goes by 336 steps, and this series has 200"]
    truth = tasks.load(3, 2120)
    assert answer["times"][0] == truth["time"][0].replace("T", " ") + ":00"
    np.testing.assert_allclose(answer["forecast"], truth["load"], atol=5)
    runtime = pytest.importorskip("onnxruntime")
    model = nx.load("weights/best.npw")
    netapix("export", "weights/best.npw", "model.onnx")
    (theirs,) = runtime.InferenceSession("model.onnx").run(None, {"input": model.prepare("latest.csv")})
    np.testing.assert_allclose(theirs[0], answer["forecast"], rtol=1e-4)


def test_a_mended_window_is_answered_with_a_warning(netapix):
    columns = tasks.load(300)
    trained(netapix, columns, "--set", "epochs=2", "--set", "duplicates=last")
    (gap_long_ago,) = forecasts(netapix, rows_of(columns, np.delete(np.arange(300), [5, 6])))
    assert "warnings" not in gap_long_ago
    (recent_gap,) = forecasts(netapix, rows_of(columns, np.delete(np.arange(300), [295, 296])))
    assert "lacks 2 of its last" in recent_gap["warnings"][0]
    repeated = rows_of(columns, np.r_[:300, 297])
    assert "warnings" not in forecasts(netapix, repeated)[0]
    repeated["load"][-1] += 1
    assert forecasts(netapix, repeated)[0]["warnings"] == ["rows of one step differ, and only the last is used"]


def test_blank_rows_before_a_series_starts_are_as_absent_ones(netapix):
    columns = tasks.load(300)
    trained(netapix, columns, "--set", "epochs=2", "--set", "window=24")
    (absent,) = forecasts(netapix, rows_of(columns, slice(284, 300)))
    (blank,) = forecasts(netapix, columns | {"load": np.where(np.arange(300) < 284, "", columns["load"].astype(str))})
    assert blank["forecast"] == absent["forecast"]


@pytest.mark.parametrize("before", ["", "0"])
def test_a_column_that_starts_in_the_validation_part_does_no_harm(netapix, before):
    columns = tasks.load(400)
    columns["budget"] = np.where(np.arange(400) < 380, before, (50_000 + 100 * (np.arange(400) % 7)).astype(str))
    trained(netapix, columns, "--set", "epochs=10")
    assert "'budget' varies only in the latest rows" in netapix("train", "net.npx", "load.csv").stderr
    (answer,) = forecasts(netapix, columns)
    assert columns["load"].min() < answer["forecast"][0] < columns["load"].max()


def test_training_goes_on_with_another_column_as_the_target(netapix):
    columns = tasks.load(300)
    columns["visits"] = 5000 + 10 * columns["load"]
    trained(netapix, columns, "--set", "epochs=2")
    onward = netapix("train", "net.npx", "load.csv", "weights/best.npw", "--set=target=visits", "--out=onward")
    assert "forecast load, and now learn visits" in onward.stderr
    assert nx.load("onward/best.npw").predict("load.csv").min() > 4000


def test_each_target_s_gaps_are_warned_of(netapix):
    columns = tasks.load(300) | {"price": (np.arange(300) % 5 / 2).astype(str)}
    trained(netapix, columns, "--target", "load,price", "--set", "epochs=2", "--set", "window=24")
    columns["price"][-3:] = ""
    (answer,) = forecasts(netapix, columns)
    (warning,) = answer["warnings"]
    assert "'price' in this series lacks 3 of its last 24 steps" in warning
    model = nx.load("weights/best.npw")
    with pytest.warns(nx.DataWarning, match="this window has gaps"):
        model.predict(np.full(model.task.input_spec.size, np.nan))


@pytest.mark.filterwarnings("ignore::netapix.DataWarning")
@pytest.mark.parametrize("late", ["load", "price"])
def test_a_column_may_start_with_gaps(netapix, late):
    columns = tasks.load(300) | {"price": np.arange(300) % 5 / 2}
    columns[late] = np.where(np.arange(300) < 3, "", columns[late].astype(str))
    trained(netapix, columns, "--set", "epochs=2", "--set", "window=24")
    assert np.isfinite(evaluate(netapix, columns)["mae"])
    (answer,) = forecasts(netapix, rows_of(columns, slice(24)))
    runtime = pytest.importorskip("onnxruntime")
    netapix("export", "weights/best.npw", "model.onnx")
    prepared = nx.load("weights/best.npw").prepare("latest.csv")
    assert np.isnan(prepared).any() == (late == "price")
    (exported,) = runtime.InferenceSession("model.onnx").run(None, {"input": prepared})
    np.testing.assert_allclose(exported[0], answer["forecast"], rtol=1e-4)


def test_order_and_repeats_change_nothing(netapix):
    columns = tasks.load(300)
    trained(netapix, columns, "--set", "epochs=2")
    clean = Path("weights/last.npw").read_bytes()
    Path("net.npx").unlink(), shutil.rmtree("weights")
    printed = trained(netapix, rows_of(columns, np.random.default_rng(0).permutation(320) % 300), "--set", "epochs=2")
    assert "dropped 20 repeated rows" in printed and Path("weights/last.npw").read_bytes() == clean


def test_the_latest_stretch_reaches_only_the_refitted_weights(netapix):
    columns = tasks.load(400)
    trained(netapix, columns, "--horizon", "4", "--set", "epochs=2")
    before = Path("weights/last.npw").read_bytes()
    columns["load"][-20:] += 3
    netapix("train", "net.npx", tasks.table("load.csv", columns), "--out", "other")
    assert Path("other/last.npw").read_bytes() == before
    refitted, other = (nx.load(f"{folder}/best.npw").network.flat_weights() for folder in ("weights", "other"))
    assert not np.array_equal(refitted, other)


def test_noise_stays_unpredictable_even_beside_its_own_copy(netapix):
    def noise(seed):
        values = np.random.default_rng(seed).normal(size=1000).round(3)
        return tasks.load(1000, 1000 * seed) | {"load": values, "twice": 2 * values}

    trained(netapix, noise(0))
    assert 0.75 < evaluate(netapix, noise(1))["mae"] < 0.88  # the best constant gets 0.80


def test_a_column_names_separate_series(netapix):
    one = tasks.load(300)
    both = {"time": np.tile(one["time"], 2), "site": np.repeat(["north", "south"], 300)}
    both["load"] = np.concatenate([one["load"], 1000 + one["load"]])
    assert "2 separate series" in trained(netapix, both, "--set", "epochs=10")
    north, south = forecasts(netapix, both)
    assert north["series"] == {"site": "north"} and south["forecast"][0] - north["forecast"][0] == pytest.approx(
        1000, abs=10
    )
    netapix("run", "latest.csv", "weights/best.npw", "--csv", "ahead.csv")
    assert list(tasks.rows_in("ahead.csv")[0]) == [
        "input",
        "site",
        "time",
        "prediction",
        "quantile_0.1",
        "quantile_0.9",
    ]
