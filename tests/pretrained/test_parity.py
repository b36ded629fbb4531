"""Published architectures beside their own libraries. The real weights are tried when NETAPIX_MODELS is set."""

import os

import numpy as np
import pytest

import netapix as nx
from tests.support.networks import config, errors_in

torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")

from benchmarks.torch_models import Published  # noqa: E402

NARROW = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "image_size": 32, "patch_size": 8}
RESNET = {"embedding_size": 8, "hidden_sizes": [16, 32], "depths": [2, 1]}
MADE_HERE = {
    "basic": ("ResNet", RESNET | {"layer_type": "basic"}),
    "bottleneck": ("ResNet", RESNET | {"downsample_in_bottleneck": True, "downsample_in_first_stage": True}),
    "vit": ("ViT", NARROW | {"intermediate_size": 48}),
    "dinov2": ("Dinov2", NARROW),
    "swiglu": ("Dinov2", NARROW | {"use_swiglu_ffn": True, "qkv_bias": False}),
}
REAL = [
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
    "microsoft/resnet-50",
    "google/vit-base-patch16-224",
    "facebook/dinov2-small",
]


def source(name):
    if name in REAL:
        if not os.environ.get("NETAPIX_MODELS"):
            pytest.skip("NETAPIX_MODELS is not set, so nothing is downloaded")
        return name
    family, settings = MADE_HERE[name]
    torch.manual_seed(0)
    model = getattr(transformers, f"{family}ForImageClassification")(
        getattr(transformers, f"{family}Config")(num_labels=5, **settings)
    )
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor += 0.1 * torch.rand_like(tensor) - 0.05
    model.save_pretrained(name)
    return name


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, atol=1e-3 * abs(theirs).max())


@pytest.mark.parametrize("name", [*MADE_HERE, *REAL])
def test_features_and_logits_at_two_sizes(netapix, name):
    model = source(name)
    for width, height in ((224, 224), (117, 84)) if name in REAL else ((32, 32), (51, 24)):
        x = np.random.default_rng(0).random((2, height, width, 3), np.float32)
        netapix("import", model, "whole.npw", "--size", f"{width}x{height}")
        theirs = Published(model).eval()
        with torch.no_grad():
            features, logits = theirs.features(torch.from_numpy(x)).numpy(), theirs.logits(torch.from_numpy(x))
        assert_close(nx.load("whole.npw").predict(x), features if logits is None else logits.numpy())
        start = f"[config] width={width} height={height} channels=3 eta=0 epochs=1"
        start += f" [pretrained] model={model} frozen=1 [scale]"
        assert_close(nx.train(config(start), (x, features)).predict(x), features)


@pytest.mark.parametrize("name", ["basic", "vit", "dinov2", "timm/resnet18.a1_in1k", "google/vit-base-patch16-224"])
def test_ten_steps_of_full_fine_tuning(name):
    """At the model's own size, where both libraries train the same position embeddings."""
    model, (side, batch) = source(name), (224, 2) if "vit-" in name else (64, 8) if name in REAL else (32, 8)
    x, labels = np.random.default_rng(0).random((10 * batch, side, side, 3), np.float32), np.arange(10 * batch) % 3
    # At the higher rate, one ReLU that rounding tips can part PyTorch's ResNet18 from its own float64 run by 3%.
    rate, tolerance = (0.0002, 2e-3) if "resnet18" in name else (0.002, 5e-3)
    settings = f"width={side} height={side} channels=3 learning=sgd momentum=0.9 eta={rate}"
    settings += f" batch={batch} shuffle=0 validation=0 epochs=1"
    ours = nx.train(
        config(f"[config] {settings} [pretrained] model={model} [connected] name=head activation=softmax"),
        (x, labels),
        out="run",
    )
    theirs, start, losses = Published(model).train(), nx.load("run/0.npw").slots, []
    weight, bias = (
        torch.tensor(start[f"head.{role}"].parameter.numpy(), requires_grad=True) for role in ("weight", "bias")
    )
    optimizer = torch.optim.SGD([weight, bias, *theirs.parameters()], rate, 0.9)
    for images, wanted in zip(torch.from_numpy(x).split(batch), torch.from_numpy(labels).split(batch), strict=True):
        optimizer.zero_grad()
        losses.append(torch.nn.functional.cross_entropy(theirs.features(images) @ weight + bias, wanted))
        losses[-1].backward()
        optimizer.step()
    np.testing.assert_allclose(errors_in("run/train.log"), [loss.item() for loss in losses], rtol=tolerance)
    with torch.no_grad():
        expected = (theirs.eval().features(torch.from_numpy(x[:4])) @ weight + bias).softmax(1)
    np.testing.assert_allclose(ours.predict(x[:4]), expected, atol=5e-3)
