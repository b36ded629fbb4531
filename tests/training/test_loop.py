import re
import sys
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix import nn
from netapix.config.settings import Settings
from netapix.data.samples import Samples
from netapix.formats import log
from netapix.training.batches import BatchSampler
from netapix.training.schedule import Schedule
from netapix.training.split import DataSplit
from tests.support.networks import EVERYTHING, SMALL, all_weights, classified, errors_in, pack, write

DATA = classified(60, (6,), 3)


@pytest.fixture
def train():
    """Trains SMALL, and returns the log."""

    def run(text=SMALL, data=DATA, **settings):
        nx.train(write("net.npx", text), data, out="run", **settings)
        return log.read(Path("run/train.log"))

    return run


def weights(name):
    return nx.load(f"run/{name}.npw").network.flat_weights()


def test_the_files_and_the_lines_of_a_run(netapix):
    arguments = (
        "train",
        write("nets/net.npx", SMALL.replace("batch=8", "batch=8\nepochs=2\nbackup=5")),
        pack("data.npt", *DATA),
    )
    printed = netapix(*arguments).stdout
    names = {path.relative_to("nets/weights").as_posix() for path in Path("nets/weights").rglob("*.*")}
    assert names == {
        "0.npw",
        "5.npw",
        "10.npw",
        "best.npw",
        "last.npw",
        "train.log",
        "params/config.npx",
        "params/inputs.crc",
        "resume.state",
        ".lock",
    }
    assert Path("nets/weights/params/config.npx").read_bytes() == Path("nets/net.npx").read_bytes()
    assert printed == Path("nets/weights/train.log").read_text()
    steps = r"(Iteration:\d+  Error:\d\.\d{6}\n){7}"
    assert re.fullmatch(
        rf"{steps}Epoch:1  Iteration:6  Cross Validation Error:\d\.\d{{6}}  Accuracy:.*\n"
        rf"{steps}Epoch:2  Iteration:13  .*\n",
        printed,
    )
    assert netapix(*arguments, "--quiet").stdout.splitlines() == re.findall("Epoch.*", printed)
    netapix(*arguments, "nets/weights/last.npw")
    assert Path("nets/weights/weights/params/last.npw").read_bytes() == Path("nets/weights/last.npw").read_bytes()


def test_a_folder_of_samples_trains_as_a_packed_file_does(train):
    Path("samples").mkdir()
    for index in range(60):
        pack(f"samples/{index}.npt", *(array[index : index + 1] for array in DATA))
    assert train(data="samples", epochs=2) == train(data=pack("data.npt", *DATA), epochs=2) != train(epochs=2, seed=1)


def test_each_way_to_stop(train):
    assert len(train(iterations=9).losses) == 9
    assert len(train(iterations=100, epochs=2).losses) == 14
    assert len(train(eta=0).epochs) == 11
    assert len(train(eta=0, patience=2, epochs=50).epochs) == 3
    *earlier, last = train(accuracy=0.3).epochs
    assert last.loss <= 0.3 < min(epoch.loss for epoch in earlier)


def test_best_is_the_epoch_with_the_lowest_validation_error(train):
    x, y = classified(30, (6,), 3, seed=1)
    other = x, np.roll(y, 1, axis=1)
    epochs = train(epochs=6, validation=other).epochs
    loss = nx.functional.softmax_cross_entropy(np.log(nx.load("run/best.npw").predict(x)), other[1]).item()
    assert loss == pytest.approx(min(epoch.loss for epoch in epochs), abs=1e-5)
    assert loss < epochs[-1].loss and len(errors_in("run/train.log")) == 6 * 8


def test_the_classic_rate_rule(train):
    history = train(epochs=8, eta=0.3, alpha=0.5, beta=1.5, gamma=1.01)
    rate = 0.3
    previous = history.losses[0]
    factors = set()
    for epoch in history.epochs:
        assert epoch.rate == pytest.approx(rate, rel=1e-4)
        factors.add(factor := 0.5 if epoch.loss > 1.01 * previous else 1.5)
        rate = rate * factor
        previous = epoch.loss
    assert len(factors) == 2


def test_warmup():
    assert Schedule(Settings(warmup=4), 10).rates(1, 0, 6).tolist() == [0.25, 0.5, 0.75, 1, 1, 1]
    np.testing.assert_allclose(
        Schedule(Settings(warmup=0.5, iterations=4, schedule="cosine"), 10).rates(1, 0, 4), [0.5, 1, 1, 0.5]
    )


def samples_of(inputs, targets):
    return Samples("data", {"array": inputs}, targets).validate_and_fingerprint()


@pytest.mark.parametrize(("written", "held"), [(20, 10), (0, 0), (0.2, 40), ("15%", 30), (None, 20), (0.001, 4)])
def test_validation_holds_every_class_of_sorted_data(written, held):
    labels = np.repeat([0, 1, 2, 3, 4], [150, 40, 7, 2, 1])
    samples = samples_of(np.zeros((200, 1), np.float32), np.eye(5, dtype=np.float32)[labels])
    split = DataSplit(samples, Settings(validation=written))
    trained, validating = split.indices(0)
    assert len(validating) == held and sorted([*trained, *validating]) == list(range(200))
    assert set(labels[trained]) == set(range(5)) and set(labels[validating]) == (set(range(4)) if held else set())
    assert (split.indices(3)[1] == validating).all()


def test_a_rotating_holdout_visits_every_sample():
    split = DataSplit(samples_of(*DATA), Settings(validation=4, holdout="rotate"))
    assert sorted(np.concatenate([split.indices(epoch)[1] for epoch in range(4)])) == list(range(60))


@pytest.mark.parametrize(("learning", "sizes"), [("gradient", [25, 25]), ("adam", [25, 25, 10])])
def test_only_the_classic_rule_leaves_out_a_short_batch(learning, sizes):
    settings = Settings(batch=25, validation=0, learning=learning)
    samples = samples_of(*DATA)
    batches = BatchSampler(DataSplit(samples, settings), settings, (6,), None, samples)
    first, second = (
        [batches.take(epoch, index, 1)[0].rows[0, 0].tolist() for index in range(batches.per_epoch)] for epoch in (0, 1)
    )
    assert list(map(len, first)) == sizes and len({*np.concatenate(first)}) == sum(sizes) and first != second


@pytest.mark.parametrize("learning", ["gradient", "adam"])
@pytest.mark.parametrize("count", [33, 5, 1])
def test_awkward_sample_counts_train_with_batch_norm(train, count, learning):
    text = SMALL.replace("activation=relu", "[batchnorm]\nactivation=relu")
    errors = train(text, classified(count, (6,), 3), batch=32, epochs=30, validation=0, learning=learning).losses
    assert np.mean(errors[-4:]) < np.mean(errors[:4])


def test_penalties_and_frozen_layers(train):
    text = "[connected]\ninput=6\noutput=4\nfrozen=1\n[connected]\noutput=4\nl1=0\nl2=0.5\n[connected]\noutput=3\n"
    settings = {"iterations": 1, "eta": 0.1, "learning": "sgd"}
    train(text.replace("l2=0.5", ""), **settings)
    start = weights("0")
    plain = weights("last")
    train(text, regularization="L1", lambda_=0.2, l2=0.1, **settings)
    np.testing.assert_allclose(
        (plain - weights("last")) / 0.1, [*0.5 * start[:20], *0.2 * np.sign(start[20:]) + 0.1 * start[20:]], atol=1e-5
    )
    first, last = (all_weights(nx.load(f"run/{name}.npw"))[0] for name in ("0", "last"))
    np.testing.assert_array_equal(first, last)


def test_penalty_layers_add_to_the_logged_loss(train):
    text = "[connected]\nname=code\ninput=6\noutput=4\nactivation=logistic\n[sparsity]\nrho=0.1\nweight=2\n"
    text += "[connected]\noutput=6\n[reconstruct]\nfrom=input\nweight=3"
    (error,) = train(text, iterations=1, batch=60, validation=0, target="input").losses
    x = DATA[0]
    w1, b1, w2, b2 = all_weights(nx.load("run/0.npw"))
    code = 1 / (1 + np.exp(-(x @ w1 + b1)))
    squares = (code @ w2 + b2 - x) ** 2
    mean = code.mean(0)
    divergence = (0.1 * np.log(0.1 / mean) + 0.9 * np.log(0.9 / (1 - mean))).sum()
    assert error == pytest.approx(squares.mean() + 2 * divergence + 3 * squares.sum(1).mean() / 2, rel=1e-5)


@pytest.mark.parametrize("learning", ["adam", "lbfgs"])
def test_balance_evens_out_rare_classes(learning):
    data = (np.zeros((100, 1)), np.arange(100) < 10)
    template = nn.Input(1) >> nn.Connected(2, "softmax")
    shares = [
        nx.train(
            template, data, learning=learning, eta=0.05, batch=100, epochs=200, validation=0, balance=balance
        ).predict([0])[1]
        for balance in (0, 1)
    ]
    np.testing.assert_allclose(shares, [0.1, 0.5], atol=0.02)


def test_an_image_target_moves_with_its_input():
    network = (nn.Input(5, 6, 1) >> nn.Convolutional(1, 1)).create()
    x = np.random.default_rng(0).random((16, 5, 6, 1))
    network.set_flat_weights([1, 0])
    nx.train(network, (x, x), flip=1, shift=2, epochs=2, out="same")
    nx.train(network, (x, 0 * x), shift=2, eta=0, epochs=2, out="zero")
    assert set(errors_in("same/train.log")) == {0}
    assert max(errors_in("zero/train.log")) < 0.9 * np.mean(x**2)


def test_normalize_is_measured_on_the_training_part():
    x = np.random.default_rng(0).normal([5, -3], [2, 0.1], (50, 4, 4, 2))
    model = nx.train(
        nn.Input(4, 4, 2) >> nn.Normalize() >> nn.Connected(1),
        (x[:40], x[:40, 0, 0, 0]),
        validation=(x[40:] + 100, np.ones(10)),
        epochs=1,
    )
    np.testing.assert_allclose(
        all_weights(model)[:2],
        [x[:40].mean((0, 1, 2)), x[:40].std((0, 1, 2))],
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    ("init", "deviations"),
    [
        ("auto", [(2 / 72) ** 0.5, (2 / 3300) ** 0.5]),
        ("glorot", [(2 / 522) ** 0.5, (2 / 3300) ** 0.5]),
        ("xavier", [(2 / 4000) ** 0.5, (1 / 9900) ** 0.5]),
    ],
)
def test_starting_weights(init, deviations):
    network = (nn.Input(10, 10, 8) >> nn.Convolutional(50) >> nn.BatchNorm("relu") >> nn.Connected(100)).create(
        init=init, seed=0
    )
    filters, bias, _, _, dense, _ = (parameter.numpy() for parameter in network.parameters())
    np.testing.assert_allclose([filters.std(), dense.std()], deviations, rtol=0.04)
    assert not bias.any()


@pytest.mark.parametrize("learning", ["gradient", "adamw"])
def test_every_layer_trains_as_on_the_reference(train, learning):
    data = classified(45, (6, 8, 3), 4)
    settings = {"epochs": 2, "flip": 1, "shift": 1, "learning": learning}
    np.testing.assert_allclose(
        *(train(EVERYTHING, data, device=device, **settings).losses for device in ("cpu", "reference")), rtol=1e-3
    )


def test_lbfgs_gives_the_same_steps_in_chunks(train, monkeypatch):
    whole = train(SMALL.replace("relu", "th"), learning="lbfgs", epochs=6, l2=0.01).losses
    monkeypatch.setattr("netapix.training.full_batch.CHUNK_VALUES", 25 * 7)
    np.testing.assert_allclose(
        train(SMALL.replace("relu", "th"), learning="lbfgs", epochs=6, l2=0.01).losses, whole, atol=1e-4
    )
    assert whole[-1] < whole[0] / 3


def test_a_missing_extra_says_what_to_install(train, monkeypatch):
    monkeypatch.setitem(sys.modules, "scipy.optimize", None)
    with pytest.raises(nx.UnavailableError, match="pip install scipy"):
        train(learning="lbfgs")


def test_dead_outputs_are_noticed_and_live_ones_are_not(netapix):
    arguments = pack("data.npt", *DATA), "--set", "epochs=5", "--set", "learning=gradient"
    assert (
        "no longer depend on the input"
        in netapix("train", write("net.npx", SMALL.replace("softmax", "relu")), *arguments, "--set", "eta=3").stderr
    )
    assert "Warning" not in netapix("train", write("net.npx", SMALL), *arguments).stderr


def test_profile_lists_each_layer(netapix):
    table = netapix(
        "train", write("net.npx", SMALL), pack("data.npt", *DATA), "--set", "epochs=1", "--quiet", "--profile"
    ).stdout
    assert "GFLOP/s" in table and re.search(r"layer 2 \[connected\] +[\d.]+ +\d+% +[\d.]+\n", table)
