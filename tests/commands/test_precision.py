"""`precision=int16` and `int8`, from the config to every route that answers."""

import copy
import json
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import netapix as nx
from netapix import nn
from netapix.backends import get_backend
from netapix.backends.cpu import integer
from netapix.formats import npw
from tests.stress.killing import results
from tests.support.networks import errors_in, write
from tests.support.processes import ask, serving

needs_int8 = pytest.mark.skipif(not get_backend().has_integer_products("int8"), reason="this processor has no int8")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((96, 128), np.float32)
LABELS = X[:, :3].argmax(axis=1)
DATA = X, LABELS
BODY = "[connected]\ninput=128\noutput=256\nactivation=relu\n{}\n[connected]\noutput=3\nactivation=softmax\n"


def config(frozen=False):
    keys = "[config]\nlearning=adam\neta=0.01\nepochs=4\nbatch=16\nvalidation=25%\n"
    return write("net.npx", keys + BODY.format(f"frozen={frozen:d}"))


def assert_rounded(actual, exact):
    """They differ, but only as much as int8 makes them."""
    assert 1e-4 < abs(np.subtract(actual, exact)).max() / np.abs(exact).max() < 0.1


@pytest.fixture
def model():
    return nx.train(config(), DATA, precision="int8", out="run")


@needs_int8
def test_the_model_keeps_its_precision(model, netapix):
    for same in (nx.load("run/best.npw"), copy.deepcopy(model)):
        assert same.precision == "int8"
        np.testing.assert_array_equal(same.predict(X), model.predict(X))
    assert_rounded(model.predict(X), model.with_precision("float32").predict(X))
    assert json.loads(netapix("inspect", "run/best.npw", "--json").stdout)["precision"] == "int8"
    assert "Precision: int8" in netapix("inspect", "run/best.npw").stdout
    nx.save(model.with_precision("float32"), "exact.npw")
    assert "precision" not in npw.read(Path("exact.npw")).metadata


def test_run_serve_and_evaluate_agree_and_take_another_precision(model, netapix):
    X[0].tofile("x.npi")
    np.hstack([X, np.eye(3, dtype=np.float32)[LABELS]]).tofile("data.npt")
    for flags, precision in (([], "int8"), (["--precision", "float32"], "float32"), (["--precision=int16"], "int16")):
        expected = model.with_precision(precision).predict(X)
        answer = json.loads(netapix("run", "x.npi", "run/best.npw", "--json", *flags).stdout)
        np.testing.assert_allclose(answer["output"], expected[0], atol=1e-6)
        metrics = json.loads(netapix("evaluate", "data.npt", "run/best.npw", "--json", *flags).stdout)
        assert metrics["loss"] == pytest.approx(-np.log(expected[np.arange(len(X)), LABELS]).mean(), rel=1e-5)

    nx.save(model.with_precision("float32"), "exact.npw")
    with serving("exact.npw", "--precision", "int8") as address:
        assert ask(address, "/model")[1]["precision"] == "int8"
        _, (reply,) = ask(address, body={"inputs": X[:1].tolist()})
    np.testing.assert_allclose(reply["output"], model.predict(X[0]), atol=1e-6)


def test_a_device_without_integer_products_answers_in_float32_and_says_so(model, netapix):
    X[0].tofile("x.npi")
    result = netapix("run", "x.npi", "run/best.npw", "--json", "--device", "reference")
    assert "so the answers are float32" in result.stderr
    exact = model.with_precision("float32").predict(X[0])
    np.testing.assert_allclose(json.loads(result.stdout)["output"], exact, atol=1e-6)


def test_the_gpu_answers_in_float32(model, gpu):
    exact = model.with_precision("float32").predict(X)
    np.testing.assert_allclose(nx.load("run/best.npw", "gpu").predict(X), exact, atol=1e-5)


@pytest.mark.skipif(not find_spec("onnxruntime"), reason="ONNX Runtime is missing")
def test_an_export_is_float32(model, netapix):
    from onnxruntime import InferenceSession

    assert "--precision float32" in netapix("export", "run/best.npw", "model.onnx").stderr
    (exported,) = InferenceSession("model.onnx").run(None, {"input": X})
    np.testing.assert_allclose(exported, model.with_precision("float32").predict(X), atol=1e-5)


def test_layers_that_train_do_so_in_float32(model):
    nx.train(config(), DATA, out="exact")
    trained, exact = (nx.load(f"{folder}/last.npw").network.flat_weights() for folder in ("run", "exact"))
    np.testing.assert_array_equal(trained, exact)


@pytest.mark.parametrize("settings", [{}, {"average": 0.9}, {"best": "last"}])
def test_validation_measures_the_answers_of_the_weights_that_are_saved(settings):
    """A stale copy of the integer weights would give another epoch's."""
    model = nx.train(config(), DATA, validation=DATA, precision="int8", out="run", **settings)
    log = Path("run/train.log").read_text().splitlines()
    losses = [float(line.split("Error:")[1].split()[0]) for line in log if line.startswith("Epoch")]
    for same in (model, nx.load("run/best.npw")):
        loss = -np.log(same.predict(X)[np.arange(len(X)), LABELS]).mean()
        assert loss == pytest.approx(losses[-1] if settings.get("best") else min(losses), abs=2e-6)


@pytest.mark.parametrize("settings", [{}, {"mixup": 0.2}], ids=["cached", "in every step"])
@needs_int8
def test_a_frozen_start_trains_on_integer_products_and_resumes_exactly(settings):
    nx.train(config(frozen=True), DATA, out="exact", **settings)
    nx.train(config(frozen=True), DATA, out="unbroken", precision="int8", **settings)
    assert_rounded(errors_in("unbroken/train.log"), errors_in("exact/train.log"))
    nx.train(config(frozen=True), DATA, out="run", precision="int8", iterations=7, **settings)
    nx.train(config(frozen=True), DATA, out="run", precision="int8", resume=True, **settings)
    assert results("run") == results("unbroken")
    with pytest.raises(nx.TrainingError, match="precision changed from int8 to int16"):
        nx.train(config(frozen=True), DATA, out="run", precision="int16", resume=True, **settings)


@needs_int8
def test_answers_follow_a_change_of_the_weights(model):
    weight = model.network.parameters()[0]
    before = model.predict(X)
    weight.data = -weight.numpy()
    assert_rounded(model.predict(X), model.with_precision("float32").predict(X))
    held = weight.data
    model.predict(X)
    held *= -1
    np.testing.assert_array_equal(model.predict(X), before)


@needs_int8
def test_an_optimizer_step_has_only_the_weights_that_it_trains_quantized_anew():
    layers = nn.Input(128) >> nn.Connected(128, "relu") >> nn.Connected(128)
    network = layers.create(seed=0).with_precision("int8")
    optimizer = nx.optim.SGD(network.parameters()[2:], 0.1)
    before = network.predict(X)
    network.with_precision("float32")(nx.Tensor(X)).mean().backward()
    optimizer.step()
    with mock.patch.object(integer, "quantize_weights", wraps=integer.quantize_weights) as quantize:
        after = network.predict(X)
    assert quantize.call_count == 1
    assert_rounded(after, network.with_precision("float32").predict(X))
    assert abs(after - before).max() > 0.01


def test_a_network_that_was_pickled_without_a_precision_is_float32(model):
    state = model.network.__getstate__()
    del state["_precision"]
    network = object.__new__(type(model.network))
    network.__setstate__(state)
    np.testing.assert_array_equal(network.predict(X), model.with_precision("float32").predict(X))


@needs_int8
def test_a_tied_decoder_does_not_take_its_encoders_integers():
    encoder = (nn.Input(128) >> nn.Connected(128, "relu")).create(seed=0)
    tied = nx.Model((encoder >> encoder.transposed()).create(seed=0))
    assert_rounded(tied.with_precision("int8").predict(X), tied.predict(X))


def test_a_head_with_little_work_stays_float32():
    large = nn.Input(40, 128) >> nn.Connected(2048, along="channels") >> nn.Connected(128, along="channels")
    network = (large >> nn.AvgPool("global") >> nn.Connected(64)).create(seed=0).with_precision("int8")
    assert sorted(vertex.index for vertex in network.quantizable_vertices) == [1, 2]


def test_a_precision_that_does_not_exist_is_refused(model):
    with pytest.raises(nx.ConfigError, match="unknown precision 'int4'"):
        model.with_precision("int4")
    with pytest.raises(nx.ConfigError, match="unknown precision 8"):
        model.with_precision(8)
    weights = {name: slot.parameter.numpy() for name, slot in model.slots.items()}
    npw.write_extended(Path("odd.npw"), weights, model.metadata() | {"precision": ["int8"]})
    with pytest.raises(nx.WeightsError, match="'precision' is malformed"):
        nx.load("odd.npw")
