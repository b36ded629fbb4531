"""Times contenders in turns, each in its own process, so that a machine's changing speed strikes them all alike."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
# Without these, glibc hands PyTorch's buffers back to the system after every step. Only the peers get them.
TUNED_ALLOCATOR = {"MALLOC_TRIM_THRESHOLD_": str(2**32), "MALLOC_MMAP_THRESHOLD_": str(2**32)}
TURN, REST = 0.3, 0.05  # seconds; the rest lets one contender's threads stop spinning before the next starts


class Result(NamedTuple):
    seconds: float  # the median step
    fastest: float
    memory: float | None  # the process's peak, in MiB


def race(network, contenders, rounds, tuned=True):
    """`contenders` maps a title to a function of `contenders.py` and its options."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for title, (name, options) in contenders.items():
            options = dict(options)
            environment = (
                os.environ
                | options.pop("environment", {})
                | ({} if name.startswith("netapix") or not tuned else TUNED_ALLOCATOR)
            )
            command = [sys.executable, "-m", "benchmarks.contenders", name, str(network), json.dumps(options)]
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            processes[title] = stack.enter_context(process)
        for process in processes.values():
            _turn(process)  # compiles and warms up
        turns = {title: [] for title in processes}
        for _ in range(rounds):
            for title, process in processes.items():
                turns[title].append(_turn(process))
    times = {title: [seconds for turn in own for seconds in turn["times"]] for title, own in turns.items()}
    return {title: Result(statistics.median(own), min(own), turns[title][-1]["memory"]) for title, own in times.items()}


def _turn(process):
    time.sleep(REST)
    print(TURN, file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        raise SystemExit(f"a contender failed: {process.args[3:]}")
    return json.loads(line)
