"""What the targets mean is settled once, and starting weights bring only what still means the same."""

import copy
import json
import pickle

import numpy as np
import pytest

import netapix as nx
from netapix import nn
from tests.support.networks import config, pack, write
from tests.support.photos import COLOURS, CONFIG, photos

X = np.random.default_rng(0).normal(size=(300, 2))
QUICK = "[config] learning=adam eta=0.03 epochs=30"


def houses():
    rows = (f"{a:.3f},{b:.3f},{250_000 + 50_000 * a:.0f},{int(a > 0)},{3 * b:.3f}" for a, b in X)
    return write("t.csv", "\n".join(["a,b,price,sold,rent", *rows]))


def metrics(netapix, *arguments):
    return json.loads(netapix("evaluate", *arguments, "--json").stdout)


@pytest.mark.parametrize("labels", [(1, 2), (-1, 1), (0, 1), (0, 255)])
def test_two_values_are_two_classes_to_the_binary_loss(labels):
    model = nx.train(
        nn.Input(2) >> nn.Connected(1, "logistic"),
        (X, np.where(X[:, 0] > 0, *labels[::-1])),
        loss="binary",
        eta=0.05,
        epochs=30,
    )
    assert model.classes == list(map(str, labels))
    assert np.mean((model.predict(X)[:, 0] > 0.5) == (X[:, 0] > 0)) > 0.95


@pytest.mark.parametrize(
    ("layers", "targets", "loss", "cause"),
    [
        (nn.Connected(1, "logistic"), np.arange(300) % 3, "binary", "from 0 to 2"),
        (nn.Connected(2, "logistic"), np.sign(X), "binary", "from -1 to 1"),
        (nn.Connected(2, "softmax"), 255 * np.eye(2)[np.arange(300) % 2], None, "from 0 to 255"),
        (nn.Connected(1, "softmax"), np.arange(300) % 2, None, "always 1"),
        (nn.Connected(60) >> nn.Reshape(4, 5, 3), np.zeros((300, 3, 4, 5)), None, r"\(row, column, channel\)"),
    ],
)
def test_targets_that_would_train_nonsense_are_refused(layers, targets, loss, cause):
    with pytest.raises(nx.NetapixError, match=cause):
        nx.train(nn.Input(2) >> layers, (X, targets), loss=loss, epochs=1)


def test_packed_targets_are_checked_too(refusal):
    network = config("[connected] input=2 output=1 activation=logistic [loss] activation=binary")
    assert "data.npt: the binary loss" in refusal("train", network, pack("data.npt", X, np.sign(X[:, :1])))


@pytest.mark.parametrize(
    "layers",
    [
        "[block] name=head [connected] activation=softmax [end] [use] block=head",
        "[connected] activation=softmax [reshape]",
        "[connected] name=end activation=softmax [sparsity] weight=0 [loss] from=end",
    ],
)
def test_a_softmax_classifies_wherever_it_is_written(netapix, layers):
    netapix("train", config(f"{QUICK} target=sold {layers}"), houses())
    assert metrics(netapix, "t.csv", "weights/best.npw")["classes"] == ["0", "1"]


def test_a_module_trained_in_place_is_saved_with_its_meaning():
    module = (nn.Input(2) >> nn.Connected(8, "relu") >> nn.Connected(1)).create()
    model = nx.train(module, houses(), target="price", ignore="sold,rent", learning="adam", eta=0.01, epochs=5)
    for saved in (module, module >> nn.Reshape(), copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        nx.save(saved, "module.npw")
        np.testing.assert_array_equal(nx.load("module.npw").predict(X), model.predict(X))
        assert nx.load("module.npw").columns == ["a", "b"]


def test_starting_weights_bring_no_other_targets_scale_or_columns(netapix):
    netapix("train", config(f"{QUICK} target=price ignore=rent [connected]"), houses(), "--out", "price")
    config(f"{QUICK} target=sold ignore=rent [connected] output=1 activation=logistic [loss] activation=binary")
    assert "and now take a, b, price" in netapix("train", "net.npx", "t.csv", "price/best.npw", "--out", "sold").stderr
    model = nx.load("sold/best.npw")
    assert model.columns == ["a", "b", "price"] and 0.5 < model.predict([1, 0, 300_000])[0] <= 1
    netapix(
        "train", config(f"{QUICK} target=rent ignore=price [connected]"), "t.csv", "price/best.npw", "--out", "rent"
    )
    assert metrics(netapix, "t.csv", "rent/best.npw")["mae"] < 0.1


def test_partial_weights_go_by_name_and_else_by_their_place_between_names():
    def layers(*names):
        return " ".join("[connected] output=2" + (f" name={name}" if name else "") for name in names)

    old = nx.train(config(layers("a", None, "b", None), "old.npx"), (X, X), epochs=1, validation=0, out="old").slots
    nx.train(
        config(layers("new", "a", None, None, "b", None)),
        (X, X),
        weights="old/last.npw",
        partial=True,
        epochs=1,
        out="new",
    )
    new = nx.load("new/0.npw").slots
    same = {(a, b) for a in old for b in new if "weight" in a and np.array_equal(old[a].parameter, new[b].parameter)}
    assert same == {
        (f"{a}.weight", f"{b}.weight") for a, b in (("a", "a"), ("layer2", "layer3"), ("b", "b"), ("layer4", "layer6"))
    }


def test_known_classes_keep_their_rows_of_the_last_layer(netapix):
    netapix("train", write("net.npx", CONFIG), photos(), "--out", "old")
    more = photos("more", {"amber": (250, 190, 0), "red": COLOURS["red"], "blue": COLOURS["blue"], "white": (220,) * 3})
    netapix("train", "net.npx", more, "old/last.npw", "--partial", "--out", "new")
    old, new = (nx.load(path).network.parameters() for path in ("old/last.npw", "new/0.npw"))
    for before, now in zip(old, new, strict=True):
        np.testing.assert_array_equal(now.numpy()[..., [1, 2]], before.numpy()[..., [0, 2]])
