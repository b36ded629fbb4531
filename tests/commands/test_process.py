"""Signals, streams, links and the limits of the machine."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix import machine, notices
from netapix.formats import cache
from netapix.training import ranks
from tests.support.networks import SMALL, classified, config, pack, write
from tests.support.photos import noise, save
from tests.support.processes import NETAPIX, environment, finish, python, start, wait_for

if sys.platform != "linux":
    pytest.skip("these need Linux's signals, limits and files", allow_module_level=True)


@pytest.mark.parametrize("mode", ["wb", "r+b"])
def test_writing_over_the_data_ends_the_run_with_a_message(mode):
    data = pack("data.npt", *classified(9000, (6,), 3))
    process = start("train", write("net.npx", SMALL), data, "--set", "epochs=1000000")
    wait_for("Epoch:2", "weights/train.log", process)
    with Path(data).open(mode) as file:
        file.write(bytes(36))
    assert "data.npt: this file was written over" in finish(process, 1)
    assert nx.load("weights/last.npw").classes == ["0", "1", "2"]


@pytest.mark.parametrize("closing", [">&-", "2>&-", "<&- >&- 2>&-"])
def test_closed_streams(closing):
    command = [
        *NETAPIX,
        "train",
        str(write("net.npx", SMALL)),
        pack("data.npt", *classified(40, (6,), 3)),
        "--set",
        "epochs=2",
    ]
    subprocess.run(["sh", "-c", f'"$@" {closing}', "sh", *command], env=environment(), check=True, capture_output=True)
    assert Path("weights/train.log").read_text().count("Epoch:") == 2 and nx.load("weights/best.npw")


def test_output_goes_through_a_link_and_keeps_its_permissions(netapix):
    write("elsewhere/config.npx", "old").chmod(0o600)
    Path("link.npx").symlink_to("elsewhere/config.npx")
    netapix("init", write("t.csv", "x,y\n1,2.5\n2,4.5\n"), "-o", "link.npx", "--force")
    assert Path("link.npx").is_symlink() and "[config]" in Path("elsewhere/config.npx").read_text()
    assert Path("link.npx").stat().st_mode & 0o777 == 0o600
    Path("output").mkdir(), Path("output/a.npi").symlink_to("../elsewhere/a.npi")
    netapix("convert", "jpg-to-npi", save("a.png", noise(2, 2)))
    assert Path("output/a.npi").is_symlink() and Path("elsewhere/a.npi").stat().st_size == 16


@pytest.mark.parametrize(("number", "out"), [(signal.SIGTERM, "all.npt"), (signal.SIGHUP, "folder")])
def test_a_signal_leaves_no_draft(number, out):
    save("photos/a/0.png", noise(2, 2)), Path("photos/b").mkdir(), os.mkfifo("photos/b/waits.png")
    options = {"preexec_fn": lambda: signal.signal(signal.SIGHUP, signal.SIG_DFL)}
    process = start("convert", "jpg-to-npt", "photos", "--size", "2x2", "--channels", "1", "-o", out, **options)
    while not list(Path().rglob(".netapix-draft-*")):
        assert process.poll() is None
        time.sleep(0.01)
    process.send_signal(number)
    finish(process, 130)
    assert [path.name for path in Path().iterdir()] == ["photos"]


def test_no_interrupt_is_lost_among_dying_buffers():
    code = """
import signal
from netapix.backends.memory import Pool
pool, caught = Pool(), 0
signal.signal(signal.SIGALRM, signal.default_int_handler)
for _ in range(300):
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.001)
        for _ in range(100_000):
            pool.allocate((8,))
    except KeyboardInterrupt:
        caught += 1
print(caught)"""
    assert python(code).stdout == "300\n"


def test_forks_beside_a_busy_thread():
    code = """
import os, signal, threading, numpy as np, netapix as nx
network, x = (nx.nn.Input(64) >> nx.nn.Connected(64)).create(), np.ones((64, 64))
def work():
    network(x).sum().backward()
    return network.predict(x)
expected = work()
threading.Thread(target=lambda: [work() for _ in iter(int, 1)], daemon=True).start()
failures = 0
for _ in range(40):
    if not (child := os.fork()):
        signal.alarm(20)
        os._exit(0 if (work() == expected).all() else 1)
    failures += os.waitpid(child, 0)[1] != 0
print(failures, flush=True)
os._exit(0)"""
    assert python(code).stdout == "0\n"


def test_a_run_that_does_not_fit_leaves_the_earlier_one_in_place(netapix):
    import resource

    data = pack("data.npt", *classified(8, (2, 2, 256), 2))
    start_of = "[config] width=2 height=2 channels=256 epochs=1 batch=2"
    netapix("train", config(f"{start_of} [connected] output=2"), data)
    config(
        f"{start_of} [convolutional] channels=256 size=1 [convolutional] channels=1 size=1 padding=1024 stride=1024 "
        "[connected] output=2"
    )
    process = start("train", "net.npx", data, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31)))
    assert "memory" in finish(process, 1) and not Path("weights/earlier-1").exists()


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/slurm/job_7/step_0",
            {"slurm/job_7/cpu.max": "100000 100000", "slurm/memory.max": "4096", "cpu.max": "max 100000"},
        ),
        (
            "5:memory:/user/a\n3:cpu,cpuacct:/docker/elsewhere",
            {
                "memory/user/memory.limit_in_bytes": "4096",
                "cpu/cpu.cfs_quota_us": "50000",
                "cpu/cpu.cfs_period_us": "100000",
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_the_limits_of_any_enclosing_control_group_count(monkeypatch, membership, files):
    monkeypatch.setattr(machine, "MEMBERSHIP", write("membership", membership))
    monkeypatch.setattr(machine, "CGROUPS", Path("groups"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: range(64))
    assert machine.usable_cores() == 64 and machine.usable_memory.__wrapped__() > 2**20
    for name, text in files.items():
        write(f"groups/{name}", text)
    assert (machine.usable_cores(), machine.usable_memory.__wrapped__()) == (1, 4096)


@pytest.mark.parametrize("exposed", ["kernels", "kernels/code.o", "owner"])
def test_the_cache_trusts_only_private_files(monkeypatch, exposed):
    monkeypatch.setenv("NETAPIX_CACHE", "cache")
    cache.write("kernels/code.o", b"code")
    assert cache.read("kernels/code.o") == b"code" and Path("cache").stat().st_mode & 0o077 == 0
    if exposed == "owner":
        monkeypatch.setattr(os, "geteuid", lambda: 54321)
    else:
        Path("cache", exposed).chmod(0o777)
    assert cache.read("kernels/code.o") is None


def test_a_user_without_a_home_gets_no_folder_called_tilde(monkeypatch):
    import pwd

    for name in ("HOME", "NETAPIX_CACHE", "NUMBA_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    cache.write("kernels/code.o", b"code")
    assert list(Path().iterdir()) == []


def test_open_mpis_binding_is_pointed_out(monkeypatch):
    messages = []
    monkeypatch.setattr(notices, "listener", lambda text, warning: messages.append(text))
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "1")
    for own in (range(16), range(1)):
        monkeypatch.setattr(os, "sched_getaffinity", lambda process, own=own: range(16) if process else own)
        monkeypatch.setattr(ranks, "usable_cores", lambda own=own: len(own))
        ranks.init_ranks()
    assert len(messages) == 1 and "--bind-to none" in messages[0]


def test_denormals_are_flushed_in_the_kernels_and_nowhere_else():
    tiny = np.full(2**17, 1e-40, np.float32)
    assert not (nx.Tensor(tiny) * 1e30).numpy().any() and (tiny * np.float32(1e30)).all()
