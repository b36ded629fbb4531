"""How well a model does on data with known answers."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from netapix.backends.types import Array
from netapix.data.samples import classes_of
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

    count, objective = len(samples), Objective(model, samples.scaled(description))
    stride = math.ceil(count / (EXAMPLES if len(shape) == 3 else min(MOST_POINTS, max(1, 2**22 // shape[0]))))
    loss, absolute, squared, psnr, done = 0.0, 0.0, 0.0, 0.0, 0
    sums, verdicts, kept = np.zeros((2, math.prod(shape))), [], []
    with progress("Evaluating", count) as advance:
        for outputs, _, batch_loss in objective.answers(np.arange(count)):
            if not (math.isfinite(batch_loss) and np.isfinite(outputs).all()):
                raise DataError(
                    f"{data}: the network's output is not finite for one of samples {done} to {done + len(outputs) - 1}"
                )
            outputs = description.target_scaling.undo(outputs) if description.target_scaling else outputs
            targets = samples.targets[done : done + len(outputs)].astype(np.float64)
            squares, centred = np.square(outputs - targets).mean(axis=1), targets - samples.targets[0]
            loss, absolute, squared = (
                loss + batch_loss,
                absolute + np.abs(outputs - targets).mean(axis=1).sum(),
                squared + squares.sum(),
            )
            psnr += -10 * np.log10(np.maximum(squares, 1e-10)).sum()
            sums += centred.sum(axis=0), np.square(centred).sum(axis=0)
            verdicts.append((classes_of(targets), classes_of(outputs)))
            kept.append(outputs[-done % stride :: stride].copy())
            done += len(outputs)
            advance(len(outputs))

    figures: dict[str, Any] = {"samples": count, "loss": loss / count}
    if classes:
        truth, said = np.concatenate(verdicts, axis=1)
        figures |= _class_figures(list(classes), truth, said)
    elif len(shape) == 3:
        figures["psnr"] = psnr / count
    else:
        variance = (sums[1] / count - np.square(sums[0] / count)).mean()
        figures |= {
            "mae": absolute / count,
            "rmse": math.sqrt(squared / count),
            "r2": 1 - squared / count / variance if variance > 0 else None,
        }
    inputs = samples.inputs[::stride][:EXAMPLES].reshape(-1, *model.network.input_shape)
    return Evaluation(
        figures, inputs, np.concatenate(kept).reshape(-1, *shape), samples.targets[::stride].reshape(-1, *shape)
    )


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
