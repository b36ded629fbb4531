"""Kills runs at random moments, resumes them, and compares their files with an unbroken run's."""

import random
import subprocess
import time
from pathlib import Path

import netapix as nx
from netapix.formats.atomic import DRAFT_PREFIX
from tests.support.networks import EVERYTHING, classified, pack, write
from tests.support.processes import KILLED, finish, start

SETTINGS = (
    "epochs=30",
    "batch=16",
    "flip=1",
    "shift=1",
    "schedule=adaptive",
    "beta=1.01",
    "backup=150",
    "holdout=rotate",
)


def results(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.suffix in (".npw", ".log")}


def survive(kills, seed=0):
    """Kill runs until `kills` have struck, and return their number. Each run must end with an unbroken run's files."""
    rng = random.Random(seed)
    data = pack("data.npt", *classified(700, (6, 8, 3), 4))
    command = "train", write("net.npx", EVERYTHING), data, *(f"--set={setting}" for setting in SETTINGS), "--out"
    finish(start(*command, "warm-up"))
    started = time.monotonic()
    finish(start(*command, "unbroken"))
    duration = time.monotonic() - started
    survived = 0
    run = 0
    while survived < kills:
        run += 1
        out = Path(f"run{run}")
        for attempt in range(4):
            flags = ["--resume"] if attempt > 0 else []
            process = start(*command, out, *flags)
            is_killed = False
            try:
                process.wait(rng.uniform(0, 0.7 * duration))
            except subprocess.TimeoutExpired:
                while rng.random() < 0.9995 and attempt % 2 and not any(out.glob(f"{DRAFT_PREFIX}*")):
                    pass  # every other kill waits for the middle of a save
                is_killed = process.poll() is None
                process.kill()
            assert "Traceback" not in process.communicate()[1]
            assert process.returncode == 0 or (is_killed and process.returncode == KILLED)
            survived += process.returncode != 0
            for path in out.glob("*.npw"):
                nx.load(path, "reference")
        finish(start(*command, out, "--resume"))
        assert results(out) == results("unbroken"), f"{out} differs from the unbroken run"
    return survived
