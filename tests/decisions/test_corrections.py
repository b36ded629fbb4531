"""`lookup=1` and `neighbours=1`: what they gain, what they leave alone, and that the result is an ordinary model."""

import json
from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import log_loss

import netapix as nx
from netapix.formats import npw
from netapix.model.model import read_score
from netapix.nn import Table
from netapix.training.corrections.likelihood import Likelihood
from tests.support import tasks
from tests.support.networks import config, write

START = "[config] learning=adam eta=0.02 epochs=4 folds=3 lookup=1 neighbours=1"
BODY = "[table] bins=4 [connected] output=8 activation=relu [connected]"
NUMBERS = f"{START} target=price numbers=x,y,z,code {BODY}"


def sections(model):
    return [
        layer.section
        for layer in model.network.graph.layers.values()
        if layer.section in ("lookup", "neighbours", "copies")
    ]


def truth_of(path, name="price"):
    return np.array([float(row[name]) for row in tasks.rows_in(path)])


def error_on_new_rows(model):
    new = tasks.twins("new.csv", seed=1)
    return np.abs(model.predict(new)[:, 0] - truth_of(new)).mean()


def test_each_correction_lowers_the_error_on_new_rows_as_its_stored_score_says():
    errors = []
    for settings in ({"lookup": 0, "neighbours": 0}, {"neighbours": 0}, {}):
        model = nx.train(config(NUMBERS), tasks.twins(), out="run", device="reference", **settings)
        errors.append(error_on_new_rows(model))
        score = read_score(npw.read(Path("run/best.npw")), Path("run"))
        assert errors[-1] == pytest.approx(score.value, rel=0.2)
    assert errors[2] < 0.8 * errors[1] < 0.8**2 * errors[0] and sections(model) == ["lookup", "neighbours"]


@pytest.mark.parametrize("head", ["activation=softmax", "activation=logistic [loss] activation=binary"])
def test_classes_are_corrected_too(head):
    for name, seed in (("old.csv", 0), ("new.csv", 1)):
        rows = tasks.rows_in(tasks.twins(name, count=900, seed=seed))
        tasks.table(name, {key: [row[key] for row in rows] for key in "xyz"} | {"dear": 1 * (truth_of(name) > 0.5)})
    accuracies = []
    for neighbours in (0, 1):
        network = config(f"{START} target=dear numbers=x,y,z {BODY} {head}")
        model = nx.train(network, "old.csv", neighbours=neighbours, device="reference")
        accuracies.append(np.mean((model.predict("new.csv")[:, -1] > 0.5) == truth_of("new.csv", "dear")))
    assert accuracies[1] > accuracies[0] + 0.04


@pytest.mark.parametrize("seed", range(3))
def test_a_smooth_table_keeps_no_rows(seed):
    generator = np.random.default_rng(seed)
    x, y, z, code = generator.normal(size=(4, 600))
    data = tasks.table("t.csv", {"x": x, "y": y, "z": z, "code": code, "price": x + generator.normal(size=600)})
    assert sections(nx.train(config(NUMBERS), data, device="reference")) == []


def test_rows_of_one_group_do_not_correct_each_other():
    generator = np.random.default_rng(0)
    patient = np.repeat(np.arange(100), 5)
    x, y, z, code, price = generator.normal(size=(5, 100))[:, patient]
    columns = {
        "patient": patient,
        "x": x + generator.normal(0, 0.01, 500),
        "y": y,
        "z": z,
        "code": code,
        "price": price,
    }
    network = config(f"{START} ignore=patient target=price numbers=x,y,z,code {BODY}")
    assert sections(nx.train(network, tasks.table("t.csv", columns), device="reference"))
    assert "neighbours" not in sections(nx.train(network, "t.csv", split_group="patient", device="reference"))


def test_copies_are_remembered_but_do_not_flatter_the_stored_score():
    x, y, z, code, price = np.tile(np.random.default_rng(0).normal(size=(5, 150)), 3)
    data = tasks.table("t.csv", {"x": x, "y": y, "z": z, "code": code, "price": price})
    model = nx.train(config(NUMBERS), data, out="run", device="reference")
    score = read_score(npw.read(Path("run/best.npw")), Path("run"))
    assert np.abs(model.predict(data)[:, 0] - price).mean() < 0.3 * score.baseline_value
    assert score.value > 0.95 * score.baseline_value


@pytest.mark.parametrize("decimals", [3, 0], ids=["fine", "coarse"])
@pytest.mark.parametrize("copied_count", [30, 300])
def test_copies_in_training_do_no_harm_to_rows_that_are_new(decimals, copied_count):
    generator = np.random.default_rng(0)

    def patients(path, rows):
        x, y, z, code = generator.normal(size=(4, rows.max() + 1)).round(decimals)
        is_ill = generator.random(len(x)) < 1 / (1 + np.exp(-x))
        return tasks.table(
            path, {"x": x[rows], "y": y[rows], "z": z[rows], "code": code[rows], "ill": 1 * is_ill[rows]}
        )

    old = patients("old.csv", np.r_[:300, :copied_count])
    new = patients("new.csv", np.arange(1000))
    network = config(f"{START} target=ill numbers=x,y,z,code {BODY} activation=softmax")
    models = [nx.train(network, old, neighbours=flag, device="reference") for flag in (0, 1)]
    plain, corrected = (log_loss(truth_of(new, "ill"), model.predict(new)[:, 1]) for model in models)
    assert corrected < plain + 0.01 and ("copies" in sections(models[1])) == (decimals == 3)


def repeated_noise(**extra_columns):
    x, y, z, price = np.random.default_rng(0).normal(size=(4, 400)).round(3)
    x[:40] = np.nan
    columns = {"x": x, "y": y, "z": z, "shop": [f"s{row}" for row in range(400)], "price": 10 * price} | extra_columns
    return {name: list(cells) * 2 for name, cells in columns.items()}


@pytest.mark.filterwarnings("ignore::netapix.DataWarning")
def test_only_a_row_that_is_equal_in_every_cell_is_a_copy():
    columns = repeated_noise()
    model = nx.train(config(f"{START} target=price numbers=x,y,z categories=shop {BODY}"), columns, device="reference")
    (copies,) = [vertex for vertex, layer in model.network.graph.layers.items() if layer.section == "copies"]

    def is_copy(row, **changes):
        inputs = model.predictor.tensors(
            {"table": model.prepare([{name: columns[name][row] for name in columns} | changes])}
        )
        (before, after), _ = model.network.compute(inputs, [copies.sources[0], copies], training=False)
        return before.item() != after.item()

    largest = int(np.argmax(columns["y"]))
    assert is_copy(0) and is_copy(largest) and is_copy(399)
    assert not is_copy(0, x=np.nanmedian(columns["x"])) and not is_copy(50, x=None)
    assert not is_copy(largest, y=columns["y"][largest] + 1) and not is_copy(50, y=columns["y"][50] + 0.001)
    assert not is_copy(399, shop="s398") and not is_copy(399, shop="new")


def test_rows_with_a_text_are_never_taken_for_copies():
    columns = repeated_noise(note=[f"word{row % 9} and word{row % 7}" for row in range(400)])
    layers = "[table] [connected] output=4 name=columns [bag] from=input channels=2 [concat] from=columns [connected]"
    network = config(f"{START} target=price numbers=x,y,z ignore=shop texts=note {layers}")
    assert "copies" not in sections(nx.train(network, columns, device="reference"))


def test_a_category_too_rare_for_the_network_is_looked_up():
    generator = np.random.default_rng(0)
    effects = generator.normal(size=700)

    def sales(path, count):
        shop = generator.integers(700, size=count)
        price = effects[shop] + generator.normal(0, 0.1, count)
        return tasks.table(
            path, {"shop": [f"s{number}" for number in shop], "x": generator.normal(size=count), "price": price}
        )

    model = nx.train(
        config(f"{START} target=price categories=shop numbers=x {BODY}"), sales("old.csv", 2500), device="reference"
    )
    with pytest.warns(nx.DataWarning, match="never saw"):
        predictions = model.predict(sales("new.csv", 1000))[:, 0]
        indices = model.prepare("new.csv")[:, 1]
    is_rare = indices > 300
    assert is_rare.sum() > 200 and np.abs(predictions - truth_of("new.csv"))[is_rare].mean() < 0.4


@pytest.mark.parametrize(("count", "copies", "layer"), [(600, 0, "neighbours"), (30, 7, "copies")])
def test_a_corrected_model_answers_alike_by_every_route(netapix, gpu, count, copies, layer):
    lines = tasks.twins(count=count).read_text().splitlines()
    netapix("train", config(NUMBERS), write("twins.csv", "\n".join(lines + lines[1:] * copies)))
    model = nx.load("weights/best.npw")
    assert layer in sections(model)
    x = np.vstack([model.prepare(tasks.twins("new.csv", count=40, seed=1)), model.prepare("twins.csv")[:20]])
    x[0, 3] = np.nan
    with pytest.warns(nx.DataWarning, match="gap"):
        expected = model.predict(x)
        np.testing.assert_allclose([model.predict(row) for row in x], expected, atol=2e-4)
        for device in ("reference", "gpu"):
            np.testing.assert_allclose(nx.load("weights/best.npw", device).predict(x), expected, atol=2e-4)
    onnxruntime = pytest.importorskip("onnxruntime")
    netapix("export", "weights/best.npw", "model.onnx")
    (exported,) = onnxruntime.InferenceSession("model.onnx").run(None, {"input": x})
    np.testing.assert_allclose(exported, expected, atol=2e-4)
    netapix("import", "model.onnx", "back.npw")
    np.testing.assert_allclose(nx.load("back.npw").predict(x[1:]), expected[1:], atol=2e-4)


def test_training_goes_on_from_a_corrected_model(netapix, refusal):
    said = netapix("train", config(NUMBERS), tasks.twins(), "--out", "first").stderr
    assert "Single values of code" in said and "holds training rows" in said
    arguments = "train", config(NUMBERS), tasks.twins("more.csv", seed=2), "first/best.npw", "--out", "second"
    assert "table.bins=4" in refusal(*arguments, "--set", "table.bins=5")
    assert "also go by their training rows" in netapix(*arguments).stderr
    figures = json.loads(netapix("evaluate", tasks.twins("new.csv", seed=1), "second/best.npw", "--json").stdout)
    assert figures["r2"] > 0.6 and sections(nx.load("second/best.npw")) == ["lookup", "neighbours"]


def test_separate_validation_data_is_scored_with_the_corrections():
    new = tasks.twins("new.csv", seed=1)
    model = nx.train(config(NUMBERS), tasks.twins(), validation=new, out="run", device="reference")
    score = read_score(npw.read(Path("run/best.npw")), Path("run"))
    assert sections(model) and score.value == pytest.approx(error_on_new_rows(model), rel=1e-3)


@pytest.mark.parametrize("loss", ["entropy", "binary", "msqe", "mae"])
def test_the_likelihoods_gradient_matches_finite_differences(loss):
    generator = np.random.default_rng(0)
    logits, direction = generator.normal(size=(2, 7, 3))
    likelihood = Likelihood.from_outputs(loss, logits, generator.dirichlet([1, 1, 1], 7), generator.random(7))
    change = (likelihood.nats(logits + 1e-6 * direction) - likelihood.nats(logits - 1e-6 * direction)).sum()
    assert change / 2e-6 == pytest.approx((likelihood.gradient(logits) * direction).sum(), rel=1e-5)


def test_a_number_gets_no_more_bins_than_it_can_fill():
    x = np.arange(60)
    data = tasks.table("t.csv", {"flag": x % 2, "level": x % 4, "fine": x / 7, "y": x})
    network = config(
        "[config] target=y numbers=flag,level,fine validation=0 epochs=1 [table] bins=6 edges=capped [connected]"
    )
    model = nx.train(network, data, device="reference")
    (table, layer), *_ = model.network.graph.layers.items()
    (encoded,), _ = model.network.compute(model.predictor.tensors({"table": model.prepare(data)}), [table], False)
    ranks = encoded.numpy() @ layer.rank_matrix(table.sources[0].spec)
    assert layer.bin_counts == (1, 3, 6) and (np.diff(ranks[:, 2]) > 0).all()
    np.testing.assert_allclose(ranks[:, :2], np.c_[x % 2 - 0.5, x % 4 - 1.5], atol=1e-5)


def test_capped_edges_are_not_spent_on_one_value():
    rows = np.float32([0] * 900 + list(range(1, 101)))[:, None]
    counts = [
        np.count_nonzero(Table(bins=10, edges=edges).fit_statistics(rows)["slopes"])
        for edges in ("quantiles", "capped")
    ]
    assert counts[0] <= 2 and counts[1] >= 9
