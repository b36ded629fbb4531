"""Tables as they come: with words, dates and gaps."""

import json
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix.training.calibration import fit_logit_scale
from netapix.training.ranks import Ranks
from tests.support.networks import write

QUICK = "--set", "epochs=15", "--set", "folds=2"


def orders(count=400, seed=0):
    """The fee depends on a category, a weekday, a boolean and whether a number is missing."""
    rng = np.random.default_rng(seed)
    region = rng.choice(["NA", "EU", "Asia"], count)
    days = rng.integers(0, 300, count)
    express = rng.random(count) < 0.5
    weight = np.where(rng.random(count) < 0.2, np.nan, rng.random(count).round(2))
    return {
        "order_id": np.arange(count) + 1000,
        "region": region,
        "day": (np.datetime64("2024-01-01") + days).astype(str),
        "express": np.where(express, "TRUE", "FALSE"),
        "weight": weight,
        "currency": np.full(count, "EUR"),
        "fee": 10.5 + 8 * (region == "NA") + 5 * (days % 7 > 4) + 4 * express + np.nan_to_num(3 * weight, nan=-4),
    }


def save(path, columns):
    rows = zip(*columns.values(), strict=True)
    return write(path, "\n".join([",".join(columns), *(",".join(map(str, row)).replace("nan", "?") for row in rows)]))


@pytest.fixture
def model(netapix):
    columns = orders()
    columns["fee"][:3] = np.nan
    printed = " ".join(netapix("init", save("orders.csv", columns), *QUICK).stderr.split())
    for line in ("order_id left out: an id", "region category", "day date", "express boolean", "weight number, with"):
        assert line in printed
    assert "currency left out: constant" in printed and "skipped 3 rows" in printed
    netapix("train", "net.npx", "orders.csv")
    return nx.load("weights/best.npw")


def test_every_kind_is_learnt_and_anything_new_gets_an_answer(netapix, model):
    new = orders(100, seed=1)
    assert json.loads(netapix("evaluate", save("new.csv", new), "weights/best.npw", "--json").stdout)["r2"] > 0.95
    odd = write("odd.csv", "weight,express,day,region\n,,,Mars\n1e9,yes,2090-01-01,\n")
    for line in netapix("run", odd, "weights/best.npw", "--json").stdout.splitlines():
        assert 0 < json.loads(line)["output"][0] < 50
    expected = model.predict("new.csv")
    np.testing.assert_allclose(model.predict(dict(reversed(new.items()))), expected, rtol=1e-5)
    with pytest.raises(nx.DataError, match="no column 'region'"):
        model.predict({name: column for name, column in new.items() if name != "region"})


def test_an_ensemble_on_a_table_exports(netapix, model):
    onnxruntime = pytest.importorskip("onnxruntime")
    netapix("export", "weights/best.npw", "m.onnx")
    new = orders(9, seed=1)
    session = onnxruntime.InferenceSession("m.onnx")
    (outputs,) = session.run(None, {session.get_inputs()[0].name: model.prepare(new)})
    np.testing.assert_allclose(outputs, model.predict(new), rtol=1e-3)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_training_on_a_frame_equals_training_on_its_file(model, library):
    columns = orders()
    columns["fee"][:3] = np.nan
    frame = pytest.importorskip(library).DataFrame(columns)
    np.testing.assert_allclose(nx.train("net.npx", frame).predict(frame), model.predict("orders.csv"), rtol=1e-5)


def test_all_that_is_unclear_is_said_at_once(refusal):
    rows = "".join(f"0{row % 9 + 1}/02/2024,{'oops' if row == 5 else row / 8},{row % 2}\n" for row in range(40))
    printed = refusal("init", write("t.csv", "day,size,y\n" + rows))
    assert "day_first" in printed and "line 7, column 'size': 'oops'" in printed


def test_the_task_can_be_overruled_and_a_leak_is_named(netapix):
    columns = orders()
    columns |= {"stars": (columns["fee"] // 6).astype(int)}
    assert "gives 'stars' away" in netapix("init", save("t.csv", columns)).stderr
    assert "softmax" in Path("net.npx").read_text()
    netapix("init", "t.csv", "--task", "numbers", "--force")
    assert "softmax" not in Path("net.npx").read_text()


def test_a_total_that_includes_the_target_is_named(netapix):
    fare, tip = np.random.default_rng(0).gamma(2, [10, 1], (300, 2)).T.round(2)
    extra = np.where(np.arange(300) % 50, 0, 4)  # which no column shows
    printed = netapix("init", save("t.csv", {"fare": fare, "total": fare + tip + extra, "tip": tip})).stderr
    assert "'tip' is almost a sum of fare, total" in printed


def test_a_model_keeps_how_its_numbers_were_written(netapix):
    rows = "".join(f"{row // 4}.{row % 4 * 250:03};{row},5\n" for row in range(4, 60))
    config = write("net.npx", "[config]\ntarget=y\nlearning=lbfgs\nepochs=20\n[connected]\nactivation=linear")
    netapix("train", config, write("t.csv", "x;y\n" + rows))
    assert nx.load("weights/last.npw").predict(write("new.csv", "x\n2.500\n")).item() == pytest.approx(10.5, abs=0.01)


def test_unix_times_a_second_apart_differ():
    times = 1.7e9 + np.arange(60)
    config = write("net.npx", "[config]\ntarget=y\nlearning=lbfgs\nepochs=20\n[connected]\nactivation=linear")
    model = nx.train(config, save("t.csv", {"time": times, "y": np.arange(60) + 0.5}))
    np.testing.assert_allclose(model.predict({"time": times[:3]})[:, 0], [0.5, 1.5, 2.5], atol=0.01)


@pytest.mark.parametrize(("key", "honest"), [("seed=0", False), ("split_group=patient", True), ("split_time=x", True)])
def test_a_split_by_group_or_time_does_not_reward_memory(netapix, key, honest):
    """Each patient has an arbitrary target, which the patient's other rows give away."""
    patient = np.arange(400) // 10
    visits = np.arange(400) / 10  # they differ, since exact copies stay together in any split
    columns = {"patient": [f"p{own}" for own in patient], "x": visits, "y": np.sin(patient**2.0)}
    config = f"[config] {key} target=y validation=0.25 learning=adam eta=0.05 epochs=15 [table] [connected] "
    netapix("train", write("net.npx", (config + "activation=linear").replace(" ", "\n")), save("t.csv", columns))
    error = float(Path("weights/train.log").read_text().split("Validation Error:")[-1].split()[0])
    assert error > 0.3 if honest else error < 0.05


@pytest.mark.parametrize("sharpness", [0.5, 2])
def test_calibration_undoes_a_wrong_temperature(sharpness):
    truth = np.random.default_rng(0).dirichlet([1, 1, 1], 200)
    predicted = truth**sharpness / (truth**sharpness).sum(axis=1, keepdims=True)
    factor, loss = fit_logit_scale(np.log(predicted), truth, np.ones(200), Ranks())
    assert factor == pytest.approx(1 / sharpness, rel=1e-3)
    assert loss == pytest.approx(-(truth * np.log(truth)).sum(axis=1).mean())


@pytest.mark.parametrize("device", ["cpu", "reference", "gpu"])
def test_what_the_table_layer_makes_of_a_row(request, device):
    if device == "gpu":
        request.getfixturevalue("gpu")
    rows = np.float32([[0, 1], [1, 0], [4, 2], [np.nan, 1]])
    config = write("net.npx", "[table]\nname=t\nbins=2\ncategories=3\n[scale]")
    model = nx.train(config, (np.nan_to_num(rows), np.ones((4, 7))), epochs=1, eta=0, device=device)
    outputs = model.network.predict(rows)
    np.testing.assert_allclose(outputs[:, 0], [0, 1 / np.hypot(1, 1 / 3), 2.4, 0], atol=1e-6)
    assert outputs[:, 4:].tolist() == np.eye(3)[[1, 0, 2, 1]].tolist()
    assert outputs[[0, 2], 2:4].tolist() == [[-0.5, -0.5], [0.5, 0.5]]
