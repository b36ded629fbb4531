"""Against files that the original wrote."""

import json
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from tests.formats.test_weights import as_the_original_reads
from tests.support.networks import ROOT, errors_in, write

CASES = ["conv-softmax", "conv-then-dense", "dense-entropy", "image-to-image"]


def case_arguments(case):
    settings = "--set=shuffle=0", "--set=validation=0", "--set=iterations=5"
    return "train", case / "net.npx", case / "data.npt", case / "start.npw", *settings, "--out", "run"


def assert_matches(case):
    assert len(Path("run/train.log").read_text().splitlines()) == 5
    np.testing.assert_allclose(errors_in("run/train.log"), errors_in(case / "train.log"), atol=2e-6)
    for ours, theirs in (("0", "start"), ("4", "after"), ("last", "after")):
        layers = zip(
            as_the_original_reads(f"run/{ours}.npw"), as_the_original_reads(case / f"{theirs}.npw"), strict=True
        )
        for (header, values), (their_header, their_values) in layers:
            assert header == their_header
            np.testing.assert_allclose(values, their_values, atol=1e-6)


@pytest.mark.parametrize("device", ["cpu", "reference"])
@pytest.mark.parametrize("name", CASES)
def test_case(classic, netapix, name, device):
    case = classic / "cases" / name
    assert netapix(*case_arguments(case), "--device", device).stdout == Path("run/train.log").read_text()
    assert_matches(case)
    netapix("run", case / "input.npi", case / "after.npw", "--device", device)
    np.testing.assert_allclose(
        np.fromfile("output/input.npo", "<f4"), np.fromfile(case / "expected.npo", "<f4"), atol=1e-6
    )


@pytest.fixture
def digits(classic, netapix):
    files = classic / "mnist/images-idx3-ubyte.gz", classic / "mnist/labels-idx1-ubyte.gz"
    for name, stretch in (("all", ":"), ("train", ":8000"), ("test", "8000:")):
        netapix("convert", "idx-to-npt", *files, "--range", stretch, "-o", f"{name}.npt")


@pytest.mark.usefixtures("digits")
def test_the_authors_network(classic, netapix):
    outputs = nx.load(classic / "mnist/mlp.npw").predict(np.fromfile("all.npt", "<f4").reshape(10_000, -1)[:, :784])
    np.testing.assert_allclose(outputs.ravel(), np.fromfile(classic / "mnist/outputs.npo", "<f4"), atol=1e-4)
    assert json.loads(netapix("evaluate", "all.npt", classic / "mnist/mlp.npw", "--json").stdout)["accuracy"] == 0.9666


@pytest.mark.usefixtures("digits")
def test_wide_filters_learn_real_digits(netapix):
    netapix("train", ROOT / "configs/classic-wide-filters.npx", "train.npt", "--out", "run")
    assert json.loads(netapix("evaluate", "test.npt", "run/last.npw", "--json").stdout)["accuracy"] >= 0.95


@pytest.mark.usefixtures("digits")
def test_the_manuals_example_trains_and_says_why_it_fails(classic, netapix):
    result = netapix(
        "train", write("net.npx", (classic / "readme-example.npx").read_text()), "test.npt", "--set", "epochs=2"
    )
    assert all(words in result.stderr for words in ("have died", "lower eta", "activation=softmax"))


def test_the_authors_images_and_log(classic, netapix):
    netapix("convert", "jpg-to-npi", classic / "mnist/jpg", "-o", "inputs")
    assert "".join(netapix("run", "inputs", classic / "mnist/mlp.npw").stdout.split()[1::3]) == "504192131435"
    assert "12 samples" in netapix("convert", "jpg-to-npt", classic / "mnist/jpg", classic / "mnist/txt").stdout
    assert "0.jpg: 5 (" in netapix("run", classic / "mnist/jpg/0.jpg", classic / "mnist/mlp.npw").stdout
    assert len(netapix("plot-loss", classic / "mnist/train.log").stdout.splitlines()) == 12
