"""`run` on several inputs and into a table, and what `evaluate` says beyond the main figure."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import netapix as nx
from tests.support import tasks
from tests.support.networks import write
from tests.support.photos import CONFIG, photos
from tests.support.tasks import FORMULA, MARKUP


@pytest.fixture
def plots(netapix):
    netapix("init", tasks.plots(), "--set", "folds=2", "--set", "epochs=10")
    netapix("train", "net.npx", "plots.csv")
    return tasks.plots("new.csv", 100, seed=1)


def test_a_table_of_answers_keeps_its_ids_and_holds_no_formula(netapix, plots):
    netapix("run", plots, "weights/best.npw", "--csv", "answers.csv", "--threads", "1")
    rows = tasks.rows_in("answers.csv")
    probabilities = nx.load("weights/best.npw").predict(plots)
    by_class = [f"probability_{MARKUP}", f"probability_{FORMULA}"]
    assert list(rows[0]) == ["input", "plot_id", "prediction", *by_class, "probability"]
    assert [(row["input"], row["plot_id"]) for row in rows] == [(f"new.csv:{n + 2}", f"'@1-{n}") for n in range(100)]
    assert {row["prediction"] for row in rows} == {MARKUP, f"'{FORMULA}"} and not Path("output").exists()
    np.testing.assert_allclose([float(row[f"probability_{MARKUP}"]) for row in rows], probabilities[:, 0], atol=1e-5)
    assert netapix("run", plots, "weights/best.npw", "--csv", "-").stdout == Path("answers.csv").read_text()


def test_a_bad_row_is_refused_or_keeps_its_place(netapix, refusal, plots):
    write("bad.csv", "<b>size</b>,noise\n1,2\nlarge,2\n-1,0\n")
    write("answers.csv", "earlier")
    assert "line 3" in refusal("run", "bad.csv", "weights/best.npw", "--csv", "answers.csv")
    assert Path("answers.csv").read_text() == "earlier"
    assert "overwritten" in refusal("run", plots, "weights/best.npw", "--csv", plots)
    netapix("run", "bad.csv", "weights/best.npw", "--csv", "answers.csv", "--skip-bad")
    first, bad, last = tasks.rows_in("answers.csv")
    assert first["prediction"] and last["prediction"] and not bad["prediction"] and "large" in bad["error"]


def test_several_inputs_are_answered_in_order(netapix):
    netapix("train", write("net.npx", CONFIG), photos())
    inputs = "photos/red/1.png", "photos/blue/1.png", "photos/green"
    lines = netapix("run", *inputs, "weights/best.npw", "answers", "--json").stdout.splitlines()
    assert [json.loads(line)["label"] for line in lines] == ["red", "blue", *["green"] * 8]
    assert len(list(Path("answers").rglob("*.npo"))) == 10
    assert nx.load("weights/best.npw").predict(list(inputs[:2])).argmax(1).tolist() == [2, 0]


def test_the_figures_are_scikit_learns(netapix, plots):
    result = json.loads(netapix("evaluate", plots, "weights/best.npw", "--json").stdout)
    model = nx.load("weights/best.npw")
    rows = tasks.rows_in(plots)
    probabilities = model.predict(plots)[:, 1]
    truth = np.array([row["kind"] == model.classes[1] for row in rows])
    assert result["f1"] == pytest.approx(metrics.f1_score(truth, probabilities > 0.5, average="macro"))
    assert result["auc"] == pytest.approx(metrics.roc_auc_score(truth, probabilities))
    assert result["baseline"]["accuracy"] == pytest.approx(max(truth.mean(), 1 - truth.mean()))
    low, high = result["interval"]["accuracy"]
    assert low < result["accuracy"] < high < low + 0.2
    for line in result["thresholds"]:
        assert line["recall"] == pytest.approx(metrics.recall_score(truth, probabilities >= line["threshold"]))
    assert result["mistakes"][0]["input"] == f"new.csv:{abs(probabilities - truth).argmax() + 2}"
    assert result["seen_in_training"] == 0


def test_training_inputs_among_the_test_inputs_get_a_warning(netapix, plots):
    write(plots, plots.read_text() + "\n".join(Path("plots.csv").read_text().splitlines()[1:4]))
    assert "3 of 103 inputs also occur in the training data" in netapix("evaluate", plots, "weights/best.npw").stderr
