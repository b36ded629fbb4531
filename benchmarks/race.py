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
TURN_SECONDS = 0.3
REST_SECONDS = 0.05  # so that one contender's threads stop spinning before the next starts


class Result(NamedTuple):
    seconds: float  # the median step
    fastest: float
    memory: float | None  # the process's peak, in MiB


def race(network, contenders, rounds, tuned=True):
    """Each contender's `Result`. `contenders` maps a title to a function of `contenders.py` and its options."""
    with contextlib.ExitStack() as stack:
        processes = {}
        for title, (name, options) in contenders.items():
            options = dict(options)
            environment = os.environ | options.pop("environment", {})
            if tuned and not name.startswith("netapix"):
                environment |= TUNED_ALLOCATOR
            command = [sys.executable, "-m", "benchmarks.contenders", name, str(network), json.dumps(options)]
            process = subprocess.Popen(
                command, cwd=ROOT, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
            )
            processes[title] = stack.enter_context(process)
        for process in processes.values():
            _take_turn(process)  # compiles and warms up
        turns = {title: [] for title in processes}
        for _ in range(rounds):
            for title, process in processes.items():
                turns[title].append(_take_turn(process))
    return {title: _summarise(reports) for title, reports in turns.items()}


def _summarise(reports):
    times = [seconds for report in reports for seconds in report["times"]]
    return Result(statistics.median(times), min(times), reports[-1]["memory"])


def _take_turn(process):
    time.sleep(REST_SECONDS)
    print(TURN_SECONDS, file=process.stdin, flush=True)
    line = process.stdout.readline()
    if not line:
        raise SystemExit(f"a contender failed: {process.args[3:]}")
    return json.loads(line)
