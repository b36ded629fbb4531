"""A kind of target that is defined in one file, `tests/support/angle.py`, and is known nowhere else."""

import importlib
import json
import sys
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix import nn
from netapix.backends import get_backend
from netapix.features.array import ArrayInput
from netapix.features.numbers import Numbers
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.spec import Spec
from tests.support import tasks
from tests.support.networks import ROOT
from tests.support.processes import ask, serving

MODULE = "tests.support.angle"


def winds(path, count, seed):
    """Most of them blow from about north, where degrees jump from 360 to 0."""
    generator = np.random.default_rng(seed)
    degrees = generator.normal(0, 60, count) % 360
    east, north = np.sin(np.radians(degrees)), np.cos(np.radians(degrees))
    return tasks.table(path, {"east": east.round(3), "north": north.round(3), "bearing": degrees.round(1)})


@pytest.fixture
def angle():
    yield importlib.import_module(MODULE)
    Target.kinds.pop("angle", None)
    del sys.modules[MODULE]


@pytest.fixture
def trained(netapix, angle):
    netapix("init", winds("train.csv", 400, 0), "--task", "angle", "--set", "folds=2", "--set", "epochs=60")
    netapix("train", "net.npx", "train.csv", "--set", "iterations=5", "--set", "schedule=constant", "--out", "cut")
    netapix("train", "net.npx", "train.csv")
    return winds("test.csv", 100, 1)


def test_it_trains_saves_loads_evaluates_reports_and_serves(netapix, trained):
    metrics = json.loads(netapix("evaluate", trained, "weights/best.npw", "--json").stdout)
    assert metrics["angular_error"] < 5 < 30 < metrics["baseline"]["angular_error"]
    assert "mean angular error" in netapix("evaluate", trained, "weights/best.npw", "--report", "report.html").stdout
    report = Path("report.html").read_text("utf-8")
    assert "the mean direction" in report and "The columns that matter" in report

    row = {"east": -0.174, "north": 0.985}
    ((degrees,),) = nx.load("weights/best.npw").predict([row])
    assert degrees == pytest.approx(350, abs=5)
    printed = netapix("run", tasks.table("row.csv", {name: [row[name]] for name in row}), "weights/best.npw", "--csv=-")
    assert float(printed.stdout.split(",")[-1]) == pytest.approx(degrees, abs=1e-2)
    with serving("weights/best.npw", imports=MODULE) as address:
        _, (answer,) = ask(address, body={"rows": [row]})
    assert answer["values"] == {"bearing": pytest.approx(degrees, abs=1e-2)}

    resumed = ["--set", "iterations=8", "--set", "schedule=constant", "--out", "cut", "--resume"]
    assert "Iteration:7" in netapix("train", "net.npx", "train.csv", *resumed).stdout


def test_without_its_module_a_model_says_what_it_needs(refusal, trained):
    del Target.kinds["angle"]
    assert "unknown kind 'angle'; import the module" in refusal("run", trained, "weights/best.npw")


def test_an_input_with_its_own_encoding_is_encoded_by_every_route_or_refused():
    class Logarithms(ArrayInput):
        def encode(self, values):
            return np.log(values)

    network = (nn.Input(1) >> nn.Connected(1)).create()
    model = nx.Model(network, Task.of(Logarithms(spec=Spec.of(1)), target=Numbers(spec=Spec.of(1))))
    for dtype in (np.float32, np.float64):
        np.testing.assert_allclose(model.predict(np.array([10], dtype)), network.predict(np.log([10])), rtol=1e-6)
    pytest.importorskip("onnx")
    from netapix.onnx.export import export

    network.move(get_backend("reference"))
    with pytest.raises(nx.RecordingError, match="encoded by Python code"):
        export(model, Path("model.onnx"))


def test_the_contributing_page_shows_this_file():
    source = (ROOT / "tests/support/angle.py").read_text("utf-8")
    assert f"```python\n{source}```" in (ROOT / "CONTRIBUTING.md").read_text("utf-8")
