"""The long forms of the stress tests: `python -m tests.stress kills|fuzz|sweep COUNT [READER]...`"""

import contextlib
import sys
import tempfile

from tests.stress import fuzzing, killing, sweeping

kind, count, *readers = sys.argv[1:]
with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    if kind == "fuzz":
        fuzzing.cap_resources()
        for reader in readers or fuzzing.READERS:
            print(f"{reader}: {fuzzing.fuzz(reader, int(count))}", flush=True)
    elif kind == "kills":
        print(f"{killing.survive(int(count))} kills survived")
    else:
        print(f"{sweeping.sweep(int(count))} kernel shapes swept")
