"""Kills runs at random moments, resumes them, and compares their files with an unbroken run's."""

import random
import subprocess
import time
from pathlib import Path

import netapix as nx
from netapix.formats.atomic import DRAFT_PREFIX
from tests import releases
from tests.support.networks import EVERYTHING, classified, pack, write
from tests.support.processes import finish, start

KINDS = ["every-layer", *(kind for kind in releases.KINDS if kind != "listed-with-unused-column")]
EVERY_LAYER_SETTINGS = "batch=16 flip=1 shift=1 schedule=adaptive beta=1.01 holdout=rotate"
KILLS_PER_RUN = 4


def results(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.suffix in (".npw", ".log")}


def training_command(kind):
    """The arguments of `train` for a kind of task, whose config and data it writes. `--out` is left open."""
    if kind == "every-layer":
        write("net.npx", EVERYTHING)
        data = pack("data.npt", *classified(700, (6, 8, 3), 4))
        settings = f"epochs=30 {EVERY_LAYER_SETTINGS}"
    else:
        make_data, config = releases.KINDS[kind]
        data, _ = make_data()
        releases.write_config("net.npx", config)
        settings = "epochs=150"
    return "train", "net.npx", data, *(f"--set={setting}" for setting in f"{settings} backup=150".split()), "--out"


def kill_at_random(process, rng, duration, out, aims_at_a_save):
    try:
        process.wait(rng.uniform(0, 0.8 * duration))
    except subprocess.TimeoutExpired:
        while aims_at_a_save and process.poll() is None and not any(out.glob(f"{DRAFT_PREFIX}*")):
            pass
        process.kill()
        return True
    return False


def survive(kind, kills):
    """Kill runs until `kills` have struck, and return their number. Each run must end with an unbroken run's files."""
    rng = random.Random(kind)
    command = training_command(kind)
    finish(start(*command, "warm-up"))
    started = time.monotonic()
    finish(start(*command, "unbroken"))
    duration = time.monotonic() - started
    survived = 0
    run = 0
    while survived < kills:
        run += 1
        out = Path(f"run{run}")
        for attempt in range(KILLS_PER_RUN):
            process = start(*command, out, *["--resume"] * (attempt > 0))
            was_killed = kill_at_random(process, rng, duration, out, aims_at_a_save=attempt % 2 == 0)
            errors = process.communicate()[1]
            assert "Traceback" not in errors and "Error" not in errors, errors
            survived += was_killed and process.returncode != 0
            for path in out.glob("*.npw"):
                nx.load(path, "reference")
        finish(start(*command, out, "--resume"))
        assert results(out) == results("unbroken"), f"{out} of {kind} differs from the unbroken run"
    return survived
