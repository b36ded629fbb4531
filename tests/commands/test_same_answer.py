"""A row's answer depends on that row and the model alone, whatever is around it and whichever way it comes."""

import csv
import datetime
import io
import json
import random
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import netapix as nx
from netapix.web.service import Service
from tests.support import tasks
from tests.support.processes import json_reply

pytestmark = pytest.mark.filterwarnings("ignore::netapix.DataWarning")

CATEGORIES = [
    ["10%", "20%", "none", "5%"], ["1", "2", "3+", "01"], ["NA", "EU", "None", ""], ["#1", "a;b", "c, d", 'say "hi"'],
    ["4006381333931001", "4006381333931002", "4006381333931003"], ["1.5", "1.50 m", "tall", "Total"],
]  # fmt: skip
WORDS = ["#late", "total", "good;", "bad,", "very", '"slow"', "fine", "雨"]
UNUSED = [["1,3", "2,75"], ["1.234", "5.678"], ["0.5", "1,000.25"], ["Total", "x"], ["13/02/2024", "01/02/2024"], [""]]


class Scenario:
    """A random table as someone might keep it. Its numbers can all be read in two ways, but for the first row's."""

    def __init__(self, seed):
        self.chance = chance = random.Random(seed)
        self.mark, self.separator = chance.choice([(".", ","), (",", ";"), (".", "\t"), (",", "\t"), (",", ",")])
        self.date_format = chance.choice(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y"])
        self.categories = chance.choice(CATEGORIES)
        self.offset = chance.choice([0, 10**9])
        self.has_text = seed % 2 == 0

    def row(self):
        """With typed values."""
        chance = self.chance
        return {
            "size": chance.randrange(1000, 99_000) / 1000 if chance.random() < 0.9 else None,
            "count": self.offset + chance.randrange(100),
            "day": datetime.date(2024, chance.randint(1, 12), chance.randint(1, 12)),
            "grade": chance.choice(self.categories),
            **({"note": " ".join(chance.choices(WORDS, k=chance.randint(1, 30)))} if self.has_text else {}),
        }

    def written(self, row):
        size = "" if row["size"] is None else f"{row['size']:.3f}".replace(".", self.mark)
        return row | {"size": size, "count": str(row["count"]), "day": row["day"].strftime(self.date_format)}

    def text(self, rows):
        file = io.StringIO()
        csv.writer(file, delimiter=self.separator).writerows([list(rows[0]), *(row.values() for row in rows)])
        return file.getvalue()

    def train(self, netapix):
        rows = [self.row() for _ in range(80)]
        rows[0]["day"] = datetime.date(2024, 1, 31)
        targets = [round((row["size"] or 0) + row["count"] - self.offset + row["day"].month) for row in rows]
        rows = [self.written(row) | {"y": target} for row, target in zip(rows, targets, strict=True)]
        rows[0]["size"] = f"1{self.mark}5"
        Path("train.csv").write_text(self.text(rows), "utf-8", newline="")
        kinds = "--set", "categories=grade", *(["--set", "texts=note"] if self.has_text else [])
        netapix("init", "train.csv", "--task", "numbers", *kinds, "--set", "folds=2", "--set", "epochs=8")
        netapix("train", "net.npx", "train.csv")
        return nx.load("weights/best.npw")

    def surrounded(self, rows):
        """With unused columns, and all in a random order."""
        unused = {f"extra {number}": cells for number, cells in enumerate(self.chance.sample(UNUSED, 3))}
        names = self.chance.sample([*rows[0], *unused], len(rows[0]) + len(unused))
        return [
            {name: row[name] if name in row else self.chance.choice(unused[name]) for name in names} for row in rows
        ]


@pytest.mark.parametrize("seed", range(12))
def test_a_row_gets_one_answer(netapix, seed):
    scenario = Scenario(seed)
    model = scenario.train(netapix)
    service = Service(model, "model")
    typed = [scenario.row() for _ in range(12)]
    written = list(map(scenario.written, typed))
    alone = np.concatenate([model.predict([row]) for row in typed])
    assert len(np.unique(alone.round(2))) > 9  # else any reading would pass

    session = None
    if find_spec("onnxruntime"):
        from onnxruntime import InferenceSession

        netapix("export", "weights/best.npw", "model.onnx")
        session = InferenceSession("model.onnx")

    for count in (1, 1, 2, 5, 12):
        indices = scenario.chance.sample(range(len(typed)), count)
        rows = scenario.surrounded([written[index] for index in indices])
        frame = pl.DataFrame([typed[index] for index in indices], schema_overrides={"size": pl.Float64})
        Path("rows.csv").write_text(scenario.text(rows), "utf-8", newline="")
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        frame.write_parquet("rows.parquet")
        answers = {
            "dicts": model.predict(rows),
            "frame": model.predict(frame),
            "file": model.predict("rows.csv"),
        }
        for name in ("rows.csv", "rows.jsonl", "rows.parquet"):
            netapix("run", name, "weights/best.npw", "--csv", "answers.csv")
            answers[f"run {name}"] = [[float(row["prediction"])] for row in tasks.rows_in("answers.csv")]
        bodies = {"text/csv": Path("rows.csv").read_bytes(), "application/json": json.dumps({"rows": rows}).encode()}
        for kind, body in bodies.items():
            answers[f"serve {kind}"] = [answer["output"] for answer in json_reply(service, body, kind)]
        # With its own answer as each row's target, any other reading by `evaluate` shows as an error.
        targets = [f"{target:.4f}".replace(".", scenario.mark) for (target,) in alone[indices]]
        labelled = [row | {"y": target} for row, target in zip(rows, targets, strict=True)]
        Path("labelled.csv").write_text(scenario.text(labelled), "utf-8", newline="")
        metrics = json.loads(netapix("evaluate", "labelled.csv", "weights/best.npw", "--json").stdout)
        assert metrics["samples"] == count and metrics["rmse"] < 2e-3
        if session:  # an export is float32, where a text encoder's own answers are int16
            (exported,) = session.run(None, {"input": model.prepare(rows)})
            np.testing.assert_allclose(exported, model.with_precision("float32").predict(frame), atol=2e-3)
        for route, found in answers.items():
            np.testing.assert_allclose(found, alone[indices], atol=2e-3, err_msg=route)
