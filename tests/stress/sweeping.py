"""Checks every CPU kernel on random shapes and thread counts, with guard zones around all that it may write."""

from unittest import mock

import numpy as np

from netapix.backends import get_backend
from netapix.backends.cpu.backend import CpuBackend
from netapix.backends.cpu.kernels import convolution
from netapix.backends.cpu.kernels.winograd_blocked import BlockedWinograd
from netapix.backends.cpu.runtime import plan as plan_module
from netapix.backends.cpu.runtime.plan import SCRATCH
from netapix.backends.cpu.runtime.thread_pool import thread_pool
from tests.support import kernel_cases
from tests.support.kernel_cases import GUARD_SIZE

THREAD_COUNTS = (1, 2, 3, 7)


def check(case, seed):
    """Check one random call against the reference. The plan's scratch starts as NaN, and is guarded too."""
    backend = CpuBackend(THREAD_COUNTS[seed % len(THREAD_COUNTS)])
    guard_zones = []

    def guarded_empty(shape):
        interior, storage = kernel_cases.copy_with_guards(get_backend(), kernel_cases.nan_buffer(*shape))
        guard_zones.extend([storage[:GUARD_SIZE], storage[-GUARD_SIZE:]])
        return interior

    def guarded_launch(plan, *buffers, **options):
        scratch_size = plan.sizes[SCRATCH]
        pool = thread_pool()
        pool.reserve(plan.max_threads, scratch_size + GUARD_SIZE)
        for scratch in pool.scratches[: plan.max_threads]:
            floats = scratch.view(np.float32)[: scratch_size + GUARD_SIZE]
            floats[:] = np.nan
            guard_zones.append(floats[scratch_size:])
        CpuBackend.launch(backend, plan, *buffers, **options)

    # Shapes this small would seldom choose anything but the direct convolution, and would seldom earn a tail.
    all_methods = convolution.candidate_methods

    def random_method(plan, conv):
        return [kernel_cases.choice(np.random.default_rng([seed, 1]), all_methods(plan, conv))]

    def usually_prefers_blocked(plan, conv, **passes):
        is_supported = BlockedWinograd(plan, conv).cost(**passes) < np.inf
        return is_supported and seed % 3 > 0

    backend.empty = guarded_empty
    backend.launch = guarded_launch
    with (
        mock.patch.multiple(convolution, candidate_methods=random_method, prefers_blocked=usually_prefers_blocked),
        mock.patch.object(plan_module, "MIN_TAIL_WORK", -np.inf),
    ):
        kernel_cases.check(backend, *case(np.random.default_rng(seed)))
    are_guards_intact = all(np.isnan(zone).all() for zone in guard_zones)
    assert are_guards_intact, f"{case.__name__} with seed {seed} wrote outside its scratches"


def sweep(seed_count):
    """Check each kernel that the CPU backend overrides with so many seeds, and return the number of checks."""
    check_count = 0
    for case in kernel_cases.CASES:
        kernel_name, *_ = case(np.random.default_rng(0))
        if kernel_name in vars(CpuBackend):
            for seed in range(seed_count):
                check(case, seed)
            check_count += seed_count
    return check_count
