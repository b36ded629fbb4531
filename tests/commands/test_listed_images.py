"""Tables of image paths."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import netapix as nx
from netapix.features.diagnostics import TableDiagnostics
from netapix.features.image_column import images_in
from netapix.formats.tables.reading import read_table
from tests.support import tasks
from tests.support.photos import noise, save
from tests.support.tasks import FORMULA, MARKUP


@pytest.mark.parametrize(
    ("target", "figure", "printed"),
    [("bar", "accuracy", "label"), ("bar,dot", "f1", "labels"), ("tags", "f1", "labels"), ("left mm", "r2", "values")],
)
def test_each_target_is_learnt_and_exported(netapix, target, figure, printed):
    others = [name for name in ("bar", "dot", "tags", "left mm") if name not in target.split(",")]
    netapix("init", tasks.listed(), "--target", target, "--ignore", ",".join(others), "--set", "epochs=20")
    assert "flip=0" in Path("net.npx").read_text()
    netapix("train", "net.npx", "listed.csv")
    new = tasks.listed("new.csv", 40, seed=1)
    assert json.loads(netapix("evaluate", new, "weights/best.npw", "--json").stdout)[figure] > 0.9
    answer = json.loads(netapix("run", "pictures/1-0.png", "weights/best.npw", "--json").stdout)
    model = nx.load("weights/best.npw")
    assert printed in answer and (target != "tags" or sorted(model.classes) == sorted([MARKUP, FORMULA]))
    netapix("run", new, "weights/best.npw", "--csv", "answers.csv")
    assert [row["file"] for row in tasks.rows_in("answers.csv")] == [row["file"] for row in tasks.rows_in(new)]
    with Image.open("pictures/1-0.png") as image:
        np.testing.assert_allclose(model.predict(image), answer["output"], rtol=1e-4, atol=1e-5)
        x = np.float32(image)[None] / 255
    runtime = pytest.importorskip("onnxruntime")
    netapix("export", "weights/best.npw", "model.onnx")
    (theirs,) = runtime.InferenceSession("model.onnx").run(None, {"input": x})
    np.testing.assert_allclose(theirs[0], answer["output"], rtol=1e-4, atol=1e-5)


def test_every_missing_file_is_listed(netapix, refusal):
    netapix("init", tasks.listed(count=30), "--target", "bar,dot", "--set", "epochs=1")
    for number in (3, 17):
        Path(f"pictures/0-{number}.png").unlink()
    printed = refusal("train", "net.npx", "listed.csv")
    assert "line 5" in printed and "0-3.png" in printed and "0-17.png" in printed
    assert "2 of 30 images are missing" in netapix("train", "net.npx", "listed.csv", "--skip-bad").stderr


def test_an_opened_jpeg_is_read_as_its_path_is(netapix):
    netapix("init", tasks.listed(count=20), "--target", "bar", "--ignore", "dot,tags,left mm", "--set", "epochs=1")
    netapix("train", "net.npx", "listed.csv")
    Image.open("pictures/0-0.png").resize((200, 200), Image.NEAREST).save("large.jpg")
    model = nx.load("weights/best.npw")
    with Image.open(io.BytesIO(Path("large.jpg").read_bytes())) as image:
        np.testing.assert_array_equal(model.prepare(image), model.prepare("large.jpg"))
        assert np.asarray(image).shape[:2] == (200, 200)


def test_a_tables_images_are_in_the_folder_that_is_named_after_it():
    for folder in ("latest", "test_images"):
        save(f"{folder}/1.png", noise(4, 4))
    table = read_table(tasks.table("test.csv", {"file": ["1.png"], "kind": ["a"]}))
    assert images_in(table, "file", TableDiagnostics(table)) == [Path("test_images/1.png")]
