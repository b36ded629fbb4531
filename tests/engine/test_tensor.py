import copy
import functools
import gc
import operator
import threading
import tracemalloc
import weakref

import numpy as np
import pytest

import netapix as nx
from netapix import functional as F
from netapix import nn


def test_gradients_add_up_until_cleared():
    a = nx.Tensor([[1.0, 2.0]], requires_grad=True)
    for times in (1, 2):
        (a * a + 3 * a).sum().backward()
        assert a.grad.numpy().tolist() == [[5 * times, 7 * times]]


def test_leaves_never_share_a_gradient():
    a, b = nx.Tensor([1.0], True), nx.Tensor([1.0], True)
    (a + b).backward()
    a.grad.data[:] = 9
    assert b.grad.item() == 1


def test_numpy_in_and_out():
    array = np.arange(6).reshape(2, 3)
    tensor = nx.Tensor(array.T)
    assert (tensor.dtype, nx.Tensor(array / 2).dtype, (tensor * np.float64(2)).dtype) == (
        np.float32,
        np.float64,
        np.float32,
    )
    assert isinstance(array @ tensor, nx.Tensor) and isinstance(np.float32(2) * tensor, nx.Tensor)
    np.testing.assert_array_equal(tensor, array.T)
    assert (float(tensor[2, 1]), f"{tensor.mean():.2f}", tensor[tensor > 3].shape) == (5, "2.50", (2,))
    tensor.numpy()[:] = 0
    assert tensor.sum().item() == 15


def test_depth_is_no_limit_and_the_graph_is_freed():
    x = y = nx.Tensor(1.0, True)
    for _ in range(30_000):
        y = y * 1.0
    middle = y * 2
    buffer = weakref.ref(middle.data)
    result = middle * middle
    del middle
    result.backward()
    assert (x.grad.item(), buffer()) == (8, None)
    with pytest.raises(nx.GradientError, match="already freed"):
        result.backward()


def test_a_deep_graph_can_be_dropped_without_a_backward_pass():
    y = nx.Tensor(1.0, True)
    first = weakref.ref(y.data)
    for _ in range(100_000):
        y = -y
    del y
    assert first() is None


def test_no_grad_and_detach():
    x, seen = nx.Tensor([1.0], True), []
    with nx.no_grad():
        other = threading.Thread(target=lambda: seen.append((x * 2).requires_grad))
        other.start(), other.join()
        assert not (x * 2).requires_grad
    assert seen == [True]
    (x.detach() * x).backward()
    assert x.grad.item() == 1


def test_updating_in_place_keeps_the_tensor_and_spares_old_graphs():
    x = same = nx.Tensor([2.0], True)
    square = x * x
    with pytest.raises(nx.GradientError, match="no_grad"):
        x -= 1
    with nx.no_grad():
        x -= 1
        x[0] = x[0] * 5
    square.backward()
    assert (x is same, x.item(), x.grad.item()) == (True, 5, 4)
    total = nx.Tensor(0.0)
    total += x.sum()
    assert total.requires_grad


@pytest.mark.parametrize(
    ("mistake", "error"),
    [
        (lambda: nx.Tensor([1, 2]) + nx.Tensor([1, 2, 3]), nx.ShapeError),
        (lambda: nx.Tensor([1, 2]).reshape(3), nx.ShapeError),
        (lambda: nx.Tensor([1, 2]).sum(4), nx.ShapeError),
        (lambda: nx.Tensor([[1], [1, 2]]), nx.DataError),
        (lambda: nx.Tensor([1, 2], True).backward(), nx.GradientError),
        (lambda: nx.Tensor(1).backward(), nx.GradientError),
        (lambda: nx.Tensor(1).to("tpu"), nx.ConfigError),
        (lambda: F.connected(np.ones((2, 3)), np.ones((4, 5))), nx.ShapeError),
        (lambda: F.connected(np.ones((0, 4)), np.ones((4, 5))), nx.ShapeError),
        (lambda: F.connected(np.ones((2, 4)), np.ones((4, 5)), np.ones(4)), nx.ShapeError),
        (lambda: F.convolve(np.ones((1, 2, 2, 1)), np.ones((1, 3, 3, 1))), nx.ShapeError),
        (lambda: F.convolve(np.ones((1, 4, 4, 1)), np.ones((1, 3, 3, 1)), stride=0), nx.ConfigError),
        (lambda: F.max_pool(np.ones((4, 4))), nx.ShapeError),
        (lambda: F.softmax_cross_entropy(np.ones((2, 3)), [0, 3]), nx.DataError),
        (lambda: F.mse(np.ones((2, 3)), np.ones((3, 2))), nx.ShapeError),
        (lambda: F.activate([1.0], "rleu"), nx.ConfigError),
        (lambda: F.concat([]), nx.ShapeError),
        (lambda: nx.optim.SGD([nx.Tensor([1.0], True)], 0.1, clip=-1), nx.ConfigError),
        (lambda: nn.Connected(0), nx.ConfigError),
        (lambda: nn.Connected(3).create(), nx.ShapeError),
        (lambda: nx.load(__file__), nx.WeightsError),
    ],
)
def test_mistakes_raise_typed_errors(mistake, error):
    with pytest.raises(error):
        mistake()


def test_a_gradient_of_the_wrong_shape_never_reaches_a_kernel():
    weight = nn.Parameter(np.ones(100))
    weight.grad = nx.Tensor([1.0])
    with pytest.raises(nx.ShapeError):
        nx.optim.SGD([weight]).step()


def test_a_copied_network_is_independent():
    network = (nn.Input(3) >> nn.Connected(2)).create()
    twin, before = copy.deepcopy(network), network.predict([1, 2, 3])
    np.testing.assert_array_equal(twin.predict([1, 2, 3]), before)
    twin.set_flat_weights(np.zeros(8))
    np.testing.assert_array_equal(network.predict([1, 2, 3]), before)


def test_memory_is_flat_in_an_eager_loop():
    network = (nn.Input(8) >> nn.Connected(16, "relu") >> nn.Dropout() >> nn.Connected(3)).create()
    optimizer, x = nx.optim.Adam(network.parameters()), np.ones((4, 8), np.float32)

    def used_after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            F.softmax_cross_entropy(network(x), [0, 1, 2, 0]).backward()
            optimizer.step()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    used_after(5)
    tracemalloc.start()
    try:
        assert -used_after(100) + used_after(1500) < 20_000
    finally:
        tracemalloc.stop()


def test_comparisons_and_boolean_indices_are_numpys():
    x = nx.Tensor([0.0, 1.0, 2.0])
    assert ((x == 1).tolist(), (x != 1).tolist(), (np.ones(3) == x).tolist()) == ([0, 1, 0], [1, 0, 1], [0, 1, 0])
    assert x not in (None, "x") and x in {x}
    mask = nx.Tensor([False, True, True])
    assert (x[mask].numpy().tolist(), x[~mask].item(), x[nx.Tensor([2, 2])].numpy().tolist()) == ([1, 2], 0, [2, 2])
    x[mask] = 5
    assert x.numpy().tolist() == [0, 5, 5]
    with pytest.raises(IndexError):
        x[nx.Tensor([0.5])]


@pytest.mark.parametrize(
    "view", [lambda p: p[0], lambda p: p[:, 1], lambda p: p.T[::-1][0], lambda p: p.reshape(-1), lambda p: p[[0, 1]]]
)
def test_an_assignment_reaches_what_it_would_in_numpy(view):
    array = np.arange(6.0, dtype=np.float32).reshape(2, 3)
    tensor = nx.Tensor(array)
    view(array)[1] = view(tensor)[1] = 9
    np.testing.assert_array_equal(tensor, array)


@pytest.mark.parametrize(
    "index",
    [
        (), -1, (1, None, ..., slice(None, None, -2)), (slice(3, 1),), (..., [2, 0, -1]), (slice(1, None), [[0], [1]]),
        (0, slice(None), [1, 2]), ([0, 1], [2, 1]), np.eye(2, 3, dtype=bool), (np.int64(1), np.array(2)), True, ([],),
    ],
    ids=str,
)  # fmt: skip
def test_indexing_is_numpys(index):
    array = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
    np.testing.assert_array_equal(nx.Tensor(array)[index].numpy(), array[index], strict=True)


@pytest.mark.parametrize("name", ["exp", "log", "sqrt", "sin", "cos", "tanh", "abs"])
def test_functions_are_accurate_over_the_whole_range(name):
    magnitudes = np.concatenate([np.geomspace(1e-37, 3e38, 4000), np.linspace(0, 100, 4000), [np.inf, np.nan]])
    x = np.concatenate([magnitudes, -magnitudes]).astype(np.float32)
    with np.errstate(all="ignore"):
        expected = getattr(np, name)(x.astype(float)).astype(np.float32)
    np.testing.assert_allclose(
        getattr(nx.Tensor(x), name)(), expected, rtol=2e-6, atol=3e-7 if name in ("sin", "cos", "log") else 3e-38
    )


def test_empty_tensors_and_nan():
    empty, x = nx.Tensor(np.ones((0, 3), np.float32), True), nx.Tensor([[1, np.nan, 2], [3, 4, 5]])
    (empty.T @ empty.exp()).sum().backward()
    assert (empty.sum(0).numpy().tolist(), empty.grad.shape) == ([0, 0, 0], (0, 3))
    np.testing.assert_array_equal(nx.concatenate([x.max(1), x.min(0)]), [np.nan, 5, 1, np.nan, 2])


def test_a_deep_network_can_be_copied():
    network = functools.reduce(operator.rshift, [nn.Residual(nn.Connected(2, "th"))] * 600, nn.Input(2)).create()
    np.testing.assert_array_equal(copy.deepcopy(network).flat_weights(), network.flat_weights())
