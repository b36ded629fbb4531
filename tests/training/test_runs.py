"""Whatever happens to a run, nothing is lost."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from tests.stress.killing import results
from tests.support.networks import EVERYTHING, SMALL, classified, errors_in, pack, write
from tests.support.processes import finish, start, wait_for

posix = pytest.mark.skipif(sys.platform == "win32", reason="this needs POSIX signals and limits")


@pytest.fixture
def train():
    return "train", write("net.npx", SMALL), pack("data.npt", *classified(60, (6,), 3)), "--set", "epochs=2"


def everything(folder="weights"):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_an_earlier_run_is_set_aside_and_other_files_stay(netapix, train):
    netapix(*train)
    earlier = results("weights")
    notes = write("weights/notes.txt", "mine"), write("weights/params/mine.txt", "mine")
    netapix(*train, "weights/best.npw", "--out", "weights")
    netapix(*train)
    assert results("weights/earlier-1") == earlier
    assert Path("weights/earlier-2/params/best.npw").read_bytes() == earlier["best.npw"]
    assert all(path.exists() for path in notes)


@pytest.mark.parametrize(
    ("file", "content", "words"),
    [
        ("net.npx", SMALL.replace("relu", "rleu").encode(), ["net.npx", "relu"]),
        ("data.npt", bytes(4 * 20), ["data.npt", "9 values", "20 values"]),
        ("data.npt", b"", ["data.npt", "0 values"]),
        ("data.npt", np.where(np.arange(90) == 40, np.nan, 0).astype("<f4").tobytes(), ["data.npt", "sample 4", "NaN"]),
        ("start.npw", b"\2\0\0\0\1", ["start.npw", "cut short"]),
    ],
    ids=["config", "size", "empty", "nan", "weights"],
)
def test_bad_input_leaves_the_earlier_run_untouched(netapix, refusal, train, file, content, words):
    netapix(*train)
    before = everything()
    Path("start.npw").write_bytes(Path("weights/best.npw").read_bytes())
    Path(file).write_bytes(content)
    (message,) = refusal(*train, "start.npw").splitlines()
    assert all(word in message for word in words), message
    assert everything() == before


def test_a_wrong_sample_in_a_folder_is_named(refusal):
    write("samples/good.npt", "\0" * 36), write("samples/short.npt", "\0" * 32)
    assert "short.npt: expected 9 values (6 inputs and 3 targets), but found 8" in refusal(
        "train", write("net.npx", SMALL), "samples"
    )
    assert not Path("weights").exists()


def test_a_loss_that_is_not_finite_stops_the_run(refusal, train):
    write("net.npx", SMALL.replace("softmax", "linear").replace("relu", "linear"))
    message = refusal(*train, "--set", "eta=1e6", "--set", "learning=gradient")
    *sound, last = errors_in("weights/train.log")
    assert np.isfinite(sound).all() and not np.isfinite(last)
    assert f"iteration {len(sound)}" in message and "lower eta" in message
    assert np.isfinite(nx.load("weights/last.npw").network.flat_weights()).all()


def test_weights_of_another_network(netapix, refusal, train):
    other = (nx.nn.Input(6) >> nx.nn.Connected(16) >> nx.nn.Connected(5)).create()
    nx.save(other, "other.npw")
    assert "layer 2 [connected] needs weight 16x3 and bias 3, but the file has weight 16x5" in refusal(
        *train, "other.npw"
    )
    assert "left out layer 2" in netapix(*train, "other.npw", "--partial").stderr
    np.testing.assert_array_equal(nx.load("weights/0.npw").network.flat_weights()[:112], other.flat_weights()[:112])


def test_a_folder_that_cannot_be_written(refusal, train):
    assert "cannot write to this folder" in refusal(*train, "--out", "data.npt/run")


@pytest.mark.skipif(not os.access("/dev/shm", os.W_OK), reason="there is no second file system")
def test_output_on_another_file_system(netapix, train):
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        netapix(*train, "--out", folder)
        netapix(*train)
        assert results(folder) == results("weights")


@posix
def test_a_full_disk_leaves_whole_checkpoints_that_resume(netapix, train):
    import resource

    arguments = *train, "--set", "epochs=200"
    netapix(*arguments, "--out", "unbroken")
    process = start(*arguments, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000)))
    assert "train.log: File too large" in finish(process, 1)
    nx.load("weights/last.npw")
    netapix(*arguments, "--resume")
    assert results("weights") == results("unbroken")


@posix
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_saves_and_says_how_to_resume(netapix, refusal, train, number):
    process = start(*train, "--set", "epochs=1000000")
    wait_for("Epoch:2", "weights/train.log", process)
    assert "another run is writing" in refusal(*train)
    process.send_signal(number)
    assert "netapix train net.npx data.npt --set epochs=2 --set epochs=1000000 --resume" in finish(process, 130)
    epochs = f"epochs={len(errors_in('weights/train.log')) // 7 + 2}"
    netapix(*train, "--set", epochs, "--resume")
    netapix(*train, "--set", epochs, "--out", "unbroken")
    assert results("weights") == results("unbroken")


@pytest.mark.parametrize("first", [{"epochs": 2}, {"iterations": 7}, {"epochs": 4}], ids=str)
@pytest.mark.parametrize("learning", ["gradient", "adamw", "rmsprop"])
def test_a_finished_run_continues_bit_for_bit(first, learning):
    arguments = write("net.npx", EVERYTHING), classified(45, (6, 8, 3), 4)
    settings = {"learning": learning, "momentum": 0.5, "flip": 1, "shift": 1, "beta": 1.1, "backup": 3}
    nx.train(*arguments, out="run", **settings, **first)
    nx.train(*arguments, out="run", **settings, epochs=4, resume=True)
    nx.train(*arguments, out="unbroken", **settings, epochs=4)
    assert results("run") == results("unbroken")


def test_lbfgs_resumes_bit_for_bit(netapix, train):
    for arguments in ((), ("--set", "epochs=5", "--resume"), ("--set", "epochs=5", "--out", "unbroken")):
        netapix(*train, "--set", "learning=lbfgs", *arguments)
    assert results("weights") == results("unbroken")


def test_resuming_anything_else_is_refused(netapix, refusal, train):
    assert "no run to resume" in netapix(*train, "--resume").stderr
    before = everything()
    assert "eta changed from 0.01 to 0.5" in refusal(*train, "--resume", "--set", "eta=0.5")
    pack("data.npt", *classified(60, (6,), 3, seed=1))
    assert "other data" in refusal(*train, "--resume")
    write("net.npx", SMALL.replace("relu", "th"))
    assert "another network" in refusal(*train, "--resume")
    assert everything() == before
    Path("weights/resume.state").write_bytes(before[Path("weights/resume.state")][:-3])
    assert "resume.state" in refusal(*train, "--resume")


@posix
def test_a_terminal_shows_the_table_and_a_bar(train):
    import pty
    import subprocess

    from tests.support.processes import NETAPIX, environment

    leader, follower = pty.openpty()
    process = subprocess.Popen(
        [*NETAPIX, *map(str, train)], stdout=follower, stderr=follower, env=environment(TERM="xterm", COLUMNS=100)
    )
    os.close(follower)
    shown = b""
    with open(leader, "rb", buffering=0) as screen, pytest.raises(OSError):  # noqa: PTH123
        while shown := shown + screen.read(4096):
            pass
    assert process.wait() == 0
    assert all(words in shown for words in (b"parameters", b"Epoch 2/2", b"samples/s")) and b"Iteration:" not in shown
