"""Folders as people arrange them: only classes become classes."""

import json
import os
from pathlib import Path

import pytest

import netapix as nx
from netapix.plotting import fonts
from tests.support.networks import write
from tests.support.photos import COLOURS, CONFIG, noise, photos, save

TWO = {name: COLOURS[name] for name in ("blue", "red")}


@pytest.mark.parametrize(
    ("train", "validation", "test"),
    [
        ("Training", None, "Testing"),
        ("seg_train/seg_train", None, "seg_test/seg_test"),
        ("archive/train", "archive/val", "archive/test"),
        ("TrainSet", "valid", None),
        ("training_data", "Validation Images", "test2017"),
    ],
)
def test_parts_are_used_as_what_they_are(netapix, refusal, train, validation, test):
    for part, count in ((train, 8), (validation, 3), (test, 2)):
        if part:
            photos(f"data/{part}", TWO, count)
    save("data/archive/unlabelled/0.png" if "archive" in train else "data/seg_pred/0.png", noise(4, 4))
    netapix("init", "data")
    netapix("train", write("net.npx", CONFIG), "data")
    assert nx.load("weights/best.npw").classes == ["blue", "red"]
    assert ("Epoch" in Path("weights/train.log").read_text()) == bool(validation)
    result = netapix("evaluate", "data", "weights/best.npw", "--json")
    assert json.loads(result.stdout)["samples"] == (4 if test else 6)
    assert f"the {'test' if test else 'validation'} part" in result.stderr
    assert "not classes" in refusal("convert", "jpg-to-npt", "data", "--size", "4x4")


@pytest.mark.parametrize("names", [("bus", "train"), ("mask", "no_mask"), ("test", "train", "tram")])
def test_classes_that_only_sound_like_parts(netapix, names):
    netapix(
        "train", write("net.npx", CONFIG), photos("wrapper/photos", dict.fromkeys(names, (99, 99, 99))).split("/")[0]
    )
    assert nx.load("weights/last.npw").classes == list(names)


def test_masks_are_no_class(refusal):
    for folder in ("a/images", "a/masks", "b/images"):
        save(f"data/{folder}/0.png", noise(4, 4))
    assert "masks, not classes" in refusal("init", "data")


def test_working_inside_the_data_folder(netapix, monkeypatch):
    monkeypatch.chdir(photos())
    write("net.npx", CONFIG)
    for _ in range(2):
        netapix("train", "net.npx", ".")
        netapix("run", "red", "weights/best.npw")
        netapix("plot-loss")
        netapix("evaluate", ".", "weights/best.npw", "--plot", "weights/confusion.png")
    assert nx.load("weights/best.npw").classes == list(COLOURS)


def test_converting_into_a_used_folder_relabels_nothing(netapix, refusal):
    netapix("convert", "jpg-to-npt", photos("a", TWO), "--size", "4x4")
    before = {path: path.read_bytes() for path in Path("output").iterdir()}
    others = {name: COLOURS[name] for name in ("green", "red")}
    assert "8 samples" in refusal("convert", "jpg-to-npt", photos("b", others), "--size", "4x4")
    assert {path: path.read_bytes() for path in Path("output").iterdir()} == before
    assert "from before stay" in netapix("convert", "jpg-to-npt", photos("c", TWO, 3), "--size", "4x4").stderr


def test_names_are_drawn_in_a_font_that_has_them_or_are_numbered(netapix, monkeypatch):
    netapix("train", write("net.npx", CONFIG), photos(colours={"猫": (200, 0, 0), "कुत्ता": (0, 0, 200)}))
    command = "evaluate", "photos", "weights/last.npw", "--plot", "matrix.png"
    installed = not fonts.fonts_for(["猫कुत्ता"], Path("matrix.png")).undrawable
    assert installed or not os.environ.get("CI")
    assert ("numbered" not in netapix(*command).stderr) == installed
    monkeypatch.setattr(fonts.font_manager, "findSystemFonts", list)
    monkeypatch.setattr(fonts, "_choose_fonts", fonts._choose_fonts.__wrapped__)
    assert "numbered" in netapix(*command).stderr
