"""Real ranks, under mpiexec."""

import os
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from tests import releases
from tests.stress.killing import results
from tests.support.networks import EVERYTHING, SMALL, classified, errors_in, pack, write
from tests.support.processes import finish, start, wait_for
from tests.training.test_classic import CASES, assert_matches, case_arguments

pytest.importorskip("mpi4py")
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]))
pytestmark = pytest.mark.skipif(MPIEXEC is None, reason="there is no mpiexec")


def on_ranks(count, *arguments):
    return start(*arguments, launcher=[MPIEXEC, "-n", str(count)])


def rank_process(rank):
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if (folder / "cwd").resolve() == Path.cwd() and f"PMI_RANK={rank}".encode() in (
                folder / "environ"
            ).read_bytes().split(b"\0"):
                return int(folder.name)
        except OSError:
            continue
    raise AssertionError(f"rank {rank} is not running")


@pytest.mark.parametrize("name", CASES)
def test_three_ranks_reproduce_the_classic_cases(classic, name):
    finish(on_ranks(3, *case_arguments(classic / "cases" / name)))
    assert_matches(classic / "cases" / name)


@pytest.mark.parametrize(
    "settings", [("flip=1", "shift=1", "balance=1", "clip=0.5", "learning=sgd", "eta=0.05"), ("learning=lbfgs",)]
)
def test_three_ranks_give_one_processes_result(netapix, settings):
    # Batch norm and the sparsity penalty see only a rank's own samples.
    text = EVERYTHING.replace("[batchnorm]", "[layernorm]").replace("rho=0.3\nweight=0.01", "weight=0")
    text = (
        text.replace("[dropout]\nfrom=sparse\nrate=0.2", "[reshape]\nfrom=sparse")
        if "learning=lbfgs" in settings
        else text
    )
    arguments = (
        "train",
        write("net.npx", text),
        pack("data.npt", *classified(41, (6, 8, 3), 4)),
        *(f"--set={pair}" for pair in (*settings, "epochs=3")),
    )
    netapix(*arguments, "--out", "one")
    finish(on_ranks(3, *arguments, "--out", "three"))
    one, three = (
        [float(line.split("Error:")[1].split()[0]) for line in Path(run, "train.log").read_text().splitlines()]
        for run in ("one", "three")
    )
    np.testing.assert_allclose(three, one, atol=1e-4)
    np.testing.assert_allclose(
        *(nx.load(f"{run}/last.npw").network.flat_weights() for run in ("one", "three")), atol=1e-4
    )


@pytest.mark.skipif(sys.platform != "linux", reason="ranks are found through /proc")
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_rank_ends_the_job_and_the_run_resumes(number):
    arguments = "train", write("net.npx", EVERYTHING), pack("data.npt", *classified(45, (6, 8, 3), 4))
    job = on_ranks(2, *arguments, "--set=epochs=1000000")
    wait_for("Epoch:3", "weights/train.log", job)
    os.kill(rank_process(1), number)
    messages = job.communicate(timeout=60)[1]
    assert job.returncode != 0 and ("--resume" in messages) == (number == signal.SIGTERM)
    nx.load("weights/last.npw")
    epochs = f"--set=epochs={len(errors_in('weights/train.log')) // 5 + 2}"
    finish(on_ranks(2, *arguments, epochs, "--resume"))
    finish(on_ranks(2, *arguments, epochs, "--out", "unbroken"))
    assert results("weights") == results("unbroken")


def test_two_ranks_settle_the_threshold_and_the_corrections_of_one_process(netapix):
    make_data, words = releases.KINDS["decisions"]
    data, query = make_data()
    releases.write_config("net.npx", words)
    arguments = "train", "net.npx", data, "--set=iterations=20"
    netapix(*arguments, "--out", "one")
    assert finish(on_ranks(2, *arguments, "--out", "two")).count("threshold=recall:0.8") == 1
    one, two = (nx.load(f"{run}/best.npw") for run in ("one", "two"))
    assert two.task.target.cutoff == pytest.approx(one.task.target.cutoff, abs=0.01)
    np.testing.assert_allclose(two.predict(query), one.predict(query), atol=0.01)


def test_an_error_on_one_rank_ends_them_all():
    messages = finish(
        on_ranks(
            2, "train", write("net.npx", SMALL), pack("data.npt", *classified(9, (6,), 3)), "--out", "data.npt/run"
        ),
        1,
    )
    assert messages.count("cannot write to this folder") == 1


def test_a_launcher_of_another_mpi_is_noticed_before_writing():
    process = start("train", write("net.npx", SMALL), "data.npt", launcher=["env", "OMPI_COMM_WORLD_SIZE=4"])
    assert "4 ranks were launched, but MPI sees 1" in finish(process, 1)
    assert not Path("weights").exists()
