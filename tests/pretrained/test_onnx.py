"""ONNX files, as PyTorch's two exporters and we write them, become layers that compute the same and can be trained."""

import numpy as np
import pytest

import netapix as nx
from benchmarks.contenders import load
from tests.support.networks import EVERYTHING, ROOT, config, errors_in, write

torch, transformers, onnx = (pytest.importorskip(name) for name in ("torch", "transformers", "onnx"))
T = torch.nn

X = np.random.default_rng(0).random((3, 64, 64, 3), np.float32)
FAMILIES = {
    "MobileNetV2": {"depth_multiplier": 0.35, "finegrained_output": False},
    "EfficientNet": {"width_coefficient": 0.25, "depth_coefficient": 0.3, "hidden_dim": 320, "initializer_range": 0.3},
    "RegNet": {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [1, 2], "groups_width": 8},
    "ConvNext": {
        "num_stages": 2,
        "hidden_sizes": [12, 24],
        "depths": [1, 2],
        "layer_scale_init_value": 0.5,
        "initializer_range": 0.3,
    },
}


class Logits(T.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).logits


class Mixed(T.Module):
    """MobileNetV3's parts, a U-Net's, and a flattened image."""

    def __init__(self):
        super().__init__()
        self.stem = T.Sequential(
            T.Conv2d(3, 8, 3, 2, 1), T.BatchNorm2d(8), T.Hardswish(), T.MaxPool2d(3, 2, ceil_mode=True)
        )
        self.gate = T.Sequential(T.AdaptiveAvgPool2d(1), T.Conv2d(8, 8, 1), T.Hardsigmoid())
        self.down = T.Sequential(
            T.AvgPool2d(3, 2, 1),
            T.Conv2d(8, 4, (1, 3), padding=(0, 2), dilation=2),
            T.Upsample(scale_factor=2, mode="bilinear"),
        )
        self.head = T.Sequential(T.Flatten(), T.Dropout(), T.Linear(12 * 16 * 16, 5), T.Softmax(1))

    def forward(self, x):
        x = self.stem((x - torch.tensor([0.4, 0.5, 0.6]).reshape(3, 1, 1)) / 0.25)
        return self.head(torch.cat([x * self.gate(x), self.down(x)], 1))


def exported(model, **options):
    x = torch.from_numpy(X).permute(0, 3, 1, 2)
    for module in model.modules():  # running figures that keep the signal alive through random weights
        module.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.cat([x, x.flip(2), x * x]))
        torch.onnx.export(model.eval(), (x,), "model.onnx", **options)
        return model(x).numpy()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [
        {"dynamo": True},
        {"dynamo": False, "opset_version": 14},
        {"dynamo": False, "opset_version": 17, "input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}},
    ],
    ids=["dynamo", "14", "17"],
)
@pytest.mark.parametrize("family", [*FAMILIES, "Mixed"])
def test_pytorchs_exports(netapix, family, options):
    torch.manual_seed(0)
    if family in FAMILIES:
        settings = getattr(transformers, f"{family}Config")(num_labels=5, **FAMILIES[family])
        model = Logits(getattr(transformers, f"{family}ForImageClassification")(settings))
    expected = exported(model if family in FAMILIES else Mixed(), **options)
    netapix("import", "model.onnx", "model.npw")
    np.testing.assert_allclose(nx.load("model.npw").predict(X), expected, atol=1e-3 * abs(expected).max())
    assert np.ptp(expected, axis=0).max() > 0.01 * abs(expected).max()
    if options["dynamo"]:
        start = "[config] width=64 height=64 channels=3 learning=adam eta=0.003 epochs=8"
        nx.train(
            config(f"{start} [pretrained] model=model.onnx eta_factor=0.01 [connected] activation=softmax"),
            (X, np.arange(3)),
            out="run",
        )
        assert errors_in("run/train.log")[-1] < errors_in("run/train.log")[0]


@pytest.mark.filterwarnings("ignore")
def test_unsupported_operators_are_all_listed(refusal):
    exported(
        T.Sequential(T.Conv2d(3, 4, 3, (1, 2)), T.ELU(), T.ConvTranspose2d(4, 4, 2), T.ELU(), T.PReLU()), dynamo=False
    )
    (line,) = refusal("import", "model.onnx", "model.npw").splitlines()
    assert "Conv with unequal strides, Elu (x2), ConvTranspose, PRelu" in line
    assert "no ONNX file" in refusal("import", write("junk.onnx", "junk"), "model.npw")


def test_our_own_exports_come_back_as_they_were(netapix):
    nx.save(load(write("net.npx", EVERYTHING))[0], "everything.npw")
    for weights in ("everything.npw", ROOT / "tests/fixtures/v1/table.npw"):
        netapix("export", weights, "model.onnx")
        netapix("import", "model.onnx", "again.npw")
        before, again = nx.load(weights), nx.load("again.npw")
        x = np.random.default_rng(0).random((2, *before.network.input_shape))
        np.testing.assert_array_equal(again.predict(x), before.predict(x))
        assert (again.config_text, again.task) == (before.config_text, before.task)


@pytest.mark.parametrize("name", ["fashion-mnist", "resnet", "lenet", "denoise"])
def test_our_exports_without_their_metadata(netapix, name):
    text = (ROOT / f"configs/{name}.npx").read_text().replace("[mirror]", "[identity]")  # which is no common layer
    model = load(write("net.npx", text))[0]
    nx.save(model, "net.npw")
    netapix("export", "net.npw", "model.onnx")
    bare = onnx.load("model.onnx")
    del bare.metadata_props[:]
    onnx.save(bare, "model.onnx")
    netapix("import", "model.onnx", "again.npw")
    x = np.random.default_rng(0).random((2, *model.network.input_shape))
    np.testing.assert_allclose(nx.load("again.npw").predict(x), model.predict(x), atol=1e-5)
