"""Inputs that are unlike the training data are marked, by a pretrained start's features."""

import json
from pathlib import Path

import numpy as np
import pytest

import netapix as nx
from netapix.formats import npw
from netapix.training import novelty
from netapix.web.requests import Body
from netapix.web.service import Service
from tests.support import tasks
from tests.support.networks import config
from tests.support.photos import save
from tests.support.published import small_resnet

START = "[config] width=16 height=16 channels=3 learning=adam eta=0.01 epochs=2 unfamiliar=0.1"
HEAD = "[connected] activation=softmax"
FROZEN = f"{START} [pretrained] model=tiny frozen=1 {HEAD}"
KNOWN = {"red": (200, 60, 50), "orange": (210, 130, 40)}
BEST = "weights/best.npw"


@pytest.fixture(autouse=True)
def tiny(in_temporary_folder):
    return small_resnet()


def swatches(folder, colours, count, seed=0):
    generator = np.random.default_rng(seed)
    for name, colour in colours.items():
        for index in range(count):
            pixels = colour + generator.integers(-15, 15, 3) + generator.integers(-25, 25, (16, 16, 3))
            save(f"{folder}/{name}/{index}.png", pixels)
    return folder


def shares_marked(model):
    """Of new images of the known classes, and of others."""
    folders = swatches("own", KNOWN, 50, seed=1), swatches("other", {"blue": (40, 50, 210)}, 20)
    answers = (model.answers(sorted(Path(folder).rglob("*.png"))) for folder in folders)
    return [np.mean([answer["unfamiliar"] for answer in group]) for group in answers]


@pytest.mark.parametrize(
    ("network", "settings"),
    [
        (FROZEN, {"folds": 3}), (FROZEN, {"validation": 0}), (FROZEN, {"validation": "separate"}),
        (FROZEN.replace("frozen=1", "frozen=1 unfreeze=1 eta_factor=0.01"), {"folds": 2}),
    ],
)  # fmt: skip
def test_other_things_are_marked_and_few_of_its_own(network, settings):
    if settings.get("validation") == "separate":
        settings = {"validation": Path(swatches("held", KNOWN, 25, seed=2))}
    nx.save(nx.train(config(network), swatches("train", KNOWN, 40), device="reference", **settings), "model.npw")
    own, other = shares_marked(nx.load("model.npw", device="reference"))
    assert 0 < own < 0.25 and other == 1


def test_many_samples_are_kept_as_centres(monkeypatch):
    monkeypatch.setattr(novelty, "MAX_CENTRES", 10)
    model = nx.train(config(FROZEN), swatches("train", KNOWN, 60), folds=2, device="reference")
    own, other = shares_marked(model)
    assert own < 0.25 and other == 1 and len(model.detector.centres) == 10 * model.detector.width * 2


def test_copies_do_not_make_everything_else_unfamiliar():
    for path in list(Path(swatches("train", KNOWN, 30)).rglob("*.png")):
        path.with_stem(f"{path.stem} copy").write_bytes(path.read_bytes())
    for settings in ({"folds": 2}, {"validation": 0}):
        assert shares_marked(nx.train(config(FROZEN), "train", device="reference", **settings))[0] < 0.25


def test_every_route_says_it(netapix):
    netapix("train", config(FROZEN), swatches("train", KNOWN, 20))
    paths = "train/red/0.png", save("blue.png", np.full((16, 16, 3), (40, 50, 210)))
    answers = [json.loads(line) for line in netapix("run", *paths, BEST, "--json").stdout.splitlines()]
    assert [answer["unfamiliar"] for answer in answers] == [False, True]
    model = nx.load(BEST)
    np.testing.assert_allclose(
        [answer["output"] for answer in answers], model.network.predict(model.prepare(list(paths))), atol=1e-5
    )
    result = netapix("run", *paths, BEST)
    assert ["unfamiliar" in line for line in result.stdout.splitlines()] == [False, True] and "1 of 2" in result.stderr
    netapix("run", *paths, Path(config("broken", "broken.png")), BEST, "--csv", "answers.csv", "--skip-bad")
    rows = tasks.rows_in("answers.csv")
    assert list(rows[0])[-3:] == ["error", "probability", "unfamiliar"]
    assert [row["unfamiliar"] for row in rows] == ["false", "true", ""]
    service = Service(model, "model")
    body = Body(Path("blue.png").read_bytes(), "image/png")
    assert json.loads(service.predict(body).content)[0]["unfamiliar"] is True
    assert b"unlike what the model was trained on" in service.predict(body, "html").content
    assert service.predict(body, "csv").content.split()[-1].endswith(b",true")


def test_a_model_that_cannot_tell_says_nothing(netapix):
    data = swatches("train", KNOWN, 2)
    assert "too few samples" in netapix("train", config(FROZEN), data).stderr
    assert (
        "unfamiliar"
        not in netapix("run", "train/red", BEST, "--json", "--csv", "a.csv").stdout + Path("a.csv").read_text()
    )


def test_init_writes_it_for_a_pretrained_classifier(netapix):
    data = swatches("train", KNOWN, 10)
    netapix("init", data, "--start", "tiny")
    netapix("init", data, "--scratch", "-o", "scratch.npx")
    assert "unfamiliar=0.05" in Path("net.npx").read_text() and "unfamiliar" not in Path("scratch.npx").read_text()


@pytest.mark.parametrize("damage", [{"layer": "nowhere"}, {"width": 0}, {"centres": "AAAA"}])
def test_a_damaged_detector_is_refused(damage):
    model = nx.train(config(FROZEN), swatches("train", KNOWN, 10), device="reference")
    metadata = model.metadata()
    metadata["unfamiliar"] |= damage
    npw.write_extended(
        Path("model.npw"), {name: slot.parameter.numpy() for name, slot in model.slots.items()}, metadata
    )
    with pytest.raises(nx.WeightsError, match="damaged"):
        nx.load("model.npw")
