"""Columns of free text."""

import json
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from tests.support import tasks
from tests.support.networks import ROOT, config


def accuracy(netapix, data):
    return json.loads(netapix("evaluate", data, "weights/best.npw", "--json").stdout)["accuracy"]


@pytest.mark.parametrize("ordered", [False, True])
def test_texts_of_any_script_are_learnt_and_the_model_holds_the_vocabulary(netapix, ordered):
    if ordered:
        netapix("train", ROOT / "configs/text-gru.npx", tasks.messages(), "--set", "target=topic", "--out", "weights")
    else:
        netapix("init", tasks.messages())
        assert "[bag]" in Path("net.npx").read_text()
        netapix("train", "net.npx", "messages.csv")
    assert accuracy(netapix, tasks.messages("new.csv", seed=1)) > 0.95
    model = nx.load(Path("weights/best.npw").rename("alone.npw"))
    texts = ["a b ＧＯＡＬ c Team", "明日は雪と風です", "", "🙂 unheard of", "loan " * 5000]
    with pytest.warns(nx.DataWarning, match="message|no value"):
        probabilities = model.predict([{"message": text} for text in texts])
    assert [model.classes[place] for place in probabilities.argmax(1)[[0, 1, 4]]] == [tasks.MARKUP, "雨", tasks.FORMULA]
    np.testing.assert_allclose(probabilities.sum(1), 1, atol=1e-5)
    with pytest.warns(nx.DataWarning) as raised:
        model.predict(["a goal", None])
    assert any("this row has no value" in str(warning.message) for warning in raised)
    runtime = pytest.importorskip("onnxruntime")
    netapix("export", "alone.npw", "model.onnx")
    with pytest.warns(nx.DataWarning, match="message|no value"):
        x = model.prepare([{"message": text} for text in texts])
    np.testing.assert_allclose(
        runtime.InferenceSession("model.onnx").run(None, {"input": x})[0], probabilities, atol=1e-5
    )


def test_a_text_works_beside_a_number(netapix):
    def data(name, seed):
        rows = tasks.rows_in(tasks.messages(name, 400, seed))
        size = np.random.default_rng(seed).normal(size=400).round(2)
        price = 3 * size + [5 * (row["topic"] == tasks.FORMULA) for row in rows]
        return tasks.table(name, {"message": [row["message"] for row in rows], "size": size, "price": price})

    netapix("init", data("train.csv", 0), "--set", "folds=2", "--set", "epochs=25")
    netapix("train", "net.npx", "train.csv")
    assert json.loads(netapix("evaluate", data("new.csv", 1), "weights/best.npw", "--json").stdout)["r2"] > 0.9


def test_a_review_of_many_lines_is_one_cell(netapix):
    review = "\n".join(["well , it is long"] * 13 + ["and yet , oddly , short"] * 3 + ["the end"])
    data = tasks.table("reviews.csv", {"text": [f"{n} {review}" for n in range(20)], "mood": ["good", "bad"] * 10})
    netapix("init", data)
    assert "20 rows" in Path("net.npx").read_text()


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_a_sparse_embedding_changes_only_the_rows_in_use(device):
    net = config("[config] learning=adamw decay=0.5 batch=4 [embedding] tokens=9 sparse=1 [connected] output=1")
    nx.train(
        net,
        (np.float32([[1, 4], [4, 4], [7, 1], [1, 1]]), np.ones((4, 1))),
        epochs=3,
        validation=0,
        out="run",
        device=device,
    )
    before, after = (nx.load(f"run/{name}.npw").network.parameters()[0].numpy() for name in ("0", "last"))
    assert np.flatnonzero((before != after).any(axis=1)).tolist() == [1, 4, 7]
