"""`export` checks its graph before it writes it, and `import` checks that an export is still what it says."""

import shutil
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix.features import scaling
from tests.support import tasks
from tests.support.networks import ROOT, config

onnx, onnxruntime = pytest.importorskip("onnx"), pytest.importorskip("onnxruntime")

from netapix.onnx import export, ops  # noqa: E402
from netapix.onnx.examples import example_inputs  # noqa: E402

KINDS = ROOT / "tests/fixtures/v3/kinds"


def released(kind):
    shutil.unpack_archive(KINDS / f"{kind}.zip")
    return "run/last.npw"


def break_nodes(monkeypatch, op_type, change):
    """Have the export write `change(writer, inputs, attributes)` before each node of a type, which it may edit."""
    write = ops.GraphWriter.node

    def broken(writer, name, *inputs, **attributes):
        inputs = list(inputs)
        if name == op_type:
            change(lambda *arguments: write(writer, *arguments), inputs, attributes)
        return write(writer, name, *inputs, **attributes)

    monkeypatch.setattr(ops.GraphWriter, "node", broken)


def scale_first_input(write, inputs, attributes):
    inputs[0] = write("Mul", inputs[0], np.float32([1.05]))


def assert_not_written(refusal, weights):
    Path("model.onnx").write_text("earlier")
    message = refusal("export", weights, "model.onnx")
    assert "model.onnx: it was not written" in message
    assert Path("model.onnx").read_text() == "earlier"
    return message


@pytest.mark.parametrize("kind", sorted(path.stem for path in KINDS.glob("*.zip")))
def test_every_kind_passes_when_right_and_fails_when_wrong(netapix, refusal, monkeypatch, kind):
    weights = released(kind)
    options = ["--quantiles"] if kind == "quantiles" else []
    if kind in ("decisions", "unfamiliar"):  # only this file has what is fitted after training
        weights = Path(weights).with_name("best.npw")
    said = netapix("export", weights, "model.onnx", *options).stderr
    assert said.endswith("Wrote model.onnx\n") and "Warning" not in said
    netapix("import", "model.onnx", "again.npw")
    assert nx.load("again.npw", "reference").task == nx.load(weights, "reference").task
    for op_type in ("Gemm", "Conv", "MatMul", "ReduceSum"):
        break_nodes(monkeypatch, op_type, scale_first_input)
    assert "where ONNX gives" in assert_not_written(refusal, weights)


@pytest.mark.parametrize("kind", ["table-and-text", "table-and-image", "words", "series", "deep-photos"])
def test_onnx_runtime_agrees_on_the_made_up_samples(netapix, kind):
    weights = released(kind)
    netapix("export", weights, "model.onnx")
    model = nx.load(weights, "reference")
    inputs = example_inputs(model, 8, with_missing=True)
    values = inputs | {"input": np.hstack(list(inputs.values()))}
    session = onnxruntime.InferenceSession("model.onnx")
    feeds = {x.name: np.float32(values[x.name]).reshape(-1, *x.shape[1:]) for x in session.get_inputs()}
    np.testing.assert_allclose(session.run(None, feeds)[0], model.predictor.forward(inputs), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("kind", ["numbers", "series"])
def test_gaps_are_tried(refusal, monkeypatch, kind):
    break_nodes(monkeypatch, "IsNaN", lambda write, inputs, attributes: inputs.__setitem__(0, np.float32([0])))
    assert "where ONNX gives nan" in assert_not_written(refusal, released(kind))


def test_short_texts_are_tried(refusal, monkeypatch):
    break_nodes(monkeypatch, "GRU", lambda write, inputs, attributes: inputs.__setitem__(4, ""))
    assert_not_written(refusal, released("words"))


@pytest.mark.parametrize("activation", ["softmax", "logistic"])
def test_a_saturated_output_hides_nothing(netapix, refusal, monkeypatch, activation):
    network = (nx.nn.Input(4) >> nx.nn.Connected(2, activation)).create(device="reference")
    network.parameters()[1].data = np.float32([100, -100])
    nx.save(network, "net.npw")
    netapix("export", "net.npw", "model.onnx")
    break_nodes(monkeypatch, "Gemm", lambda write, inputs, attributes: attributes.update(alpha=2.0))
    assert "before the last activation" in assert_not_written(refusal, "net.npw")


def far_from_zero():
    offsets = np.random.default_rng(0).integers(0, 100, 40)
    table = tasks.table("t.csv", {"reading": 10**9 + offsets, "y": 10**9 + offsets + 0.5})
    model = nx.train(config("[config] target=y learning=adam epochs=1 [connected]"), table, device="reference")
    nx.save(model, "net.npw")
    return "net.npw"


def test_a_large_mean_hides_nothing(netapix, refusal, monkeypatch):
    assert "float64" in netapix("export", far_from_zero(), "model.onnx").stderr
    break_nodes(monkeypatch, "Gemm", scale_first_input)
    assert "in standard deviations of the target" in assert_not_written(refusal, "net.npw")


def test_a_column_that_float32_cannot_hold_is_named(refusal, monkeypatch):
    weights = far_from_zero()
    monkeypatch.setattr(scaling, "MAX_OFFSET", np.inf)
    assert "float32 rounds column 'reading'" in assert_not_written(refusal, weights)


def test_an_early_export_in_float32_still_comes_back(netapix, monkeypatch):
    weights = far_from_zero()
    with monkeypatch.context() as early:
        early.setattr(scaling, "MAX_OFFSET", np.inf)
        early.setattr(export, "check_export", lambda *_: None)
        netapix("export", weights, "model.onnx")
    netapix("import", "model.onnx", "again.npw")
    assert nx.load("again.npw", "reference").columns == ["reading"]


def test_what_cannot_be_checked_says_so(netapix):
    network = (nx.nn.Input(2) >> nx.nn.BatchNorm()).create(device="reference")
    network.running_statistics()[1].data = np.float32([-1, -1])
    nx.save(network, "net.npw")
    assert "could not be checked" in netapix("export", "net.npw", "model.onnx").stderr


@pytest.mark.parametrize("edit", ["weight", "scaling", "node", "output"])
def test_an_edited_export_is_imported_as_it_now_is(netapix, edit):
    generator = np.random.default_rng(0)
    netapix("export", released("deep-photos"), "model.onnx")
    proto = onnx.load("model.onnx")
    if edit == "node":
        next(node for node in proto.graph.node if node.op_type == "Relu").op_type = "Tanh"
    elif edit == "output":
        proto.graph.output[0].name = next(node for node in proto.graph.node if node.op_type == "Softmax").input[0]
    else:
        tensor = next(x for x in proto.graph.initializer[1:] if ("weight" in x.name) == (edit == "weight"))
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor) * np.float32(2), tensor.name))
    onnx.save(proto, "model.onnx")

    printed = netapix("import", "model.onnx", "again.npw").stderr
    assert ("has changed since" in printed) == (edit != "weight")
    model = nx.load("again.npw", "reference")
    x = 0.03 * generator.random((3, *model.network.input_shape), np.float32)
    expected = onnxruntime.InferenceSession("model.onnx").run(None, {"input": x})[0]
    np.testing.assert_allclose(model.predict(x), expected, atol=1e-5)
