"""Checks of the integer tiles as plain functions, so that a script on an emulated processor can call them too."""

import numpy as np

from netapix.backends import get_backend
from netapix.backends.cpu.compiler.arithmetic import DOT_PRODUCTS, MIN_ACTIVATION_BYTE, SATURATES_BYTE_PAIRS, Arithmetic
from netapix.backends.cpu.kernels.product import matrix, multiply
from netapix.backends.cpu.kernels.quantized_weights import MAX_DEPTH
from netapix.backends.cpu.runtime.plan import planner
from netapix.backends.types import Quantization, Window
from tests.stress import sweeping


@planner
def plan_product(plan, rows, depth, columns, arithmetic):
    a, b, c = plan.buffers(3)
    operands = matrix(a, rows, depth, depth), matrix(b, depth, columns, columns), matrix(c, rows, columns, columns)
    multiply(plan.serial_phase(), *operands, arithmetic=arithmetic)


def check_integer_tile(arithmetic):
    """The tile's sums are NumPy's, also where they take several calls."""
    rng = np.random.default_rng(0)
    for rows, depth, columns in ((1, 1, 1), (7, 5, 19), (12, 1200, 64)):
        size = depth * arithmetic.values_per_word
        if arithmetic is Arithmetic.INT16:
            a = rng.integers(-900, 900, (rows, size), np.int16)
            b = rng.integers(-900, 900, (columns, size), np.int16)
        else:
            limit = 64 if SATURATES_BYTE_PAIRS else 127
            a = rng.integers(MIN_ACTIVATION_BYTE, MIN_ACTIVATION_BYTE + 256, (rows, size))
            a = a.astype(np.int8 if MIN_ACTIVATION_BYTE else np.uint8)
            b = rng.integers(-limit, limit + 1, (columns, size), np.int8)
        c = np.empty((rows, columns), np.int32)
        get_backend().launch(plan_product(1, rows, depth, columns, arithmetic), a, b.view(np.int32).T.copy(), c)
        np.testing.assert_array_equal(c, a.astype(np.int64) @ b.T.astype(np.int64))


def check_extreme_sums(precision):
    """Inputs that are parallel to their weights give the largest sums, and equal ones the largest pairs."""
    backend = get_backend()
    rng = np.random.default_rng(0)
    for depth in (256, MAX_DEPTH):
        w = np.float32(rng.choice([-1, 1], (depth, 64)))
        w[:, 0] = 1
        x = np.ascontiguousarray(np.vstack([w.T[:2], -w.T[:2]]))
        out = np.empty((4, 64), np.float32)
        quantization = Quantization(precision, cache={})
        backend.quantized_dense(quantization, x, w, None, "linear", out)
        assert quantization.cache
        np.testing.assert_allclose(out, x @ w, atol=0.03 * depth)  # an overflow would be off by half or more

    for sign in (1, -1):
        images = np.ones((1, 7, 7, 256), np.float32)
        filters = np.full((64, 3, 3, 256), sign, np.float32)
        out = np.empty((1, 3, 3, 64), np.float32)
        quantization = Quantization(precision, cache={})
        backend.quantized_convolve(quantization, images, filters, None, Window(3, 3, 2), "linear", 1, out)
        assert quantization.cache
        np.testing.assert_allclose(out, sign * filters[0].size, rtol=0.01)


def check_all(seed_count=12):
    assert DOT_PRODUCTS
    for arithmetic in DOT_PRODUCTS:
        precision = arithmetic.name.lower()
        check_integer_tile(arithmetic)
        check_extreme_sums(precision)
        for seed in range(seed_count):
            sweeping.check_quantized(precision, seed)
