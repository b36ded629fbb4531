import inspect
import io
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import netapix as nx
from netapix import functional as F
from netapix.backends import get_backend, replay
from netapix.backends.cpu.backend import CpuBackend
from netapix.backends.cpu.compiler import target
from netapix.backends.cpu.kernels import convolution, winograd
from netapix.backends.cpu.kernels.chunks import ConvShape, assign_chunks
from netapix.backends.cpu.kernels.product import matrix, multiply
from netapix.backends.cpu.runtime import launches, plan
from netapix.backends.gpu.backend import GpuBackend
from netapix.backends.memory import Pool
from netapix.backends.reference import Backend
from netapix.backends.types import Window
from tests.stress import sweeping
from tests.support import kernel_cases
from tests.support.networks import SMALL, classified, write
from tests.support.processes import environment, python

KERNELS = [name for name, member in vars(Backend).items() if hasattr(member, "__wrapped__")]


@pytest.mark.parametrize("case", kernel_cases.CASES, ids=lambda case: case.__name__)
def test_kernels_match_the_reference(case):
    for seed in range(60 if case.__name__.startswith(("convolve", "dense")) else 16):
        sweeping.check(case, seed)


def test_every_kernel_has_a_case_and_one_signature():
    assert {case(np.random.default_rng(0))[0] for case in kernel_cases.CASES} == set(KERNELS)
    assert set(KERNELS) <= set(vars(GpuBackend))
    for backend in (CpuBackend, GpuBackend):
        for name in KERNELS:
            assert inspect.signature(getattr(backend, name)) == inspect.signature(getattr(Backend, name))


def check_every_tile_shape():
    @plan.planner
    def plan_product(new_plan, rows, depth, columns):
        a, b, c = new_plan.buffers(3)
        multiply(
            new_plan.phase()[0],
            matrix(a, rows, depth, depth),
            matrix(b, depth, columns, columns),
            matrix(c, rows, columns, columns),
        )

    generator, backend = np.random.default_rng(0), get_backend()
    for vectors, most_rows in enumerate(target.TILE_ROWS, start=1):
        for rows in range(1, most_rows + 1):
            for columns in (vectors * target.LANES, vectors * target.LANES - 1 - rows % (target.LANES - 1)):
                a, b = generator.random((rows, 5), np.float32), generator.random((5, columns), np.float32)
                c, whole = kernel_cases.copy_with_guards(backend, kernel_cases.nan_buffer(rows, columns))
                backend.launch(plan_product(1, rows, 5, columns), a, b, c)
                np.testing.assert_allclose(c, a @ b, rtol=1e-5)
                assert np.isnan(whole).sum() == 2 * kernel_cases.GUARD_SIZE


@pytest.mark.skipif(not os.environ.get("NETAPIX_LONG"), reason="compiles every kernel anew; set NETAPIX_LONG=1")
@pytest.mark.parametrize(
    "processor",
    [*({"NETAPIX_SIMD": name} for name in target.INSTRUCTION_SETS), {"NUMBA_CPU_NAME": "generic"}]
    + [{"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma"}] * ("+avx2" in target.FEATURES),
    ids=lambda processor: next(iter(processor.values())),
)
def test_every_tile_and_kernel_on_each_kind_of_processor(processor):
    code = "from tests.backends.test_cpu import *; check_every_tile_shape(); print(sweeping.sweep(8)[0])"
    assert int(python(code, **processor).stdout) > 200


def test_kernels_compile_for_arm():
    """No such processor is at hand to run them, but LLVM must find real vector instructions for the tile."""
    code = """
import llvmlite.binding as llvm
from netapix.backends.cpu.kernels import tile
llvm.initialize_all_targets(), llvm.initialize_all_asmprinters()
machine = llvm.Target.from_triple("aarch64-linux-gnu").create_target_machine("generic", "+neon")
module = llvm.parse_assembly(tile.gemm.generate_ir("tile", (8, 12, False, tile.Arithmetic.FLOAT32))[0])
passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(2))
passes.getModulePassManager().run(module, passes)
print(machine.emit_assembly(module))"""
    assert python(code, NETAPIX_SIMD="neon", NUMBA_CPU_NAME="generic").stdout.count("fmla") >= 24


@pytest.mark.parametrize(
    ("channels", "size", "stride", "method"),
    [
        (64, 3, 1, "Winograd"), (64, 4, 1, "Winograd"), (32, 5, 1, "Winograd"), (32, 5, 2, "UnfoldedWinograd"),
        (16, 7, 1, "UnfoldedWinograd"), (1, 3, 1, "Direct"), (64, 1, 1, "Direct"), (64, 3, 2, "Direct"),
    ],
)  # fmt: skip
def test_the_method_follows_from_the_shape(channels, size, stride, method):
    shape = ConvShape(32, 16 * stride, 16 * stride, channels, Window(size, size, stride, 1, 1), 12, 12, 64, 1)
    assert type(convolution.make_workspace(plan.Plan(2), shape, 2, needs_y=True).method).__name__ == method


@pytest.mark.parametrize("threads", [2, 3, 16])
def test_a_batch_of_one_is_shared_by_all_threads(threads):
    work_lists = assign_chunks(ConvShape(1, 64, 64, 8, Window(3, 3, 1, 1, 1), 64, 64, 8, 1), threads, 4, 8)
    assert len(work_lists) == threads
    assert [
        row for work_list in work_lists for chunk in work_list for row in range(chunk.top, chunk.top + chunk.rows)
    ] == list(range(64))


@pytest.mark.parametrize(("batch", "side", "size", "stride"), [(24, 32, 3, 1), (1, 160, 3, 1), (1, 300, 5, 2)])
def test_tails_give_the_right_bits_whoever_takes_them(batch, side, size, stride):
    generator, backend, window = np.random.default_rng(0), CpuBackend(3), Window(size, size, stride, 1, 1)
    results = (side + 2 - size) // stride + 1
    shape = ConvShape(batch, side, side, 32, window, results, results, 32, 1)
    assert len(convolution.make_workspace(plan.Plan(3), shape, 3, needs_dx=True, needs_dw=True).job_chunks) > 3
    x, w = kernel_cases.randn(generator, batch, side, side, 32), kernel_cases.randn(generator, 32, size, size, 32)
    dy = kernel_cases.randn(generator, batch, results, results, 32)
    gradients = [kernel_cases.nan_buffer(*shape) for shape in (x.shape, w.shape, (32,))]
    arguments, seen = (x, w, dy, None, dy, window, "linear", 1, *gradients), set()
    kernel_cases.check(backend, "convolve_backward", *arguments)
    for _ in range(20):
        backend.convolve_backward(*arguments)
        seen.add(b"".join(gradient.tobytes() for gradient in gradients))
    assert len(seen) == 1


def test_winograd_leaves_a_blank_background_exactly_blank():
    generator = np.random.default_rng(0)
    x, w = np.zeros((16, 16, 16, 32), np.float32), generator.standard_normal((32, 3, 3, 32), np.float32)
    x[:, 5:10, 6:11] = generator.random((16, 5, 5, 32))
    assert isinstance(
        convolution.make_workspace(
            plan.Plan(2), ConvShape(16, 16, 16, 32, Window(3, 3, 1, 1, 1), 16, 16, 32, 1), 2, True
        ).method,
        winograd.Winograd,
    )
    y = F.convolve(x, w, padding=1).numpy()
    y[:, 4:11, 5:12] = 0
    assert not y.any()


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_nan_survives_relu_and_pooling(device):
    x = np.ones((1, 4, 4, 1), np.float32)
    x[0, 1, 1] = np.nan
    weights = nx.Tensor(np.ones((1, 1, 1, 1), np.float32), device=device)
    assert np.isnan(
        F.convolve(nx.Tensor(x, device=device), weights, None, "relu", pool=2).numpy()
    ).ravel().tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("learning", ["gradient", "adamw", "rmsprop"])
def test_fusing_the_update_changes_no_bit(monkeypatch, learning):
    config, data, fused = write("net.npx", SMALL), classified(40, (6,), 3), []
    fuse = launches.fuse_updates

    def counting(tape):
        before = len(tape.calls)
        fuse(tape)
        fused.append(before - len(tape.calls))

    def weights(**settings):
        return nx.train(
            config, data, epochs=2, learning=learning, momentum=0.5, l2=0.01, **settings
        ).network.flat_weights()

    monkeypatch.setattr(launches, "fuse_updates", counting)
    with_fusion = weights()
    assert set(fused) == {2}
    fused.clear()
    weights(clip=1)
    assert set(fused) == {0}
    monkeypatch.setattr(launches, "fuse_updates", lambda tape: None)
    np.testing.assert_array_equal(weights(), with_fusion)


def test_a_recording_reuses_dead_buffers_and_keeps_live_ones():
    backend, x = get_backend(), nx.Tensor(np.ones(4096, np.float32))
    with replay.recording(Pool()) as tape:
        y = still_needed = F.add(x, x)
        for _ in range(10):
            y = F.add(y, x)
        y = F.add(y, still_needed)
    assert len({call.addresses[-1] for call in tape.calls}) == 3
    x.data[:] = 2
    backend.compile(tape)(1)
    assert (y.numpy() == 28).all()


def test_callers_in_many_threads_get_the_same_bits():
    generator = np.random.default_rng(0)
    x, w = generator.random((4, 20, 20, 16), np.float32), generator.random((24, 3, 3, 16), np.float32)
    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(lambda _: F.convolve(x, w).numpy().tobytes(), range(200)))) == 1


PROBE = """
import sys, numpy as np, netapix as nx
from netapix import notices
notices.listener = lambda text, warning: print(text)
x = np.ones((600, 600), np.float32)
assert (nx.functional.relu(x).numpy() == 1).all()
print("numba" in sys.modules)
"""
COMPILED_ELSEWHERE = "Compiling kernels for this processor; later runs start at once.\nFalse\n"
COMPILED_HERE = COMPILED_ELSEWHERE.replace("False", "True")


def test_the_cache_survives_races_and_damage(tmp_path):
    cache = tmp_path / "cache"
    command, options = (
        [sys.executable, "-c", PROBE],
        {"env": environment(NETAPIX_CACHE=cache), "stdout": subprocess.PIPE, "text": True},
    )
    for process in [subprocess.Popen(command, **options) for _ in range(2)]:
        assert "Compiling kernels" in process.communicate()[0]
        assert process.returncode == 0
    assert python(PROBE, NETAPIX_CACHE=cache).stdout == "False\n"
    first, second, third = sorted(cache.glob("*/*.o"))
    first.write_bytes(b"")
    second.write_bytes(second.read_bytes()[:-9] + b"123456789")
    third.write_bytes(third.read_bytes()[:100])
    assert python(PROBE, NETAPIX_CACHE=cache).stdout == COMPILED_ELSEWHERE
    assert python(PROBE, NETAPIX_CACHE=cache).stdout == "False\n"


def test_a_cache_that_cannot_be_written_only_costs_time():
    Path("file").touch()
    assert python(PROBE, NETAPIX_CACHE="file/cache", NUMBA_DISABLE_JIT=1).stdout == COMPILED_ELSEWHERE


@pytest.mark.parametrize(
    "obstacle",
    [
        "sys.executable = 'no-such-folder/python'",
        "sys.executable = 'a-program-that-embeds-it'",
        "from netapix.backends.cpu.compiler import compile_pool; compile_pool.subprocess = None",
        "import netapix.backends.cpu.backend; os.environ['NUMBA_CPU_NAME'] = 'i386'",  # another processor's code
    ],
)
def test_kernels_compile_in_this_process_if_no_other_can(obstacle):
    assert python(f"import os, sys; {obstacle}\n{PROBE}", NETAPIX_CACHE="cache").stdout == COMPILED_HERE


def test_code_from_a_process_that_died_as_it_wrote_is_not_used():
    from netapix.backends.cpu.compiler import codegen, compile_pool

    def exchange(ending):
        reply = f"{compile_pool._SERVER} {codegen.version()} 7f45{ending}"
        return compile_pool._exchange(SimpleNamespace(stdin=io.StringIO(), stdout=io.StringIO(reply)), "request")

    assert exchange("\n") == b"\x7fE"
    assert exchange("") is None


def test_the_compiling_processes_take_nothing_from_the_working_folder():
    Path("numba.py").write_text("open(__file__ + '.ran', 'w')")
    assert python(f"import sys; sys.path.remove('')\n{PROBE}", NETAPIX_CACHE="cache").stdout == COMPILED_ELSEWHERE
    assert not Path("numba.py.ran").exists()


def test_a_compiling_process_that_runs_the_users_code_starts_no_more_of_them():
    code = "from netapix.backends.cpu.compiler import compile_pool as p; print(p.CompilePool()._is_broken)"
    Path("sitecustomize.py").write_text(code)
    server = "from netapix.backends.cpu.compiler import compile_pool as p; print(p._start_process().communicate()[0])"
    assert python(server).stdout.split()[-1] == "True"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_child_that_is_forked_while_kernels_compile_finishes_them_itself():
    code = """
import os, numpy as np, netapix as nx
from netapix.backends.cpu.runtime import dispatch
dispatch.worker_loop.entry()
if child := os.fork():
    print(os.waitpid(child, 0)[1])
else:
    assert nx.functional.relu(np.ones(5, np.float32)).numpy().sum() == 5"""
    assert python(code, NETAPIX_CACHE="cache").stdout == "0\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_child_has_a_team_of_its_own():
    code = """
import os, numpy as np, netapix as nx
x = np.ones((600, 600), np.float32)
nx.functional.relu(x)
if child := os.fork():
    print(os.waitpid(child, 0)[1])
else:
    assert nx.functional.relu(x).numpy().sum() == x.size"""
    assert python(code).stdout == "0\n"


@pytest.mark.parametrize("seed", range(24))
def test_fused_kernels_match_the_tensor_code(seed):
    sweeping.check_fused(seed)


@pytest.mark.parametrize("seed", range(40))
def test_fixed_weights_are_packed_once_and_give_the_same(seed):
    sweeping.check_packed(seed)


@pytest.mark.skipif(not target.HAS_BF16, reason="this processor does not multiply bfloat16")
def test_bfloat16_rounds_the_operands_and_nothing_else():
    for seed in range(12):
        sweeping.check_bfloat16(seed)
    x = np.float32([[1 + 2**-8, 1 + 3 * 2**-8]] * 400)
    y = kernel_cases.nan_buffer(400, 2)
    CpuBackend(2, bf16=True).dense(x, np.eye(2, dtype=np.float32), None, "linear", y)
    assert y[-1].tolist() == [1, 1 + 2**-6]
