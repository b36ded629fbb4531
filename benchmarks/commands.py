"""Whole commands, timed from outside. Each part yields a table's header and then its rows. These need Linux."""

import compileall
import contextlib
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import netapix as nx
from benchmarks.contenders import load, random_data
from benchmarks.steps import path_of

PROGRAMS = Path(sys.executable).parent
NETAPIX = str(PROGRAMS / "netapix")


@contextlib.contextmanager
def scratch():
    """Work in a temporary folder."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        yield


def write_random_npt(name, count):
    x, y = random_data(load(path_of(name))[0], count)
    np.concatenate([x.reshape(count, -1), y.reshape(count, -1)], axis=1).tofile(f"{name}.npt")
    return f"{name}.npt"


def timed(*command, until=None, **environment):
    """Seconds until the command ends, or prints a line that starts with `until`."""
    started = time.perf_counter()
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True, env=os.environ | environment
    ) as process:
        arrivals = [time.perf_counter() for line in process.stdout if until and line.startswith(until)]
    assert process.returncode == 0, command
    return (arrivals[0] if until else time.perf_counter()) - started


def start(options):
    """Start-up times, beside those of importing NumPy and PyTorch."""
    compileall.compile_dir(Path(nx.__file__).parent, quiet=1)  # as installing does
    with scratch():
        trainings = {
            name: (NETAPIX, "train", path_of(name), write_random_npt(name, 256), "--set=iterations=1", f"--out={name}")
            for name in ("mlp", "convnet", "resnet")
        }
        cold = {
            name: timed(*command, until="Iteration:0", NETAPIX_CACHE=f"cache-{name}")
            for name, command in trainings.items()
        }
        np.zeros(784, "<f4").tofile("x.npi")
        jobs = {
            "`python -c 'import numpy'`": lambda: timed(sys.executable, "-c", "import numpy"),
            "`run` on one input, mlp": lambda: timed(NETAPIX, "run", "x.npi", "mlp/last.npw"),
            "`run` on one input, convnet": lambda: timed(NETAPIX, "run", "x.npi", "convnet/last.npw"),
            "`import torch`": lambda: timed(sys.executable, "-uc", "import torch; print('done')", until="done"),
        }
        for name, command in trainings.items():
            jobs[f"`train` to its first update, {name}"] = lambda name=name, command=command: timed(
                *command, until="Iteration:0", NETAPIX_CACHE=f"cache-{name}"
            )
        rounds = [[job() for job in jobs.values()] for _ in range(2 * options.rounds)]
    yield "Start-up", "Seconds", "With an empty cache"
    for title, times in zip(jobs, zip(*rounds, strict=True), strict=True):
        network = title.split()[-1]
        cold_time = f"{cold[network]:.1f}" if "train" in title else ""
        yield title, f"{statistics.median(times):.3f}", cold_time


class Usage(NamedTuple):
    seconds: float
    peak_mib: float  # of memory that the system could not have reclaimed

    def cells(self):
        return f"{self.seconds:.1f}", f"{self.peak_mib:.0f}"


def measure_usage(*command):
    started = time.perf_counter()
    peak_kib = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            fields = dict(line.split(":", 1) for line in Path(f"/proc/{process.pid}/status").read_text().splitlines())
            peak_kib = max(peak_kib, sum(int(fields.get(name, "0").split()[0]) for name in ("RssAnon", "RssShmem")))
            time.sleep(0.02)
    assert process.returncode == 0, command
    return Usage(time.perf_counter() - started, peak_kib / 1024)


def data(options):
    """The time and memory of commands on many small images."""
    config = path_of("lenet")
    results = {}
    jobs = {
        "`convert jpg-to-npt`": ("convert", "jpg-to-npt", "photos", "--size=28x28", "--channels=1", "-o", "all.npt"),
        "`convert jpg-to-npi`": ("convert", "jpg-to-npi", "photos", "--size=28x28", "--channels=1", "-o", "inputs"),
        "`train` on the images": ("train", config, "photos", "--set=epochs=1", "--out=run"),
        "`train` on the packed file": ("train", config, "all.npt", "--set=epochs=1", "--out=run"),
        "`run` on the images": ("run", "photos", "run/last.npw", "answers"),
        "`run` on the `.npi` files": ("run", "inputs", "run/last.npw", "outputs"),
    }
    for count in (1000, 10_000, 100_000):  # the first fills the cache
        with scratch():
            for label in range(10):
                Path(f"photos/{label}").mkdir(parents=True)
                coarse = Image.fromarray(np.random.default_rng(label).integers(256, size=(12, 16, 3), dtype=np.uint8))
                first = f"photos/{label}/0.jpg"
                coarse.resize((128, 96)).save(first)
                for index in range(1, count // 10):
                    shutil.copyfile(first, f"photos/{label}/{index}.jpg")
            results[count] = [measure_usage(NETAPIX, *command) for command in jobs.values()]
    yield "Command", "10,000: s", "MiB", "100,000: s", "MiB", "Samples a second"
    for title, small, large in zip(jobs, results[10_000], results[100_000], strict=True):
        rate = round(100_000 / large.seconds, -2)
        yield title, *small.cells(), *large.cells(), f"{rate:,.0f}"


def init(options):
    """The time and memory of `init` on large tables."""
    import polars as pl

    rows = 1_000_000
    generator = np.random.default_rng(0)
    numbers = {f"number{index}": generator.normal(100, 30, rows).round(3) for index in range(20)}
    words = {f"word{index}": generator.choice([f"kind {code}" for code in range(12)], rows) for index in range(6)}
    codes = {f"code{index}": generator.choice(list("abcdefgh"), rows) for index in range(10)}
    dates = {"day": np.datetime64("2020-01-01") + generator.integers(1500, size=rows)}
    tables = {
        "20 numbers": numbers,
        "10 numbers and 10 short codes": dict(list(numbers.items())[:10]) | codes,
        "20 whole numbers below 1000": {name: generator.integers(1000, size=rows) for name in numbers},
        "13 numbers, 6 categories and a date": dates | words | dict(list(numbers.items())[:13]),
    }
    yield "A million rows of", "File, MiB", "Seconds", "Peak MiB", "Over the file"
    for title, columns in tables.items():
        with scratch():
            pl.DataFrame(columns).write_csv("table.csv")
            size = Path("table.csv").stat().st_size / 2**20
            # The child's own figure: the one from `wait4` would start at this process's peak.
            code = "import sys, netapix.cli; netapix.cli.main(sys.argv[1:], standalone_mode=False)"
            code += "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
            times = []
            peaks = []
            for _ in range(3):
                started = time.perf_counter()
                printed = subprocess.check_output(
                    [sys.executable, "-c", code, "init", "table.csv"], stderr=subprocess.DEVNULL
                )
                times.append(time.perf_counter() - started)
                peaks.append(int(printed.split()[-1]) / 1024)
        yield title, f"{size:.0f}", f"{statistics.median(times):.1f}", f"{max(peaks):.0f}", f"{max(peaks) / size:.1f}"


def ranks(options):
    """Two MPI ranks beside two threads."""

    def step_time(*command):
        """The mean seconds of a step, from the log lines as they arrive. The first fifth is left out."""
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
            arrivals = [time.perf_counter() for line in process.stdout if line.startswith("Iteration")]
        assert process.returncode == 0, command
        # Lines come in bursts, so the count starts at the end of one.
        skipped = next(
            index for index in range(len(arrivals) // 5, len(arrivals)) if arrivals[index + 1] - arrivals[index] > 1e-3
        )
        return (arrivals[-1] - arrivals[skipped]) / (len(arrivals) - 1 - skipped)

    yield "Network", "2 threads, ms", "2 ranks, ms", "Ranks over threads", "Parameters"
    for name, iterations in (("mlp", 8000), ("convnet", 200), ("resnet", 80)):
        with scratch():
            command = (
                NETAPIX,
                "train",
                path_of(name),
                write_random_npt(name, 25_600),
                f"--set=iterations={iterations}",
                "--set=validation=0",
            )
            launches = (
                (*command, "--out=run", "--set=threads=2"),
                (PROGRAMS / "mpiexec", "-n", "2", *command, "--out=run", "--set=threads=1"),
            )
            rounds = [[step_time(*launch) for launch in launches] for _ in range(options.rounds)]
            size = nx.load("run/last.npw").network.flat_weights().size
        threads, processes = map(statistics.median, zip(*rounds, strict=True))
        yield name, f"{1000 * threads:.3g}", f"{1000 * processes:.3g}", f"{processes / threads:.2f}", f"{size:,}"
