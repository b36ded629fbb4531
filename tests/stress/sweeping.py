"""Checks every CPU kernel on random shapes and thread counts, with guard zones around all that it may write."""

import contextlib
import functools
import importlib
import pkgutil
from unittest import mock

import numpy as np

import netapix as nx
from netapix import functional as F
from netapix.backends import get_backend, replay
from netapix.backends.cpu import kernels
from netapix.backends.cpu.backend import CpuBackend
from netapix.backends.cpu.compiler import target
from netapix.backends.cpu.compiler.arithmetic import DOT_PRODUCTS
from netapix.backends.cpu.compiler.kernel import Kernel
from netapix.backends.cpu.kernels import convolution, convolution_quantized, dense_quantized
from netapix.backends.cpu.kernels.winograd_blocked import BlockedWinograd
from netapix.backends.cpu.runtime import plan as plan_module
from netapix.backends.cpu.runtime.plan import SCRATCH
from netapix.backends.cpu.runtime.thread_pool import thread_pool
from netapix.backends.types import Quantization
from tests.support import kernel_cases
from tests.support.kernel_cases import GUARD_SIZE, choice, nan_buffer, randn, random_size

THREAD_COUNTS = (1, 2, 3, 7)


@contextlib.contextmanager
def guarded_backend(seed, bf16=False):
    """A backend whose buffers and scratch start as NaN, between guard zones that are checked after the block."""
    backend = CpuBackend(THREAD_COUNTS[seed % len(THREAD_COUNTS)], bf16)
    guard_zones = []

    def guarded_empty(shape, dtype=np.float32):
        interior, storage = kernel_cases.copy_with_guards(get_backend(), np.full(shape, np.nan, dtype))
        guard_zones.extend([storage[:GUARD_SIZE], storage[-GUARD_SIZE:]])
        return interior

    def guarded_launch(plan, *buffers, **options):
        scratch_size = plan.sizes[SCRATCH]
        pool = thread_pool()
        pool.reserve(plan.max_threads, scratch_size + GUARD_SIZE)
        scratches = [scratch.view(np.float32)[: scratch_size + GUARD_SIZE] for scratch in pool.scratches]
        for scratch in scratches[: plan.max_threads]:
            scratch[:] = np.nan
        CpuBackend.launch(backend, plan, *buffers, **options)
        guard_zones.extend(scratch[scratch_size:].copy() for scratch in scratches[: plan.max_threads])

    # Shapes this small would seldom choose anything but the direct convolution, and would seldom earn a tail.
    all_methods = convolution.candidate_methods

    def random_method(plan, conv):
        return [choice(np.random.default_rng([seed, 1]), all_methods(plan, conv))]

    def usually_prefers_blocked(plan, conv, **passes):
        is_supported = BlockedWinograd(plan, conv).cost(**passes) < np.inf
        return is_supported and seed % 3 > 0

    backend.empty = guarded_empty
    backend.launch = guarded_launch
    with (
        mock.patch.multiple(convolution, candidate_methods=random_method, prefers_blocked=usually_prefers_blocked),
        mock.patch.object(plan_module, "MIN_TAIL_WORK", -np.inf),
    ):
        yield backend
    assert all(np.isnan(zone).all() for zone in guard_zones), f"seed {seed} wrote outside its buffers"


def check(case, seed):
    """Check one random call against the reference."""
    name, *arguments = case(np.random.default_rng(seed))
    # Winograd's rounding goes by the sums, which are several times the largest value that tanh leaves of them.
    ends_in_tanh = name == "convolve" and any(isinstance(argument, str) and argument == "th" for argument in arguments)
    with guarded_backend(seed) as backend:
        kernel_cases.check(backend, name, *arguments, tolerance=1e-4 if ends_in_tanh else 2e-5)


def check_fused(seed):
    """Check attention and layer norm, forward and backward, against the tensor code in float64."""
    rng = np.random.default_rng(seed)
    heads = random_size(rng, 4)
    shape = random_size(rng, 3), random_size(rng) * choice(rng, [1, 4]), heads * random_size(rng, 33)
    queries, keys, values, probe = randn(rng, 4, *shape)
    gain, bias = randn(rng, 2, shape[2])
    # Far from 0, and never nearly constant, which float32 could not normalise.
    uneven_rows = queries.clip(-1, 1) + np.float32(9 + 3 * (np.arange(shape[2]) % 2))
    lengths = rng.integers(shape[1] + 2, size=shape[0])  # from none at all to more than there are
    calls = [
        (functools.partial(F.attention, heads=heads), (3 * queries, 3 * keys, 3 * values)),
        (functools.partial(F.attention, heads=heads, lengths=lengths), (3 * queries, 3 * keys, 3 * values)),
        (F.layer_norm, (uneven_rows, gain, bias)),
    ]
    for function, arrays in calls:
        with guarded_backend(seed) as backend:
            ours = [nx.Tensor.wrap(kernel_cases.copy_with_guards(backend, array)[0], backend) for array in arrays]
            results = _output_and_gradients(function, ours, probe)
        exact = [nx.Tensor(array, dtype=np.float64) for array in arrays]
        for actual, expected in zip(results, _output_and_gradients(function, exact, probe), strict=True):
            np.testing.assert_allclose(actual, expected, atol=2e-4 * max(1, abs(expected).max()), err_msg=f"{seed=}")


def _output_and_gradients(function, leaves, probe):
    for leaf in leaves:
        leaf.requires_grad = True
    output = function(*leaves)
    output.backward(probe)
    return [output.numpy(), *(leaf.grad.numpy() for leaf in leaves)]


def check_packed(seed):
    """Check a recording that packs its fixed weights once, and so must not read them again."""
    case = kernel_cases.convolve if seed % 5 else kernel_cases.dense
    name, x, w, *arguments = case(np.random.default_rng(seed))
    out_index = -2 if name == "convolve" else -1
    getattr(get_backend("reference"), name)(x, w, *arguments)
    expected = arguments[out_index]
    with guarded_backend(seed) as backend:
        out = arguments[out_index] = backend.empty(expected.shape)
        with replay.recording(backend.new_pool()) as tape:
            tape.packed_weights = replay.PackedWeights()
            getattr(backend, name)(kernel_cases.copy_with_guards(backend, x)[0], w, *arguments)
        w[...] = np.nan
        backend.compile(tape)(1)
    np.testing.assert_allclose(out, expected, atol=2e-4 * max(1, abs(expected).max()), err_msg=f"{seed=}")


def check_bfloat16(seed):
    """Check a tall dense layer, on operands that bfloat16 holds exactly."""
    rng = np.random.default_rng(seed)
    batch = 1400 + random_size(rng)
    inputs = random_size(rng, 90)
    outputs = random_size(rng, 90)
    shapes = (batch, inputs), (inputs, outputs), (batch, outputs)
    x, w, dy = (np.float32(rng.integers(-99, 99, shape) / 64) for shape in shapes)
    with guarded_backend(seed, bf16=True) as backend:
        kernel_cases.check(backend, "dense", x, w, None, "linear", nan_buffer(batch, outputs))
        gradients = (nan_buffer(*shape) for shape in (x.shape, w.shape, (outputs,)))
        kernel_cases.check(backend, "dense_backward", x, w, dy, dy, "linear", *gradients)


def check_quantized(precision, seed):
    """Check a dense layer or a convolution with integer products, however little it gains, against the reference."""
    case = kernel_cases.convolve if seed % 2 else kernel_cases.dense
    name, x, w, *arguments = case(np.random.default_rng(seed))
    if seed % 3 == 0:
        x = np.maximum(x, 0)  # whose range is not centred on 0
    getattr(get_backend("reference"), name)(x, w, *arguments)
    *settings, expected = arguments[:-1] if name == "convolve" else arguments
    quantization = Quantization(precision, cache={})
    with (
        guarded_backend(seed) as backend,
        mock.patch.multiple(dense_quantized, MIN_GAIN=0, MIN_OUTPUTS=1),
        mock.patch.multiple(convolution_quantized, MIN_CHANNELS=1, forward_cost=lambda conv: np.inf),
    ):
        out = backend.empty(expected.shape)
        guarded_x, _ = kernel_cases.copy_with_guards(backend, x)
        getattr(backend, f"quantized_{name}")(quantization, guarded_x, w, *settings, out)
    is_grouped = name == "convolve" and w.shape[3] != x.shape[3]
    assert len(quantization.cache) == (0 if is_grouped else 1)
    # The sums have a deviation of about 1.
    np.testing.assert_allclose(out, expected, atol={"int16": 3e-3, "int8": 0.15}[precision], err_msg=f"{seed=}")


def all_kernels():
    """Every `Kernel` of the CPU backend that this processor can run, with its name."""
    modules = [module.name for module in pkgutil.iter_modules(kernels.__path__)]
    return {
        member: f"{module}.{name}"
        for module in modules
        for name, member in vars(importlib.import_module(f"{kernels.__name__}.{module}")).items()
        if isinstance(member, Kernel) and (target.HAS_BF16 or name != "pack_pairs")
    }


def sweep(seed_count):
    """Make each check with so many seeds. Returns the number of checks, and the kernels that none of them called."""
    cases = [case for case in kernel_cases.CASES if case(np.random.default_rng(0))[0] in vars(CpuBackend)]
    checks = [*(functools.partial(check, case) for case in cases), check_fused, check_packed]
    checks += [functools.partial(check_quantized, arithmetic.name.lower()) for arithmetic in DOT_PRODUCTS]
    if target.HAS_BF16:
        checks.append(check_bfloat16)
    uncalled = all_kernels()
    entry = Kernel.entry

    def noting_entry(kernel, *constants):
        uncalled.pop(kernel, None)
        return entry(kernel, *constants)

    with mock.patch.object(Kernel, "entry", noting_entry):
        for run_check in checks:
            for seed in range(seed_count):
                run_check(seed)
    return len(checks) * seed_count, sorted(uncalled.values())
