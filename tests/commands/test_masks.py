"""Images with a mask, or another image, as their target."""

import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

import netapix as nx
from netapix.config.parsing import checked_settings
from netapix.data import soft_masks
from netapix.data.name_matching import match_names
from netapix.data.source import ReadOptions
from netapix.data.sources import open_source
from netapix.errors import DataWarning
from netapix.features.mask import Mask, MaskCoding
from netapix.formats import masks
from netapix.inference import tiling
from netapix.inference.query import from_array
from netapix.model.model import Model
from netapix.spec import Spec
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
    [
        ("{}.jpg", "{}.png"),
        ("{}.png", "{}_mask.png"),
        ("train/images/{}.png", "train/annotations/{}.png"),
        ("{}_left.jpg", "{}_truth.png"),
        ("{}_photo.jpg", "{}_drawn.png"),
        ("img{}.png", "mask{}.png"),
        ("truth_{}.jpg", "truth_{}.png"),
        ("leftImg8bit/train/ulm/ulm_{}_19_leftImg8bit.png", "gtFine/train/ulm/ulm_{}_19_gtFine_labelIds.png"),
    ],
)
def test_layouts(netapix, image, mask):
    printed = netapix("init", tasks.masks(count=4, image=image, mask=mask), "--scratch").stderr
    assert "read as 3 classes" in " ".join(printed.split()) and "task=masks" in Path("net.npx").read_text()


@pytest.mark.parametrize(
    ("inputs", "targets", "expected"),
    [
        ("1_left 10_left 1_2_left", "1_2_R 10_R 1_R", "1_R 10_R 1_2_R"),
        ("21_training 22_training 23_training", "21_manual1 23_manual1 notes", "21_manual1 - 23_manual1"),
        ("a_0000 b_0000", "a b", "a b"),
        ("7left 8left", "7right 8right", "7right 8right"),
        ("image7 image8", "mask8 mask7", "mask7 mask8"),
        ("img7 img8", "8_mask 7_mask", "7_mask 8_mask"),
        ("7_rgb 8_rgb", "mask8 mask7", "mask7 mask8"),
        ("img7 img8", "img8_mask img7_mask", "img7_mask img8_mask"),
        ("x/1_a y/1_a", "y/1_b x/1_b", "x/1_b y/1_b"),
        ("1_a 2_a 3_a", "1_b 2_b 3_4_b", "1_b 2_b -"),
        ("1_a 2_a", "10_b 20_b", "- -"),
        ("cat_1 cat_2", "dog_1 dog_2", "- -"),
        ("a_1_left b_1_left", "a_2_truth b_2_truth", "- -"),
        ("a_day1 b_day1", "a_day2 b_day2", "- -"),
        ("scan_1_left scan_2_left", "scan_3_truth scan_4_truth", "- -"),
        ("1_left 1_right 2_left 2_right", "1_drawn 2_drawn", "- - - -"),
    ],
)
def test_names_pair_rightly_or_not_at_all(inputs, targets, expected):
    inputs = [f"{stem}.jpg" for stem in inputs.split()]
    matches = match_names(inputs, [f"{stem}.png" for stem in targets.split()])
    assert [matches.get(name, ["-.png"]) for name in inputs] == [[f"{stem}.png"] for stem in expected.split()]


@pytest.mark.parametrize("endings", [("color", "labelIds"), ("gt", "seg")])
def test_two_masks_for_one_image_are_refused(refusal, endings):
    for ending in endings:
        tasks.masks(count=3, image="images/{}_rgb.png", mask=f"masks/{{}}_{ending}.png")
    assert "could be any of 0_{}.png, 0_{}.png".format(*endings) in refusal("init", "scenes", "--scratch")


def drawing(values, thin=(), smooth=False, seed=0):
    """A mask with a disc for each value after the first, or a line one pixel wide if its index is among `thin`."""
    scale = 4 if smooth else 1
    classes = Image.new("L", (128 * scale, 48 * scale))
    for index in range(1, len(values)):
        box = scale * (np.array([0, 3, 19, 40]) + np.array([1, 0, 1, 0]) * (22 * index - 20) + seed)
        if index in thin:
            ImageDraw.Draw(classes).line(box.tolist(), index, scale)
        else:
            ImageDraw.Draw(classes).ellipse(box.tolist(), index)
    return Image.fromarray(np.uint8(values)[np.asarray(classes)]).resize((128, 48), Image.LANCZOS)


def drawn_masks(values, suffix="png", **style):
    for seed in range(3):
        save(f"drawn/images/{seed}.png", noise(48, 128))
        save(f"drawn/masks/{seed}.{suffix}", drawing(values, seed=seed, **style))
    return "drawn"


def coding_of(data, **keys):
    return open_source(Path(data), ReadOptions(checked_settings(keys))).task.target.coding


RED_AND_GREEN = [(0, 0, 0), (255, 0, 0), (0, 255, 0)]
ALL = range(9)


@pytest.mark.parametrize(
    ("values", "style", "names"),
    [
        ([0, 1, 2, 3, 4, 255], {"thin": ALL}, "0 1 2 3 4"),
        ([0, 50, 100, 150, 200, 250], {"thin": ALL}, "0 50 100 150 200 250"),
        ([*RED_AND_GREEN, (0, 0, 255), (255, 255, 0)], {"thin": ALL}, "0 #0000ff #00ff00 #ff0000 #ffff00"),
        (RED_AND_GREEN, {"suffix": "jpg"}, "0 #00ff00 #ff0000"),
        (RED_AND_GREEN, {"suffix": "webp"}, "0 #00ff00 #ff0000"),
        (RED_AND_GREEN, {"smooth": True}, "0 #00ff00 #ff0000"),
        ([0, 100, 200], {"suffix": "jpg"}, "0 100 200"),
        ([0, 60], {"suffix": "jpg"}, "0 60"),
        ([0, 128, 255], {"suffix": "jpg", "thin": [2]}, "0 128 255"),
        ([0, 255], {"suffix": "jpg", "thin": ALL, "smooth": True}, "0 255"),
        ([0, 255], {"thin": ALL, "smooth": True}, "0 255"),
    ],
    ids=str,
)
def test_every_class_is_found(values, style, names):
    assert " ".join(coding_of(drawn_masks(values, **style)).names) == names


@pytest.mark.parametrize(
    ("values", "style", "message", "can_merge"),
    [
        ([0, 1, 2], {"suffix": "jpg"}, "lossy compression, as in", False),
        ([0, 20, 255], {"suffix": "jpg"}, "the values 0, 20 are too close", True),
        ([0, 1, 2, 255], {"smooth": True}, "after smoothing the values 0, 1, 2 are too close", True),
        (RED_AND_GREEN, {"suffix": "jpg", "thin": [2]}, "has smeared thin or small things", True),
        (RED_AND_GREEN, {"smooth": True, "thin": [2]}, "smoothing has smeared thin or small things", True),
        ([0, 128, 255], {"suffix": "jpg", "thin": [1]}, "has smeared thin or small things", True),
    ],
    ids=str,
)
def test_a_class_that_would_be_lost_is_refused(refusal, values, style, message, can_merge):
    printed = refusal("init", drawn_masks(values, **style), "--scratch")
    assert message in printed and ("mask_soft=1" in printed) == can_merge
    if can_merge:
        assert len(coding_of("drawn", mask_soft=1).names) == 2


def test_two_masks_that_differ_only_in_their_suffix_are_refused(refusal):
    data = tasks.masks(count=3)
    save(f"{data}/masks/1.tif", tasks.scene(7)[1])
    assert "1.tif" in refusal("init", data, "--scratch")


@pytest.mark.parametrize(
    ("image", "mask"),
    [("seg{}.jpg", "seg{}.png"), ("label{}.jpg", "label{}_mask.png"), ("images/img{}_rgb.jpg", "masks/gt_img{}.png")],
)
def test_a_word_for_a_role_may_be_part_of_a_samples_name(image, mask):
    assert coding_of(tasks.masks(count=3, image=image, mask=mask)).names == ("0", "1", "2")


def smoothed_masks(draw, suffix="png"):
    """Masks that are drawn at four times their size, and shrunk."""
    for seed in range(3):
        canvas = Image.new("RGB", (512, 192))
        draw(ImageDraw.Draw(canvas), 8 * seed)
        save(f"drawn/images/{seed}.png", noise(48, 128))
        save(f"drawn/masks/{seed}.{suffix}", canvas.resize((128, 48), Image.BOX))
    return "drawn"


@pytest.mark.parametrize("side", [24, 26, 28, 32])
def test_a_class_of_small_dots_is_kept(side):
    def draw(canvas, shift):
        canvas.ellipse([20 + shift, 20, 170 + shift, 170], "red")
        canvas.ellipse([301 + shift, 61, 301 + shift + side, 61 + side], "#00ff00")

    assert coding_of(smoothed_masks(draw)).names == ("0", "#00ff00", "#ff0000")


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize("width", [12, 16, 20])
def test_thin_white_lines_keep_their_value(suffix, width):
    data = smoothed_masks(lambda canvas, shift: canvas.line([10, 10 + shift, 500, 150], "white", width), suffix)
    assert coding_of(data).names == ("0", "255")


def test_translucent_paint_is_a_class_and_black_paint_is_refused(refusal):
    def painted(*colours):
        return tasks.masks(count=3, drawn=lambda classes: np.uint8([(0, 0, 0, 0), *colours])[classes])

    assert coding_of(painted((255, 0, 0, 100), (0, 255, 0, 255))).names == ("0", "#00ff00", "#ff0000")
    assert "its black cannot be told" in refusal("init", painted((0, 0, 0, 255), (0, 255, 0, 255)), "--scratch")


@pytest.mark.parametrize("region", [np.s_[2:4, 2:4], np.s_[5, 1:9], (np.arange(8), np.arange(8))], ids=str)
def test_small_or_thin_translucent_paint_counts_beside_opaque_paint(region):
    pixels = np.zeros((20, 20, 4), np.uint8)
    pixels[11:, 11:] = 0, 255, 0, 60  # the smoothed edge of
    pixels[12:, 12:] = 0, 255, 0, 255  # an opaque square
    pixels[region] = 255, 0, 0, 124
    codes, _ = masks.read(save("mask.png", pixels))
    assert (masks.codes_to_rgb(codes) == pixels[..., :3] * (pixels[..., 3:] > 60)).all()


def test_the_transparent_corners_of_a_rotated_mask_are_background():
    def rotated(classes):
        return Image.fromarray(COLOURS[classes]).convert("RGBA").rotate(40)

    assert coding_of(tasks.masks(count=3, drawn=rotated)).names == ("0", "#005aff", "#ff0000")


def test_a_released_model_goes_on_ignoring_faint_paint():
    path = save("mask.png", np.uint8([(0, 0, 0, 0), (255, 0, 0, 255), (0, 255, 0, 100)])[tasks.scene(0)[1]])
    red = masks.COLOURED | 0xFF0000
    target = Mask(spec=Spec.of(32, 48, 2), coding=MaskCoding(codes=(0, red)))
    assert (target.read_file(path)[..., 0] == 1 + (tasks.scene(0)[1] == 1)).all()


def test_classes_that_are_named_by_their_colours_are_shown_in_them():
    colours = coding_of(drawn_masks([(0, 0, 0), (0, 0, 128), (128, 0, 0)])).colours
    assert colours[0] is None and (255 * np.array(colours[1:])).round().tolist() == [[0, 0, 128], [128, 0, 0]]


def with_colours(classes, colours):
    image = Image.fromarray(np.uint8(classes))
    image.putpalette(np.uint8(colours).tobytes())
    return image


def test_a_palette_class_is_known_by_its_index(refusal):
    def paletted(classes):
        return with_colours(classes, [0, 0, 0, 128, 0, 0, *[255] * 762])  # class 2 is white, and so is index 255

    data = tasks.masks(count=3, drawn=paletted)
    assert coding_of(data, mask_ignore=255).names == ("0", "1", "2")
    assert coding_of(data, mask_ignore=2).names == ("0", "1")
    save("scenes/masks/0.png", paletted(with_void(tasks.scene(0)[1]).astype(np.uint8)))
    assert "0.png has no palette, or one that repeats a colour" in refusal("init", data, "--scratch")


def test_objects_of_255_are_not_ignored_for_the_sake_of_a_few_ones(refusal):
    data = tasks.masks(count=4, drawn=lambda classes: 255 * (classes > 0))
    is_object = tasks.scene(2)[1] > 0
    save(f"{data}/masks/2.png", is_object)
    message = refusal("init", data, "--scratch")
    assert "2.png with 1" in message and "mask_ignore=255" in message
    assert coding_of(data, mask_ignore=255).names == ("0", "1")
    with_stray = 255 * is_object
    with_stray[0, 0] = 1
    save(f"{data}/masks/2.png", with_stray)
    assert "2.png: this mask has a stray value" in refusal("init", data, "--scratch")


def test_a_blank_mask_without_the_palette_leaves_the_void_ignored():
    colours = [*COLOURS, *[(224, 224, 192)] * 253]
    data = tasks.masks(count=3, drawn=lambda classes: with_colours(with_void(classes), colours))
    save(f"{data}/masks/1.png", np.zeros((32, 48)))
    assert coding_of(data).names == coding_of(data, mask_ignore="#e0e0c0").names == ("0", "1", "2")


def test_class_numbers_in_a_compact_palette_go_by_their_levels():
    greys = np.repeat([1, 2, 4, 255], 3)
    data = tasks.masks(count=3, drawn=lambda classes: with_colours(np.minimum(with_void(classes), 3), greys))
    assert (coding_of(data).names, coding_of(data).ignored) == (("1", "2", "4"), (255,))


def test_a_value_to_ignore_that_no_mask_has_is_warned_of(netapix):
    printed = netapix("init", tasks.masks(count=3), "--scratch", "--set", "mask_ignore=7").stderr
    assert "mask_ignore names 7, but the masks have 0, 1, 2" in printed and "highest value" not in printed


def test_palettes_that_differ_are_warned_of(netapix):
    data = tasks.masks(count=3, drawn=lambda classes: with_colours(classes, COLOURS))
    assert "palette" not in netapix("train", config(PER_PIXEL.format("", 3)), data, "--set", "epochs=1").stderr
    save(f"{data}/masks/1.png", with_colours(tasks.scene(1)[1], COLOURS[[0, 2, 1]]))
    assert "#ff0000 is index 2 in" in netapix("evaluate", data, "weights/best.npw").stderr
    assert "so classes go by their colours" in netapix("init", data, "--scratch", "--force").stderr


@pytest.mark.parametrize("suffix", ["png", "jpg"])
@pytest.mark.parametrize(("values", "rare"), [([(0, 0, 0), (255, 0, 0)], "#0000ff"), ([0, 255], "128")], ids=str)
def test_a_solid_class_is_found_among_soft_masks_however_rare(monkeypatch, suffix, values, rare):
    monkeypatch.setattr(soft_masks, "MAX_CLASS_RARITY", 20)  # as if there were thousands of masks
    data = drawn_masks(values, suffix, smooth=True)
    mask = drawing(values, smooth=True)
    mask.paste(int(rare) if rare.isdigit() else rare, (96, 16, 120, 40))
    save(f"{data}/masks/0.{suffix}", mask)
    assert rare in coding_of(data).names and len(coding_of(data).names) == 3


@pytest.mark.parametrize("keys", ["resize=stretch", "resize=pad", "resize=tiles", "resize=tiles shrink=2"])
@pytest.mark.parametrize("task", ["masks", "images"])
def test_an_array_gets_the_answer_of_its_image(netapix, task, keys):
    head = "channels=3 activation=channel_softmax [loss] activation=entropy" if task == "masks" else "channels=1"
    text = f"[config] task={task} width=16 height=12 channels=3 {keys} [convolutional] padding=same {head}"
    nx.save(nx.train(config(text), tasks.masks(count=2), iterations=1, device="reference"), "model.npw")
    model = nx.load("model.npw", "reference")

    def assert_same(actual, expected):
        np.testing.assert_allclose(actual, expected, atol=1e-5, strict=True)

    for shape in [(25, 41, 3), (25, 41), (12, 16, 1), (12, 16, 4), (12, 16, 3)]:
        pixels = noise(*shape)
        expected = model.predict(save("new.png", pixels.squeeze()))
        assert expected.shape[:2] == shape[:2]
        for x in (pixels, Image.fromarray(pixels.squeeze()), *([pixels / 255] if shape[-1] != 4 else [])):
            assert_same(model.predict(x), expected)
        assert_same(model.predict([pixels, noise(5, 7, 3)])[0], expected)
        if shape != model.network.input_shape:
            assert_same(model.predict(np.atleast_3d(pixels)[None])[0], expected)

    # The last image has the network's shape, as a prepared batch, an .npi and the "inputs" of a request have.
    if "shrink" in keys:  # these are tiles, which have been shrunk already
        save("new.png", pixels.repeat(2, 0).repeat(2, 1))
        tile = model.predictor.read_full_size("new.png").pixels
        outputs = model.predictor.forward({"image": tile.reshape(1, -1)})
        assert_same(model.predict(tile[None]).ravel(), outputs.ravel())
        return
    assert_same(model.predict(pixels[None])[0], expected)
    np.float32(pixels / 255).tofile("raw.npi")
    printed = netapix("run", "raw.npi", "model.npw", "--json", "--device", "reference").stdout
    assert_same(np.float32(json.loads(printed)["output"]), expected.ravel())
    (prediction,) = model.predictor.predict_query(from_array(pixels.reshape(1, -1) / 255, model.task))
    assert_same(prediction.output, expected)
    for levels in (pixels, noise(25, 41, 3)):
        with pytest.warns(DataWarning, match="divide them by 255"):
            model.predict(levels.astype(float))


def test_a_16_bit_array_gets_the_answer_of_its_file():
    for number in range(2):
        levels = 16 * noise(12, 16, seed=number).astype(np.uint16)
        save(f"scans/images/{number}.png", Image.fromarray(levels)), save(f"scans/masks/{number}.png", levels > 2000)
    text = "[config] [convolutional] channels=2 padding=same activation=channel_softmax [loss] activation=entropy"
    model = nx.train(config(text), "scans", iterations=1, device="reference")
    for array in (levels[..., None], levels[:9, :7]):
        expected = model.predict(save("new.png", Image.fromarray(array.squeeze())))
        np.testing.assert_allclose(model.predict(array), expected, atol=1e-5)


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
