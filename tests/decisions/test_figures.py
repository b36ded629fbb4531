"""Figures that must not flatter: the baseline's loss, R² of several targets, and calibration."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn import metrics

import netapix as nx
from netapix.features import scores
from tests import releases
from tests.decisions.test_thresholds import BEST, REFERENCE, SIGMOID, SOFTMAX, evaluate, train
from tests.support import tasks
from tests.support.networks import config


@pytest.mark.parametrize("network", [SOFTMAX, SIGMOID], ids=["softmax", "sigmoid"])
def test_the_baselines_loss_is_that_of_the_classes_shares(netapix, network):
    train(netapix, network=network)
    figures = evaluate(netapix)
    shares = np.array(figures["support"]) / figures["samples"]
    assert figures["baseline"]["loss"] == pytest.approx(-shares @ np.log(shares), rel=1e-4)
    assert figures["loss"] < figures["baseline"]["loss"]


def baseline_of(netapix, kind):
    make_data, words = releases.KINDS[kind]
    data, _ = make_data()
    releases.write_config("net.npx", words)
    releases.train(data, 2, *REFERENCE)
    return json.loads(netapix("evaluate", data, "run/last.npw", "--json", *REFERENCE).stdout)["baseline"]


def test_the_baselines_loss_for_labels_is_that_of_their_shares(netapix):
    baseline = baseline_of(netapix, "listed-labels")
    shares = np.array(baseline["support"]) / 16
    entropies = -shares * np.log(shares) - (1 - shares) * np.log(1 - shares)
    assert baseline["loss"] == pytest.approx(entropies.mean(), rel=1e-4)


def test_the_baselines_loss_for_a_forecast_is_its_error_in_the_networks_units(netapix):
    baseline = baseline_of(netapix, "series")
    scale = nx.load("run/last.npw").task.target.scaling.std[0]
    assert baseline["loss"] == pytest.approx(baseline["mae"] / scale, rel=0.1)  # a missing truth adds 0 to the loss


def test_the_baselines_loss_for_pairs_is_the_squared_difference_between_them(netapix):
    loss = baseline_of(netapix, "pairs")["loss"]
    noisy, clean = (
        [np.asarray(Image.open(path)) / 255 for path in sorted(Path("pairs", name).iterdir())]
        for name in ("noisy", "clean")
    )
    assert loss == pytest.approx(np.mean(np.square(np.subtract(noisy, clean))), rel=1e-3)


def test_a_model_that_is_worse_than_a_constant_is_called_that(netapix):
    def year(name, flipped_share):
        generator = np.random.default_rng(0)
        x = generator.normal(size=600)
        is_yes = (x > 0) ^ (generator.random(600) < flipped_share)
        return tasks.table(name, {"x": x, "verdict": np.where(is_yes, "yes", "no")})

    train(netapix, "eta=0.3", data=year("old.csv", 0))
    assert "constant" not in netapix("evaluate", "old.csv", BEST, *REFERENCE).stderr
    result = netapix("evaluate", year("new.csv", 0.3), BEST, "--report", "report.html", *REFERENCE)
    assert "do not rely on the model's probabilities" in result.stderr and "worse than a constant" in result.stderr
    page = Path("report.html").read_text("utf-8")
    assert "worse than a constant" in page and page.count('<img class="plot"') == 2


def test_r2_of_several_targets_is_the_mean_of_each_ones(netapix):
    x, noise = np.random.default_rng(0).normal(size=(2, 200))
    data = tasks.table("two.csv", {"x": x, "u": 1000 * x, "v": noise})
    netapix("train", config("[config] target=u,v learning=adam eta=0.05 epochs=15 [connected]"), data, *REFERENCE)
    figures = json.loads(netapix("evaluate", data, BEST, "--json", *REFERENCE).stdout)
    expected = metrics.r2_score(np.c_[1000 * x, noise], nx.load(BEST).predict(data), multioutput="raw_values")
    assert list(figures["r2_by_column"].values()) == pytest.approx(expected, abs=1e-4)
    assert figures["r2"] == pytest.approx(expected.mean(), abs=1e-4)
    assert figures["baseline"]["loss"] == pytest.approx(1, abs=0.15)  # the targets are standardised


def test_calibration_takes_out_the_tilt_of_balance(netapix):
    def mean_probability(*settings):
        said = train(netapix, "balance=1", *settings)
        return nx.load(BEST).predict("claims.csv")[:, 0].mean(), said

    share = np.mean([row["verdict"] == "fraud" for row in tasks.rows_in(tasks.claims())])
    assert mean_probability()[0] > 3 * share
    probability, said = mean_probability("calibrate=1")
    assert probability == pytest.approx(share, abs=0.02) and "calibrate=0, or use threshold=" in said


def test_the_calibration_curve_shows_true_and_false_probabilities():
    generator = np.random.default_rng(0)
    probabilities = generator.random(20_000) ** 6
    is_true = generator.random(20_000) < probabilities
    curve = scores.calibration_curve(probabilities, is_true)
    assert curve.samples.sum() == 20_000 and curve.probability.max() > 0.8
    np.testing.assert_allclose(curve.frequency, curve.probability, atol=0.04)
    overstated = scores.calibration_curve(np.sqrt(probabilities), is_true)
    assert (overstated.probability - overstated.frequency).max() > 0.2
    assert scores.calibration_curve(np.full(100, 0.3), is_true[:100]).samples.tolist() == [100]
