"""The kernels of integer products."""

import os

import numpy as np
import pytest

from netapix.backends import get_backend
from netapix.backends.cpu.backend import CpuBackend
from netapix.backends.cpu.compiler.arithmetic import DOT_PRODUCTS, Arithmetic
from netapix.backends.cpu.kernels.quantized_weights import MAX_DEPTH
from netapix.backends.types import Quantization, Window
from tests.stress import sweeping
from tests.support.integer_checks import check_extreme_sums, check_integer_tile
from tests.support.kernel_cases import nan_buffer, randn
from tests.support.processes import python

PRECISIONS = [arithmetic.name.lower() for arithmetic in DOT_PRODUCTS]
TOLERANCES = {"int16": 1e-3, "int8": 0.05}  # of the error, over the outputs' own deviation

pytestmark = pytest.mark.skipif(not PRECISIONS, reason="this processor has no fast integer products")
each_precision = pytest.mark.parametrize("precision", PRECISIONS)


def dense(precision, x, w, threads=2):
    out = nan_buffer(len(x), w.shape[1])
    quantization = Quantization(precision, cache={})
    CpuBackend(threads).quantized_dense(quantization, x, w, None, "linear", out)
    assert quantization.cache
    return out


def convolve(precision, x, w, threads=2):
    """At stride 2, where Winograd is no rival."""
    out = nan_buffer(len(x), x.shape[1] // 2, x.shape[2] // 2, len(w))
    quantization = Quantization(precision, cache={})
    CpuBackend(threads).quantized_convolve(quantization, x, w, None, Window(3, 3, 2, 1, 1), "linear", 1, out)
    assert quantization.cache
    return out


def operands(function):
    rng = np.random.default_rng(0)
    if function is dense:
        return randn(rng, 50, 300), randn(rng, 300, 130)
    return randn(rng, 5, 20, 20, 64), randn(rng, 130, 3, 3, 64)


def relative_errors(actual, expected):
    """For each output."""
    return (actual - expected).std(axis=0) / expected.std(axis=0)


@each_precision
def test_kernels_match_the_reference_on_awkward_shapes(precision):
    for seed in range(30):
        sweeping.check_quantized(precision, seed)


@each_precision
def test_the_tile_is_exact(precision):
    check_integer_tile(Arithmetic[precision.upper()])


@each_precision
def test_the_largest_sums_neither_overflow_nor_saturate(precision):
    check_extreme_sums(precision)


@pytest.mark.skipif(not os.environ.get("NETAPIX_LONG"), reason="compiles the kernels anew; set NETAPIX_LONG=1")
@pytest.mark.parametrize(
    ("processor", "features", "instruction"),
    [
        ("haswell", "avx avx2 fma", "vpmaddubsw"),
        ("haswell", "avx avx2 fma avxvnni", "vpdpbusd"),
        ("skylake-avx512", "avx avx2 fma avx512f avx512bw avx512vl avx512dq", "vpmaddubsw"),
    ],
)
def test_the_tiles_of_other_processors(processor, features, instruction):
    from netapix.backends.cpu.compiler import target

    if not target.has(*features.split()):
        pytest.skip("this processor cannot run that one's code")
    code = "from tests.support.integer_checks import *; check_all(); print(DOT_PRODUCTS[Arithmetic.INT8].instruction)"
    flags = ",".join(f"+{feature}" for feature in features.split())
    assert python(code, NUMBA_CPU_NAME=processor, NUMBA_CPU_FEATURES=flags).stdout == f"{instruction}\n"


@each_precision
@pytest.mark.parametrize("function", [dense, convolve])
def test_a_sample_gets_the_same_bits_in_any_batch_and_on_any_threads(precision, function):
    x, w = operands(function)
    x[1] *= 1e6
    together = function(precision, x, w)
    for threads in (1, 7):
        np.testing.assert_array_equal(function(precision, x[2:3], w, threads), together[2:3])


@each_precision
@pytest.mark.parametrize("function", [dense, convolve])
@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e38])
def test_a_value_that_is_not_finite_or_too_large_never_turns_into_a_number(precision, function, value):
    x, w = operands(function)
    for position in (0, x[1].size // 2 + 3, -1):
        spoilt = x.copy()
        spoilt[1].flat[position] = value
        y = function(precision, spoilt, w)
        assert np.isnan(y[1]).all()
        assert np.isfinite(np.delete(y, 1, axis=0)).all()


@each_precision
@pytest.mark.parametrize("function", [dense, convolve])
def test_zeros_stay_zeros(precision, function):
    x, w = operands(function)
    x[0] = 0
    (w.T if function is dense else w)[3] = 0
    y = function(precision, x, w)
    np.testing.assert_allclose(y[0], 0, atol=1e-15)
    np.testing.assert_array_equal(y[..., 3], 0)


@each_precision
def test_the_units_of_inputs_and_outputs_do_not_matter(precision):
    x, w = operands(dense)
    rng = np.random.default_rng(1)
    input_units = np.float32(10 ** rng.uniform(-4, 6, 300))
    output_units = np.float32(10 ** rng.uniform(-4, 4, 130))
    x = x * input_units
    w = w / input_units[:, None] * output_units
    assert relative_errors(dense(precision, x, w), x @ w).max() < TOLERANCES[precision]


@each_precision
def test_an_input_that_no_weight_reads_costs_no_digits(precision):
    x, w = operands(dense)
    x[:, 7] = 1e9
    w[7] = 0
    assert relative_errors(dense(precision, x, w), x @ w).max() < TOLERANCES[precision]


@pytest.mark.skipif("int8" not in PRECISIONS, reason="this processor has no int8")
def test_the_rotation_spreads_an_outlier():
    x, w = operands(dense)
    x[:, 5] = 60  # rounding this row as it is would leave the other inputs steps of a half, and an error of 0.14
    assert relative_errors(dense("int8", x, w), x @ w).mean() < 0.08


@pytest.mark.skipif("int8" not in PRECISIONS, reason="this processor has no int8")
def test_rounded_filters_add_little_bias_to_a_flat_image():
    _, w = operands(convolve)
    w /= np.linalg.norm(w, axis=(1, 2), keepdims=True)  # equal gains, so that only the weights are rounded
    flat = convolve("int8", np.ones((1, 20, 20, 64), np.float32), w)[0, 5, 5]
    assert relative_errors(flat, w.sum(axis=(1, 2, 3))) < 0.005  # with each tap rounded alone, it is 0.008 or more


@each_precision
@pytest.mark.parametrize("shape", [(8, 8), (500, 1), (MAX_DEPTH + 1, 64)])
def test_a_layer_that_gains_nothing_or_could_overflow_stays_float32(precision, shape):
    rng = np.random.default_rng(0)
    x = randn(rng, 3, shape[0])
    w = randn(rng, *shape)
    actual, expected = nan_buffer(2, 3, shape[1])
    get_backend().quantized_dense(Quantization(precision, cache={}), x, w, None, "relu", actual)
    get_backend().dense(x, w, None, "relu", expected)
    np.testing.assert_array_equal(actual, expected)
