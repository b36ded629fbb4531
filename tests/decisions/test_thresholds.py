"""A threshold is fitted on held-out rows, kept by the model, and followed by every route."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn import metrics

import netapix as nx
from netapix import notices
from netapix.features import scores
from netapix.features.threshold import Threshold
from netapix.web.requests import Body
from netapix.web.service import Service
from tests.support import tasks
from tests.support.networks import config
from tests.support.processes import ask, serving

START = "[config] target=verdict learning=adam eta=0.05 epochs=6 batch=64 folds=3"
SOFTMAX = f"{START} [connected] activation=softmax"
SIGMOID = f"{START} [connected] activation=logistic [loss] activation=binary"
REFERENCE = "--device", "reference"
BEST = "weights/best.npw"


def train(netapix, *settings, network=SOFTMAX, data=None):
    options = [f"--set={setting}" for setting in settings]
    return netapix("train", config(network), data or tasks.claims(), *options, *REFERENCE).stderr


def evaluate(netapix, *options):
    data = tasks.claims("new.csv", count=4000, seed=1)
    return json.loads(netapix("evaluate", data, BEST, "--json", *options, *REFERENCE).stdout)


def run_json(netapix, *arguments):
    return [json.loads(line) for line in netapix("run", *arguments, "--json").stdout.splitlines()]


def fitted(rule, probabilities, truth, weights=None):
    """The cutoff, and any warnings."""
    with notices.recorded(warnings_only=True) as warnings:
        threshold = Threshold(rule).fit(
            np.array(probabilities)[:, None], np.array(truth, bool)[:, None], weights, ["a"]
        )
    return threshold.cutoffs[0], " ".join(warnings)


@pytest.mark.parametrize("network", [SOFTMAX, SIGMOID], ids=["softmax", "sigmoid"])
def test_a_goal_for_recall_holds_on_new_rows_by_every_route(netapix, network):
    assert "says 'fraud' from a probability of" in train(netapix, "threshold=recall:0.8", network=network)
    figures = evaluate(netapix)
    assert figures["positive"] == "fraud" and 0.72 < figures["recall"][0] < 0.9
    assert figures["baseline"]["recall"] == [0, 1]

    model = nx.load(BEST)
    outputs = model.predict("new.csv")
    fraud = outputs[:, 0] if outputs.shape[1] == 2 else 1 - outputs[:, 0]
    expected = np.where(fraud >= figures["threshold"], "fraud", "honest").tolist()
    assert expected.count("fraud") == sum(row[0] for row in figures["confusion"])
    netapix("run", "new.csv", BEST, "--csv", "answers.csv")
    rows = tasks.rows_in("answers.csv")
    assert [row["prediction"] for row in rows] == expected
    assert all(row["probability"] == row[f"probability_{row['prediction']}"] for row in rows)
    assert [answer["label"] for answer in model.answers("new.csv")] == expected
    served = Service(model, "model").predict(Body(Path("new.csv").read_bytes(), "text/csv"))
    assert [answer["label"] for answer in json.loads(served.content)] == expected


def test_an_export_has_the_threshold_and_gives_it_back(netapix):
    onnx = pytest.importorskip("onnx")
    train(netapix, "threshold=f1")
    netapix("export", BEST, "model.onnx")
    facts = {entry.key: json.loads(entry.value) for entry in onnx.load("model.onnx").metadata_props}
    assert (facts["positive"], facts["threshold"]) == ("fraud", evaluate(netapix)["threshold"])
    netapix("import", "model.onnx", "back.npw")
    assert nx.load("back.npw").task.target == nx.load(BEST).task.target


def test_the_option_overrules_the_model(netapix):
    train(netapix, "threshold=0.4")
    assert evaluate(netapix)["threshold"] == 0.4
    figures = evaluate(netapix, "--threshold", 0.1)
    (tabled,) = [entry for entry in figures["thresholds"] if entry["threshold"] == 0.1]
    assert (figures["precision"][0], figures["recall"][0]) == (tabled["precision"], tabled["recall"])
    tasks.claims("few.csv", count=50, seed=2)
    assert {answer["label"] for answer in run_json(netapix, "few.csv", BEST, "--threshold", 0)} == {"fraud"}
    with serving(BEST, "--threshold", "0") as address:
        assert ask(address, "/model")[1]["threshold"] == 0
        assert ask(address, body={"rows": [{"amount": -3, "age": 0}]})[1][0]["label"] == "fraud"


@pytest.mark.parametrize(
    ("names", "settings", "positive"),
    [
        (("1", "0"), [], "1"), (("0", "1"), [], "1"), (("No", "Yes"), [], "Yes"), (("a", "b"), [], "a"),
        (("b", "a"), [], "b"), (("No", "Yes"), ["positive=no"], "No"),
    ],
)  # fmt: skip
def test_which_class_is_positive(netapix, names, settings, positive):
    train(netapix, "threshold=0.3", "epochs=1", *settings, data=tasks.claims(count=200, names=names))
    assert json.loads(netapix("inspect", BEST, "--json").stdout)["positive"] == positive


def test_without_a_threshold_a_missed_rare_class_is_pointed_out(netapix):
    said = netapix("init", tasks.claims(), "--target", "verdict").stderr
    assert (
        "'fraud' is rare" in said and "threshold=recall:0.8" in said and "positive=fraud" in Path("net.npx").read_text()
    )
    assert "the model misses" in train(netapix)
    said = netapix("evaluate", tasks.claims("new.csv", seed=1), BEST, *REFERENCE).stderr
    assert "positive=fraud and threshold=" in said and "that are 'fraud', with" in said


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("threshold=1.5", "it must be a probability"), ("threshold=recall", "it must be a probability"),
        ("threshold=recall:80", "it must be a probability"), ("threshold=nan", "it must be a probability"),
        ("positive=theft", "none of the classes fraud, honest"), ("unfamiliar=0.05", "[pretrained]"),
        ("threshold=f1 folds=1 validation=0", "there are none"),
    ],
)  # fmt: skip
def test_a_setting_that_cannot_hold_is_refused_before_training(refusal, setting, cause):
    options = [f"--set={one}" for one in setting.split()]
    assert cause in refusal("train", config(SOFTMAX), tasks.claims(count=100), *options)
    assert not Path("weights").exists()


def test_other_targets_take_no_threshold(netapix, refusal):
    data = tasks.table("three.csv", {"x": range(30), "y": ["a", "b", "c"] * 10})
    assert "two classes" in refusal("init", data, "--set", "threshold=f1")
    assert "two classes" in refusal(
        "train", config("[config] target=y threshold=0.2 [connected] activation=softmax"), data
    )
    netapix("train", config("[config] target=x epochs=1 [table] [connected]"), data, *REFERENCE)
    assert "two classes" in refusal("run", data, BEST, "--threshold", 0.2)
    assert "classes or labels" in refusal("run", data, BEST, "--top", 2)


def test_a_file_whose_threshold_was_never_fitted_says_so(netapix):
    train(netapix, "threshold=f1")
    assert "has not been settled" in netapix("run", "claims.csv", "weights/last.npw", "--csv", "a.csv").stderr
    with pytest.warns(nx.DataWarning, match="has not been settled"):
        nx.load("weights/last.npw").answers("claims.csv")


def test_each_label_gets_its_own_threshold(netapix):
    generator = np.random.default_rng(0)
    for name in ("labels.csv", "new.csv"):
        x = generator.normal(size=3000)
        rare, common = generator.random((2, 3000)) < 1 / (1 + np.exp([3 - 1.5 * x, x]))
        tasks.table(name, {"x": x, "rare": rare.astype(int), "common": common.astype(int)})
    network = SIGMOID.replace("target=verdict", "target=rare,common task=labels")
    train(netapix, "threshold=recall:0.7", network=network, data="labels.csv")
    figures = json.loads(netapix("evaluate", "new.csv", BEST, "--json", "--report", "report.html").stdout)
    assert figures["recall"] == pytest.approx([0.7, 0.7], abs=0.08) and figures["threshold"][0] < 0.2
    model = nx.load(BEST)
    probabilities = model.predict("new.csv")
    assert ["rare" in answer["labels"] for answer in model.answers("new.csv")] == list(
        probabilities[:, 0] >= figures["threshold"][0]
    )
    truth = np.column_stack([rare, common])
    assert figures["average_precision"] == pytest.approx(
        metrics.average_precision_score(truth, probabilities), rel=1e-4
    )
    assert "Precision against recall" in Path("report.html").read_text("utf-8")


@pytest.mark.parametrize("seed", range(5))
def test_the_rules_agree_with_scikit_learns_curve(seed):
    generator = np.random.default_rng(seed)
    probabilities = generator.random(400).round(2)  # with ties
    truth = generator.random(400) < probabilities**2
    weights = generator.integers(1, 4, 400) if seed % 2 else None
    precision, recall, _ = metrics.precision_recall_curve(truth, probabilities, sample_weight=weights)

    def scores_of(rule):
        is_predicted = probabilities >= fitted(rule, probabilities, truth, weights)[0]
        return metrics.precision_recall_fscore_support(truth, is_predicted, average="binary", sample_weight=weights)

    assert scores_of("f1")[2] == pytest.approx((2 * precision * recall / (precision + recall + 1e-12)).max())
    assert scores_of("precision:0.7")[0] > 0.7
    assert recall[precision >= 0.77].max() <= scores_of("precision:0.7")[1] <= recall[precision >= 0.7].max()
    assert recall[recall >= 0.8].min() <= scores_of("recall:0.8")[1] < 0.86
    assert scores.average_precision(probabilities, truth) == pytest.approx(
        metrics.average_precision_score(truth, probabilities)
    )


def test_a_goal_for_precision_that_is_said_to_be_met_holds_on_new_rows():
    generator = np.random.default_rng(0)
    population = generator.random(100_000) ** 8  # true probabilities
    precisions = []
    for _ in range(60):
        probabilities = generator.choice(population, 600)
        cutoff, warning = fitted("precision:0.85", probabilities, generator.random(600) < probabilities)
        if not warning:
            precisions.append(population[population >= cutoff].mean())
    assert len(precisions) > 20 and np.mean(precisions) > 0.84


def test_a_goal_for_recall_gives_up_nothing_that_is_free():
    assert fitted("recall:0.5", [0.9, 0.8, 0.7, 0.1, 0.05], [1, 1, 1, 0, 0])[0] == pytest.approx(0.4)


def test_doubtful_thresholds_are_warned_of():
    generator = np.random.default_rng(0)
    noise = generator.random(300), generator.random(300) < 0.2
    assert "do not show that precision" in fitted("precision:0.95", *noise)[1]
    assert fitted("recall:0.8", *noise)[1] == ""
    assert "under 20 held-out samples" in fitted("f1", [0.9, 0.1], [1, 0])[1]
    cutoff, warning = fitted("f1", [0.9, 0.1], [0, 0])
    assert cutoff == 0.5 and "no held-out sample has 'a'" in warning


def test_top_gives_the_likeliest_classes_in_place_of_all(netapix):
    x = np.arange(120) % 4
    data = tasks.table("four.csv", {"x": x + 0.01 * (np.arange(120) % 7), "verdict": x + 1})
    train(netapix, data=data)
    everything = run_json(netapix, data, BEST)[0]
    ranking = sorted(zip(everything["output"], "1234", strict=True), reverse=True)[:2]
    answer = run_json(netapix, data, BEST, "--top", 2)[0]
    assert [(entry["probability"], entry["label"]) for entry in answer["top"]] == ranking and "output" not in answer
    netapix("run", data, BEST, "--top", 2, "--csv", "top.csv", "--skip-bad")
    row = tasks.rows_in("top.csv")[0]
    assert list(row)[1:] == [
        "prediction",
        "top_1",
        "top_1_probability",
        "top_2",
        "top_2_probability",
        "error",
        "probability",
    ]
    assert (row["top_2"], float(row["top_2_probability"])) == (ranking[1][1], pytest.approx(ranking[1][0]))
    assert netapix("run", data, BEST, "--top", 9).stdout.splitlines()[0].count("%") == 4
