"""Every CPU kernel on random shapes and thread counts, between guard zones."""

from unittest import mock

import numpy as np

from netapix.backends import get_backend
from netapix.backends.cpu.backend import CpuBackend
from netapix.backends.cpu.kernels import convolution
from netapix.backends.cpu.kernels.blocked import Blocked
from netapix.backends.cpu.runtime import plan
from netapix.backends.cpu.runtime.team import team
from tests.support import kernel_cases

THREADS = (1, 2, 3, 7)


def check(case, seed):
    """Also guards the scratches that the plan reserves for itself, and fills them with NaN first."""
    backend = CpuBackend(THREADS[seed % len(THREADS)])
    scratches = []

    def guarded_scratch(shape):
        inside, whole = kernel_cases.guarded(get_backend(), kernel_cases.output(*shape))
        scratches.extend([whole[: kernel_cases.GUARD], whole[-kernel_cases.GUARD :]])
        return inside

    def launch(made, *buffers, **fusion):
        floats = made.sizes[plan.SCRATCH]
        threads = team()
        threads.reserve(made.widest, floats + kernel_cases.GUARD)
        for scratch in threads.scratches[: made.widest]:
            scratch.view(np.float32)[: floats + kernel_cases.GUARD] = np.nan
            scratches.append(scratch.view(np.float32)[floats : floats + kernel_cases.GUARD])
        CpuBackend.launch(backend, made, *buffers, **fusion)

    def any_method(made, shape, methods=convolution.methods):
        """Shapes this small would seldom choose anything but the direct one, as they would seldom earn a tail."""
        return [kernel_cases.pick(np.random.default_rng([seed, 1]), methods(made, shape))]

    def in_blocks(made, shape, *wanted):
        return Blocked(made, shape).cost(*wanted) < np.inf and seed % 3 > 0

    backend.empty = guarded_scratch
    backend.launch = launch
    patches = {"methods": any_method, "goes_in_blocks": in_blocks}
    with mock.patch.multiple(convolution, **patches), mock.patch.object(plan, "WORTH_A_TAIL", -np.inf):
        kernel_cases.check(backend, *case(np.random.default_rng(seed)))
    assert all(np.isnan(zone).all() for zone in scratches), (
        f"{case.__name__} with seed {seed} wrote outside its scratches"
    )


def sweep(seeds):
    cases = [case for case in kernel_cases.CASES if case(np.random.default_rng(0))[0] in vars(CpuBackend)]
    for case in cases:
        for seed in range(seeds):
            check(case, seed)
    return len(cases) * seeds
