"""The docs, the examples and the configs, held to the code."""

import json
import re
import runpy
import shlex
from importlib.util import find_spec
from pathlib import Path

import click
import numpy as np
import pytest

import netapix as nx
from benchmarks.contenders import load, random_data
from docs import generate
from netapix.cli import main
from netapix.datasets.published import DATASETS
from netapix.nn.layer import SECTIONS
from tests.import_direction import borrowed_names, circle, shared_class_names, violations
from tests.support.networks import CONFIGS, ROOT, errors_in, write

PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.MULTILINE | re.DOTALL)


def example(name):
    return runpy.run_path(str(ROOT / f"examples/{name}.py"))["main"]


def test_the_reference_pages_are_those_of_the_code():
    for path, text in generate.pages().items():
        assert path.read_text("utf-8") == text, f"run `make docs` to update {path.name}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_commands_and_configs_are_sound(page):
    for target in re.findall(r"\]\(([^):#]+)[)#]", page.read_text("utf-8")):
        assert (page.parent / target).exists()
    for line in re.findall(r"\bnetapix ([a-z].*)", "".join(blocks(page, "sh"))):
        command = main
        words = shlex.split(line, comments=True)
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        command.make_context("example", words)
        assert all((ROOT / word).exists() for word in words if word.startswith("configs/"))
    for config in blocks(page, "ini"):
        assert load(write("net.npx", config))[0].network.parameters()


@pytest.mark.parametrize("page", ["docs/architecture.md", "CONTRIBUTING.md"])
def test_a_page_for_contributors_names_files_that_exist(page):
    paths = [path.as_posix() for folder in ("netapix", "tests") for path in (ROOT / folder).rglob("*.*")]
    names = re.findall(r"`([\w/]+\.(?:py|cu))`", (ROOT / page).read_text("utf-8"))
    assert names
    assert [name for name in names if not any(path.endswith(f"/{name}") for path in paths)] == []


def test_the_python_pages_run():
    names = {}
    for code in (*blocks(ROOT / "docs/python-reference.md", "python"), *blocks(ROOT / "docs/python.md", "python")):
        exec(code, names)
    assert names["accuracy"] > 0.9 and nx.load("net.npw").network.parameters()


@pytest.mark.parametrize("device", ["cpu", "reference", "gpu"])
def test_the_layer_of_the_contributing_page_works(request, netapix, device):
    if device == "gpu":
        request.getfixturevalue("gpu")
    exec(blocks(ROOT / "CONTRIBUTING.md", "python")[0], {"__name__": __name__})
    request.addfinalizer(lambda: SECTIONS.pop("snake"))
    x = np.linspace(-1, 1, 50, dtype=np.float32)[:, None]
    config = write("net.npx", "[connected]\noutput=8\n[snake]\nfrequency=2\n[connected]\noutput=1")
    nx.train(config, (x, 3 * x * x), learning="adam", eta=0.05, epochs=200, device=device, out="run")
    answers = nx.load("run/best.npw", device).predict(x)
    assert abs(answers - 3 * x * x).max() < 0.15
    if device == "cpu" and find_spec("onnxruntime"):
        from onnxruntime import InferenceSession

        netapix("export", "run/best.npw", "model.onnx")
        np.testing.assert_allclose(InferenceSession("model.onnx").run(None, {"input": x})[0], answers, atol=1e-5)


def test_examples_learn():
    assert example("convnet_adam")(epochs=3) > 0.8
    assert example("sine")(epochs=100) < 0.06
    assert example("shared_stack")(epochs=80) > 0.9
    assert example("sparse_autoencoder")(iterations=60) < 0.08 and Path("filters.png").exists()
    before, after = example("recursive_autoencoder")(steps=150)
    assert after < before / 3


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_each_config_trains(config):
    x, y = random_data(load(config)[0], 8)
    nx.train(config, (x, y), epochs=15, iterations=None, validation=0, flip=0, shift=0, out="run")
    errors = errors_in("run/train.log")
    assert errors[-1] < errors[0]


def test_the_readmes_commands_reach_85_percent_on_fashion_mnist(netapix):
    if not DATASETS["fashion-mnist"].installed.is_dir():  # asked here, since on Windows it depends on the working drive
        pytest.skip("Debian's dataset-fashion-mnist is missing")
    netapix("dataset", "fashion-mnist")
    netapix("train", ROOT / "configs/classic-mlp.npx", "fashion-mnist/train.npt", "--out", "run", "--quiet")
    metrics = json.loads(netapix("evaluate", "fashion-mnist/test.npt", "run/best.npw", "--json").stdout)
    assert metrics["samples"] == 10_000 and metrics["accuracy"] >= 0.85


@pytest.mark.parametrize(
    ("module", "source", "allowed"),
    [
        ("nn/graph", "from netapix.autograd import tensor", True),
        ("autograd/tensor", "def f():\n    from netapix import nn", False),
        ("formats/npw", "import netapix.backends.types", False),
        ("tools/export", "import click", False),
        ("cli/train", "import torch", False),
    ],
)
def test_the_import_check_can_fail(module, source, allowed):
    assert (not list(violations(module, source))) == allowed


def test_the_checks_for_circles_and_underscores_can_fail():
    modules = {
        "nn/a": "from netapix.nn import b\nx._own = 1",
        "nn/b": "from netapix.nn.a import x",
        "model/c": "x._own",
    }
    assert len(circle(modules)) == 1
    assert [message[:18] for message in borrowed_names(modules)] == ["netapix/model/c.py"]


def test_a_circle_counts_even_if_only_the_type_checker_sees_it():
    modules = {"nn/a": "if TYPE_CHECKING:\n    from netapix.nn.b import B", "nn/b": "from netapix.nn.a import A"}
    assert len(circle(modules)) == 1


def test_the_check_for_shared_class_names_can_fail():
    modules = {"nn/a": "class Table: ...", "data/b": "class Table: ...\nclass Row: ..."}
    assert list(shared_class_names(modules)) == ["Table names a class in each of nn/a, data/b"]
