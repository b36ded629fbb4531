"""Each contender, as a function that sets it up and returns `work()`, which does some steps and returns how many.

Run as a program, it is one contender's process: for each line of input it works for a turn and prints its times.
"""

import contextlib
import functools
import json
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import netapix as nx
from benchmarks import embedders
from netapix.backends import get_backend
from netapix.backends.types import Loss
from netapix.config.parsing import read_config
from netapix.model.building import build
from netapix.pretrained.sources import open_backbone

WINDOW = 0.03  # seconds: each timing is the mean step over at least this long


def load(path, device="reference"):
    """The model of the config at `path`, with initial weights, and its settings."""
    config = read_config(path)
    blueprint = build(config, backbones=open_backbone)
    return nx.Model(blueprint.network(0, config.settings.init, device), None, blueprint.loss), config.settings


def random_data(model, count):
    generator = np.random.default_rng(0)
    network = model.network
    x = generator.random((count, *network.input_shape), np.float32)
    if model.loss.kind != "entropy":
        return x, generator.random((count, *network.output_shape), np.float32)
    class_count = network.output_shape[0]
    labels = generator.integers(class_count, size=count)
    return x, np.eye(class_count, dtype=np.float32)[labels]


def ready_batches(model, settings):
    """The (x, y) batches that the peers get, already cut."""
    count = batch_count(model, settings)
    x, y = random_data(model, settings.batch * count)
    return list(zip(np.split(x, count), np.split(y, count), strict=True))


def batch_count(model, settings):
    """Enough batches that none is memorised, unless memory is being measured."""
    if "SMALL_DATA" in os.environ:
        return 4
    return max(4, 2**23 // model.network.graph.input.size // settings.batch)


def cycling(step, batches):
    """A `work()` that calls `step` on one of the `batches` at a time, in turn."""
    turn = 0

    def work():
        nonlocal turn
        step(*batches[turn % len(batches)])
        turn += 1
        return 1

    return work


def training_job(path, threads, data=None, device="cpu", **overrides):
    """The config's job without validation or an end, on the folder `data` or else on random samples."""
    from netapix.training.job import Job
    from netapix.training.ranks import Ranks
    from netapix.training.request import Request

    if data is None:
        model, settings = load(path)
        data = random_data(model, settings.batch * batch_count(model, settings))
        overrides["epochs"] = 10**6
    else:
        overrides["iterations"] = 10**6
    overrides |= {"threads": threads, "validation": 0}
    return Job(Request(path, data, overrides=overrides, device=device), Ranks())


def netapix_train(path, threads, **options):
    """The real loop, with its shuffling, fetching, logging and checkpoints."""
    from netapix.training.loop import Callback, Run

    folder = tempfile.TemporaryDirectory()
    run = Run(training_job(path, threads, **options), Path(folder.name), Callback())
    run.begin()
    run.folder = folder  # which must live as long as the run
    return run.burst


def netapix_eager(path, threads):
    model, settings = load(path, get_backend("cpu", threads))
    network = model.network
    optimizer = nx.optim.Adam(model.network.parameters(), settings.learning_rate)
    graph = network.graph
    graph.layers[graph.output] = nx.nn.Connected(graph.output.size)  # a program's loss takes logits

    def step(x, labels):
        optimizer.zero_grad()
        loss = nx.functional.softmax_cross_entropy(network(nx.Tensor(x)), labels)
        loss.backward()
        optimizer.step()
        loss.item()

    return cycling(step, [(x, y.argmax(1)) for x, y in ready_batches(model, settings)])


def torch_train(path, threads, channels_last=True, device="cpu", compiled=False, autocast=False, data=None):
    """With `data`, the config is a recipe. The twin then skips its augmentation, and has squared error for its loss."""
    import torch

    from benchmarks.torch_twin import Twin, to_torch, twin_of

    torch.set_num_threads(threads)
    torch.set_flush_denormal(True)
    if data is None:
        model, settings = load(path)
        twin = twin_of(path, model, channels_last)
    else:
        job = training_job(path, threads, data)
        model = nx.Model(job.model.network, job.model.task, Loss("msqe"))
        settings = job.settings
        twin = Twin(model, channels_last)
    twin.weights = {
        slot: weight.detach().to(device).requires_grad_(weight.requires_grad) for slot, weight in twin.weights.items()
    }
    optimizer = twin.optimizer(settings, model.network.graph.output.size)

    loss = torch.compile(twin.loss) if compiled else twin.loss
    loss = torch.autocast("cpu", torch.bfloat16)(loss) if autocast else loss

    def step(x, target):
        optimizer.zero_grad()
        loss(x, target).backward()
        optimizer.step()

    pairs = ((x, y.argmax(1) if model.loss.kind == "entropy" else y) for x, y in ready_batches(model, settings))
    work = cycling(step, [[to_torch(array, channels_last).to(device) for array in pair] for pair in pairs])
    if device == "cpu":
        return work

    def burst():
        count = sum(work() for _ in range(50))
        torch.cuda.synchronize()
        return count

    return burst


def jax_train(path, threads):
    import jax

    from benchmarks.jax_twin import make_step

    model, settings = load(path)
    state, compiled = make_step(model, settings)
    is_small = model.network.graph.parameter_count() * settings.batch < 10**7 and len(state.weights) < 6
    count = 20 if is_small else 1

    def step(x, target):
        nonlocal state
        state, _ = compiled(state, x, target)

    work = cycling(step, jax.device_put(ready_batches(model, settings)))

    def burst():
        """Dispatch is asynchronous, so small steps are waited for together."""
        done = sum(work() for _ in range(count))
        jax.block_until_ready(state)
        return done

    return burst


def netapix_predict(path, threads, batch, precision="float32"):
    model, _ = load(path, get_backend("cpu", threads))
    return cycling(model.with_precision(precision).predict, [random_data(model, batch)[:1]])


def torch_predict(path, threads, batch, channels_last=True):
    import torch

    from benchmarks.torch_twin import to_torch, twin_of

    torch.set_num_threads(threads)
    model, _ = load(path)
    twin = twin_of(path, model, channels_last)
    x = to_torch(random_data(model, batch)[0], channels_last)
    return cycling(torch.inference_mode()(lambda: twin(x, training=False)), [()])


def onnx_predict(path, threads, batch):
    import onnxruntime

    from netapix.onnx.export import export

    model = load(path)[0]
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        export(model, Path(folder, "model.onnx"))
        session = onnxruntime.InferenceSession(Path(folder, "model.onnx"), options, ["CPUExecutionProvider"])
    return cycling(session.run, [(None, {"input": random_data(model, batch)[0]})])


def embedding(make_embedder, path, file, **options):
    """One of `embedders` at work. It first saves its features in a `file`."""
    with contextlib.redirect_stdout(sys.stderr):  # the peers print their progress
        embed = make_embedder(path, **options)
    features = embed()
    np.save(file, features.reshape(len(features), -1))
    return cycling(embed, [()])


netapix_embed = functools.partial(embedding, embedders.netapix)
onnx_runtime_embed = functools.partial(embedding, embedders.onnx_runtime)
openvino_embed = functools.partial(embedding, embedders.openvino)


def arithmetic_peak(path, threads):
    """The widest tile on operands that never leave the first-level cache. A step is 2³⁰ operations."""
    from netapix.backends.cpu.compiler.target import LANES, TILE_ROWS
    from netapix.backends.cpu.kernels.blocks import fill
    from netapix.backends.cpu.kernels.product import matrix, multiply
    from netapix.backends.cpu.runtime.plan import planner

    rows = TILE_ROWS[-1]
    columns = LANES * len(TILE_ROWS)
    depth = 128
    repeats = 2**29 // (rows * columns * depth * threads)

    @planner
    def plan_peak(plan):
        zeros = plan.scratch(4096)
        out = plan.scratch(rows * columns)
        for part in plan.phase(threads):
            part.call(fill, zeros, 4096, 0)
            a = matrix(zeros, rows, depth, 16)._replace(columns=((depth, 0),))
            b = matrix(zeros, depth, columns, 0)
            multiply(part, a._replace(stack=((repeats, 0),)), b, matrix(out, rows, columns, columns))

    backend = get_backend("cpu", threads)
    plan = plan_peak(threads)

    def work():
        backend.launch(plan)
        return 2 * repeats * rows * columns * depth * threads / 2**30

    return work


def peak_memory():
    """This process's peak memory in MiB, on Linux. `ru_maxrss` would start from the parent's."""
    status = Path("/proc/self/status")
    return int(status.read_text().split("VmHWM:")[1].split()[0]) / 1024 if status.exists() else None


def serve(name, path, options):
    """Set up the contender `name`. For each line of input, work for that many seconds and print the step times."""
    work = globals()[name](Path(path), **json.loads(options))
    for line in sys.stdin:
        times = []
        stop = time.perf_counter() + float(line)
        work()  # to warm the caches, which the other contenders have used
        while not times or time.perf_counter() < stop:
            start = time.perf_counter()
            steps = 0
            while time.perf_counter() < start + WINDOW:
                steps += work()
            times.append((time.perf_counter() - start) / steps)
        print(json.dumps({"times": times, "memory": peak_memory()}), flush=True)


if __name__ == "__main__":
    serve(*sys.argv[1:])
