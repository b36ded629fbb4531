import json
from pathlib import Path

import click
import numpy as np
import pytest

import netapix as nx
from netapix import nn
from netapix.cli import main
from tests.support.networks import pack, write
from tests.support.processes import python


def every_command(group=main, path=()):
    yield path
    for name, command in getattr(group, "commands", {}).items():
        yield from every_command(command, (*path, name))


@pytest.fixture
def identity():
    network = (nn.Input(3) >> nn.Connected(3, "softmax")).create()
    network.set_flat_weights([*np.eye(3).ravel(), 0, 0, 0])
    nx.save(network, "net.npw")
    return "net.npw"


@pytest.mark.parametrize("path", list(every_command()), ids=" ".join)
def test_help_has_examples_that_parse(netapix, path):
    examples = netapix(*path, "--help").stdout.partition("Example:")[2].strip().splitlines()
    assert examples
    for example in examples:
        command = main
        words = example.split()[1:]
        while isinstance(command, click.Group):
            command = command.commands[words.pop(0)]
        command.make_context("example", words)


def test_exit_codes(netapix, refusal):
    assert nx.__version__ in netapix("--version").stdout
    netapix("train", code=2)
    netapix("train", "net.npx", "data.npt", "--set", "epochs", code=2)
    with pytest.raises(FileNotFoundError) as missing:  # each system has its own words for this
        Path("missing.npw").stat()
    assert refusal("run", "x.npi", "missing.npw") == f"Error: missing.npw: {missing.value.strerror}\n"
    assert "did you mean 'epochs'" in refusal("train", write("net.npx", "[connected]"), "data.npt", "--set", "epoch=3")


def test_run_on_a_folder_is_all_or_nothing(netapix, refusal, identity):
    Path("inputs").mkdir()
    for name, values in {"a.1": [0, 9, 0], "a.2": [9, 0, 0], "b": [1, 2]}.items():
        np.float32(values).tofile(f"inputs/{name}.npi")
    assert "b.npi: expected 3 values (the network's input), but found 2" in refusal("run", "inputs", identity)
    np.float32([1, np.nan, 2]).tofile("inputs/b.npi")
    assert "NaN" in refusal("run", "inputs", identity)
    assert not Path("output").exists()
    Path("inputs/b.npi").unlink()
    assert netapix("run", "inputs", identity, "answers").stdout.split()[1::3] == ["1", "0"]
    assert sorted(path.name for path in Path("answers").iterdir()) == ["a.1.npo", "a.2.npo"]


def test_one_answer_needs_no_heavy_import(identity):
    np.float32([1, 2, 3]).tofile("x.npi")
    code = """import sys; from netapix.cli import main
main(['run', 'x.npi', 'net.npw'], standalone_mode=False); print(*sys.modules)"""
    assert not {"numba", "llvmlite", "PIL", "matplotlib", "rich", "charset_normalizer"} & set(
        python(code).stdout.split()
    )


def test_evaluate(netapix, identity):
    predicted = np.eye(3)[[0, 0, 1, 1, 1]]
    truth = np.eye(3)[[0, 1, 1, 1, 2]]
    metrics = json.loads(netapix("evaluate", pack("data.npt", predicted, truth), identity, "--json").stdout)
    assert metrics["loss"] == pytest.approx(np.log(np.e + 2) - 0.6)
    assert (metrics["samples"], metrics["accuracy"], metrics["confusion"]) == (
        5,
        0.6,
        [[1, 0, 0], [1, 2, 0], [0, 1, 0]],
    )
    assert (metrics["precision"], metrics["recall"]) == ([0.5, 2 / 3, 0], [1, 2 / 3, 0])
    assert "60.00%" in netapix("evaluate", "data.npt", identity).stdout


def test_accuracy_gives_the_hit_rate_and_the_classic_score(netapix):
    Path("outputs").mkdir()
    for name, (output, target) in enumerate([([1, 0], "1 0"), ([0.75, 0.25], "1 0"), ([1, 0], "0 1")]):
        np.float32(output).tofile(f"outputs/{name}.npo"), write(f"targets/{name}.txt", target)
    metrics = json.loads(netapix("accuracy", "outputs", "targets", "--json").stdout)
    assert (metrics["accuracy"], metrics["classic_score"]) == pytest.approx((2 / 3, 100 * (1 - 1.0625 / 3)))


def test_inspect_weights(netapix, identity):
    description = json.loads(netapix("inspect", identity, "--json", "--values").stdout)
    assert (
        description["parameters"],
        description["classic"],
        description["layers"][0]["weights"]["weight"]["values"],
    ) == (
        12,
        True,
        np.eye(3).ravel().tolist(),
    )
    assert "0.0000000 1.0000000 0.0000000\n" in netapix("inspect", identity, "--values").stdout


@pytest.mark.parametrize(
    "template",
    [
        nn.Input(5) >> nn.Connected(2),
        nn.Input(36) >> nn.Connected(300),
        nn.Input(6, 6, 3) >> nn.Convolutional(5),
        nn.Input(6, 6, 2) >> nn.Convolutional(1, 1),
    ],
    ids=repr,
)
def test_filters_are_drawn(netapix, template):
    nx.save(template.create(), "net.npw")
    netapix("inspect", "net.npw", "--plot", "filters.png")
    assert Path("filters.png").read_bytes().startswith(b"\x89PNG")


def test_demo(netapix, refusal, monkeypatch):
    monkeypatch.setattr("netapix.cli.demo.DEMO_DIGITS", 800)
    shown = netapix("demo").stdout
    assert "synthetic" in shown and "7 (" in shown and Path("demo/loss.png").exists()
    assert all(f"$ {line}" in shown for line in Path("demo/commands.txt").read_text().splitlines())
    assert "would overwrite net.npx" in refusal("demo", write("mine/net.npx", "").parent)


def test_the_demo_overwrites_nothing_of_the_users(refusal):
    write("mine/commands.txt", "my notes")
    assert "would overwrite commands.txt" in refusal("demo", "mine")
