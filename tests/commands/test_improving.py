"""`--set` for layers, `compare` and `tune`."""

import contextlib
import itertools
import json
import shutil
import sqlite3
import sys
import time
from pathlib import Path

import optuna
import pytest

import netapix as nx
from netapix.data.tables import TableSource
from netapix.formats import atomic
from netapix.training.loop import Run
from netapix.tuning import study
from tests.support import processes, tasks
from tests.support.networks import config, write
from tests.support.published import small_resnet

POOR = (
    "[config] target=kind ignore=plot_id learning=adam eta=0.00001 epochs=10 validation=25% "
    "[connected] name=hidden output=8 activation=relu [dropout] rate=0.1 [connected] activation=softmax"
)
QUICK = "[config] target=kind ignore=plot_id learning=adam eta=0.003 epochs=2 [connected] activation=softmax"
GRID = "--try", "eta=0.00001,0.1", "--device", "reference"


def best_files(out):
    return [Path(out, name).read_bytes() for name in ("best.npx", "best.npw", "params/inputs.crc")]


def test_compare_shows_only_what_differs(netapix, refusal):
    netapix("train", config(POOR), tasks.plots(), "--out", "a")
    netapix("train", "net.npx", "plots.csv", "--out", "b", "--set", "hidden.output=5", "--set", "eta=0.05")
    assert nx.load("b/best.npw").network.parameters()[0].shape == (2, 5)
    first, second = map(json.loads, netapix("compare", "a", "b", "--json").stdout.splitlines())
    assert second["settings"] == {"eta": "0.05", "hidden.output": "5"} and second["error"] < first["error"]
    assert "hidden.output" in netapix("compare", "a", "b").stdout
    assert "'hidden'" in refusal("train", "net.npx", "plots.csv", "--set", "hiden.output=5")
    assert "not the folder of a run" in refusal("compare", "a", ".")


def test_compare_takes_a_log_of_epochs_alone_and_any_layer_names(netapix):
    for run, rate, output in (("a", 0.1, 3), ("b", 0.2, 4)):
        layers = f"[connected] name=connected2 output=2 [connected] output={output} [connected] name=eta"
        write(f"{run}/params/config.npx", config(f"[config] eta={rate} {layers}").read_text())
        write(
            f"{run}/train.log",
            "".join(f"Epoch:{n} Iteration:9 Cross Validation Error:{loss}\n" for n, loss in [(1, "nan"), (2, rate)]),
        )
    _, second = map(json.loads, netapix("compare", "a", "b", "--json").stdout.splitlines())
    assert second["settings"] == {"eta": "0.2", "section 3.output": "4"}
    assert (second["error"], second["best_epoch"]) == (0.2, 2)


def test_tune_mends_a_poor_rate_and_loads_the_data_once(netapix, monkeypatch):
    loads = []
    load = TableSource.load
    monkeypatch.setattr(TableSource, "load", lambda *arguments: loads.append(1) or load(*arguments))
    printed = netapix("tune", config(POOR), tasks.plots(), "--trials", "12").stdout
    assert len(loads) == 1 and printed.count("Trial") == 13 and "stopped early" in printed
    netapix("train", "tuned/best.npx", "plots.csv", "--out", "again")
    new = tasks.plots("new.csv", seed=1)
    tuned, again = (
        json.loads(netapix("evaluate", new, f"{run}/best.npw", "--json").stdout) for run in ("tuned", "again")
    )
    assert tuned["accuracy"] > 0.85 and again["loss"] == pytest.approx(tuned["loss"], rel=1e-4)


def test_tune_tries_the_keys_given_and_no_others(netapix, refusal):
    tries = "--try", "eta=0.01,0.05", "--try", "hidden.output=4..6"
    printed = netapix("tune", config(POOR), tasks.plots(), *tries, "--trials", "4").stdout
    assert "hidden.output=" in printed and "batch=" not in printed
    assert "--out" in refusal("tune", "net.npx", "plots.csv", "--try", "batch=8,16")
    assert "same samples" in refusal("tune", "net.npx", "plots.csv", "--try", "seed=1,2", "--out", "other")
    assert "lower first" in refusal("tune", "net.npx", "plots.csv", "--try", "eta=3..1", "--out", "other")


def test_tune_goes_on_after_a_kill(netapix):
    process = processes.start("tune", config(POOR), tasks.plots(), "--trials", "10000")
    while not Path("tuned/best.npx").exists():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.01)
    time.sleep(0.5)
    process.kill()
    processes.finish(process, processes.KILLED)
    assert "Going on after" in netapix("tune", "net.npx", "plots.csv", "--minutes", "0.02").stderr
    assert nx.load("tuned/best.npw").classes


@pytest.mark.parametrize(
    ("owner", "name", "call"),
    [
        (optuna.Study, "set_user_attr", 2),
        (optuna.Study, "ask", 1),
        (Run, "train", 1),
        (Run, "train", 3),
        (optuna.Study, "tell", 3),
        (atomic, "atomic_write", 7),
    ],
    ids=["creating", "queued", "the config", "a grid point", "before the result is known", "between the best files"],
)
def test_a_stopped_search_ends_as_an_unbroken_one(netapix, monkeypatch, owner, name, call):
    command = "tune", config(QUICK), tasks.plots(), *GRID
    unbroken = netapix(*command, "--out", "unbroken").stdout
    function = getattr(owner, name)
    calls = itertools.count(1)

    def interrupted(*arguments, **options):
        if next(calls) == call:
            raise KeyboardInterrupt
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, interrupted)
    before = netapix(*command, code=130).stdout
    assert unbroken.endswith(netapix(*command).stdout) and unbroken.startswith(before)
    assert "The best: Trial   3" in unbroken and best_files("tuned") == best_files("unbroken")
    assert {path.name for path in Path("tuned").iterdir()} == {path.name for path in Path("unbroken").iterdir()}


def test_a_grid_point_that_ran_out_of_time_is_tried_again(netapix, monkeypatch):
    command = "tune", config(QUICK), tasks.plots(), *GRID
    train = Run.train
    trials = itertools.count(1)

    def slow(run, **options):
        if next(trials) == 3:
            patch.setattr(time, "monotonic", itertools.count(time.monotonic() + 10**6).__next__)
        return train(run, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Run, "train", slow)
        assert "eta=0.1  (out of time)" in netapix(*command, "--minutes", 60).stdout
    assert "eta=0.1  (best so far)" in netapix(*command).stdout


def test_tune_takes_any_folder_name(netapix):
    out = "50% of #1 {é}%20" + ("" if sys.platform == "win32" else "?a=b")
    command = "tune", config(QUICK), tasks.plots(), *GRID, "--out", out
    netapix(*command, "--trials", 1)
    assert "Going on after the 1 trial" in netapix(*command, "--trials", 2).stderr
    assert {path.name for path in Path().iterdir()} == {out, "net.npx", "plots.csv"}
    Path(out, "best.npw").unlink()
    assert "best.npw had been removed" in netapix(*command, "--trials", 2).stderr


def test_a_database_that_cannot_be_used_is_refused_and_left_alone(netapix, refusal, monkeypatch):
    command = "tune", config(QUICK), tasks.plots(), *GRID
    netapix(*command, "--trials", 1)
    database = Path("tuned/trials.db")
    whole = database.read_bytes()
    for damaged in (b"", b"words" * 999, whole[: len(whole) // 2], whole.replace(b"COMPLETE", b"COMPLETA")):
        database.write_bytes(damaged)
        assert "trials.db: this record of the trials is damaged" in refusal(*command)
        assert database.read_bytes() == damaged
    database.write_bytes(whole)
    monkeypatch.setattr(study, "LOCK_SECONDS", 0)
    with contextlib.closing(sqlite3.connect(database)) as other:
        for lock in ("EXCLUSIVE", "IMMEDIATE"):  # against readers too, and against writers alone
            other.execute(f"BEGIN {lock}")
            assert "trials.db: database is locked; close the program" in refusal(*command)
            other.rollback()
    assert "The best: Trial   3" in netapix(*command).stdout


def test_a_full_disk_stops_a_search_with_a_message(netapix, refusal, monkeypatch):
    connect = sqlite3.connect

    def small(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.execute("PRAGMA max_page_count=8")
        return connection

    command = "tune", config(QUICK), tasks.plots(), *GRID, "--trials", 1
    with monkeypatch.context() as patch:
        patch.setattr(sqlite3, "connect", small)
        assert "trials.db: database or disk is full; make room" in refusal(*command)
    netapix(*command)


def test_the_best_config_finds_its_pretrained_model_from_anywhere(netapix):
    data = tasks.masks(count=5)
    layers = "[pretrained] model=tiny end=stage1 [upsample] size=4 [convolutional] channels=3 size=1"
    Path("project").mkdir()
    small_resnet("project/tiny")
    config(f"[config] epochs=1 {layers} activation=channel_softmax [loss] activation=entropy").rename("project/net.npx")
    netapix("tune", "project/net.npx", data, "--trials", 1, "--device", "reference")
    shutil.move("project", "moved")
    assert "model=../tiny" in Path("moved/tuned/best.npx").read_text()
    netapix("train", "moved/tuned/best.npx", data, "--device", "reference")
