"""An imported model answers a photo as transformers' own processor and model do, or `import` refuses it."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

import netapix as nx
from tests.support.networks import config
from tests.support.photos import noise, photos, save
from tests.support.published import small_resnet

TRANSFORMER = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16, "patch_size": 4}
SETTINGS = {
    "ViT": TRANSFORMER | {"intermediate_size": 8, "initializer_range": 0.3},
    "Dinov2": TRANSFORMER | {"initializer_range": 0.3},
    "ResNet": {"embedding_size": 4, "hidden_sizes": [8], "depths": [1], "layer_type": "basic"},
}
USUAL_PROCESSOR = {"ViT": "ViT", "Dinov2": "Bit", "ResNet": "ConvNext"}
SQUARE = {"size": 16}
CASES = {
    "stretched": ("ViT", SQUARE, {}),
    "rescale_factor": ("ViT", SQUARE | {"rescale_factor": 1 / 127.5, "image_mean": 1, "image_std": 1}, {}),
    "no rescaling": ("ViT", SQUARE | {"do_rescale": False, "image_mean": [120, 110, 100], "image_std": 60}, {}),
    "no normalizing": ("ViT", SQUARE | {"do_normalize": False, "resample": 3}, {"hidden_act": "swish"}),
    "oblong": ("ViT", {"size": {"height": 12, "width": 20}}, {"image_size": [12, 20], "patch_size": [4, 4]}),
    "oblong of a square count": ("ViT", {"size": [8, 32]}, {"image_size": [8, 32], "layer_norm_eps": 0.1}),
    "stretched and cropped": ("ViT", {"image_processor_type": "DeiTImageProcessor", "size": 21, "crop_size": 16}, {}),
    "crop_pct": ("ResNet", {"size": 24, "crop_pct": 0.7}, {}),
    "usual crop_pct": ("ResNet", {"size": {"shortest_edge": 32}, "resample": 2}, {}),
    "too large to crop": ("ResNet", {}, {}),
    "a ViT's processor": ("ResNet", {"feature_extractor_type": "ViTFeatureExtractor", "size": [20, 30]}, {}),
    "crop_size": ("Dinov2", {"size": {"shortest_edge": 27}, "crop_size": {"height": 20, "width": 24}}, {}),
}


@pytest.fixture
def transformers():
    pytest.importorskip("torch")
    return pytest.importorskip("transformers")


def publish(transformers, family, processor, **settings):
    """Save a small random classifier in `model`, and return a function from a photo's path to its library's logits."""
    import torch

    torch.manual_seed(0)
    if "id2label" not in settings:
        settings.setdefault("num_labels", 3)
    model_config = getattr(transformers, f"{family}Config")(**SETTINGS[family] | settings)
    model = getattr(transformers, f"{family}ForImageClassification")(model_config).eval()
    model.save_pretrained("model")
    Path("model/preprocessor_config.json").write_text(json.dumps(processor))

    def logits(path):
        class_name = processor.get("image_processor_type") or processor.get("feature_extractor_type") or ""
        name = class_name.removesuffix("ImageProcessor").removesuffix("FeatureExtractor") or USUAL_PROCESSOR[family]
        library_processor = getattr(transformers, f"{name}ImageProcessorPil").from_pretrained("model")
        with Image.open(path) as image, torch.no_grad():
            return model(**library_processor(image, return_tensors="pt")).logits[0].numpy()

    return logits


def edit_config(folder, **changes):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def answer(netapix, photo):
    return json.loads(netapix("run", photo, "model.npw", "--json", "--device", "reference").stdout)


@pytest.mark.parametrize("name", CASES)
def test_a_photo_gets_its_librarys_logits(netapix, transformers, name):
    family, processor, settings = CASES[name]
    logits = publish(transformers, family, processor, **settings)
    netapix("import", "model", "model.npw")
    model = nx.load("model.npw", "reference")
    for height, width in (37, 90), (61, 43), (16, 16):
        photo = save("photo.png", noise(height, width, 3))
        expected = logits(photo)
        np.testing.assert_allclose(model.predict(photo), expected, atol=1e-4 * abs(expected).max())


@pytest.mark.skipif(not os.environ.get("NETAPIX_MODELS"), reason="NETAPIX_MODELS is not set, so nothing is downloaded")
@pytest.mark.parametrize(
    ("name", "processor"), [("microsoft/resnet-50", "ConvNext"), ("google/vit-base-patch16-224", "ViT")]
)
def test_a_real_model_from_photo_to_logits(netapix, transformers, name, processor):
    photo = Image.fromarray(noise(9, 13, 3)).resize((437, 300))
    pixels = getattr(transformers, f"{processor}ImageProcessorPil").from_pretrained(name)(photo, return_tensors="pt")
    expected = transformers.AutoModelForImageClassification.from_pretrained(name)(**pixels).logits[0].detach().numpy()
    netapix("import", name, "model.npw")
    np.testing.assert_allclose(nx.load("model.npw").predict(photo), expected, atol=1e-3 * abs(expected).max())


def test_several_labels_each_have_their_own_probability(netapix, transformers):
    names = {2: "sand", 0: "sea", 1: "sun"}
    logits = publish(transformers, "ViT", SQUARE, problem_type="multi_label_classification", id2label=names)
    netapix("import", "model", "model.npw")
    photo = save("photo.png", noise(20, 30, 3))
    expected = dict(zip(["sea", "sun", "sand"], 1 / (1 + np.exp(-logits(photo))), strict=True))
    assert answer(netapix, photo)["probabilities"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("settings", [{"num_labels": 1}, {"problem_type": "regression"}], ids=str)
def test_a_regression_gives_numbers(netapix, transformers, settings):
    logits = publish(transformers, "ViT", SQUARE, **settings)
    netapix("import", "model", "model.npw")
    photo = save("photo.png", noise(20, 30, 3))
    fields = answer(netapix, photo)
    assert "label" not in fields and fields["output"] == pytest.approx(logits(photo), abs=1e-4)


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        ({"image_processor_type": "MobileViTImageProcessor"}, "MobileViTImageProcessor"),
        ({"do_center_crop": False}, "shortest_edge without a crop"),
        ({"size": 16, "crop_size": 20}, "larger than the resized image"),
        ({"size": {"longest_edge": 16}}, "longest_edge"),
        ({"do_resize": False}, "do_resize"),
    ],
)
def test_other_ways_of_resizing_need_a_size(netapix, refusal, transformers, processor, cause):
    publish(transformers, "Dinov2", processor)
    message = refusal("import", "model", "model.npw")
    assert cause in message and "--size" in message
    netapix("import", "model", "model.npw", "--size", "16x16")


@pytest.mark.parametrize(
    ("settings", "cause"), [({"patch_size": [4, 8]}, "patch_size"), ({"hidden_act": "gelu_new"}, "gelu_new")]
)
def test_other_layers_are_refused(refusal, transformers, settings, cause):
    publish(transformers, "ViT", SQUARE, **settings)
    message = refusal("import", "model", "model.npw")
    assert cause in message and "ONNX" not in message


def test_size_keeps_a_grey_model_grey(netapix, transformers):
    publish(transformers, "ResNet", {"size": 16}, num_channels=1)
    netapix("import", "model", "model.npw", "--size", "24x20")
    assert nx.load("model.npw", "reference").network.input_shape == (20, 24, 1)


def test_a_released_run_resumes_without_the_rescale_factor(transformers):
    publish(transformers, "ViT", SQUARE)
    network = config("[config] width=16 height=16 channels=3 [pretrained] model=model [connected] activation=softmax")
    options = {"out": "run", "device": "reference"}
    before = nx.train(network, photos(count=2), iterations=1, **options)
    Path("model/preprocessor_config.json").write_text(json.dumps({"rescale_factor": 0.01}))
    assert nx.train(network, "photos", iterations=2, resume=True, **options).config_text == before.config_text
    assert nx.train(network, "photos", iterations=1, device="reference").config_text != before.config_text


@pytest.mark.parametrize(
    ("changes", "classes"),
    [
        ({"label_names": {"2": "c", "0": "a", "1": "b"}}, ["a", "b", "c"]),
        ({"label_names": {"2": "c", "0": "a"}}, ["a", "1", "c"]),
        ({"label_names": {"1": "a", "2": "b", "3": "c"}}, ["0", "1", "2"]),
        ({"label_names": ["a", "b"]}, ["0", "1", "2"]),
        ({"label_names": None, "pretrained_cfg": {"label_names": [7, 8, 9]}}, ["7", "8", "9"]),
    ],
)
def test_timms_names_of_classes(netapix, changes, classes):
    edit_config(small_resnet(), **changes)
    netapix("import", "tiny", "model.npw")
    assert nx.load("model.npw", "reference").classes == classes


@pytest.mark.parametrize(
    ("settings", "scaled", "box"),
    [
        ({"input_size": [3, 16, 16], "crop_pct": 0.7}, (44, 22), (14, 3, 30, 19)),
        ({"input_size": [3, 16, 24], "crop_pct": 0.7, "crop_mode": "squash"}, (34, 22), (5, 3, 29, 19)),
        ({"input_size": [3, 16, 16], "crop_pct": 0.84}, (38, 19), (11, 2, 27, 18)),
    ],
)
def test_timms_crop(netapix, settings, scaled, box):
    """The sizes are those of torchvision's `Resize` and `CenterCrop`."""
    edit_config(small_resnet(), pretrained_cfg=settings | {"interpolation": "bilinear"})
    netapix("import", "tiny", "model.npw")
    photo = Image.fromarray(noise(40, 80, 3))
    expected = np.asarray(photo.resize(scaled, Image.Resampling.BILINEAR).crop(box))
    np.testing.assert_allclose(255 * nx.load("model.npw", "reference").prepare(photo)[0], expected, atol=1e-4)


def test_a_long_strip_is_not_enlarged_whole(netapix):
    netapix("import", small_resnet(), "model.npw")
    strip = np.zeros((2, 2_000_000), np.uint8)
    strip[:, 999_990:1_000_010] = 255
    assert nx.load("model.npw", "reference").prepare(Image.fromarray(strip)).min() == 1


@pytest.mark.parametrize("cause", ["head.weight", "auto_map", "global_pool"])
def test_a_model_that_is_more_than_its_family_serves_only_as_a_start(netapix, refusal, cause):
    weights_path = f"{small_resnet()}/model.safetensors"
    if cause == "head.weight":
        weights = safetensors.numpy.load(Path(weights_path).read_bytes())
        safetensors.numpy.save_file(weights | {cause: np.ones(3, np.float32)}, weights_path)
    else:
        edit_config("tiny", **{cause: "max"})
    assert cause in refusal("import", "tiny", "model.npw")
    netapix("inspect", config("[config] width=16 height=16 [pretrained] model=tiny [connected] output=2"))


@pytest.mark.parametrize(
    ("architecture", "advises_onnx"),
    [
        ("mobilenetv2_100", True),
        ("convnext_tiny", True),
        ("convnextv2_tiny", False),
        ("efficientnet_cc_b0_4e", False),
        ("swin_tiny", False),
    ],
)
def test_onnx_is_advised_only_for_families_that_import(refusal, architecture, advises_onnx):
    message = refusal("import", small_resnet(architecture=architecture), "model.npw")
    assert architecture in message and ("ONNX" in message) == advises_onnx


@pytest.mark.parametrize("has_both_files", [False, True])
def test_a_processor_that_is_nested_in_processor_config(netapix, transformers, has_both_files):
    processor = {"size": 24, "crop_pct": 0.7, "image_mean": [0.1, 0.2, 0.3]}
    path = save("photo.png", noise(30, 40, 3))
    expected = publish(transformers, "ResNet", processor)(path)
    Path("model/preprocessor_config.json").unlink()
    if has_both_files:
        Path("model/preprocessor_config.json").write_text(json.dumps({"size": 24, "image_mean": [0.9] * 3}))
    Path("model/processor_config.json").write_text(json.dumps({"image_processor": processor}))
    netapix("import", "model", "model.npw")
    np.testing.assert_allclose(nx.load("model.npw", "reference").predict(path), expected, atol=1e-4)
