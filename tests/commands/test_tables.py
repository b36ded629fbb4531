import json
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from tests.support import tasks
from tests.support.networks import write


def houses(path, count=200, seed=0, order=("area", "age", "constant", "price")):
    area, age = np.random.default_rng(seed).uniform([50, 0], [200, 80], (count, 2)).T.round(1)
    columns = {"area": area, "age": age, "constant": 0 * age + 7.1, "price": 200_000 + 1000 * area - 500 * age}
    columns |= {"kind": np.where(area > 125, "large", "small"), "floors": 1 + (area > 100) + (area > 150)}
    write(
        path,
        "\n".join([",".join(order), *(",".join(map(str, row)) for row in zip(*map(columns.get, order), strict=True))]),
    )
    return columns


def answers(netapix, *arguments):
    return [json.loads(line) for line in netapix("run", *arguments, "--json").stdout.splitlines()]


@pytest.mark.parametrize("packed", [False, True])
def test_prices_come_back_in_their_own_units(netapix, refusal, packed):
    houses(data := "houses.csv")
    if packed:
        netapix("convert", "csv-to-npt", data, "--target", "price", "-o", data := "houses.npt")
    netapix("init", data, *["--target", "Price"] * (not packed))
    netapix("train", "net.npx", data)
    new = houses("new.csv", 20, seed=1, order=("kind", "constant", "age", "area"))
    outputs = answers(netapix, "new.csv", "weights/best.npw")
    np.testing.assert_allclose([answer["output"][0] for answer in outputs], new["price"], rtol=0.02)
    assert (
        outputs[0]["input"] == "new.csv:2" and "label" not in outputs[0] and len(list(Path("output").iterdir())) == 20
    )

    model = nx.load("weights/best.npw")
    np.float32([new[name][0] for name in model.columns]).tofile("row.npi")
    assert answers(netapix, "row.npi", "weights/best.npw")[0]["output"] == pytest.approx(outputs[0]["output"])
    houses("test.csv", 50, seed=2, order=("price", "age", "kind", "area", "constant"))
    metrics = json.loads(netapix("evaluate", "test.csv", "weights/best.npw", "--json", "--plot", "fit.png").stdout)
    assert metrics["r2"] > 0.99 and 1 < metrics["mae"] <= metrics["rmse"] < 3000
    houses("short.csv", order=("area", "constant"))
    assert "no column 'age'" in refusal("run", "short.csv", "weights/best.npw")


@pytest.mark.parametrize(("target", "classes"), [("kind", ["large", "small"]), ("floors", ["1", "2", "3"])])
def test_classes_in_a_column(netapix, target, classes):
    columns = houses("houses.csv", order=("area", target, "age"))
    netapix("init", "houses.csv", "--target", target)
    netapix("train", "net.npx", "houses.csv")
    assert nx.load("weights/best.npw").classes == classes
    assert (
        np.mean(
            np.array([answer["label"] for answer in answers(netapix, "houses.csv", "weights/best.npw")])
            == columns[target].astype(str)
        )
        > 0.95
    )


def test_two_classes_on_one_output(netapix):
    houses("houses.csv", order=("area", "kind"))
    config = "[config]\ntarget=kind\nlearning=adam\neta=0.1\nepochs=20\n"
    config += "[connected]\nactivation=sigmoid\n[loss]\nactivation=binary"
    netapix("train", write("net.npx", config), "houses.csv")
    (answer,) = answers(netapix, write("new.csv", "area\n190\n"), "weights/best.npw")
    assert answer["label"] == "large" and answer["probability"] == pytest.approx(1 - answer["output"][0])
    assert json.loads(netapix("evaluate", "houses.csv", "weights/best.npw", "--json").stdout)["accuracy"] > 0.95


def test_scaling_comes_from_the_training_part_and_survives_more_training(netapix):
    columns = houses("houses.csv")
    houses("other.csv", seed=1)
    netapix(
        "train",
        write("net.npx", "[config]\ntarget=price\nepochs=1\n[connected]"),
        "houses.csv",
        "--validation",
        "other.csv",
    )
    netapix("train", "net.npx", "other.csv", "weights/last.npw", "--out", "more")
    first, second = (nx.load(f"{run}/last.npw").task for run in ("weights", "more"))
    assert (first.input.scaling, first.target.scaling) == (second.input.scaling, second.target.scaling)
    np.testing.assert_allclose(
        first.input.scaling.arrays,
        [[columns["area"].mean(), columns["age"].mean(), 7.1], [columns["area"].std(), columns["age"].std(), 1]],
        rtol=1e-5,
    )


def test_what_a_table_needs_is_asked_for(netapix, refusal):
    houses("houses.csv", order=("kind", "area", "price"))
    assert "target=" in refusal("train", write("plain.npx", "[connected]"), "houses.csv")
    assert "did you mean 'price'" in refusal("init", "houses.csv", "--target", "prize")
    netapix("init", "houses.csv", "--ignore", "kind")
    netapix("train", "net.npx", "houses.csv", "--set", "epochs=1")
    assert nx.load("weights/last.npw").columns == ["area"]
    assert "--force" in refusal("init", "houses.csv", "-o", "plain.npx", "--ignore", "kind")


@pytest.mark.parametrize(("trained", "is_doubted"), [("{}.5", True), ("{}.5%", False), ("0.0{}", False)])
def test_a_percent_sign_is_doubted_where_training_had_bare_percentages(netapix, trained, is_doubted):
    tasks.table("rates.csv", {"rate": [trained.format(number % 9) for number in range(30)], "y": range(30)})
    netapix("train", write("net.npx", "[config]\ntarget=y\nepochs=1\n[connected]\n"), "rates.csv")
    result = netapix("run", write("new.csv", "rate\n4.2%\n"), "weights/best.npw")
    assert ("percent sign" in result.stderr) == is_doubted
