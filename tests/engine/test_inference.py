"""`predict` replays a recording with packed weights, which must never go stale."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import netapix as nx
from netapix import nn

X = np.random.default_rng(0).normal(size=(5, 6, 6, 3)).astype(np.float32)


@pytest.fixture
def network():
    body = nn.Convolutional(8, bias=False) >> nn.BatchNorm("relu") >> nn.Connected(7) >> nn.BatchNorm()
    return (nn.Input(6, 6, 3) >> body).create(seed=0)


def eager(network):
    with nx.no_grad():
        return network(X).numpy()


def step(network):
    network(X).sum().backward()
    nx.optim.SGD(network.parameters(), 0.1).step()


def in_place(network):
    with nx.no_grad():
        weight = network.parameters()[0]
        weight *= 2


def assign(network):
    network.parameters()[0].data = 2 * network.parameters()[0].numpy()


CHANGES = {
    "a step": step,
    "running statistics": lambda network: network(X + 3),
    "in place": in_place,
    "assignment": assign,
    "through data": lambda network: network.parameters()[0].data.fill(0.1),
    "flat weights": lambda network: network.set_flat_weights(network.flat_weights() + 0.1),
    "training": lambda network: nx.train(network, (X, np.ones((5, 7))), epochs=2, validation=0, out="run"),
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_of_the_weights_shows_at_once(network, name):
    before = network.predict(X)
    np.testing.assert_allclose(before, eager(network), atol=1e-5)
    CHANGES[name](network)
    np.testing.assert_allclose(after := network.predict(X), eager(network), rtol=1e-4, atol=1e-4)
    assert abs(after - before).max() > 1e-3


def test_an_array_taken_earlier_still_writes_through(network):
    values = network.parameters()[0].data
    network.predict(X)
    values *= 2
    np.testing.assert_allclose(network.predict(X), eager(network), atol=1e-5)


def test_threads_get_their_own_answers(network):
    with ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda turn: network.predict(X[turn % 5]), range(400)))
    np.testing.assert_allclose(answers, np.tile(eager(network), (80, 1)), atol=1e-5)


def test_a_mirror_averages_two_answers_and_leaves_training_alone(network):
    both, flipped = (network >> nn.Mirror()).create(), X[:, :, ::-1]
    assert abs(network.predict(X) - network.predict(flipped)).max() > 0.1
    for x in (X, flipped):
        np.testing.assert_allclose(both.predict(x), (network.predict(X) + network.predict(flipped)) / 2, atol=1e-5)
    np.testing.assert_array_equal(both(X).numpy(), network(X).numpy())


@pytest.mark.parametrize(("shape", "message"), [((4,), "must be an image"), ((4, 4, 1), "needs a vector")])
def test_a_mirror_needs_an_image_before_it_and_a_vector_to_average(shape, message):
    with pytest.raises(nx.NetapixError, match=message):
        (nn.Input(*shape) >> nn.Mirror()).create()
