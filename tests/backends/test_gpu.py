import functools
import operator
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

import netapix as nx
from netapix import backends, nn
from netapix import functional as F
from netapix.backends.gpu import backend as gpu_backend
from netapix.backends.gpu import launches
from netapix.training.job import Job
from netapix.training.loop import Callback, Run
from netapix.training.ranks import Ranks
from netapix.training.request import Request
from tests.support import kernel_cases
from tests.support.networks import EVERYTHING, ROOT, SMALL, classified, errors_in, pack, write


@pytest.mark.parametrize("case", kernel_cases.CASES, ids=lambda case: case.__name__)
def test_kernels_match_the_reference(gpu, case, monkeypatch):
    for seed in range(16):
        monkeypatch.setattr(gpu_backend, "MAX_SMALL_PRODUCT", 2**25 * (seed % 2))  # cuBLAS and our own product in turn
        kernel_cases.check(gpu, *case(np.random.default_rng(seed)))


def test_the_source_compiles_for_a_card(tmp_path):
    write(tmp_path / "kernels.cu", launches.source())
    try:
        from cuda.bindings import nvrtc
    except ImportError:
        if not shutil.which("nvcc"):
            pytest.skip("neither NVRTC nor nvcc is installed")
        subprocess.run(["nvcc", "-ptx", "-Werror", "all-warnings", "kernels.cu"], check=True)
        assembly = (tmp_path / "kernels.ptx").read_text()
    else:
        _, program = nvrtc.nvrtcCreateProgram(launches.source().encode(), b"kernels.cu", 0, [], [])
        (status,) = nvrtc.nvrtcCompileProgram(program, 0, [])
        log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
        nvrtc.nvrtcGetProgramLog(program, log)
        assert (status, log.strip(b"\0")) == (0, b"")
        code = bytearray(nvrtc.nvrtcGetPTXSize(program)[1])
        nvrtc.nvrtcGetPTX(program, code)
        assembly = code.decode()
    assert all(f".entry {name}(" in assembly for name in launches.signatures())


@pytest.mark.parametrize(
    "settings",
    [
        {"learning": "adamw", "flip": 1, "shift": 1, "clip": 0.5, "balance": 1},
        {"learning": "gradient", "momentum": 0.5, "l1": 0.001},
        {"learning": "rmsprop", "eta": 0.0002},
    ],
)
def test_every_layer_trains_as_on_the_reference(gpu, settings):
    config, data = write("net.npx", EVERYTHING), classified(45, (6, 8, 3), 4)
    models = [
        nx.train(config, data, epochs=2, out=device, device=device, **settings) for device in ("gpu", "reference")
    ]
    np.testing.assert_allclose(errors_in("gpu/train.log"), errors_in("reference/train.log"), rtol=1e-3)
    np.testing.assert_allclose(nx.load("gpu/best.npw").predict(data[0]), models[0].predict(data[0]), atol=1e-5)


@pytest.mark.parametrize("name", ["mlp", "wide-filters", "lenet", "convnet", "resnet", "denoise"])
def test_benchmark_networks_train_as_on_the_cpu(gpu, name):
    from benchmarks.contenders import load, random_data

    config, batch = ROOT / f"benchmarks/networks/{name}.npx", 16 if os.environ.get("NETAPIX_GPU") else 2
    data = random_data(load(config)[0], 3 * batch)
    for device in ("gpu", "cpu"):
        nx.train(config, data, epochs=1, batch=batch, validation=0, out=device, device=device)
    np.testing.assert_allclose(errors_in("gpu/train.log"), errors_in("cpu/train.log"), rtol=5e-3)


def test_commands_and_lbfgs_run_on_the_gpu(gpu, netapix):
    x, y = classified(60, (6,), 3)
    x[0].tofile("one.npi")
    netapix(
        "train",
        write("net.npx", SMALL),
        pack("data.npt", x, y),
        "--device",
        "gpu",
        "--set",
        "learning=lbfgs",
        "--set",
        "epochs=20",
    )
    assert "one.npi: 0 (" in netapix("run", "one.npi", "weights/last.npw", "--device", "gpu").stdout
    assert '"accuracy": 1.0' in netapix("evaluate", "data.npt", "weights/last.npw", "--device", "gpu", "--json").stdout


def test_tensors_and_modules_move_between_devices(gpu):
    x, labels = np.random.default_rng(0).random((5, 4), np.float32), np.array([0, 1, 2, 1, 0])
    results = []
    for device in ("gpu", "cpu"):
        network = (nn.Input(4) >> nn.Connected(3, "th")).create(seed=1).to(device)
        optimizer, leaf = nx.optim.Adam(network.parameters(), 0.1), nx.Tensor(x, requires_grad=True)
        y = network(leaf.to(device))
        mixed = nx.concatenate([y[[0, 0, 2]].T @ np.ones((3, 3)), (2 * y).exp() / y.max(axis=0)]).mean() + (y**2)[1, 1]
        (F.softmax_cross_entropy(y, labels) + mixed).backward()
        optimizer.step()
        assert (y.device, leaf.grad.device) == (device, "cpu")
        results.append(np.concatenate([leaf.grad.numpy().ravel(), network.to("cpu").flat_weights()]))
    np.testing.assert_allclose(*results, atol=1e-4)
    with pytest.raises(nx.ShapeError, match=r"on gpu and the other on cpu"):
        nx.Tensor(x).to("gpu") + nx.Tensor(x)
    with pytest.raises(IndexError):
        nx.Tensor(x).to("gpu")[[7]]


def test_a_small_step_is_one_graph_and_losses_are_read_in_bulk(cupy):
    nx.train(write("net.npx", SMALL), classified(4000, (6,), 3), epochs=1, validation=0, device="gpu")
    assert cupy.counts["graphs"] == 500
    assert cupy.counts["downloads"] < 100


def test_cublas_stays_outside_the_graphs(cupy, monkeypatch):
    monkeypatch.setattr(gpu_backend, "MAX_SMALL_PRODUCT", 0)
    nx.train(write("net.npx", SMALL), classified(80, (6,), 3), epochs=1, validation=0, device="gpu")
    assert cupy.counts["cublas"] >= 50
    assert cupy.counts["graphs"] >= 10


def test_data_that_does_not_fit_comes_through_the_host(cupy):
    config, data = write("net.npx", EVERYTHING), classified(40, (6, 8, 3), 4)
    resident = nx.train(config, data, epochs=1, flip=1, device="gpu").network.flat_weights()
    cupy.free = 100
    np.testing.assert_array_equal(
        nx.train(config, data, epochs=1, flip=1, device="gpu").network.flat_weights(), resident
    )


def test_the_double_refuses_what_cupy_refuses(cupy):
    buffer = backends.get_backend("gpu").from_numpy(np.ones(3, np.float32))
    with pytest.raises(TypeError):
        buffer + np.ones(3)
    with pytest.raises(TypeError):
        np.asarray(buffer)
    with sys.modules["cupy"].cuda.Stream(non_blocking=True) as stream, pytest.raises(RuntimeError, match="capturing"):
        stream.begin_capture()
        sys.modules["cupy"].dot(buffer, buffer, out=buffer)


def test_one_message_says_what_to_install(cupy, monkeypatch, refusal):
    arguments = "train", write("net.npx", SMALL), pack("data.npt", *classified(9, (6,), 3)), "--device", "gpu"
    cupy.cards = 0
    assert "no CUDA-capable device" in refusal(*arguments)
    monkeypatch.setitem(sys.modules, "cupy", None)
    (message,) = refusal(*arguments).splitlines()
    assert "pip install 'cupy-cuda12x[ctk]'" in message


def test_a_recording_reuses_its_buffers_and_must_fit_the_card(cupy):
    layers = [nn.Convolutional(8, padding="same")] * 12
    template, data = functools.reduce(operator.rshift, layers, nn.Input(16, 16, 8)), classified(4, (16, 16, 8), 2)[0]
    run = Run(Job(Request(template, (data, data), device="gpu"), Ranks()), None, Callback())
    patches = 9 * data.nbytes  # which each layer needs three times over
    assert run._pool.size < 5 * patches
    cupy.total = patches
    with pytest.raises(nx.ConfigError, match="the card has"):
        nx.train(template, (data, data), device="gpu")
