import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix import functional as F
from netapix import nn
from tests.support.networks import SMALL, classified, write

LAYER = nn.Input(3) >> nn.Connected(2, "th")


def outer(a, b):
    return (b.reshape(len(b), -1, 1) * a.reshape(len(a), 1, -1)).flatten()


def cat(*parts):
    return nx.concatenate(parts, 1)


# Each operator, its input size, and what it means.
OPERATORS = {
    "|": (lambda f, g: f | g, 6, lambda f, g, x: cat(f(x[:, :3]), g(x[:, 3:]))),
    "&": (lambda f, g: f & g, 3, lambda f, g, x: cat(f(x), g(x))),
    "+": (lambda f, g: f + g, 6, lambda f, g, x: f(x[:, :3]) + g(x[:, 3:])),
    "*": (lambda f, g: f * g, 3, lambda f, g, x: f(x) * g(x)),
    "@": (lambda f, g: f @ g, 6, lambda f, g, x: outer(f(x[:, :3]), g(x[:, 3:]))),
    "mtensor": (nn.mtensor, 6, lambda f, g, x: cat(outer(f(x[:, :3]), g(x[:, 3:])), f(x[:, :3]), g(x[:, 3:]))),
    ">>": (lambda f, g: f >> g, 3, lambda f, g, x: g(f(x))),
    "**": (lambda f, g: g**f, 3, lambda f, g, x: g(f(x))),
    "repeat": (lambda f, g: f.repeat(2) & g, 3, lambda f, g, x: cat(f(x), f(x), g(x))),
    "Residual": (lambda f, g: nn.Residual(f >> g), 3, lambda f, g, x: x + g(f(x))),
    "join": (lambda f, g: nn.join(nn.Add("th"), f, g), 3, lambda f, g, x: (f(x) + g(x)).tanh()),
    "three": (lambda f, g: f | g | f, 9, lambda f, g, x: cat(f(x[:, :3]), g(x[:, 3:6]), f(x[:, 6:]))),
}
SQUARE = nn.Input(3) >> nn.Connected(3, "th")


@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name", OPERATORS)
def test_values_gradients_and_sharing(name, shared):
    compose, size, meaning = OPERATORS[name]
    f = SQUARE.create()
    g = f if shared else SQUARE.create()
    network, generator = compose(f, g).create(), np.random.default_rng(0)
    assert len(network.parameters()) == (2 if shared else 4)
    values, results = generator.standard_normal((4, size), np.float32), []
    for function in (network, lambda x: meaning(f, g, x)):
        network.zero_grad()
        y = function(x := nx.Tensor(values, True))
        y.backward(np.cos(np.arange(y.size)).reshape(y.shape))
        results.append(np.concatenate([y.numpy().ravel(), x.grad.numpy().ravel(), network.flat_gradients()]))
    np.testing.assert_allclose(*results, atol=1e-5)

    nx.save(network, "net.npw")
    loaded = nx.load("net.npw")
    np.testing.assert_array_equal(loaded.predict(values), network.predict(values))
    assert len(loaded.network.parameters()) == len(network.parameters())


@pytest.mark.parametrize("name", OPERATORS)
def test_a_template_gets_fresh_weights_at_each_place(name):
    weights = [
        parameter.numpy().tobytes() for parameter in OPERATORS[name][0](SQUARE, SQUARE).create().parameters()[::2]
    ]
    assert len(set(weights)) == len(weights) == 2 + (name == "three")


def test_seeds():
    assert (LAYER.create(seed=3).flat_weights() == LAYER.create(seed=3).flat_weights()).all()
    assert (LAYER.create().flat_weights() != LAYER.create().flat_weights()).any()


def test_split_sizes_must_be_known_but_for_one():
    assert (nn.Input(7) >> (LAYER | nn.Connected(5))).create().parameters()[2].shape == (4, 5)
    with pytest.raises(nx.ShapeError, match=r"nn\.Input"):
        (nn.Input(7) >> (nn.Connected(2) | nn.Connected(5))).create()
    with pytest.raises(nx.ShapeError, match="gives 2, where 3 is needed"):
        (LAYER >> LAYER).create()


def test_printing_shows_structure_and_sharing():
    shared = SQUARE.create()
    lines = str((shared >> nn.Residual(shared)).create()).splitlines()
    assert "shares 1" in lines[3] and "from 1, 2" in lines[4] and lines[5].split() == ["total", "12", "39"]
    assert repr(LAYER & nn.Dropout(0.1)) == "(Input(3) >> Connected(output=2, activation='th')) & Dropout(rate=0.1)"


def test_one_module_serves_unfinished_passes_in_several_threads():
    network, inputs = LAYER.create(), np.random.default_rng(0).random((40, 2, 3), np.float32)
    network(inputs.reshape(-1, 3)).sum().backward()
    together = network.flat_gradients()
    network.zero_grad()
    with ThreadPoolExecutor(4) as pool:
        unfinished = list(pool.map(lambda x: network(x).sum(), inputs))
        list(pool.map(nx.Tensor.backward, unfinished))
    np.testing.assert_allclose(network.flat_gradients(), together, rtol=1e-4)


def test_flat_vectors():
    network = LAYER.create()
    network.set_flat_weights(np.arange(8))
    network.set_flat_gradients(np.ones(8))
    nx.optim.SGD(network.parameters(), 0.5).step()
    assert network.flat_weights().tolist() == [value - 0.5 for value in range(8)]
    with pytest.raises(nx.ShapeError):
        network.set_flat_weights(np.ones(9))


def test_dropout_and_batch_norm_train_only_where_gradients_are_recorded():
    network, x = (
        (nn.Input(50) >> nn.Dropout() >> nn.BatchNorm()).create(),
        np.random.default_rng(0).random((20, 50), np.float32),
    )
    np.testing.assert_allclose(network.predict(x), x, atol=1e-4)
    np.testing.assert_allclose(network(x, training=False), x, atol=1e-4)
    assert abs(network(x).numpy().mean()) < 1e-5
    assert (network(x).numpy() != network(x).numpy()).any()


def test_a_hand_written_module_composes_but_cannot_be_saved():
    class Gate(nn.Module):
        def __init__(self):
            self.parts = {"inner": [SQUARE.create(seed=0)]}
            self.gain = nn.Parameter([2.0])

        def forward(self, x):
            return self.gain * self.parts["inner"][0](x)

    gate, x = Gate(), np.ones((2, 3), np.float32)
    network = (nn.Input(3) >> gate >> gate).create()
    assert len(network.parameters()) == 3
    np.testing.assert_allclose(network(x), gate(gate(x)))
    with pytest.raises(nx.ConfigError, match="Gate"):
        nx.save(network, "net.npw")
    nx.train(network, (x, 0 * x), epochs=200, learning="adam", eta=0.02)
    assert abs(network.predict(x)).max() < 0.1 and gate.gain.item() != 2


def test_a_tied_decoder():
    encoder, x = LAYER.create(), np.ones((2, 3), np.float32)
    network = (encoder >> encoder.transposed()).create()
    assert [parameter.shape for parameter in network.parameters()] == [(3, 2), (2,), (3,)]
    np.testing.assert_allclose(network(x), encoder(x) @ encoder.parameters()[0].T, atol=1e-6)


def test_the_command_line_runs_and_trains_what_python_composed(netapix):
    shared = SQUARE.create()
    network = (nn.mtensor(shared, shared >> shared) >> nn.Connected(4, "softmax")).create()
    nx.save(network, "net.npw"), nx.save(network, "net.npx")
    (x := np.arange(6, dtype=np.float32)).tofile("x.npi")
    np.testing.assert_allclose(
        json.loads(netapix("run", "x.npi", "net.npw", "--json").stdout)["output"], network.predict(x), atol=1e-6
    )
    assert json.loads(netapix("inspect", "net.npx", "--json").stdout)["parameters"] == network.flat_weights().size
    assert nx.train("net.npx", classified(8, (6,), 4), weights="net.npw", epochs=1).classes == list("0123")
    with pytest.raises(nx.ConfigError, match=r"create\(\)"):
        nx.save(LAYER, "net.npw")


def test_a_config_a_template_and_a_hand_written_loop_train_to_the_same_weights(capsys):
    x, y = classified(44, (6,), 3)
    settings = {"epochs": 3, "validation": 0, "shuffle": 0, "seed": 4}
    body = nn.Input(6) >> nn.Connected(16, "relu")
    from_config = nx.train(write("net.npx", SMALL), (x, y), **settings).network.flat_weights()
    from_template = nx.train(
        body >> nn.Connected(3, "softmax"), (x, y.argmax(1)), batch=8, learning="adam", eta=0.01, **settings
    )
    np.testing.assert_array_equal(from_template.network.flat_weights(), from_config)

    network = (body >> nn.Connected(3)).create(seed=4)
    optimizer = nx.optim.Adam(network.parameters(), 0.01)
    for _ in range(3):
        for inputs, labels in nx.batches(x, y.argmax(1), size=8, shuffle=False):
            optimizer.zero_grad()
            F.softmax_cross_entropy(network(nx.Tensor(inputs)), labels).backward()
            optimizer.step()
    np.testing.assert_array_equal(network.flat_weights(), from_config)
    assert capsys.readouterr() == ("", "") and [path.name for path in Path().iterdir()] == ["net.npx"]


def test_runs_in_several_threads_do_not_disturb_each_other():
    config, data = write("net.npx", SMALL), classified(200, (6,), 3)

    def train(seed):
        return nx.train(config, data, epochs=3, seed=seed).network.flat_weights().tobytes()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(train, range(4))) == list(map(train, range(4)))


def test_splitting_and_batching_keep_pairs_together():
    x = np.arange(10)
    x_train, y_train, x_test, y_test = nx.split_train_test(x, -x, 0.7)
    assert (
        len(x_train) == 7
        and sorted([*x_train, *x_test]) == list(x)
        and (x_train == -y_train).all()
        and (x_test == -y_test).all()
    )
    batches = list(nx.batches(x, -x, size=4, seed=1))
    assert [len(a) for a, _ in batches] == [4, 4, 2] and all((a == -b).all() for a, b in batches)
    assert sorted(order := np.concatenate([a for a, _ in batches]).tolist()) == list(x) != order


def test_images_in_another_layout_are_refused():
    network = (nn.Input(4, 5, 3) >> nn.Convolutional(2)).create()
    assert network.predict(np.ones((4, 5, 3))).shape == network.predict(np.ones((7, 60))).shape[1:] == (2, 3, 2)
    with pytest.raises(nx.ShapeError, match="row, column, channel"):
        network.predict(np.ones((1, 3, 4, 5)))
