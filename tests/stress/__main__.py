"""The long forms of the stress tests: `python -m tests.stress sweep|fuzz|kills [NAME]...`

A NAME is one of the readers or one of the kinds of task. Without any, all are run.
"""

import contextlib
import sys
import tempfile

from tests.stress import fuzzing, killing, readers, sweeping

SWEEP_SEEDS = 1000
KILLS = 12  # of each kind of task


test, *names = sys.argv[1:]
if test == "sweep":
    count, uncalled = sweeping.sweep(SWEEP_SEEDS)
    assert not uncalled, f"no check called {uncalled}"
    print(f"{count:,} checks, which called all {len(sweeping.all_kernels())} kernels")
elif test == "fuzz":
    for name in names or fuzzing.BY_NAME:
        print(f"{name}: {dict(fuzzing.fuzz(name, readers.READERS[fuzzing.BY_NAME[name]]))}", flush=True)
else:
    for name in names or killing.KINDS:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            print(f"{name}: {killing.survive(name, KILLS)} kills survived", flush=True)
