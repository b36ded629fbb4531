"""A kind of target that is defined in one file, `tests/support/angle.py`, and is known nowhere else."""

import importlib
import json
import sys
from dataclasses import dataclass, field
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
from tests.support.networks import ROOT, write
from tests.support.processes import ask, serving

MODULE = "tests.support.angle"


def winds(path, count, seed):
    """Most of them blow from about north, where degrees jump from 360 to 0."""
    generator = np.random.default_rng(seed)
    degrees = generator.normal(0, 60, count) % 360
    east = np.sin(np.radians(degrees))
    north = np.cos(np.radians(degrees))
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
    assert tasks.iterations_in(netapix("train", "net.npx", "train.csv", *resumed).stdout) == [5, 6, 7]


def test_without_its_module_a_model_says_what_it_needs(refusal, trained):
    del Target.kinds["angle"]
    assert "unknown kind 'angle'; import the module" in refusal("run", trained, "weights/best.npw")


def test_a_subclass_of_numbers_keeps_its_kind_and_its_fields(netapix, monkeypatch):
    monkeypatch.setattr(Target, "kinds", dict(Target.kinds))

    @dataclass(frozen=True, kw_only=True)
    class Shifted(Numbers):
        kind = "shifted"

        offset: None | float = None  # noqa: RUF036
        named_maximum: tuple[str, float] = ("", 0)
        quartiles: list[float] = field(default_factory=list)

        def fit(self, values, rows, inputs):
            quartiles = np.quantile(values[rows], [0.25, 0.75])
            return self.replace(offset=np.float32(1000), named_maximum=("bearing", values.max()), quartiles=quartiles)

        def decode(self, outputs):
            return outputs + self.offset

    netapix("init", winds("train.csv", 40, 0), "--task", "shifted", "--set", "folds=2", "--set", "epochs=1")
    netapix("train", "net.npx", "train.csv")
    model = nx.load("weights/best.npw")
    target = model.task.target
    assert type(target) is Shifted and target.named_maximum[0] == "bearing"
    assert target.quartiles[0] < target.quartiles[1] <= target.named_maximum[1]
    assert model.predict("train.csv").min() > 900

    netapix("train", "net.npx", winds("more.csv", 40, 1), "weights/best.npw", "--out", "onward")
    assert nx.load("onward/last.npw").task.target == target


def test_what_would_not_load_is_not_stored(monkeypatch):
    monkeypatch.setattr(Target, "kinds", dict(Target.kinds))

    class Unnamed(Numbers):
        pass

    @dataclass(frozen=True, kw_only=True)
    class WithSet(Numbers):
        kind = "with set"
        seen: frozenset[int] = frozenset()

    for target, message in [(Unnamed(), "needs a `kind` of its own"), (WithSet(), "WithSet.seen cannot be stored")]:
        with pytest.raises(nx.ConfigError, match=message):
            Task.from_features(ArrayInput(), target=target).to_dict()


def test_a_value_that_would_not_load_stops_training_before_it_starts(netapix, refusal, monkeypatch):
    monkeypatch.setattr(Target, "kinds", dict(Target.kinds))

    @dataclass(frozen=True, kw_only=True)
    class Capped(Numbers):
        kind = "capped"
        cap: float = np.inf

    write("net.npx", "[config]\ntarget=bearing\ntask=capped\n[connected]\n")
    assert "its 'cap' is malformed" in refusal("train", "net.npx", winds("train.csv", 40, 0))
    assert not Path("weights").exists()


def test_data_that_cannot_hold_the_kind_is_refused(angle):
    with pytest.raises(nx.ConfigError, match="task=angle is learnt from a table"):
        nx.train(nn.Connected(1), (np.eye(8), np.arange(8.0)), task="angle")


def test_an_input_with_its_own_encoding_is_encoded_by_every_route_or_refused():
    class Logarithms(ArrayInput):
        def encode(self, values):
            return np.log(values)

    network = (nn.Input(1) >> nn.Connected(1)).create()
    model = nx.Model(network, Task.from_features(Logarithms(spec=Spec.of(1)), target=Numbers(spec=Spec.of(1))))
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
