"""Feeds one of our readers damaged files. Each must load, or get one of our errors, in little time and memory."""

import faulthandler
import json
import logging
import random
import signal
import subprocess
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import netapix as nx
from netapix import limits, notices
from tests.stress.readers import READERS
from tests.support.processes import environment

SECONDS = 20
BYTES = 3 * 2**30
BY_NAME = {reader.__name__: reader for reader in READERS}
OUTCOMES_FILE = "outcomes.json"  # written after each input, since the process may die at the next
# Their libraries are written in Rust, which ends the process when a damaged length asks for too much memory.
MAY_ABORT = {"parquet", "workbook"}
READS_IMAGES = {"image", "mask"}  # Pillow reserves whatever length a damaged chunk of a file claims


def fuzz(name, count):
    """Try so many inputs in a process of their own, and count them by outcome, such as `loaded` and `refused`."""
    outcomes = Counter()
    while outcomes.total() < count:
        with tempfile.TemporaryDirectory() as folder:
            command = [sys.executable, "-m", __name__, name, str(outcomes.total()), str(count)]
            variables = environment(OPENBLAS_NUM_THREADS=1, POLARS_MAX_THREADS=1, RUST_BACKTRACE=0)
            result = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
            progress = Path(folder, OUTCOMES_FILE)
            outcomes.update(json.loads(progress.read_text()) if progress.exists() else {})
        if name in MAY_ABORT and result.returncode == -signal.SIGABRT and "memory allocation" in result.stderr:
            outcomes["aborted"] += 1
        else:
            assert result.returncode == 0, f"{name} with seed {outcomes.total()}:\n{result.stderr[-4000:]}"
    return outcomes


def cap_resources():
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))


def try_inputs(name, seeds):
    """Try an input for each seed, in the working folder. Anything but our own errors raises, or ends the process."""
    outcomes = Counter()
    trial = BY_NAME[name]()
    for seed in seeds:
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            trial(random.Random(seed))
            outcomes["loaded"] += 1
        except nx.NetapixError:
            outcomes["refused"] += 1
        except MemoryError:  # which the commands report as such
            if name not in READS_IMAGES:
                raise
            outcomes["out of memory"] += 1
        Path(OUTCOMES_FILE).write_text(json.dumps(outcomes))
    faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    cap_resources()
    limits.IMAGE_PIXELS = limits.UPLOAD_PIXELS = 10**7  # an image within the usual limit may not fit the cap on memory
    logging.disable()
    warnings.simplefilter("error", RuntimeWarning)
    with notices.muted():
        try_inputs(sys.argv[1], range(int(sys.argv[2]), int(sys.argv[3])))
