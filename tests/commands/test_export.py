import json
import os
import re

import numpy as np
import pytest
from PIL import Image

import netapix as nx
from benchmarks.contenders import load
from tests.support.networks import CONFIGS, EVERYTHING, ROOT, write
from tests.support.photos import CONFIG, noise, photos, save

onnxruntime = pytest.importorskip("onnxruntime")


def exported(netapix, weights):
    netapix("export", weights, "model.onnx")
    return onnxruntime.InferenceSession("model.onnx", providers=["CPUExecutionProvider"])


@pytest.mark.parametrize("config", [None, *CONFIGS], ids=lambda path: path.stem if path else "everything")
def test_onnx_runtime_agrees_with_run(netapix, config):
    model, _ = load(config or write("net.npx", EVERYTHING))
    generator = np.random.default_rng(0)
    for tensor in model.network._all_tensors():
        if tensor.ndim == 1:  # biases and statistics start at values that would hide a mistake
            tensor.data = tensor.numpy() + generator.uniform(0, 0.2, tensor.shape)
    nx.save(model, "net.npw")
    session = exported(netapix, "net.npw")
    x = generator.random((3, *model.network.input_shape), np.float32)
    assert [argument.shape for argument in session.get_inputs()] == [["batch", *model.network.input_shape]]
    np.testing.assert_allclose(session.run(None, {"input": x})[0], nx.load("net.npw").predict(x), atol=1e-4)
    x[0].tofile("x.npi")
    answer = json.loads(netapix("run", "x.npi", "net.npw", "--json").stdout)
    np.testing.assert_allclose(session.run(None, {"input": x[:1]})[0].ravel(), answer["output"], atol=1e-4)


def test_scaling_and_names_travel_along(netapix):
    weights = ROOT / "tests/fixtures/v1/table.npw"
    x = np.float32([[120, 30]])
    session = exported(netapix, weights)
    np.testing.assert_allclose(session.run(None, {"input": x})[0], nx.load(weights).predict(x), rtol=1e-5)
    assert json.loads(session.get_modelmeta().custom_metadata_map["columns"]) == ["area", "age"]
    assert json.loads(
        exported(netapix, weights.with_name("classic.npw")).get_modelmeta().custom_metadata_map["classes"]
    ) == ["ant", "bee"]


def test_a_class_name_that_is_no_utf_8(netapix):
    name = os.fsdecode(b"caf\xe9")
    netapix("train", write("net.npx", CONFIG), photos(colours={name: (0, 0, 99), "tea": (99, 0, 0)}))
    assert json.loads(exported(netapix, "weights/last.npw").get_modelmeta().custom_metadata_map["classes"])[0] == name


def test_tokens_and_sequences(netapix):
    network = (nx.nn.Input(5) >> nx.nn.Embedding(7, 4) >> nx.nn.BatchNorm() >> nx.nn.AvgPool("global")).create()
    nx.save(network, "net.npw")
    x = np.float32([[0, 6, 2, 2, 1]])
    np.testing.assert_allclose(exported(netapix, "net.npw").run(None, {"input": x})[0], network.predict(x), atol=1e-6)


@pytest.mark.parametrize("keys", ["resize=crop fast_decoding=1", "resize=stretch", "resize=pad channels=1"])
def test_the_guides_example_prepares_photos_exactly_as_we_do(netapix, keys):
    settings = (f"--set={key}" for key in keys.split())
    netapix("train", write("net.npx", CONFIG), photos(), *settings, "--set=epochs=1")
    netapix("export", "weights/best.npw", "model.onnx")
    sideways = Image.Exif()
    sideways[0x0112] = 6
    paths = [
        save("new.jpg", noise(211, 333, 3), exif=sideways),
        save("a.png", noise(9, 5, 4)),
        save("b.png", noise(7, 8)),
    ]
    names = {}
    model = nx.load("weights/best.npw")
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/improving.md").read_text("utf-8"), re.DOTALL)[1], names)
    np.testing.assert_allclose(names["probabilities"], model.predict("new.jpg"), atol=1e-5)
    for path in paths:
        np.testing.assert_array_equal(names["prepared"](path), model.prepare(path))
