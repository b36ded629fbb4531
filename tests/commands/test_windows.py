"""What Windows does differently: files in use, shells, code pages and signals. `.ci/windows` runs all of these."""

import contextlib
import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

import netapix as nx
from netapix import machine
from netapix.cli.shell import expand_wildcards, format_command
from netapix.formats import atomic
from netapix.training.loop import Run
from tests.support.networks import SMALL, classified, config, pack, write
from tests.support.photos import noise, photos, save
from tests.support.processes import NETAPIX, environment, python

TINY = "[config] width=6 height=4 channels=3 epochs=1 {} [connected] activation=softmax"
windows = pytest.mark.skipif(sys.platform != "win32", reason="only Windows has this")


@pytest.fixture
def train():
    data = pack("data.npt", *classified(40, (6,), 3))
    return "train", write("net.npx", SMALL), data, "--device", "reference", "--set", "epochs=3"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(atomic, "IN_USE_SECONDS", 0.05)


def files_in(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_save_waits_for_a_brief_reader():
    reader = write("answers.csv", "old").open()
    threading.Timer(0.1, reader.close).start()
    atomic.atomic_write(Path("answers.csv"), b"new")
    assert files_in(".") == {Path("answers.csv"): b"new"}


def test_a_loaded_model_does_not_hold_its_file(netapix, train, impatient):
    netapix(*train)
    models = [nx.load(f"weights/{name}.npw", "reference") for name in ("best", "last")]
    assert "open" not in netapix(*train, "--set", "epochs=4", "--resume").stderr
    assert "earlier-1" in netapix(*train).stderr and all(model.classes for model in models)


@windows
@pytest.mark.parametrize("name", ["best.npw", "last.npw", "resume.state"])
def test_a_run_outlasts_a_program_that_holds_its_file(netapix, train, impatient, monkeypatch, name):
    netapix(*train, "--out", "unbroken")
    netapix(*train, "--set", "epochs=1")
    save_run = Run._save

    def save_beside_a_reader(run, is_final=False, **options):
        with contextlib.nullcontext() if is_final else Path("weights", name).open("rb"):
            save_run(run, is_final, **options)

    monkeypatch.setattr(Run, "_save", save_beside_a_reader)
    assert "the next save will try again" in netapix(*train, "--resume").stderr
    ours, unbroken = files_in("weights"), files_in("unbroken")
    assert ours.keys() == unbroken.keys() and ours[Path(name)] == unbroken[Path(name)]


@windows
def test_a_file_that_is_held_to_the_end_gets_a_spare(netapix, refusal, train, impatient):
    netapix(*train, "--out", "unbroken")
    netapix(*train, "--set", "epochs=1")
    with Path("weights/best.npw").open("rb"):
        printed = refusal(*train, "--resume")
    (spare,) = Path("weights").glob("best-new*.npw")
    assert f"the new one is {spare.name}" in printed and spare.read_bytes() == Path("unbroken/best.npw").read_bytes()
    netapix(*train, "--resume")
    assert Path("weights/best.npw").read_bytes() == spare.read_bytes()


@windows
def test_an_earlier_run_in_use_stays_whole(netapix, refusal, train, impatient):
    netapix(*train)
    before = files_in("weights")
    with Path("weights/params/config.npx").open("rb"):
        assert "config.npx: this file of an earlier run cannot be moved" in refusal(*train)
    assert files_in("weights") == before and not Path("weights/earlier-1").exists()


@windows
def test_answers_are_kept_beside_a_file_in_use(netapix, refusal, train, impatient):
    netapix(*train)
    for name in "abc":
        write(f"new/{name}.npi", "\0" * 24)
    with write("answers.csv", "old").open(), write("output/b.npo", "old").open():
        assert "the new one is answers-new1.csv" in refusal("run", "new", "weights/best.npw", "--csv", "answers.csv")
        assert "the new one is b-new1.npo" in refusal("run", "new", "weights/best.npw")
    assert Path("answers-new1.csv").read_text().count("\n") == 4
    assert sorted(path.stem for path in Path("output").iterdir()) == ["a", "b", "b-new1", "c"]


def test_a_printed_command_survives_the_shell():
    arguments = ["my photos\\", "R&D (2)", "it's", "a,b;c", 'say "x" & y', "validation=20%", "^<|>", "", "C:\\a\\b"]
    program = f'"{sys.executable}" {write("show.py", "import json, sys; print(json.dumps(sys.argv[1:]))")}'
    command = format_command(*arguments).replace("netapix", program, 1)
    assert json.loads(subprocess.run(command, shell=True, capture_output=True, check=True).stdout) == arguments


def test_wildcards_are_expanded_and_brackets_are_not():
    for name in ("scan1.png", "scan[1].png"):
        write(name, "")
    assert expand_wildcards(["scan[1].png", "scan[1].*", "*.jpg", "20%%"]) == ["scan[1].png"] * 2 + ["*.jpg", "20%%"]
    assert expand_wildcards(["--allow-host", "*"]) == ["--allow-host", "*"]
    assert expand_wildcards(["*.png"]) == ["scan1.png", "scan[1].png"]


@windows
def test_a_pipe_gets_the_same_table_as_a_file(netapix):
    netapix("train", config(TINY.format("")), photos(), "--device", "reference")
    save("猫.png", noise(4, 6, 3))
    netapix("run", "猫.png", "weights/best.npw", "--csv", "answers.csv")
    command = [*NETAPIX, "run", "*.png", "weights/best.npw", "--csv", "-"]
    assert subprocess.check_output(command, env=environment()) == Path("answers.csv").read_bytes()


def test_a_table_may_name_its_images_with_backslashes(netapix):
    rows = [f"{path},{path.parent.name}\n".replace("/", "\\") for path in Path(photos()).glob("*/*.png")]
    network = config(TINY.format("target=kind images=image"))
    netapix("train", network, write("list.csv", "".join(["image,kind\n", *rows])), "--device", "reference")
    assert nx.load("weights/best.npw", "reference").predict("list.csv").shape[0] == len(rows)


@windows
@pytest.mark.parametrize("name", ["SIGINT", "SIGBREAK"])
def test_ctrl_c_and_ctrl_break_save_the_run(train, name):
    code = f"""
import signal, sys
from netapix.cli import main
from netapix.training.loop import Run
burst = Run.burst
Run.burst = lambda run: (burst(run), signal.raise_signal({int(getattr(signal, name))}))
sys.argv[1:] = {[*map(str, train), "--out", "my run"]}
assert main(standalone_mode=False) == 130"""
    assert '--out "my run" --resume' in python(code).stderr and Path("my run/resume.state").exists()


def test_the_memory_is_known():
    assert 2**28 < machine.usable_memory() < 2**50
