"""Images with a mask, or another image, as their target."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

import netapix as nx
from netapix.inference import tiling
from netapix.model.model import Model
from tests.support import tasks
from tests.support.networks import config
from tests.support.photos import noise, save
from tests.support.processes import python
from tests.support.published import small_resnet

PER_PIXEL = (
    "[config] task=masks width=48 height=32 channels=3 resize=stretch learning=adam eta=0.1 epochs=25 batch=8 {} "
    "[normalize] [convolutional] channels={} size=1 activation=channel_softmax [loss] activation=entropy dice=1"
)
COLOURS = np.uint8([(0, 0, 0), (255, 0, 0), (0, 90, 255)])


def soft(classes):
    return Image.fromarray(255 * (classes == 1).astype(np.uint8)).filter(ImageFilter.GaussianBlur(0.6))


def with_void(classes):
    return np.where(np.arange(classes.shape[1]) < 2, 255, classes)


def evaluate(netapix, data):
    return json.loads(netapix("evaluate", data, "weights/best.npw", "--json").stdout)


@pytest.mark.parametrize(
    ("drawn", "classes"),
    [
        (lambda classes: classes, ["0", "1", "2"]),
        (lambda classes: classes == 1, ["0", "1"]),
        (lambda classes: 255 * (classes == 1), ["0", "255"]),
        (soft, ["0", "255"]),
        (tasks.with_palette, ["0", "1", "2"]),
        (COLOURS.__getitem__, ["0", "#005aff", "#ff0000"]),
        (with_void, ["0", "1", "2"]),
    ],
    ids=["numbers", "0 and 1", "0 and 255", "soft", "palette", "colours", "void"],
)
def test_every_coding_is_learnt_and_written_back(netapix, drawn, classes):
    netapix("train", config(PER_PIXEL.format("", len(classes))), tasks.masks(drawn=drawn))
    metrics = evaluate(netapix, tasks.masks("new", 4, 100, drawn))
    assert metrics["classes"] == classes and min(metrics["iou"]) > 0.93 and len(metrics["dice"]) == len(classes)
    assert metrics["baseline"]["mean_iou"] == 0
    netapix("run", "new/images/100.png", "weights/best.npw", "--png")
    with Image.open("output/100.png") as ours, Image.open("new/masks/100.png") as truth:
        assert (ours.size, ours.mode) == (truth.size, truth.mode)
        assert np.mean(abs(np.asarray(ours, int) - np.asarray(truth)) < (128 if drawn is soft else 1)) > 0.95


@pytest.mark.parametrize(
    ("image", "mask"),
    [("{}.jpg", "{}.png"), ("{}.png", "{}_mask.png"), ("train/images/{}.png", "train/annotations/{}.png")],
)
def test_layouts(netapix, image, mask):
    printed = netapix("init", tasks.masks(count=4, image=image, mask=mask), "--scratch").stderr
    assert "read as 3 classes" in " ".join(printed.split()) and "task=masks" in Path("net.npx").read_text()


@pytest.mark.parametrize("keys", ["flip=1 flip_vertical=1 zoom=0.3 rotate=30 shift=4", "resize=tiles flip=1"])
def test_masks_move_with_their_images(netapix, keys):
    """A network of one pixel can learn nothing from a mask that has slipped."""
    text = PER_PIXEL.format(keys, 3)
    netapix(
        "train",
        config(
            text.replace("width=48 height=32", "width=16 height=16").replace("resize=stretch ", "")
            if "tiles" in keys
            else text
        ),
        tasks.masks(),
    )
    assert min(evaluate(netapix, "scenes")["iou"]) > 0.95


@pytest.mark.parametrize("start", ["--scratch", "--start"])
def test_init_writes_a_u_net_that_learns(netapix, start):
    words = [start, small_resnet()] if start == "--start" else [start]
    netapix("init", tasks.masks(), *words, "--set", "iterations=100")
    netapix("train", "net.npx", "scenes")
    assert evaluate(netapix, tasks.masks("new", 4, 100))["mean_iou"] > 0.8
    save("large.png", tasks.scene(0, 75, 131)[0])
    assert nx.load("weights/best.npw").predict("large.png").shape == (75, 131, 3)


def test_thin_things_are_learnt_from_crops(netapix):
    for number in range(3):
        crack = np.roll(np.eye(400, 600, dtype=np.uint8), 50 * number, 1)
        save(f"walls/images/{number}.png", 200 - 150 * crack), save(f"walls/masks/{number}.png", crack)
    assert "learns from crops" in netapix("init", "walls", "--scratch").stderr
    assert "resize=tiles" in Path("net.npx").read_text()


def test_a_fault_names_its_file(netapix, refusal):
    net = config(PER_PIXEL.format("", 3))
    netapix("train", net, tasks.masks(count=6), "--set", "epochs=1")
    save("scenes/masks/2.png", np.full((32, 48), 7))
    printed = refusal("evaluate", "scenes", "weights/best.npw")
    assert "2.png" in printed and "7, which training never saw" in printed
    save("scenes/masks/2.png", np.zeros((30, 48)))
    assert "2.png: it is 48x30" in refusal("train", net, "scenes", "--out", "other")
    Path("scenes/masks/2.png").unlink()
    printed = refusal("train", net, "scenes", "--out", "other")
    assert "without a mask" in printed and "2.png" in printed
    netapix("train", net, "scenes", "--out", "other", "--skip-bad", "--set", "epochs=1")


def test_a_denoiser_trains_from_two_folders_and_answers_at_any_size(netapix):
    netapix("init", tasks.pairs(), "--set", "iterations=150")
    netapix("train", "net.npx", "pairs")
    metrics = evaluate(netapix, tasks.pairs("new", 3, 100))
    assert metrics["psnr"] > metrics["baseline"]["psnr"] + 2
    netapix("run", save("odd.png", noise(45, 101)), "weights/best.npw", "--png")
    with Image.open("output/odd.png") as answer:
        assert answer.size == (101, 45)


def u_net():
    text = (
        "[config] width=16 height=16 channels=3 [convolutional] name=fine channels=8 padding=same activation=relu "
        "[maxpool] [convolutional] channels=8 padding=same activation=th [upsample] mode=bilinear [concat] from=fine "
        "[convolutional] channels=3 padding=same"
    )
    model = nx.train(config(text), (np.zeros((2, 16, 16, 3)),) * 2, iterations=1, validation=0, out="run")
    return Model(model.network, model.task.as_tiled())


def test_tiles_give_the_whole_images_answer(monkeypatch):
    model = u_net()
    image = np.random.default_rng(0).random((333, 450, 3), np.float32)
    whole = model.predict(image)
    monkeypatch.setattr(tiling, "TILE_VALUES", 2**16)
    assert len(list(tiling._predict_tiles(model.network, model.task, image))) > 9
    np.testing.assert_allclose(model.predict(image)[:-12, :-12], whole[:-12, :-12], atol=1e-5)


@pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="it reads Linux's figure of the peak")
def test_a_24_megapixel_image_takes_under_a_gibibyte():
    nx.save(u_net(), "net.npw")
    save("huge.jpg", Image.fromarray(noise(40, 60, 3)).resize((6000, 4000)))
    code = (
        "from netapix.cli import main\nmain(['run', 'huge.jpg', 'net.npw', '--png'], standalone_mode=False)\n"
        "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    )
    assert int(python(code).stdout.split()[-1]) < 2**20
    with Image.open("output/huge.png") as answer:
        assert answer.size == (6000, 4000)


@pytest.mark.parametrize("folder", ["images", "masks"])
def test_evaluate_skips_an_image_that_is_cut_short(netapix, refusal, folder):
    data = tasks.masks(count=6)
    nx.save(
        nx.train(nx.nn.Input(8, 8, 3) >> nx.nn.Convolutional(3, 1, activation="channel_softmax"), data, epochs=1),
        "model.npw",
    )
    damaged = Path("scenes", folder, "2.png")
    damaged.write_bytes(damaged.read_bytes()[:-40])
    assert "2.png" in refusal("evaluate", data, "model.npw")
    skipping = json.loads(netapix("evaluate", data, "model.npw", "--skip-bad", "--json", "--report", "a.html").stdout)
    assert skipping.pop("warnings") == [f"skipped 1 image that cannot be read: {damaged}"]
    Path("scenes/images/2.png").unlink()
    Path("scenes/masks/2.png").unlink()
    assert skipping == json.loads(netapix("evaluate", data, "model.npw", "--json").stdout)
