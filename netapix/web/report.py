"""An evaluation as one HTML page, which needs no other file and runs no script."""

import itertools
import tempfile
from pathlib import Path

import numpy as np

from netapix.backends.types import Array
from netapix.evaluation import explaining, formatting
from netapix.evaluation.evaluate import Evaluation
from netapix.formats import files, pictures
from netapix.web import pages

MAX_CLASSES = 30  # in a confusion matrix of text
MAX_PICTURED = 12  # mistakes
MAX_COLUMNS = 20
MAX_CELLS = 6  # of a mistake's row
SIDE = 256  # of a picture
HEAT = (1.0, 0.85, 0.0)


def write_report(evaluation: Evaluation, title: str, path: Path) -> None:
    values = evaluation.values
    task = evaluation.model.task
    samples = evaluation.samples
    confusion = None
    if "confusion" in values and len(values["classes"]) <= MAX_CLASSES:
        confusion = list(zip(values["classes"], values["confusion"], strict=True))
    importance = explaining.column_importance(evaluation.model, samples) if samples else {}
    columns = dict(itertools.islice(importance.items(), MAX_COLUMNS))
    has_pictures = bool(task.image_name or task.target.spec.is_image)
    worst = evaluation.worst()[: MAX_PICTURED if has_pictures else None]
    mistakes = [
        {
            "name": mistake["input"],
            "verdict": evaluation.metrics.format_mistake(mistake),
            "pictures": _pictures(evaluation, row) if has_pictures else {},
            "cells": evaluation.cells(row, list(columns)[:MAX_CELLS]),
        }
        for row, mistake in zip(worst, values["mistakes"], strict=False)
    ]
    page = pages.rendered(
        "report.html",
        title=title,
        figures=values,
        warnings=evaluation.warnings,
        tables=list(formatting.tables_of(evaluation)),
        confusion=confusion,
        plot=_plot(evaluation) if confusion is None and evaluation.metrics.can_plot else None,
        columns=columns,
        pictured=has_pictures,
        mistakes=mistakes,
    )
    files.write_whole(path, page)


def _plot(evaluation: Evaluation) -> str:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "plot.png")
        evaluation.plot(path)
        return pages.data_uri(path.read_bytes())


def _pictures(evaluation: Evaluation, row: int) -> dict[str, str]:
    """The target's own pictures of a sample, or else its input with the parts that the model went by."""
    target = evaluation.model.task.target
    example = evaluation.example(row)
    if panels := target.panels(example):
        return {name: _picture(image) for name, image in panels.items()}
    image = example.image
    assert image is not None and evaluation.samples
    inputs = evaluation.samples.batch(slice(row, row + 1))
    heat = explaining.saliency_map(evaluation.model, inputs, target.saliency_weights(example.output))[..., None]
    heat = pictures.resampled(heat, (0, 0, heat.shape[1], heat.shape[0]), image.shape[1], image.shape[0])
    grey = image.mean(axis=2, keepdims=True)
    lit = 0.45 * grey * (1 - heat) + heat * (0.35 * grey + 0.65 * np.array(HEAT))
    return {"input": _picture(image), "what it went by": _picture(lit)}


def _picture(image: Array) -> str:
    picture = pictures.from_floats(image if image.shape[2] == 3 else image.mean(axis=2, keepdims=True))
    if (scale := SIDE / max(picture.size)) < 1:
        picture = picture.fitted(
            max(1, round(scale * picture.size[0])), max(1, round(scale * picture.size[1])), "stretch"
        )
    return pages.data_uri(picture.encoded(".png"))
