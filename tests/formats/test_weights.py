import json
import random
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import netapix as nx
from netapix import nn
from netapix.formats import trailer
from tests.support.networks import ROOT, all_weights

FIXTURES, V2 = ROOT / "tests/fixtures/v1", ROOT / "tests/fixtures/v2"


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
    bare = content.index(trailer.START) if name == "classic" else None  # cut just there, it is a whole classic file
    flips = (content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :] for at in range(len(content)))
    for damaged in (*(content[:length] for length in range(len(content)) if length != bare), *flips):
        path.write_bytes(damaged)
        with pytest.raises(nx.WeightsError, match=r"damaged\.npw"):
            nx.load(path, "reference")


def test_stray_bytes_and_a_stray_input_length_are_ignored_as_the_original_does():
    content = bytearray((FIXTURES / "classic.npw").read_bytes().partition(trailer.START)[0])
    content[28:32] = struct.pack("<i", 1234)
    Path("old.npw").write_bytes(content + b"left over")
    np.testing.assert_array_equal(
        nx.load("old.npw").network.flat_weights(), nx.load(FIXTURES / "classic.npw").network.flat_weights()
    )


def test_a_later_version_asks_for_an_upgrade(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(trailer, "VERSION", trailer.VERSION + 1)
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


@pytest.mark.parametrize("name", ["photos", "prices", "codes"])
def test_version_1_runs_on_images_and_tables_resume_twice(netapix, name):
    shutil.copytree(FIXTURES / name, name)
    for iterations in (10, 15):
        data, length = next(Path(name).glob("data*")), f"iterations={iterations}"
        netapix("train", f"{name}/run/params/config.npx", data, "--out", f"{name}/run", "--resume", "--set", length)
    np.testing.assert_allclose(
        nx.load(f"{name}/run/last.npw").network.flat_weights(), np.fromfile(f"{name}/resumed.npo", "<f4"), atol=1e-4
    )


def test_classic_layers_are_written_as_version_1_wrote_them():
    nx.save(nx.load(FIXTURES / "classic.npw"), "again.npw")
    assert trailer.read(Path("again.npw"))[0] == trailer.read(FIXTURES / "classic.npw")[0]


def test_version_2_weights_still_answer_and_are_safetensors():
    model, (body, _, version) = nx.load(V2 / "extended.npw"), trailer.read(V2 / "extended.npw")
    x = np.cos(np.arange(np.prod(model.network.input_shape)))
    np.testing.assert_allclose(model.predict(x), np.fromfile(V2 / "extended.npo", "<f4"), rtol=1e-4)
    assert version == 2 and safetensors.numpy.load(bytes(body[64:]))["stem.weight"].shape == (6, 4, 4, 3)


@pytest.mark.parametrize("name", ["masks", "labels", "bag", "words", "series"])
def test_each_task_of_version_2_still_answers(netapix, name):
    (given,) = V2.glob(f"tasks/{name}-input.*")
    answer = json.loads(netapix("run", given, V2 / f"tasks/{name}.npw", "--json").stdout)
    wanted = json.loads((V2 / f"tasks/{name}.json").read_text())
    assert answer["output"] == pytest.approx(wanted.pop("output"), rel=1e-4, abs=1e-5)
    assert {key: answer[key] for key in wanted} == wanted


def test_a_version_2_run_still_resumes(netapix):
    shutil.copytree(V2 / "run", "run")
    netapix("train", "run/params/config.npx", FIXTURES / "data.npt", "--out", "run", "--resume", "--set", "epochs=4")
    np.testing.assert_allclose(
        nx.load("run/last.npw").network.flat_weights(), np.fromfile(V2 / "resumed.npo", "<f4"), atol=1e-4
    )


def random_template(chance, modules, depth=0):
    """From four values to four, with modules that are shared, tied, and tied again."""
    kind = chance.randrange(3 if depth > 2 else 8)
    if kind == 0 or (kind < 3 and not modules):
        settings = {"bias": chance.random() < 0.7, "frozen": chance.random() < 0.2}
        modules.append((nn.Input(4) >> nn.Connected(4, chance.choice(["th", "silu"]), **settings)).create())
        return chance.choice([modules[-1], modules[-1].transposed()])
    if kind == 1:
        return chance.choice(modules)
    if kind == 2:
        modules.append(chance.choice(modules).transposed("th").create())
        return modules[-1]
    left, right = (random_template(chance, modules, depth + 1) for _ in range(2))
    middle = chance.choice(
        [nn.BatchNorm(), nn.LayerNorm(), nn.Scale(), nn.Dropout(), nn.Normalize(1e-7, 3), nn.Sparsity()]
    )
    forms = (
        left >> middle >> right,
        left * right,
        nn.Residual(left),
        (left & right) >> nn.Maxout(),
        nn.join(nn.Reconstruct(), left, right),
    )
    return forms[kind - 3]


@pytest.mark.parametrize("seed", range(60))
def test_whatever_saves_loads(seed):
    network = (nn.Input(4) >> random_template(random.Random(seed), [])).create(device="reference")
    network.set_flat_weights(np.random.default_rng(seed).normal(size=network.flat_weights().size))
    for _ in range(2):
        nx.save(network, "net.npw")
        loaded = nx.load("net.npw", "reference")
        np.testing.assert_array_equal(loaded.predict(np.eye(4)), network.predict(np.eye(4)))
        assert list(map(np.shape, all_weights(loaded))) == list(map(np.shape, all_weights(nx.Model(network))))
        network = loaded.network


def test_what_would_not_load_is_not_saved():
    network = (nn.Input(1) >> nn.Connected(1)).create()
    network.set_flat_weights([np.nan, 0])
    with pytest.raises(nx.WeightsError, match=r"layer1\.weight"):
        nx.save(network, "net.npw")
