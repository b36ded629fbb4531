import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import netapix as nx
from netapix.formats import images
from tests.support.networks import write
from tests.support.photos import COLOURS, CONFIG, floats, noise, photos, save


def test_three_commands_from_photos_to_an_answer(netapix):
    netapix("init", photos(count=12))
    netapix("train", "net.npx", "photos", "--set", "epochs=15")
    save("new.jpg", np.full((300, 200, 3), COLOURS["green"]))
    assert netapix("run", "new.jpg", "weights/best.npw").stdout.startswith("new.jpg: green (")


def test_every_name_is_its_own_sample_and_clutter_is_ignored(netapix):
    names = ["a.JPG", "b.jpeg", "c.png", "d.webp", "my café.png", "scan.1.jpg", "scan.2.jpg", "1.jpg", "1.png"]
    for name in [*(f"cat/{name}" for name in names), "dog/1.jpg", "__MACOSX/cat/a.jpg", "cat/.ipynb_checkpoints/a.jpg"]:
        save(f"photos/{name}", noise(4, 4, 3))
    for name in (".DS_Store", "cat/._a.jpg", "cat/Thumbs.db", "notes.txt"):
        write(f"photos/{name}", "clutter")
    netapix("convert", "jpg-to-npt", "photos")
    netapix("convert", "jpg-to-npi", "photos", "-o", "inputs")
    assert len(list(Path("output").glob("*.npt"))) == len(list(Path("inputs").rglob("*.npi"))) == 10
    assert Path("inputs/cat/scan.2.npi").exists() and floats("output/dog_1.npt")[-2:].tolist() == [0, 1]


@pytest.mark.parametrize("suffix", ["png", "tiff", "webp"])
def test_an_exif_rotated_photo_equals_its_upright_twin(suffix):
    upright = noise(6, 4, 3)
    exif = Image.Exif()
    exif[0x0112] = 6
    path = save(f"turned.{suffix}", np.rot90(upright), exif=exif, lossless=True)
    np.testing.assert_array_equal(images.read(path), upright / np.float32(255))
    assert images.read_shape(path) == (6, 4, 3)


@pytest.mark.parametrize(
    ("name", "image", "expected"),
    [
        ("deep.png", Image.new("I;16", (3, 2), 32768), [0.5] * 3),
        ("deep.tiff", Image.new("I;16B", (3, 2), 32768), [0.5] * 3),
        ("cmyk.jpg", Image.new("CMYK", (3, 2), (0, 255, 255, 0)), [1, 0, 0]),
        ("palette.gif", Image.new("RGB", (3, 2), "blue").convert("P"), [0, 0, 1]),
        ("clear.png", Image.new("RGBA", (3, 2), (0, 0, 0, 0)), [1, 1, 1]),
        ("half.png", Image.new("LA", (3, 2), (0, 128)), [0.5] * 3),
        ("grey.png", Image.new("L", (3, 2), 51), [0.2] * 3),
        ("bits.png", Image.new("1", (3, 2), 1), [1] * 3),
    ],
)
def test_every_mode_becomes_the_networks_channels(name, image, expected):
    np.testing.assert_allclose(images.read(save(name, image), (2, 3, 3)), np.tile(expected, (2, 3, 1)), atol=0.01)
    np.testing.assert_allclose(images.read(Path(name), (2, 3, 1)), np.dot(expected, [0.299, 0.587, 0.114]), atol=0.01)


def test_training_converting_and_run_prepare_an_image_alike(netapix):
    netapix("convert", "jpg-to-npt", photos(), "--size", "6x4", "-o", "photos.npt")
    netapix("train", write("net.npx", CONFIG), "photos")
    netapix("train", "net.npx", "photos.npt", "--out", "packed")
    assert Path("weights/last.npw").read_bytes() == Path("packed/last.npw").read_bytes()
    answers = [json.loads(line) for line in netapix("run", "photos", "weights/last.npw", "--json").stdout.splitlines()]
    expected = nx.load("weights/last.npw").predict(floats("photos.npt").reshape(24, -1)[:, :72])
    np.testing.assert_allclose([answer["output"] for answer in answers], expected, atol=1e-5)
    assert all(
        answer["label"] in answer["input"] and answer["probability"] == max(answer["output"]) for answer in answers
    )
    np.testing.assert_array_equal(floats("output/red/7.npo"), np.float32(answers[-1]["output"]))


@pytest.mark.parametrize(
    "command",
    [
        ("train", "net.npx", "photos"),
        ("convert", "jpg-to-npt", "photos", "--size", "4x4"),
        ("convert", "jpg-to-npt", "photos", "--size", "4x4", "-o", "all.npt"),
    ],
)
def test_unreadable_images_are_all_listed_or_skipped(netapix, refusal, command):
    photos(), write("net.npx", CONFIG)
    half = save("photos/red/half.jpg", noise(64, 64, 3))
    half.write_bytes(half.read_bytes()[:1500])
    write("photos/red/empty.jpg", ""), write("photos/blue/phone.heic", "\0\0\0\x18ftypheic")
    message = refusal(*command)
    assert all(
        words in message
        for words in ("half.jpg", "empty.jpg: this file is empty", "phone.heic", "3 of 27", "--skip-bad")
    )
    assert sorted(path.name for path in Path().iterdir()) == ["net.npx", "photos"]
    assert "skipped 3 images" in netapix(*command, "--skip-bad").stderr


def test_an_image_with_too_many_pixels_is_refused_unread(monkeypatch):
    monkeypatch.setattr("netapix.limits.IMAGE_PIXELS", 100)
    with pytest.raises(nx.DataError, match="more than 100 pixels"):
        images.read(save("large.png", noise(11, 10)))


def test_missing_partners_empty_folders_and_mixed_sizes_are_refused(refusal):
    (
        save("images/a.jpg", noise(4, 4)),
        save("images/b.jpg", noise(4, 5)),
        write("texts/a.txt", "1"),
        write("texts/c.txt", "1"),
    )
    message = refusal("convert", "jpg-to-npt", "images", "texts")
    assert "b.jpg" in message and "c.txt" in message
    Path("texts/c.txt").rename("texts/b.txt")
    assert "--size" in refusal("convert", "jpg-to-npt", "images", "texts")
    Path(photos(), "grey").mkdir()
    assert "hold no images: grey" in refusal("init", "photos")
    assert "holds no" in refusal("convert", "jpg-to-npi", "photos/grey")
    assert not Path("output").exists()


@pytest.mark.parametrize("shape", [(6, 8), (6, 8, 3)])
def test_the_classic_converters_bytes(netapix, shape):
    source, target = (
        np.asarray(Image.open(save(f"{folder}/x.jpg", noise(*shape, seed=len(folder))))).ravel() / 255
        for folder in ("images", "clean")
    )
    write("texts/x.txt", "0 1 0.5")
    for command, name, values in (
        (("jpg-to-npt", "images", "texts"), "x.npt", [*source, 0, 1, 0.5]),
        (("jpg-to-npt", "images/x.jpg", "clean/x.jpg"), "x.npt", [*source, *target]),
        (("jpg-to-npi", "images"), "x.npi", source),
    ):
        netapix("convert", *command)
        assert Path("output", name).read_bytes() == np.array(values, "<f4").tobytes()


def test_outputs_to_text_and_pictures(netapix, refusal):
    np.resize(np.float32([1.02, -0.02, 0.2]), 48).tofile("grey.1.npo")
    np.zeros(144, "<f4").tofile("colour.npo")
    netapix("convert", "npo-to-png", ".", 8, 6)
    netapix("convert", "npo-to-txt", "grey.1.npo")
    netapix("convert", "png-to-jpg", "output/grey.1.png")
    grey, colour, jpeg = (Image.open(f"output/{name}") for name in ("grey.1.png", "colour.png", "grey.1.jpg"))
    assert (grey.size, np.asarray(grey)[0, :3].tolist(), colour.mode, jpeg.mode, jpeg.format) == (
        (8, 6),
        [255, 0, 51],
        "RGB",
        "RGB",
        "JPEG",
    )
    assert Path("output/grey.1.txt").read_text() == " ".join(["1.0200000 -0.0200000 0.2000000"] * 16)
    assert "35 values" in refusal("convert", "npo-to-png", "colour.npo", 7, 5)


def test_normalize(netapix, refusal):
    stripes = np.repeat([[0, 200, 0]], 10, axis=1).repeat(10, axis=0)
    save("in/wide.png", stripes), save("in/tall.png", stripes.T)
    netapix("convert", "normalize", "in", "--orientation", "portrait", "-o", "turned")
    netapix("convert", "normalize", "in", "--size", "10x10", "-o", "square")
    for name in ("wide.png", "tall.png"):
        assert Image.open(f"turned/{name}").size == (10, 30)
        assert (np.asarray(Image.open(f"square/{name}")) == 200).all()
    assert "would be overwritten" in refusal("convert", "normalize", "in", "--size", "5x5", "-o", "in")
    netapix("convert", "normalize", "in", code=2)


@pytest.mark.parametrize("packed", [False, True])
def test_classes_are_matched_by_name(netapix, refusal, packed):
    netapix("train", write("net.npx", CONFIG), photos())
    data = photos("test", {name: COLOURS[name] for name in ("blue", "red")}, 3)
    if packed:
        netapix("convert", "jpg-to-npt", data, "--size", "6x4", "-o", data := "test.npt")
    metrics = json.loads(netapix("evaluate", data, "weights/best.npw", "--json").stdout)
    assert (metrics["samples"], metrics["accuracy"], metrics["confusion"]) == (6, 1, [[3, 0, 0], [0, 0, 0], [0, 0, 3]])
    assert "does not know the classes pink" in refusal(
        "evaluate", photos("other", {"pink": (200, 100, 100)}), "weights/best.npw"
    )


def test_class_names_stay_text(netapix):
    control = "\x9b" if sys.platform == "win32" else "\x1b"  # Windows forbids the second in a file's name
    names = {"$a^$ [bold]": COLOURS["red"], f"猫{control}[2J": COLOURS["blue"]}
    netapix("init", photos(colours=names))
    netapix("train", write("net.npx", CONFIG), "photos")
    shown = (
        netapix("evaluate", "photos", "weights/best.npw", "--plot", "confusion.svg").stdout
        + netapix("run", "photos", "weights/best.npw").stdout
    )
    for text in (shown, Path("confusion.svg").read_text("utf-8")):
        assert "$a^$ [bold]" in text and f"猫\\x{ord(control):x}[2J" in text and control not in text


def test_denoising_from_pairs_of_images(netapix):
    for index in range(10):
        save(f"clean/{index}.png", np.full((12, 16), 20 * index + 30))
        save(f"noisy/{index}.png", 20 * index + noise(12, 16, seed=index) // 4)
    netapix("convert", "jpg-to-npt", "noisy", "clean", "-o", "pairs.npt")
    netapix("init", "pairs.npt")
    netapix("train", "net.npx", "pairs.npt")
    netapix("run", "noisy", "weights/best.npw", "--png")
    squares = [np.mean((floats(f"output/{index}.npo") - (20 * index + 30) / 255) ** 2) for index in range(10)]
    psnr = json.loads(netapix("evaluate", "pairs.npt", "weights/best.npw", "--json", "--plot", "sheet.png").stdout)[
        "psnr"
    ]
    assert psnr == pytest.approx(np.mean(-10 * np.log10(squares)), abs=0.01) and psnr > 27
    assert Image.open("output/0.png").size == (16, 12) and Path("sheet.png").exists()
    assert json.loads(netapix("accuracy", "output", "clean", "--json").stdout)["classic_score"] == pytest.approx(
        100 * (1 - np.mean(squares) / max(squares)), abs=0.01
    )


def test_a_connected_layers_output_is_judged_as_the_image_that_it_is(netapix):
    netapix("convert", "jpg-to-npt", photos(), "photos", "--size", "6x4", "-o", "pairs.npt")
    netapix("train", write("net.npx", CONFIG.replace("softmax", "logistic")), "pairs.npt")
    assert "PSNR" in netapix("evaluate", "pairs.npt", "weights/best.npw", "--plot", "sheet.png").stdout


def test_an_auto_encoder_on_a_plain_folder(netapix):
    netapix("init", f"{photos()}/red", "--target", "input")
    netapix("train", "net.npx", "photos/red", "--set", "epochs=30")
    assert json.loads(netapix("evaluate", "photos/red", "weights/best.npw", "--json").stdout)["psnr"] > 15
