"""Sums of millions of float32 values stay as good as the float64 reference's, also on constant or lopsided data."""

import numpy as np
import pytest

from netapix.backends import get_backend
from netapix.backends.types import Loss, Window
from tests.support.kernel_cases import check, nan_buffer

ROWS = 1_500_000


@pytest.fixture(params=["cpu", "gpu", "reference"])
def backend(request):
    return request.getfixturevalue("gpu") if request.param == "gpu" else get_backend(request.param)


def pages(*shape):
    """White, with a little ink."""
    return np.where(np.random.default_rng(0).random(shape) < 0.02, 0.1, 0.97).astype(np.float32)


@pytest.mark.parametrize("spoiled", ["first", "first rows", "offset", "none"])
def test_moments(backend, spoiled):
    x = pages(ROWS, 3)
    if spoiled == "offset":
        x += 1000
    elif spoiled != "none":
        x[: 1 if spoiled == "first" else 5000] = -9999 if spoiled == "first" else 0
    mean, variance, *running = (backend.from_numpy(np.zeros(3, np.float32)) for _ in range(4))
    backend.batch_statistics(backend.from_numpy(x), mean, variance, *running)
    np.testing.assert_allclose(backend.to_numpy(mean), x.mean(0, dtype=float), rtol=2e-6)
    np.testing.assert_allclose(backend.to_numpy(variance), x.var(0, dtype=float), rtol=1e-4)


def test_gradients_of_biases_and_gains(backend):
    x, ones = pages(ROWS, 2), np.ones(2, np.float32)
    check(
        backend,
        "normalize_backward",
        x,
        0 * ones,
        ones,
        ones,
        ones,
        0.0,
        x,
        "linear",
        False,
        None,
        nan_buffer(2),
        nan_buffer(2),
    )
    check(backend, "dense_backward", x, np.ones((2, 2), np.float32), x, x, "linear", None, None, nan_buffer(2))
    images, w = x.reshape(6, 500, 500, 2), np.ones((2, 1, 1, 2), np.float32)
    check(
        backend,
        "convolve_backward",
        images,
        w,
        images,
        None,
        images,
        Window(1, 1, 1),
        "linear",
        1,
        None,
        None,
        nan_buffer(2),
    )


def test_reductions_pools_and_losses(backend):
    x = pages(1, 2 * ROWS)
    check(backend, "reduce", x.reshape(1, -1, 1), "add", 1.0, nan_buffer(1, 1))
    check(backend, "reduce", x.reshape(1, -1, 2), "add", 1.0, nan_buffer(1, 2))
    check(backend, "sum_pool", x[:, :160_000].reshape(1, 400, 400, 1), Window(400, 400, 1), 1.0, nan_buffer(1, 1, 1, 1))
    for kind in ("msqe", "binary", "entropy"):
        check(backend, "loss", Loss(kind), x, 1 - x, None, 1.0, nan_buffer())
