"""An evaluation as one HTML page, which needs no other file and runs no script."""

import itertools
import tempfile
from pathlib import Path

import numpy as np

from netapix.backends.types import Array
from netapix.evaluation import explaining, formatting, sheets
from netapix.evaluation.evaluate import Evaluation
from netapix.features.image import ImageTarget
from netapix.features.labels import Labels
from netapix.formats import files, pictures
from netapix.web import pages

MOST_CLASSES = 30  # in a confusion matrix of text
MOST_PICTURED, MOST_COLUMNS, MOST_CELLS = 12, 20, 6
SIDE = 256  # of a picture
HEAT = (1.0, 0.85, 0.0)


def write_report(evaluation: Evaluation, title: str, path: Path) -> None:
    figures, task, samples = evaluation.figures, evaluation.model.task, evaluation.samples
    confusion = (
        np.array(figures["confusion"]) if "confusion" in figures and len(figures["classes"]) <= MOST_CLASSES else None
    )
    importance = explaining.column_importance(evaluation.model, samples) if samples and task.input.places() else {}
    columns = dict(itertools.islice(importance.items(), MOST_COLUMNS))
    pictured = task.input.spec.is_image or isinstance(evaluation.target, ImageTarget)
    mistakes = [
        {
            "name": mistake["input"],
            "verdict": formatting.mistake_in_words(mistake),
            "pictures": _pictures(evaluation, row) if pictured else {},
            "cells": evaluation.cells(row, list(columns)[:MOST_CELLS]),
        }
        for row, mistake in zip(
            evaluation.worst(MOST_PICTURED) if pictured else evaluation.worst(), figures["mistakes"], strict=False
        )
    ]
    page = pages.rendered(
        "report.html",
        title=title,
        figures=figures,
        tables=list(formatting.tables_of(evaluation)),
        confusion=None if confusion is None else list(zip(figures["classes"], confusion.tolist(), strict=True)),
        plot=_plot(evaluation)
        if confusion is None
        and ("confusion" in figures or "support" not in figures or isinstance(evaluation.target, Labels))
        else None,
        columns=columns,
        pictured=pictured,
        mistakes=mistakes,
    )
    files.write_whole(path, page)


def _plot(evaluation: Evaluation) -> str:
    with tempfile.TemporaryDirectory() as folder:
        sheets.plot_evaluation(evaluation, path := Path(folder, "plot.png"))
        return pages.data_uri(path.read_bytes())


def _pictures(evaluation: Evaluation, row: int) -> dict[str, str]:
    if isinstance(evaluation.target, ImageTarget):
        return {name: _picture(image) for name, image in sheets.panels(evaluation, row).items()}
    (image, output, _), target = evaluation.example(row), evaluation.target
    if target.names and output.size > 1:  # what speaks for the answer that was given, against the others
        weights = (
            output > 0.5 if isinstance(target, Labels) and output.max() > 0.5 else output == output.max()
        ) - 1 / output.size
    else:
        weights = np.full(output.shape, -1.0 if target.names and output.item() < 0.5 else 1.0)
    heat = explaining.saliency_map(evaluation.model.network, image, weights)[..., None]
    heat = pictures.resampled(heat, (0, 0, heat.shape[1], heat.shape[0]), image.shape[1], image.shape[0])
    lit = 0.45 * image.mean(axis=2, keepdims=True) * (1 - heat) + heat * (
        0.35 * image.mean(axis=2, keepdims=True) + 0.65 * np.array(HEAT)
    )
    return {"input": _picture(image), "what it went by": _picture(lit)}


def _picture(image: Array) -> str:
    picture = pictures.from_floats(image if image.shape[2] == 3 else image.mean(axis=2, keepdims=True))
    if (scale := SIDE / max(picture.size)) < 1:
        picture = picture.fitted(
            max(1, round(scale * picture.size[0])), max(1, round(scale * picture.size[1])), "stretch"
        )
    return pages.data_uri(picture.encoded(".png"))
