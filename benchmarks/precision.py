"""What integer products gain and cost. Each part yields a table's header and then its rows."""

import statistics
import tempfile
from pathlib import Path

import numpy as np

from benchmarks import embedders
from benchmarks.commands import scratch
from benchmarks.quality import netapix, parse_entry
from benchmarks.race import race
from netapix.formats import log

CONTENDERS = {
    "float32": ("netapix", "float32"),
    "int16": ("netapix", "int16"),
    "int8": ("netapix", "int8"),
    "ONNX Runtime": ("onnx_runtime", "float32"),
    "ONNX Runtime, int8": ("onnx_runtime", "int8"),
    "OpenVINO, int8": ("openvino", "int8"),
}


def integers(options):
    """The milliseconds for one input, and the error of its features. Each `--data` is as `embedders` takes it."""
    titles = [title for title in CONTENDERS if title not in options.without]
    yield "Network", *titles
    for path in map(Path.resolve, map(Path, options.data)):
        for name in embedders.PHOTO_NETWORKS if path.is_dir() else [embedders.ENCODER]:
            yield name, *_race_embedders(path, name, titles, options)


def _race_embedders(path, name, titles, options):
    with tempfile.TemporaryDirectory() as folder:
        files = {title: f"{folder}/{index}.npy" for index, title in enumerate(titles)}
        entrants = {}
        for title in titles:
            runtime, precision = CONTENDERS[title]
            settings = {"threads": options.threads, "name": name, "precision": precision, "file": files[title]}
            entrants[title] = f"{runtime}_embed", settings
        results = race(path, entrants, options.rounds)
        features = {title: np.load(file) for title, file in files.items()}

    exact = features["float32"]
    for title, result in results.items():
        error = np.mean(np.linalg.norm(features[title] - exact, axis=1) / np.linalg.norm(exact, axis=1))
        milliseconds = f"{1000 * result.seconds / len(exact):.3g}"
        yield milliseconds if CONTENDERS[title][1] == "float32" else f"{milliseconds} ({100 * error:.2g}%)"


def validation(options):
    """The mean validation loss and accuracy of `init`'s config at each precision. `--data` is as for `recipes`."""
    precisions = "float32", "int16", "int8"
    yield "Data", *precisions
    for train, _, flags in map(parse_entry, options.data):
        with scratch():
            netapix("init", train, *flags)
            cells = [_mean_validation(train, precision, options.seeds) for precision in precisions]
        yield train.parent.name, *cells


def _mean_validation(train, precision, seed_count):
    last_epochs = []
    for seed in range(seed_count):
        netapix("train", "net.npx", train, f"--set=seed={seed}", f"--set=precision={precision}", "--quiet")
        last_epochs.append(log.read(Path("weights/train.log")).epochs[-1])
    loss = statistics.mean(epoch.loss for epoch in last_epochs)
    accuracy = statistics.mean(epoch.accuracy for epoch in last_epochs)
    return f"{loss:.4f}, {accuracy:.1%}"
