"""`--set` for layers, `compare` and `tune`."""

import json
import time
from pathlib import Path

import pytest

import netapix as nx
from netapix.data.tables import TableSource
from tests.support import processes, tasks
from tests.support.networks import config

POOR = (
    "[config] target=kind ignore=plot_id learning=adam eta=0.00001 epochs=10 validation=25% "
    "[connected] name=hidden output=8 activation=relu [dropout] rate=0.1 [connected] activation=softmax"
)


def test_compare_shows_only_what_differs(netapix, refusal):
    netapix("train", config(POOR), tasks.plots(), "--out", "a")
    netapix("train", "net.npx", "plots.csv", "--out", "b", "--set", "hidden.output=5", "--set", "eta=0.05")
    assert nx.load("b/best.npw").network.parameters()[0].shape == (2, 5)
    first, second = map(json.loads, netapix("compare", "a", "b", "--json").stdout.splitlines())
    assert second["settings"] == {"eta": "0.05", "hidden.output": "5"} and second["error"] < first["error"]
    assert "hidden.output" in netapix("compare", "a", "b").stdout
    assert "'hidden'" in refusal("train", "net.npx", "plots.csv", "--set", "hiden.output=5")
    assert "not the folder of a run" in refusal("compare", "a", ".")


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
    processes.finish(process, -9)
    assert "Going on after" in netapix("tune", "net.npx", "plots.csv", "--minutes", "0.02").stderr
    assert nx.load("tuned/best.npw").classes
