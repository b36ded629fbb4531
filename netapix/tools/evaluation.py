"""How well a model does on data with known answers."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from netapix.backends.types import Array
from netapix.data.samples import blocks, classes_of
from netapix.data.sources import Reading, open_source
from netapix.data.streams import progress
from netapix.errors import DataError
from netapix.model.model import Model
from netapix.training.objective import Objective, are_classes

MOST_CONFUSED = 2000  # classes, above which the matrix is left out
EXAMPLES, MOST_POINTS = 8, 5000


@dataclass
class Evaluation:
    figures: dict[str, Any]
    # Some samples, evenly spread and in their own units and shapes, to draw.
    inputs: Array
    outputs: Array
    targets: Array


def evaluate(data: Path, model: Model, target: str | None, skip_bad: bool) -> Evaluation:
    description, shape = model._description, model.network.output_shape
    target = target or ("input" if description.autoencoder else ",".join(description.target_columns or ()) or None)
    source = open_source(data, Reading(target, None, model.classes is not None, skip_bad))
    samples = source.load(description)
    classes = description.classes or (source.known.classes if len(shape) == 1 else None) or model.classes
    if not classes and not description.autoencoder and are_classes(samples, model):
        classes = [str(number) for number in range(max(2, shape[0]))]
    if len(shape) == 1 and not classes:  # a connected layer's output may be an image all the same
        shape = (model.network.input_shape if description.autoencoder else source.known.target_shape) or shape

    count, objective = len(samples), Objective(model, samples.scaled(description))
    stride = math.ceil(count / (EXAMPLES if len(shape) == 3 else min(MOST_POINTS, max(1, 2**22 // shape[0]))))
    loss, done, columns, kept = 0.0, 0, [], []
    with progress("Evaluating", count) as advance:
        for outputs, _, batch_loss in objective.answers(np.arange(count)):
            if not (math.isfinite(batch_loss) and np.isfinite(outputs).all()):
                raise DataError(f"{data}: the network's output is not finite near sample {done}")
            outputs = description.target_scaling.undo(outputs) if description.target_scaling else outputs
            targets = samples.targets[done : done + len(outputs)]
            misses = outputs.astype(np.float64) - targets
            columns.append([classes_of(targets), classes_of(outputs), abs(misses).mean(1), (misses**2).mean(1)])
            kept.append(outputs[-done % stride :: stride].copy())
            loss, done = loss + batch_loss, done + len(outputs)
            advance(len(outputs))

    truth, said, absolute, squared = np.concatenate(columns, axis=1)
    figures: dict[str, Any] = {"samples": count, "loss": loss / count}
    if classes:
        figures |= _class_figures(list(classes), truth.astype(int), said.astype(int))
    elif len(shape) == 3:
        figures["psnr"] = -10 * np.log10(np.maximum(squared, 1e-10)).mean()
    else:
        figures |= {"mae": absolute.mean(), "rmse": math.sqrt(squared.mean()), "r2": _r2(samples.targets, squared)}
    inputs = samples.inputs[::stride][:EXAMPLES].reshape(-1, *model.network.input_shape)
    outputs, targets = (values.reshape(-1, *shape) for values in (np.concatenate(kept), samples.targets[::stride]))
    return Evaluation(figures, inputs, outputs, targets)


def _r2(targets: Array, squared: Array) -> float | None:
    """The share of the targets' variance that the model explains, if they vary."""
    centre = targets.mean(axis=0, dtype=np.float64)
    spread = sum(np.square(targets[block] - centre).mean(axis=1).sum() for block in blocks(*targets.shape))
    return float(1 - squared.sum() / spread) if spread > 0 else None


def _class_figures(classes: list[str], truth: Array, said: Array) -> dict[str, Any]:
    """A class that is never said has a precision of 0, and one that never occurs a recall of 0."""
    count = len(classes)
    hits, occurring, claimed = (
        np.bincount(numbers, minlength=count) for numbers in (truth[truth == said], truth, said)
    )
    figures = {
        "accuracy": hits.sum() / len(truth),
        "classes": classes,
        "support": occurring.tolist(),
        "precision": (hits / np.maximum(claimed, 1)).tolist(),
        "recall": (hits / np.maximum(occurring, 1)).tolist(),
    }
    if count <= MOST_CONFUSED:
        figures["confusion"] = np.bincount(truth * count + said, minlength=count**2).reshape(count, count).tolist()
    return figures
