"""What to fuzz. Each reader is a function that prepares its seeds in the working folder, and returns a `trial`.

A trial takes a `random.Random`, damages one seed and reads it. The seeds are the runs of every kind of task that the
releases have left among the fixtures.
"""

import base64
import contextlib
import csv
import gzip
import io
import json
import shutil
import struct
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

import netapix as nx
from netapix.cli import main
from netapix.config.parsing import read_config
from netapix.config.settings import Settings
from netapix.data import leakage
from netapix.data.source import ReadOptions
from netapix.data.sources import open_source
from netapix.evaluation.accuracy import compare
from netapix.features import legacy
from netapix.formats import log, npw
from netapix.model.building import build
from netapix.model.model import read_score
from netapix.tools import loss_plot, packing
from netapix.training.checkpoint import Checkpoint
from netapix.training.job import Job
from netapix.training.loop import Callback, Run
from netapix.training.ranks import Ranks
from netapix.training.request import Request
from netapix.web.requests import Body
from netapix.web.service import MEDIA_TYPES, Service
from tests.stress.damage import damaged_bytes, damaged_json, damaged_text_file, damaged_with_trailer, damaged_workbook
from tests.support import tasks
from tests.support.networks import EVERYTHING, ROOT, SMALL, classified
from tests.support.photos import noise
from tests.support.published import small_resnet

FIXTURES = ROOT / "tests/fixtures"
REFERENCE = "--device", "reference"


class StoredRun(NamedTuple):
    folder: Path
    data: Path
    query: Path

    @property
    def weights(self):
        return self.folder / "run/last.npw"


def stored_runs(version="*"):
    """The released runs by name, such as `v3-masks`, unpacked into the working folder."""
    runs = {}
    for archive in sorted(FIXTURES.glob(f"{version}/kinds/*.zip")):
        folder = Path(f"{archive.parents[1].name}-{archive.stem}").resolve()
        shutil.unpack_archive(archive, folder)
        expected = json.loads((folder / "expected.json").read_text())
        runs[folder.name] = StoredRun(folder, folder / expected["data"], folder / expected["query"])
    return runs


def saved(name, content):
    Path(name).write_bytes(content)
    return Path(name)


def command(*arguments):
    """Run a command in this process, without its output. Its errors are raised as they are."""
    name, *arguments = map(str, arguments)
    subcommand = main.commands[name]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        subcommand.invoke(subcommand.make_context(name, arguments))


def is_small(graph):
    values = graph.parameter_count() + sum(vertex.size for vertex in (graph.input, *graph.layers))
    return values < 10**5 and len(graph.layers) < 200 and sum(graph.forward_flops().values()) < 10**7


def use(model):
    if is_small(model.network.graph):
        with np.errstate(all="ignore"):
            assert len(model.predict(np.ones((2, *model.network.input_shape)))) == 2


def load_table(path, target):
    source = open_source(path, ReadOptions(Settings(target=target)))
    source.load(source.task)


# Our own formats


def config():
    texts = [EVERYTHING, SMALL, *((ROOT / f"configs/{name}.npx").read_text() for name in ("classic-mlp", "resnet"))]

    def trial(rng):
        graph, loss, *_ = build(read_config(saved("input.npx", damaged_text_file(rng, rng.choice(texts)))))
        if is_small(graph) and rng.random() < 0.25:
            use(nx.Model(nx.nn.Network.from_graph(graph, 0, "auto", "reference"), None, loss))

    return trial


def weights():
    runs = stored_runs()
    finished = runs["v3-table"]
    command("train", finished.folder / "net.npx", finished.data, "--set", "epochs=1", "--out", "weights", *REFERENCE)
    bare_files = [*sorted(FIXTURES.glob("*/*.npw")), Path("weights/best.npw")]  # the last has a score

    def trial(rng):
        run = rng.choice(list(runs.values())) if rng.random() < 0.7 else None
        path = saved("input.npw", damaged_with_trailer(rng, run.weights if run else rng.choice(bare_files)))
        model = nx.load(path, "reference")
        read_score(npw.read(path), path)
        use(model)
        if run and is_small(model.network.graph):
            command("run", run.query, path, "--json", *REFERENCE)

    return trial


def checkpoint():
    runs = [(run.folder / "run", run.data) for run in stored_runs().values()]
    runs += [(FIXTURES / version / "run", FIXTURES / "v1/data.npt") for version in ("v1", "v2")]

    def trial(rng):
        folder, data = rng.choice(runs)
        shutil.copy(folder / "0.npw", "0.npw")
        stored = Checkpoint(saved("input.state", damaged_with_trailer(rng, folder / "resume.state")))
        config_path = folder.with_name("net.npx")
        config_path = config_path if config_path.exists() else folder / "params/config.npx"
        run = Run(Job(Request(config_path, data, device="reference"), Ranks(), stored), None, Callback())
        run.resume(stored)
        if not run._reason_to_stop():
            run.burst()

    return trial


def training_log():
    text = (FIXTURES / "v1/run/train.log").read_text()[:600]

    def trial(rng):
        content = log.read(saved("input.log", damaged_text_file(rng, text)))
        loss_plot.moving_average(np.array(content.losses))
        loss_plot.best_epochs(content)

    return trial


def packed_samples():
    description = {"input_shape": [6], "target_shape": [3], "classes": list("abc"), "columns": list("uvwxyz")}
    task = legacy.read_task({"description": description})
    content = np.concatenate(classified(5, (6,), 3), axis=1).tobytes()

    def trial(rng):
        damaged = damaged_json(rng, description) if rng.random() < 0.5 else description
        saved("input.npt.json", json.dumps(damaged).encode())
        path = saved("input.npt", damaged_bytes(rng, content) if rng.random() < 0.6 else content)
        open_source(path, ReadOptions()).load(task)

    return trial


def raw_values():
    """`.npi` and `.npo` files, targets as text, and a run's digests."""
    run = stored_runs("v3")["v3-table"]
    sample = np.float32(nx.load(run.weights, "reference").prepare(run.query)[0]).tobytes()
    digests = (run.folder / "run" / leakage.FILE).read_bytes()
    Path("params").mkdir()

    def trial(rng):
        saved(leakage.FILE, damaged_bytes(rng, digests))
        leakage.read(Path())
        if rng.random() < 0.5:
            command("run", saved("input.npi", damaged_bytes(rng, sample)), run.weights, *REFERENCE)
        elif rng.random() < 0.5:
            compare(saved("a.npo", damaged_bytes(rng, bytes(12))), saved("a.txt", b"0 1 0"))
        else:
            compare(saved("a.npo", bytes(12)), saved("a.txt", damaged_text_file(rng, "0.5 1.0\n2e-3\n")))

    return trial


def search():
    run = stored_runs("v3")["v3-numbers"]
    database = run.folder / "tuned/trials.db"
    content = database.read_bytes()

    def trial(rng):
        shutil.rmtree("tuned", ignore_errors=True)
        shutil.copytree(database.parent, "tuned")
        saved("tuned/trials.db", damaged_bytes(rng, content))
        arguments = "--trials", 2, "--set", "epochs=2", "--out", "tuned"
        command("tune", run.folder / "net.npx", run.data, *arguments, *REFERENCE)

    return trial


# Tables


def training_csv():
    texts = [
        "a,b,y\n1,2.5,3\n4,5,6\n7,8,9\n",
        'Title\n\na;b;y\n1,5;"2";cat\n1.000,25;3;dog\n',
        'd,k,t,y\n2024-01-31,"a, b",yes,1\n13/02/2024,NA,,2\n,"a, b",no,?\n',
        "k,a,y\n" + "".join(f"k{number % 2},{number},{number / 2}\n" for number in range(7)) + "Total,21,10.5\n",
    ]

    def trial(rng):
        content = damaged_text_file(rng, rng.choice(texts))
        if rng.random() < 0.9:
            return load_table(saved("input.csv", content), "y")
        return load_table(saved("input.csv.gz", damaged_bytes(rng, gzip.compress(content, mtime=0))), "y")

    return trial


def query_csv():
    """A table for a trained model of each kind that takes one, through `run` and `evaluate`."""
    runs = [run for run in stored_runs("v3").values() if run.data.suffix == ".csv"]

    def trial(rng):
        run = rng.choice(runs)
        path = saved(run.folder / "input.csv", damaged_text_file(rng, run.query.read_text("utf-8")))
        verb, *options = rng.choice([("run", "--csv", "-"), ("evaluate", "--json")])
        command(verb, path, run.weights, *options, *rng.choice([(), ("--skip-bad",)]), *REFERENCE)

    return trial


def typed_frame():
    import polars as pl

    days = pl.date_range(np.datetime64("2024-01-01").item(), np.datetime64("2024-01-06").item(), eager=True)
    return pl.DataFrame({"a": [1, 2, None] * 2, "k": ["p", "q"] * 3, "b": [True, False] * 3, "d": days, "y": [0.5] * 6})


def json_lines():
    rows = json.loads(typed_frame().write_json())

    def trial(rng):
        lines = "\n".join(map(json.dumps, [*rows, damaged_json(rng, rows[0])]))
        load_table(saved("input.jsonl", damaged_text_file(rng, lines) if rng.random() < 0.4 else lines.encode()), "y")

    return trial


def parquet():
    typed_frame().write_parquet("seed.parquet", compression="uncompressed")
    content = Path("seed.parquet").read_bytes()

    def trial(rng):
        start = rng.randrange(len(content))  # its header is at its end
        load_table(saved("input.parquet", content[:start] + damaged_bytes(rng, content[start:])), "y")

    return trial


def workbook():
    import pandas as pd

    pd.DataFrame(typed_frame().to_dict(as_series=False)).to_excel("seed.xlsx", index=False)
    content = Path("seed.xlsx").read_bytes()
    return lambda rng: load_table(saved("input.xlsx", damaged_workbook(rng, content)), "y")


# Images


def encoded(image, suffix, **options):
    file = io.BytesIO()
    image.save(file, Image.registered_extensions()[suffix], **options)
    return suffix, file.getvalue()


def idx():
    pair = struct.pack(">4I", 0x803, 4, 2, 3) + bytes(range(24)), struct.pack(">2I", 0x801, 4) + bytes([0, 1, 2, 1])

    def trial(rng):
        contents = list(pair)
        side = rng.randrange(2)
        content = gzip.compress(pair[side], mtime=0) if rng.random() < 0.2 else pair[side]
        contents[side] = damaged_bytes(rng, content, ">")
        packing.idx_to_npt(saved("images", contents[0]), saved("labels", contents[1]), Path("out.npt"))

    return trial


def image():
    model = nx.load(stored_runs("v3")["v3-photos"].weights, "reference")
    colour = Image.fromarray(noise(9, 12, 3))
    deep = Image.fromarray(noise(9, 12).astype(np.uint16) * 200)
    rotated = Image.Exif()
    rotated[0x0112] = 6
    seeds = [encoded(colour, suffix) for suffix in (".png", ".jpg", ".gif", ".bmp", ".tif", ".webp", ".ppm")]
    seeds += [encoded(colour, suffix, exif=rotated) for suffix in (".png", ".jpg")]
    seeds += [encoded(deep, ".png"), encoded(deep, ".tif"), encoded(colour.convert("RGBA"), ".png")]

    def trial(rng):
        suffix, content = rng.choice(seeds)
        model.predict(saved(f"input{suffix}", damaged_bytes(rng, content, rng.choice("<>"))))

    return trial


def mask():
    """One damaged mask among sound ones, from which the classes are inferred."""
    classes = tasks.scene(0, height=12, width=16)[1]
    paletted = tasks.with_palette(classes)
    seeds = [encoded(paletted, suffix) for suffix in (".png", ".gif", ".bmp", ".tif")]
    seeds += [encoded(paletted.convert("RGB"), ".jpg"), encoded(Image.fromarray(classes), ".pgm")]
    _, photo = encoded(Image.fromarray(noise(12, 16, 3)), ".png")
    Path("net.npx").write_text("[config]\nwidth=4\nheight=4\nchannels=3\n[convolutional]\nactivation=channel_softmax\n")

    def trial(rng):
        suffix, content = rng.choice(seeds)
        shutil.rmtree("pairs", ignore_errors=True)
        for folder in ("images", "masks"):
            Path("pairs", folder).mkdir(parents=True)
        for name, mask_content in (("a", content), ("b", damaged_bytes(rng, content, rng.choice("<>")))):
            saved(f"pairs/images/{name}.png", photo)
            saved(f"pairs/masks/{name}{suffix}", mask_content)
        source = open_source(Path("pairs"), ReadOptions(Settings(task="masks")))
        for index in range(2):
            source.task.target.read_file(source.paths(index)[1])

    return trial


# Requests, and other people's models


def json_rows(text, folder):
    """A CSV's rows as a request sends them, with each image's file in place of its path."""

    def value(cell):
        return base64.b64encode((folder / cell).read_bytes()).decode() if cell.endswith(".png") else cell

    rows = csv.DictReader(io.StringIO(text), delimiter=";" if ";" in text.partition("\n")[0] else ",")
    return [{name: value(cell) for name, cell in row.items()} for row in rows]


def request():
    services = []
    for run in stored_runs("v3").values():
        model = nx.load(run.weights, "reference")
        if model.task.query_form == "image":
            seed = next(run.folder.rglob("*.png")).read_bytes()
        elif run.query.suffix == ".csv":
            seed = run.query.read_text("utf-8")
        else:
            continue
        services.append((Service(model, "model.npw"), seed, run.folder))

    def trial(rng):
        service, seed, folder = rng.choice(services)
        if isinstance(seed, bytes):
            inputs = {"inputs": [[0.5] * int(np.prod(service.description["input_shape"]))]}
            as_json = Body(json.dumps(damaged_json(rng, inputs)).encode(), "application/json")
            body = rng.choice([Body(damaged_bytes(rng, seed)), as_json])
        elif rng.random() < 0.4:
            charset = rng.choice(["", "", "; charset=utf-8", "; charset=utf-16", "; charset=hex", "; charset=\0"])
            body = Body(damaged_text_file(rng, seed), f"text/csv{charset}")
        else:
            rows = json_rows(seed, folder)[: rng.choice([1, 9])]
            body = Body(json.dumps(damaged_json(rng, {"rows": rows})).encode(), "application/json")
        service.predict(body, rng.choice(list(MEDIA_TYPES)), overlay=True)

    return trial


def published_model():
    folder = Path(small_resnet())
    settings = json.loads((folder / "config.json").read_text())
    settings["pretrained_cfg"] |= {"mean": [0.5] * 3, "std": [0.2] * 3, "crop_pct": 0.9, "crop_mode": "center"}
    tensors = (folder / "model.safetensors").read_bytes()

    def trial(rng):
        damages_tensors = rng.random() < 0.3
        saved(folder / "model.safetensors", damaged_bytes(rng, tensors) if damages_tensors else tensors)
        saved(folder / "config.json", json.dumps(settings if damages_tensors else damaged_json(rng, settings)).encode())
        command("import", folder, "out.npw")

    return trial


def onnx_model():
    """Our exports with their metadata, and without, when they are translated as anyone's would be."""
    import onnx

    seeds = []
    runs = stored_runs("v3")
    for name in ("photos", "masks", "numbers"):
        command("export", runs[f"v3-{name}"].weights, f"{name}.onnx")
        model = onnx.load(f"{name}.onnx")
        seeds.append(model.SerializeToString())
        del model.metadata_props[:]
        seeds.append(model.SerializeToString())

    def trial(rng):
        content = bytearray(rng.choice(seeds))
        for _ in range(rng.choice([1, 1, 3])):  # in place, since protobuf stores lengths
            content[rng.randrange(len(content))] = rng.choice([0, 1, 2, 3, 127, rng.randrange(256)])
        command(
            "import", saved("input.onnx", content if rng.random() < 0.9 else damaged_bytes(rng, content)), "out.npw"
        )

    return trial


# Each reader, with its number of inputs in the long run, which takes a minute or two.
READERS = {
    config: 50_000, weights: 50_000, checkpoint: 10_000, training_log: 100_000, packed_samples: 100_000,
    raw_values: 20_000, search: 1_000, training_csv: 10_000, query_csv: 5_000, json_lines: 5_000, parquet: 20_000,
    workbook: 5_000, idx: 100_000, image: 100_000, mask: 20_000, request: 20_000, published_model: 10_000,
    onnx_model: 20_000,
}  # fmt: skip
