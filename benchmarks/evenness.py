"""How evenly plans for many threads share their work, on a machine that may lack the cores to run them so.

Each job of each phase is timed alone. Memory traffic and the cost of waiting are left out, so this is an upper bound.
"""

import time
from array import array

import numpy as np

import netapix as nx
from benchmarks.contenders import load, random_data
from benchmarks.steps import MAIN, NEWER, path_of
from netapix.backends import replay
from netapix.backends.cpu.backend import CpuBackend
from netapix.backends.cpu.runtime.plan import COUNT, JOBS, SCRATCH
from netapix.backends.cpu.runtime.thread_pool import launch_frame, thread_pool

THREADS = 8, 16


def seconds_of(launch, jobs):
    """The time of a `launch` that is cut down to these `jobs`, on one thread."""
    schedule = np.array([*([1, 1, *jobs] if jobs else []), 0], np.int64)
    frames = array("q", [*launch_frame(schedule.ctypes.data, launch.addresses), 0])
    times = []
    for _ in range(3):
        started = time.perf_counter()
        thread_pool().run(frames, 1, 1, launch.plan.sizes[SCRATCH])
        times.append(time.perf_counter() - started)
    return min(times)


def busy_share(name, threads):
    """The share of a forward and backward pass in which a thread works, if each job goes to the first free one."""
    backend = CpuBackend(threads)
    model, settings = load(path_of(name), backend)
    x = nx.Tensor.wrap(backend.from_numpy(random_data(model, settings.batch)[0]), backend)
    with replay.recording(backend.new_pool()) as tape:
        model.network(x).sum().backward()
    busy_time = elapsed = 0
    for launch in tape.calls:
        words = launch.plan.keep_alive["schedule"].tolist()
        overhead = seconds_of(launch, [])
        while count := words[COUNT]:
            thread_times = np.zeros(threads)
            for job in words[JOBS : JOBS + count]:
                thread_times[thread_times.argmin()] += max(0, seconds_of(launch, [job]) - overhead)
            busy_time += thread_times.sum()
            elapsed += thread_times.max()
            words = words[JOBS + count :]
    return busy_time / elapsed / threads


def evenness(options):
    yield "Network", *(f"Busy, of {threads} threads" for threads in THREADS)
    for name in options.networks or [*MAIN, "resnet18-shape", "strided", "wide-dense", *NEWER]:
        yield name, *(f"{busy_share(name, threads):.0%}" for threads in THREADS)
