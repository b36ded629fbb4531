"""Feeds each of our readers damaged files. Each must load, or get one of our errors, in little time and memory."""

import faulthandler
import gzip
import json
import random
import re
import shutil
import struct
import warnings
import zlib
from collections import Counter
from pathlib import Path

import numpy as np

import netapix as nx
from netapix.config.parsing import read_config
from netapix.config.settings import Settings
from netapix.data.source import ReadOptions
from netapix.data.sources import open_source
from netapix.features import legacy
from netapix.formats import log, trailer
from netapix.model.building import build
from netapix.tools import loss_plot, packing
from netapix.training.checkpoint import Checkpoint
from netapix.training.job import Job
from netapix.training.loop import Callback, Run
from netapix.training.ranks import Ranks
from netapix.training.request import Request
from tests.support.networks import EVERYTHING, ROOT, SMALL, classified, write

SECONDS = 20
BYTES = 3 * 2**30
FIXTURES = ROOT / "tests/fixtures/v1"
NUMBERS = [0, -1, 1, 2, 3, 7, 255, 65536, 2**24, 2**30, 2**31 - 1, -(2**31)]
WORDS = [
    *map(str, NUMBERS),
    "",
    "nan",
    "inf",
    "1e999",
    "1e-999",
    "9" * 400,
    "0,5",
    "0.5",
    "same",
    "global",
    "input",
    '"',
    "\0",
    "é٣",
]
ODD_VALUES = [
    None,
    True,
    -1,
    0,
    2**70,
    0.5,
    float("nan"),
    "",
    "x",
    [],
    [0],
    [[1.0], [0.0]],
    [1, 1],
    {},
    {"a": 1},
    [10**6] * 3,
]


def cap_resources():
    import resource

    resource.setrlimit(resource.RLIMIT_AS, (BYTES, BYTES))


def damaged_bytes(chance, content, byte_order="<"):
    content = bytearray(content)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(min(len(content), chance.choice([24, 140, 10**9])) or 1)
        match chance.randrange(5):
            case 0:
                del content[at : at + chance.choice([1, 4, 10**9])]
            case 1:
                content[at:at] = chance.randbytes(chance.choice([1, 4, 60]))
            case 2:
                content[at : at + 1] = chance.randbytes(1)
            case _:
                content[at // 4 * 4 : at // 4 * 4 + 4] = struct.pack(f"{byte_order}i", chance.choice(NUMBERS))
    return bytes(content)


def damaged_text(chance, text):
    for _ in range(chance.choice([1, 1, 2, 4])):
        lines = text.split("\n")
        words = list(re.finditer(r"[\w.]+", text))
        if words and chance.random() < 0.6:
            word = chance.choice([found for found in words if text[found.start() - 1] in "=:,;"] or words)
            text = (
                text[: word.start()]
                + chance.choice([chance.choice(WORDS), chance.choice(words)[0]])
                + text[word.end() :]
            )
        else:
            at = chance.randrange(len(lines))
            other = chance.randrange(len(lines))
            lines[at : at + chance.randrange(3)] = lines[other : other + chance.randrange(4)]
            text = "\n".join(lines)
    return text


def damaged_text_file(chance, text):
    return damaged_bytes(chance, text.encode()) if chance.random() < 0.1 else damaged_text(chance, text).encode()


def damaged_json(chance, value):
    if isinstance(value, dict) and value and chance.random() < 0.95:
        name = chance.choice(list(value))
        return value | {name: damaged_json(chance, value[name])}
    if isinstance(value, list) and value and chance.random() < 0.6:
        at = chance.randrange(len(value))
        return [*value[:at], damaged_json(chance, value[at]), *value[at + 1 :]]
    return (
        damaged_text(chance, value) if isinstance(value, str) and chance.random() < 0.8 else chance.choice(ODD_VALUES)
    )


def damaged_with_trailer(chance, path):
    """Mostly with a fresh checksum, so that the damage reaches the code behind it."""
    body, facts, version = trailer.read(path)
    choice = chance.random()
    if choice < 0.4:
        return damaged_bytes(chance, bytes(body) if choice < 0.3 else path.read_bytes())
    body = damaged_bytes(chance, body) if choice < 0.5 else bytes(body)
    text = json.dumps(facts if choice < 0.5 else damaged_json(chance, facts)).encode()
    content = body + trailer.START + struct.pack("<I", version) + text + struct.pack("<I", len(text))
    return content + struct.pack("<I", zlib.crc32(content)) + trailer.END


def _is_small(graph):
    return (
        graph.parameter_count() + sum(vertex.size for vertex in (graph.input, *graph.layers)) < 10**5
        and len(graph.layers) < 200
        and sum(map(graph.flops, graph.layers)) < 10**7
    )


def _use(model):
    if _is_small(model.network.graph):
        with np.errstate(all="ignore"):
            assert model.predict(np.ones((2, *model.network.input_shape))).shape == (2, *model.network.output_shape)


def npx():
    def read(path):
        graph, loss, *_ = build(read_config(path))
        if _is_small(graph) and zlib.crc32(path.read_bytes()) % 4 == 0:
            _use(nx.Model(nx.nn.Network.from_graph(graph, 0, "auto", "reference"), None, loss))

    texts = [
        EVERYTHING,
        SMALL,
        (ROOT / "configs/classic-mlp.npx").read_text(),
        (ROOT / "configs/resnet.npx").read_text(),
    ]
    return (lambda chance: damaged_text_file(chance, chance.choice(texts))), read


def npw():
    seeds = sorted(FIXTURES.parent.glob("*/*.npw"))
    return (lambda chance: damaged_with_trailer(chance, chance.choice(seeds))), lambda path: _use(
        nx.load(path, "reference")
    )


def npt():
    facts = {"input_shape": [6], "target_shape": [3], "classes": list("abc"), "columns": list("uvwxyz")}
    task = legacy.read_task({"description": facts})
    content = np.concatenate(classified(5, (6,), 3), axis=1).tobytes()

    def damage(chance):
        Path("input.npt.json").write_text(json.dumps(damaged_json(chance, facts) if chance.random() < 0.5 else facts))
        return damaged_bytes(chance, content) if chance.random() < 0.6 else content

    return damage, lambda path: open_source(path, ReadOptions()).load(task)


def idx():
    files = struct.pack(">4I", 0x803, 4, 2, 3) + bytes(range(24)), struct.pack(">2I", 0x801, 4) + bytes([0, 1, 2, 1])

    def damage(chance):
        pair = list(files)
        side = chance.randrange(2)
        pair[side] = damaged_bytes(
            chance, gzip.compress(pair[side], mtime=0) if chance.random() < 0.2 else pair[side], ">"
        )
        Path("labels").write_bytes(pair[1])
        return pair[0]

    return damage, lambda path: packing.idx_to_npt(path, Path("labels"), Path("out.npt"))


def training_log():
    def read(path):
        found = log.read(path)
        loss_plot.moving_average(np.array(found.losses)), loss_plot.best_epochs(found)

    text = (FIXTURES / "run/train.log").read_text()[:600]
    return (lambda chance: damaged_text_file(chance, text)), read


def state():
    request = Request(FIXTURES / "run/params/config.npx", FIXTURES / "data.npt", device="reference")
    seeds = sorted(FIXTURES.parent.glob("*/run/resume.state"))
    shutil.copy(FIXTURES / "run/0.npw", "0.npw")

    def read(path):
        saved = Checkpoint(path)
        run = Run(Job(request, Ranks(), saved), None, Callback())
        run.resume(saved)
        if not run._reason_to_stop():
            run.burst()

    return (lambda chance: damaged_with_trailer(chance, chance.choice(seeds))), read


def table():
    def read(path):
        source = open_source(path, ReadOptions(Settings(target="y")))
        source.load(source.task)

    texts = "a,b,y\n1,2.5,3\n4,5,6\n7,8,9\n", 'Title\n\na;b;y\n1,5;"2";cat\n1.000,25;3;dog\n'
    texts += ('d,k,t,y\n2024-01-31,"a, b",yes,1\n13/02/2024,NA,,2\n,"a, b",no,?\n',)
    return (lambda chance: damaged_text_file(chance, chance.choice(texts))), read


READERS = {"npx": npx, "npw": npw, "npt": npt, "idx": idx, "log": training_log, "state": state, "csv": table}


def fuzz(reader, count):
    """Counts the inputs that loaded and those that were refused. Anything else raises, or ends the process."""
    damage, read = READERS[reader]()
    path = write(f"input.{reader}", "")
    outcomes = Counter()
    for seed in range(count):
        path.write_bytes(damage(random.Random(seed)))
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        try:
            with warnings.catch_warnings(action="error"):
                read(path)
            outcomes["loaded"] += 1
        except nx.NetapixError:
            outcomes["refused"] += 1
        except BaseException as error:
            error.add_note(f"{reader} with seed {seed}")
            raise
        finally:
            faulthandler.cancel_dump_traceback_later()
    return dict(outcomes)
