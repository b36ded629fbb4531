"""Pretrained networks from photos or texts to features, in netapix, ONNX Runtime and OpenVINO.

Each public function is a contender: it sets one up and returns `embed()`, which gives the features of all the inputs.
`path` is a folder of class folders for a network of photos, and a CSV file with a column `text` for the text encoder.
"""

import os
import tempfile
from pathlib import Path

import numpy as np

import netapix as nx
from netapix.backends import get_backend
from netapix.nn.network import Network
from netapix.pretrained.importing import import_pretrained
from netapix.pretrained.sources import open_backbone
from netapix.spec import Spec

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
ENCODER_EXPORT = "Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"  # the same weights, with an open length
RESNET = "timm/resnet18.a1_in1k"
PHOTO_NETWORKS = {"facebook/dinov2-small": (168, "token_and_mean"), RESNET: (224, "features")}  # the side, the layer
PHOTO_COUNT = 32
TEXT_COUNT = 2000
CALIBRATION_BATCHES = 16
# The peers are no quicker with larger ones.
PHOTO_BATCH = 8
TEXT_BATCH = 32


def netapix(path, threads, name, precision):
    model = import_pretrained(name, size=None) if name == ENCODER else _photo_model(name)
    model.network.move(get_backend("cpu", threads))
    model = model.with_precision(precision)
    inputs = _read_texts(path) if name == ENCODER else _read_photos(path, name)
    return lambda: model.predict(inputs)


def onnx_runtime(path, threads, name, precision):
    """In int8, a transformer is quantized dynamically and a ResNet statically, as its guide advises."""
    import onnxruntime
    from onnxruntime import quantization

    class Calibration(quantization.CalibrationDataReader):
        def __init__(self):
            self.feeds = iter(_calibration_feeds(path, name))

        def get_next(self):
            return next(self.feeds, None)

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    with tempfile.TemporaryDirectory() as folder:
        file = _export(name, folder)
        if precision == "int8":
            prepared = Path(folder, "prepared.onnx")
            quantized = Path(folder, "quantized.onnx")
            if name == RESNET:
                quantization.quant_pre_process(file, prepared, skip_symbolic_shape=True)
                unsigned = quantization.QuantType.QUInt8
                quantization.quantize_static(
                    prepared, quantized, Calibration(), per_channel=True, activation_type=unsigned
                )
            else:
                quantization.quantize_dynamic(file, quantized, op_types_to_quantize=["MatMul"], per_channel=True)
            file = quantized
        session = onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])
    return _in_batches(path, name, lambda feed: session.run(None, feed)[0])


def openvino(path, threads, name, precision):
    """Quantized by NNCF, with SmoothQuant for a transformer. The other layers take bfloat16 where there is that."""
    assert precision == "int8"
    os.environ.update(CI="true", NNCF_CI="1")  # without which both send telemetry
    import nncf
    import openvino

    with tempfile.TemporaryDirectory() as folder:
        model = openvino.Core().read_model(_export(name, folder))
    model_type = None if name == RESNET else nncf.ModelType.TRANSFORMER
    calibration = nncf.Dataset(_calibration_feeds(path, name))
    model = nncf.quantize(model, calibration, subset_size=CALIBRATION_BATCHES, model_type=model_type)
    compiled = openvino.compile_model(model, "CPU", {"INFERENCE_NUM_THREADS": threads})
    return _in_batches(path, name, lambda feed: compiled(feed)[0])


def _photo_model(name):
    side, layer = PHOTO_NETWORKS[name]
    backbone = open_backbone(name, Spec.of(side, side, 3))
    graph, _ = backbone.graph.copy_up_to(backbone.find(layer))
    return nx.Model(Network.from_graph(graph, 0, "auto", "reference", backbone.values))


def _export(name, folder):
    from huggingface_hub import hf_hub_download

    from netapix.onnx.export import export

    if name == ENCODER:
        return hf_hub_download(*ENCODER_EXPORT)
    export(_photo_model(name), Path(folder, "model.onnx"))
    return Path(folder, "model.onnx")


def _shuffled(items):
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))]


def _read_photos(path, name, start=0, count=PHOTO_COUNT):
    from PIL import Image, ImageOps

    side, _ = PHOTO_NETWORKS[name]
    files = _shuffled(sorted(path.glob("*/*")))[start : start + count]
    return np.float32([ImageOps.fit(Image.open(file).convert("RGB"), (side, side)) for file in files]) / 255


def _read_texts(path, start=0, count=TEXT_COUNT):
    import polars as pl

    return _shuffled(pl.read_csv(path)["text"].to_list())[start : start + count]


def _tokenizer():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(hf_hub_download(ENCODER, "tokenizer.json"))
    tokenizer.no_padding()
    tokenizer.enable_truncation(256)
    return tokenizer


def _text_feeds(tokenizer, texts):
    """The order of the texts by their length, and the encoder's inputs for batches in that order."""
    all_ids = [encoding.ids for encoding in tokenizer.encode_batch_fast(texts)]
    order = np.argsort([len(ids) for ids in all_ids])
    feeds = []
    for start in range(0, len(order), TEXT_BATCH):
        batch = [all_ids[row] for row in order[start : start + TEXT_BATCH]]
        ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
        feeds.append({"input_ids": ids, "attention_mask": np.int64(ids > 0), "token_type_ids": 0 * ids})
    return order, feeds


def _photo_feeds(photos):
    return [{"input": photos[start : start + PHOTO_BATCH]} for start in range(0, len(photos), PHOTO_BATCH)]


def _calibration_feeds(path, name):
    """Batches of other inputs than those that are timed."""
    if name == ENCODER:
        return _text_feeds(_tokenizer(), _read_texts(path, TEXT_COUNT, CALIBRATION_BATCHES * TEXT_BATCH))[1]
    return _photo_feeds(_read_photos(path, name, PHOTO_COUNT, CALIBRATION_BATCHES * PHOTO_BATCH))


def _in_batches(path, name, forward):
    """A peer's `embed()`. `forward` takes one batch's inputs by name."""
    if name != ENCODER:
        feeds = _photo_feeds(_read_photos(path, name))
        return lambda: np.concatenate([forward(feed) for feed in feeds])
    tokenizer = _tokenizer()
    texts = _read_texts(path)

    def embed():
        order, feeds = _text_feeds(tokenizer, texts)
        sums = [np.einsum("st,stc->sc", np.float32(feed["attention_mask"]), forward(feed)) for feed in feeds]
        vectors = np.concatenate(sums)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed
