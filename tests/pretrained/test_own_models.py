"""One of our own models as a `[pretrained]` start, or imported at another size."""

import shutil

import numpy as np
import pytest

import netapix as nx
from netapix.pretrained import trained
from tests.support.networks import ROOT, classified, config

START = "[config] width=8 height=8 channels=3 learning=adam eta=0.02 batch=8 epochs=1"
BODY = "[convolutional] name=conv channels=5 activation=relu [avgpool] size=global"
HEAD = "[connected] activation=softmax"
X, LABELS = classified(24, (8, 8, 3), 3)
FROM_BASE = f"[pretrained] model=base.npw frozen=1 {HEAD}"


def train(text, targets=LABELS, **settings):
    return nx.train(config(f"{START} {text}"), (X, targets), device="reference", **settings)


def head_shape(model):
    return model.network.parameters()[0].shape


@pytest.mark.parametrize("folds", [1, 2])
@pytest.mark.parametrize(
    "layers",
    [
        f"{BODY} {HEAD}",
        f"calibrate=1 {BODY} [dropout] rate=0.1 {HEAD}",
        f"{BODY.replace('relu', 'relu frozen=1')} {HEAD}",
        f"{BODY} [connected] [mirror] activation=softmax",
        f"{BODY} [connected] [scale] activation=softmax",
        f"{BODY} [convolutional] size=1 channels=3 [reshape] activation=softmax",
    ],
    ids=["plain", "calibrated", "frozen", "mirror", "temperature", "convolution"],
)
def test_the_features_are_what_the_classifier_saw(layers, folds):
    base = train(layers, folds=folds)
    nx.save(base, "base.npw")
    model = train(FROM_BASE)
    assert head_shape(model) == (5, 3)
    first_filters = [next(iter(network.slots.values())).parameter.numpy() for network in (base, model)]
    np.testing.assert_array_equal(*first_filters)


def test_numbers_with_folds_and_a_layer_by_its_name():
    nx.save(train(f"{BODY} [connected]", X.mean((1, 2))[:, :2], folds=2), "base.npw")
    assert head_shape(train(FROM_BASE)) == (5, 3)
    assert head_shape(train(FROM_BASE.replace("frozen=1", "frozen=1 end=conv"))) == (6 * 6 * 5, 3)


def test_probabilities_as_features_are_warned_of(caplog):
    nx.save(
        train("[connected] name=a output=3 [connected] from=input output=3 [add] from=a activation=softmax"), "base.npw"
    )
    train(FROM_BASE.replace("frozen=1", "frozen=1 end=a"))
    assert not caplog.text
    train(FROM_BASE)
    assert "its probabilities serve as its features" in caplog.text


def test_folds_serve_at_another_size():
    nx.save(train(f"[convolutional] channels=2 {HEAD}", folds=2), "base.npw")
    network = config(f"{START.replace('=8 height=8', '=6 height=6')} {FROM_BASE}")
    assert head_shape(nx.train(network, (X[:, :6, :6], LABELS), device="reference")) == (4 * 4 * 2, 3)


def test_a_released_run_on_the_old_probabilities_resumes(monkeypatch):
    nx.save(train(f"{BODY} {HEAD}", folds=2), "base.npw")
    with monkeypatch.context() as released:
        released.setattr(trained, "find_features", lambda graph: graph.output)
        unbroken = train(FROM_BASE, iterations=3)
        train(FROM_BASE, out="run", iterations=1)
    with pytest.raises(nx.TrainingError, match="another network"):
        train(FROM_BASE.replace("frozen=1", ""), out="run", resume=True)
    train(FROM_BASE, out="run", iterations=3, resume=True)
    assert head_shape(unbroken) == (3, 3)
    np.testing.assert_array_equal(nx.load("run/last.npw").network.flat_weights(), unbroken.network.flat_weights())


def test_another_size_keeps_the_task_or_is_refused(netapix, refusal):
    base = train(f"{BODY} {HEAD}")
    task = base.task.with_target(classes=("a", "b", "c"))
    nx.save(nx.Model(base.network, task.with_inputs(task.input.replace(resize="pad"))), "base.npw")
    netapix("import", "base.npw", "large.npw", "--size", "12x10")
    large = nx.load("large.npw", "reference")
    assert (large.classes, large.task.input.resize, large.network.input_shape) == (["a", "b", "c"], "pad", (10, 12, 3))

    nx.save(train(f"[convolutional] channels=2 {HEAD}"), "flat.npw")
    assert "its classifier needs the input of 8x8x3" in refusal("import", "flat.npw", "large.npw", "--size", "12x10")


def test_a_released_run_on_a_published_model_resumes(netapix):
    """Its processor leaves the mean to the defaults and has a `rescale_factor`, both of which are read anew today."""
    shutil.unpack_archive(ROOT / "tests/fixtures/v3/published-start.zip")
    netapix(
        "train", "net.npx", "data.npt", "--out", "run", "--set", "iterations=6", "--resume", "--device", "reference"
    )
    expected = nx.load("unbroken.npw", "reference").network.flat_weights()
    np.testing.assert_allclose(nx.load("run/last.npw", "reference").network.flat_weights(), expected, atol=2e-4)
    netapix("train", "net.npx", "data.npt", "--out", "new", "--set", "iterations=6", "--device", "reference")
    assert nx.load("new/last.npw", "reference").config_text != nx.load("run/last.npw", "reference").config_text
