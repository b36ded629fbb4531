"""`weight=` and `sample_weight`: a row of weight 3 counts as three rows."""

from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix.formats import npw
from netapix.model.model import read_score
from netapix.sklearn import Classifier, Regressor
from tests.support import tasks
from tests.support.networks import config, write
from tests.support.photos import CONFIG, photos

LINEAR = "[config] target=y weight=w learning=adam eta=0.02 epochs=30 schedule=cosine best=last"
REFERENCE = "--device", "reference"


def disputed(count=400):
    """Half of the rows say 0 and the others 1, whatever x is. Those count three times."""
    y = np.arange(count) % 2
    return np.random.default_rng(0).normal(size=count), y, 1 + 2 * y


@pytest.mark.parametrize(
    "rest",
    [
        "[connected]", "[connected] activation=softmax", "calibrate=1 folds=2 [connected] activation=softmax",
        "[connected] activation=logistic [loss] activation=binary",
    ],
)  # fmt: skip
def test_the_answer_is_the_weighted_mean_and_needs_no_weight(rest):
    x, y, w = disputed()
    model = nx.train(config(f"{LINEAR} {rest}"), tasks.table("t.csv", {"x": x, "w": w, "y": y}), device="reference")
    assert model.columns == ["x"] and model.predict({"x": x})[:, -1].mean() == pytest.approx(0.75, abs=0.03)


def test_validation_is_weighted_too(netapix):
    x, y, w = disputed()
    data = tasks.table("t.csv", {"x": x, "w": 1000 * w, "y": y})
    said = netapix("train", config(f"{LINEAR} folds=2 [connected] activation=softmax"), data, *REFERENCE).stderr
    entropy = -0.75 * np.log(0.75) - 0.25 * np.log(0.25)
    assert float(said.partition("validation error ")[2][:6]) == pytest.approx(entropy, abs=0.02)
    assert "accuracy 75.00%" in said
    assert read_score(npw.read(Path("weights/best.npw")), Path("best")).value == pytest.approx(0.75, abs=0.03)
    assert "here each row counts once" in netapix("evaluate", data, "weights/best.npw", *REFERENCE).stderr


def test_rows_of_weight_0_change_nothing():
    x, y, w = disputed(100)
    clean = tasks.table("clean.csv", {"x": x, "w": w, "y": y})
    padded = write("padded.csv", clean.read_text() + "1e6,0,5\n" * 30)
    first, second = (nx.train(config(f"{LINEAR} [connected]"), data, device="reference") for data in (clean, padded))
    assert first.predict(clean).tolist() == second.predict(clean).tolist()


@pytest.mark.parametrize("cell", ["-1", "", "heavy", "inf"])
def test_a_bad_weight_is_refused_by_its_line(netapix, refusal, cell):
    x, y, w = disputed(60)
    data = tasks.table("t.csv", {"x": x, "w": [*w[:-1], cell], "y": y})
    arguments = "train", config(f"{LINEAR} [connected]"), data, *REFERENCE
    assert "line 61" in refusal(*arguments)
    assert "skipped 1 row" in netapix(*arguments, "--skip-bad").stderr


def test_init_takes_the_weight_for_neither_input_nor_target(netapix, refusal):
    x, y, w = disputed(60)
    said = netapix(
        "init", tasks.table("t.csv", {"x": x, "y": y, "w": w}), "--set", "weight=w", "--set", "epochs=1"
    ).stderr
    assert "last column, 'y'" in said and "left out: the weight" in said
    netapix("train", "net.npx", "t.csv", *REFERENCE)
    assert nx.load("weights/best.npw").columns == ["x"]
    tasks.table("t.csv", {"x": x, "y": y, "w": w[::-1]})
    assert "other data" in refusal("train", "net.npx", "t.csv", "--resume", *REFERENCE)


def test_validation_data_needs_no_weights(netapix):
    x, y, w = disputed(60)
    data = tasks.table("t.csv", {"x": x, "w": w, "y": y})
    validation = tasks.table("v.csv", {"x": -x, "y": y})
    said = netapix("train", config(f"{LINEAR} [connected]"), data, "--validation", validation, *REFERENCE).stderr
    assert "its rows all count the same" in said


def test_weights_need_a_table(refusal):
    assert "needs a table" in refusal("train", write("net.npx", CONFIG), photos(), "--set", "weight=w")


def test_the_estimators_take_sample_weight():
    x, y, w = disputed()
    x = x[:, None]
    assert Regressor(folds=2).fit(x, y, sample_weight=w).predict(x).mean() == pytest.approx(0.75, abs=0.07)
    assert Classifier(folds=2).fit(x, y, sample_weight=w).predict_proba(x)[:, 1].mean() == pytest.approx(0.75, abs=0.07)


def test_a_class_without_any_weight_keeps_its_column():
    y = np.repeat(["a", "b", "c"], 30)
    x = np.repeat([0.0, 1, 2], 30)[:, None] + np.linspace(0, 0.1, 90)[:, None]
    classifier = Classifier(epochs=20, folds=2).fit(x, y, sample_weight=y != "a")
    assert classifier.predict(x[30:]).tolist() == y[30:].tolist() and not classifier.predict_proba(x[30:])[:, 0].any()
