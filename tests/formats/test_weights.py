import shutil
import struct
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix import nn
from netapix.formats import sealed
from tests.support.networks import ROOT

FIXTURES = ROOT / "tests/fixtures/v1"


def as_the_original_reads(path):
    """Each layer's header and values, by the original's rules; or None where it would refuse the file."""
    content, layers, at = Path(path).read_bytes(), [], 4
    for _ in range(struct.unpack_from("<i", content)[0]):
        header = struct.unpack_from("<15i", content, at)
        if header[0] not in (0, 1) or header[8] not in range(5):
            return None
        count = (header[6] + 1) * header[7] if header[0] else (header[3] * header[9] * header[10] + 1) * header[13]
        layers.append((header, np.frombuffer(content, "<f4", count, at + 60)))
        at += 60 + 4 * count
    return layers


def test_a_classic_network_has_the_classic_layout():
    network = (
        nn.Input(4, 5, 2) >> nn.Convolutional(3, 3, "th", padding="same", stride=2) >> nn.Connected(7, "softmax")
    ).create()
    nx.save(network, "net.npw")
    headers, values = zip(*as_the_original_reads("net.npw"), strict=True)
    assert headers == (
        (0, 5, 4, 2, 3, 2, -1, 18, 2, 3, 3, 1, 2, 3, 2),
        (1, -1, -1, -1, -1, -1, 18, 7, 0, -1, -1, -1, -1, -1, 2),
    )
    np.testing.assert_array_equal(np.concatenate(values), network.flat_weights())


@pytest.mark.parametrize(
    "layers",
    [
        nn.Connected(2, "gelu"),
        nn.Connected(2, bias=False),
        nn.Convolutional(1, 2, padding="same"),
        nn.MaxPool() >> nn.Connected(2),
        nn.Normalize(0.5, 2) >> nn.Connected(2),
        nn.Residual(nn.Convolutional(1, 1)),
    ],
    ids=repr,
)
def test_the_original_refuses_whatever_it_would_misread(layers):
    network, x = (nn.Input(4, 4, 1) >> layers).create(), np.arange(16.0)
    nx.save(network, "net.npw")
    assert as_the_original_reads("net.npw") is None
    np.testing.assert_array_equal(nx.load("net.npw").predict(x), network.predict(x))


def test_the_original_refuses_a_model_that_scales_its_inputs():
    assert as_the_original_reads(FIXTURES / "table.npw") is None


@pytest.mark.parametrize("name", ["classic", "table"])
def test_every_cut_and_every_flipped_bit_is_refused(name):
    content, path = (FIXTURES / f"{name}.npw").read_bytes(), Path("damaged.npw")
    bare = content.index(sealed.START) if name == "classic" else None  # cut just there, it is a whole classic file
    flips = (content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :] for at in range(len(content)))
    for damaged in (*(content[:length] for length in range(len(content)) if length != bare), *flips):
        path.write_bytes(damaged)
        with pytest.raises(nx.WeightsError, match=r"damaged\.npw"):
            nx.load(path, "reference")


def test_stray_bytes_and_a_stray_input_length_are_ignored_as_the_original_does():
    content = bytearray((FIXTURES / "classic.npw").read_bytes().partition(sealed.START)[0])
    content[28:32] = struct.pack("<i", 1234)
    Path("old.npw").write_bytes(content + b"left over")
    np.testing.assert_array_equal(
        nx.load("old.npw").network.flat_weights(), nx.load(FIXTURES / "classic.npw").network.flat_weights()
    )


def test_a_later_version_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sealed, "VERSION", 2)
        nx.save(nx.load(FIXTURES / "classic.npw"), "new.npw")
    with pytest.raises(nx.WeightsError, match="upgrade netapix"):
        nx.load("new.npw")


def test_a_failed_write_leaves_the_old_file(monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    shutil.copy(FIXTURES / "classic.npw", "net.npw")
    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(OSError, match=r"net\.npw"):
        nx.save(nx.load(FIXTURES / "table.npw"), "net.npw")
    assert [path.read_bytes() for path in Path().iterdir()] == [(FIXTURES / "classic.npw").read_bytes()]


@pytest.mark.parametrize(
    ("name", "classes"), [("classic", ["ant", "bee"]), ("extended", list("0123")), ("table", None)]
)
def test_version_1_weights_still_answer(name, classes):
    model = nx.load(FIXTURES / f"{name}.npw")
    x = np.cos(np.arange(np.prod(model.network.input_shape)))
    np.testing.assert_allclose(model.predict(x), np.fromfile(FIXTURES / f"{name}.npo", "<f4"), rtol=1e-4)
    assert model.classes == classes


def test_a_version_1_run_still_resumes(netapix):
    shutil.copytree(FIXTURES / "run", "run")
    netapix("train", "run/params/config.npx", FIXTURES / "data.npt", "--out", "run", "--resume", "--set", "epochs=4")
    np.testing.assert_allclose(
        nx.load("run/last.npw").network.flat_weights(), np.fromfile(FIXTURES / "resumed.npo", "<f4"), atol=1e-4
    )
    assert nx.load("run/last.npw").classes == ["red", "green", "blue"]
