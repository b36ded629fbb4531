"""One model of a table's images, numbers, categories and texts."""

import base64
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import netapix as nx
from netapix.web.service import Service
from tests.support import tasks
from tests.support.networks import write
from tests.support.processes import ask, json_reply, serving
from tests.support.published import small_resnet

INPUTS = ["photo", "area", "town", "remark"]


def init(netapix, *options, count=120):
    return netapix("init", tasks.listings(count=count), "--target", "price", *options)


def test_it_learns_from_every_column_with_init_unedited(netapix):
    init(netapix, count=400)
    netapix("train", "net.npx", "listings.csv")
    new = tasks.listings("new.csv", 100, seed=1)
    # Each of the four columns holds about a quarter of the variance.
    assert json.loads(netapix("evaluate", new, "weights/best.npw", "--json").stdout)["r2"] > 0.9
    assert sorted(nx.load("weights/best.npw").columns) == sorted(INPUTS)


@pytest.mark.parametrize("start", ["scratch", "frozen"])
def test_it_resumes_to_the_same_bits(netapix, start):
    init(netapix, *(["--scratch", "--set", "flip=1"] if start == "scratch" else ["--start", small_resnet()]))
    train = "train", "net.npx", "listings.csv", "--set", "schedule=constant", "--set", "warmup=0", "--set"
    netapix(*train, "iterations=12", "--out", "whole")
    netapix(*train, "iterations=5", "--out", "cut")
    resumed = netapix(*train, "iterations=12", "--out", "cut", "--resume")
    assert tasks.iterations_in(resumed.stdout) == list(range(5, 12))
    assert Path("cut/last.npw").read_bytes() == Path("whole/last.npw").read_bytes()


@pytest.mark.parametrize(
    "keys",
    ["numbers=price", "numbers=area ignore=area", "categories=town split_group=town", "numbers=area split_time=area"],
)
def test_a_listed_column_that_is_no_input_leaves_a_model_of_images(netapix, keys):
    config = f"[config] width=8 height=8 channels=3 images=photo target=price epochs=1 {keys} [connected]"
    Path("net.npx").write_text(config.replace(" ", "\n"))
    netapix("train", "net.npx", tasks.listings(count=24))
    assert list(nx.load("weights/last.npw").task.inputs) == ["image"]


def test_columns_join_only_a_new_run_that_names_its_images(netapix, refusal):
    config = "[config] width=8 height=8 channels=3 target=price numbers=area [connected]"
    Path("net.npx").write_text(config.replace(" ", "\n"))
    train = "train", "net.npx", tasks.listings(count=24), "--set", "images=photo"
    assert "no layer takes the table" in refusal(*train)
    assert "takes the images alone, and not area" in netapix(*train[:3], "--set", "epochs=1").stderr


def test_init_leaves_out_a_time_that_only_orders_the_images(netapix):
    init(netapix, "--ignore", "town,remark", "--set", "split_time=area", "--set", "epochs=1", count=24)
    netapix("train", "net.npx", "listings.csv")
    assert list(nx.load("weights/last.npw").task.inputs) == ["image"]


def test_images_are_neither_used_nor_left_out_in_silence(netapix):
    init(netapix, "--set", "epochs=1", count=24)
    assert "ignore= lists 'photo'" in netapix("train", "net.npx", "listings.csv", "--set", "ignore=photo").stderr
    rows = tasks.rows_in("listings.csv")
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    columns["photo"][6:] = [""] * 18
    printed = netapix("init", tasks.table("sparse.csv", columns), "--target", "price", "--force").stderr
    assert "'photo' names images, but most rows have none" in printed


def test_evaluate_tells_its_caller_of_skipped_rows(netapix):
    init(netapix, "--set", "epochs=1", count=24)
    netapix("train", "net.npx", "listings.csv")
    rows = tasks.rows_in(tasks.listings("new.csv", 5, seed=1))
    rows[1]["photo"] = "gone.png"
    rows[2]["price"] = ""
    tasks.table("new.csv", {name: [row[name] for row in rows] for name in rows[0]})
    metrics = json.loads(netapix("evaluate", "new.csv", "weights/best.npw", "--json", "--skip-bad").stdout)
    assert metrics["samples"] == 3
    assert "skipped 1 row without a value" in metrics["warnings"][0] and "gone.png" in metrics["warnings"][1]


def test_every_route_gives_the_same_answer(netapix):
    init(netapix, "--set", "epochs=2", "--scratch")
    netapix("train", "net.npx", "listings.csv")
    new = tasks.listings("new.csv", 5, seed=1)
    rows = tasks.rows_in(new)
    model = nx.load("weights/best.npw")
    expected = model.predict(new)

    netapix("run", new, "weights/best.npw", "--csv", "answers.csv")
    answers = tasks.rows_in("answers.csv")
    assert [answer["photo"] for answer in answers] == [row["photo"] for row in rows]
    np.testing.assert_allclose([[float(answer["prediction"])] for answer in answers], expected, rtol=1e-4)
    with Image.open(rows[0]["photo"]) as image:
        np.testing.assert_allclose(model.predict([rows[0] | {"photo": image}]), expected[:1], rtol=1e-4)

    uploads = [row | {"photo": base64.b64encode(Path(row["photo"]).read_bytes()).decode()} for row in rows]
    with serving("weights/best.npw") as address:
        assert {"name": "photo", "kind": "image"} in ask(address, "/model")[1]["columns"]
        served = ask(address, body={"rows": uploads})[1]
        for body, headers in (({"rows": rows}, {}), (new.read_bytes(), {"Content-Type": "text/csv"})):
            status, refusal = ask(address, body=body, **headers)
            assert status == 400 and "no path is read" in refusal["error"]
    np.testing.assert_allclose([answer["output"] for answer in served], expected, rtol=1e-4)

    runtime = pytest.importorskip("onnxruntime")
    netapix("export", "weights/best.npw", "model.onnx")
    inputs = model.prepare(new)
    assert list(inputs) == ["table", "text", "image"]
    np.testing.assert_allclose(runtime.InferenceSession("model.onnx").run(None, inputs)[0], expected, rtol=1e-4)
    netapix("import", "model.onnx", "back.npw")
    np.testing.assert_allclose(nx.load("back.npw").predict(new), expected, rtol=1e-4)


def test_what_cannot_be_answered_is_named(netapix, refusal):
    init(netapix, "--set", "epochs=1")
    netapix("train", "net.npx", "listings.csv")
    assert "takes a table" in refusal("run", "pictures/0-0.png", "weights/best.npw")
    assert "texts cannot be blended" in refusal("train", "net.npx", "listings.csv", "--set", "mixup=0.2")
    Path("pictures/0-3.png").write_bytes(b"no image")
    for command in (["run", "listings.csv", "weights/best.npw"], ["train", "net.npx", "listings.csv"]):
        assert "line 5, column 'photo'" in refusal(*command)
        assert "skipped 1 row that cannot be read: listings.csv:5" in netapix(*command, "--skip-bad").stderr


def test_a_row_s_upload_has_the_limit_on_pixels(netapix, monkeypatch):
    init(netapix, "--scratch", "--set", "epochs=1")
    netapix("train", "net.npx", "listings.csv")
    photo = base64.b64encode(Path("pictures/0-0.png").read_bytes()).decode()
    body = json.dumps({"rows": [{"photo": photo, "area": 50, "town": "north", "remark": "just done up"}]}).encode()
    service = Service(nx.load("weights/best.npw"), "best.npw")
    assert len(json_reply(service, body, "application/json")) == 1
    monkeypatch.setattr("netapix.limits.UPLOAD_PIXELS", 100)
    with pytest.raises(nx.DataError, match="more than 100 pixels"):
        json_reply(service, body, "application/json")


def test_columns_beside_images_are_used_or_refused(refusal):
    config = "[config]\ntarget=price\nimages=photo\nnumbers=area\nignore=town,remark\n[convolutional]\nchannels=2\n"
    printed = refusal("train", write("net.npx", config + "[connected]"), tasks.listings(count=30))
    assert "no layer takes the table part" in printed
