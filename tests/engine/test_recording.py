"""Any tensor code records, replays and exports, on every backend. What cannot be recorded raises."""

import numpy as np
import pytest

import netapix as nx
from netapix import functional as F
from netapix import nn
from netapix.nn.layer import SECTIONS, Layer, activation_key, layer
from netapix.nn.weights import NormalInit, Weight
from tests.support.networks import EVERYTHING, all_weights, classified, config, errors_in, write

X, Y = np.random.default_rng(0).normal(size=(2, 22, 4)).astype(np.float32)
TOKENS = (
    "[embedding] tokens=5 channels=4 [attention] heads=2 [maxpool] size=global [connected] output=2 activation=softmax"
)
ENCODER = (
    "[token_embedding] tokens=5 positions=7 channels=4 [attention] heads=2 [avgpool] size=global [unitnorm] "
    "[connected] output=2 activation=softmax"
)
TABLE = "[table] bins=3 categories=2,2 [scale] [connected] output=4"
BAG = "[bag] tokens=5 channels=3 sparse=1 [connected] output=2 activation=softmax"
STEPS = (
    "[config] length=3 channels=2 [centre] [masking] [lstm] output=3 steps=all [gru] output=2 bidirectional=1 "
    "[restore] from=input"
)
STATE = nx.Tensor(0.0)


def in_place(x, w, b):
    x += b
    x *= x
    return x


def counting(x, w, b):
    state = STATE
    state += 1
    return x @ w


def assigning(x, w, b):
    y = x.detach()
    y[0] = 1
    return y @ w


# Of a batch x, a 4x4 matrix w and a vector b.
RECORDED = {
    "sum of weights": lambda x, w, b: F.connected(x, w * w.T, b + b.exp()),
    "functions": lambda x, w, b: (x @ w).sin() * b.cos() / (x.abs() + 1).sqrt() - (b * b + 1).log() ** x.tanh(),
    "reductions": lambda x, w, b: (x + b).max(1, keepdims=True) * w.mean(0) + (x[:, None] * w).sum(2) - w.min(),
    "comparisons": lambda x, w, b: nx.where((x > b) & ~(x >= 1), x @ w, b * (x != 0)).clip(-1, 2),
    "indices": lambda x, w, b: nx.concatenate([x[:, ::-2], x[..., [0, 0]]], 1) + w[(x[:, 0] < 0) * 2] + w[1, 2] * b,
    "batches": lambda x, w, b: (nx.stack([x, x * b], 1) @ w.broadcast_to(len(x), 4, 4)).transpose(1, 0, 2)[1],
    "in place": lambda x, w, b: in_place(x @ w, w, b),
}
REFUSED = {
    "item": lambda x, w, b: x @ w * b.sum().item(),
    "if": lambda x, w, b: x @ w if x.sum() > 0 else x,
    "numpy": lambda x, w, b: x @ w + np.exp(b.numpy()),
    "asarray": lambda x, w, b: x @ w + np.asarray(b),
    "data": lambda x, w, b: x @ w + b.data,
    "argmax": lambda x, w, b: w[x.argmax(1)],
    "mask": lambda x, w, b: x @ w + x[x > 0].sum(),
    "float64": lambda x, w, b: x @ w + nx.Tensor(np.ones(4)),
    "unseeded": lambda x, w, b: F.dropout(x @ w, 0.5),
    "operation": lambda x, w, b: nx.operation(lambda a: (a, lambda dy: dy))(x @ w),
    "state": counting,
    "assignment": assigning,
}


@pytest.fixture
def custom():
    """Makes a network around a layer with this code."""

    def make(code):
        @layer
        class Custom(Layer):
            section = "custom"
            activation: str = activation_key()

            def weights(self, x):
                return {"w": Weight.matrix(4, 4), "b": Weight((4,), NormalInit(0.5))}

            def forward(self, context, *inputs):
                return code(*inputs, *context.weights.values())

        return config("[config] batch=8 learning=adam eta=0.01 epochs=3 [connected] output=4 [custom]")

    yield make
    SECTIONS.pop("custom", None)


def trained_both_ways(monkeypatch, *arguments, **settings):
    replayed = nx.train(*arguments, out="replayed", **settings)
    with monkeypatch.context() as patch:
        patch.setattr(Layer, "replayable", False)
        eager = nx.train(*arguments, out="eager", **settings)
    assert errors_in("replayed/train.log") == errors_in("eager/train.log")
    for ours, expected in zip(all_weights(replayed), all_weights(eager), strict=True):
        np.testing.assert_array_equal(ours, expected)
    return replayed


@pytest.mark.parametrize("device", ["cpu", "reference", "gpu"])
@pytest.mark.parametrize("name", RECORDED)
def test_tensor_code_replays_as_it_runs_eagerly(request, monkeypatch, custom, name, device):
    if device == "gpu":
        request.getfixturevalue("gpu")
    model = trained_both_ways(monkeypatch, custom(RECORDED[name]), (X, Y), device=device)
    np.testing.assert_allclose(nx.load("replayed/best.npw", "reference").predict(X), model.predict(X), atol=1e-4)


@pytest.mark.parametrize("name", RECORDED)
def test_tensor_code_exports(netapix, custom, name):
    runtime, model = pytest.importorskip("onnxruntime"), nx.train(custom(RECORDED[name]), (X, Y), out="run")
    netapix("export", "run/best.npw", "model.onnx")
    for x in (X, X[:1]):
        np.testing.assert_allclose(
            runtime.InferenceSession("model.onnx").run(None, {"input": x})[0], model.predict(x), atol=1e-4
        )


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_recorded_raises_before_anything_is_written(custom, tmp_path, name):
    with pytest.raises(nx.RecordingError, match=r"layer 2 \[custom\] cannot be recorded"):
        nx.train(custom(REFUSED[name]), (X, Y), out="run")
    assert not (tmp_path / "run").exists()


def test_a_constant_that_follows_the_batch_is_not_exported(refusal, custom):
    pytest.importorskip("onnx")
    nx.train(custom(lambda x, w, b: x @ w + np.arange(len(x))[:, None]), (X, Y), out="run")
    assert "layer 2 [custom] cannot be exported" in refusal("export", "run/best.npw", "model.onnx")


@pytest.mark.parametrize("device", ["cpu", "reference", "gpu"])
def test_replay_equals_eager_execution_with_every_layer(request, monkeypatch, device):
    if device == "gpu":
        request.getfixturevalue("gpu")
    never_trained = {"pretrained", "lookup", "neighbours", "copies"}
    configs = EVERYTHING + TOKENS + ENCODER + TABLE + BAG + STEPS
    assert all(f"[{name}]" in configs for name in SECTIONS.keys() - never_trained)
    changes = {"flip": 1, "zoom": 0.2, "rotate": 9, "colour": 0.2, "erase": 0.5, "mixup": 0.4, "average": 0.9}
    trained_both_ways(
        monkeypatch, write("a.npx", EVERYTHING), classified(21, (6, 8, 3), 4), epochs=2, device=device, **changes
    )
    tokens = np.random.default_rng(0).integers(5, size=(21, 6))
    for text in (TOKENS, ENCODER, BAG):
        trained_both_ways(monkeypatch, config(text), (tokens, tokens[:, 0] % 2), epochs=2, batch=8, device=device)
    trained_both_ways(monkeypatch, config(STEPS), (tokens, Y[:21]), epochs=2, batch=8, device=device)
    trained_both_ways(monkeypatch, config(TABLE), (np.hstack([X, Y > 0]), Y), epochs=2, batch=8, device=device)


@pytest.mark.parametrize("token", [5, -1, 0.5])
def test_a_token_out_of_range_is_named(token):
    tokens = np.zeros((8, 3))
    tokens[5, 1] = token
    with pytest.raises(nx.DataError, match=f"from 0 to 4, not {token}"):
        nx.train(config(TOKENS), (tokens, np.arange(8) % 2), epochs=1)


class Wrapper(nn.Module):
    def __init__(self, inner):
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def test_a_module_passes_training_and_penalties_through():
    inner = (nn.Input(4) >> nn.Connected(6, "logistic") >> nn.Sparsity() >> nn.Dropout() >> nn.BatchNorm()).create()
    outer = (nn.Input(4) >> Wrapper(inner)).create()
    output, penalty = outer.with_penalty(X, training=False)
    np.testing.assert_array_equal(output, inner.predict(X))
    assert penalty.requires_grad and penalty.item() == inner.with_penalty(X, training=False)[1].item()
    with nx.no_grad():
        assert not np.allclose(outer(X, training=True), output)
