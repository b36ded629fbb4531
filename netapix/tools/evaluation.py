"""How well a model does on data with known answers."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.data.source import Reading, Source
from netapix.data.sources import evaluation_part, open_source
from netapix.data.streams import progress
from netapix.errors import DataError
from netapix.formats.mapping import explaining_bus_errors
from netapix.formats.raw import as_floats
from netapix.model.model import Model
from netapix.spec import Spec
from netapix.task.base import Target
from netapix.task.classes import Classes
from netapix.task.image import ImageTarget
from netapix.training.objective import Objective
from netapix.training.settling import are_classes

EXAMPLES, MOST_POINTS = 8, 5000


@dataclass
class Evaluation:
    target: Target
    figures: dict[str, Any]
    # Some samples, evenly spread and in their own units and shapes, to draw.
    inputs: Array
    outputs: Array
    targets: Array


def evaluate(data: Path, model: Model, column: str | None, skip_bad: bool) -> Evaluation:
    task = model.task
    column = column or ("input" if task.autoencoder else ",".join(task.target.columns or ()) or None)
    data = evaluation_part(data, task.classes or ())
    source = open_source(data, Reading(column, None, skip_bad, task.classes or (), task=task))
    samples = source.load(task)
    target, count = _judged_as(model, source, samples), len(samples)
    stride = math.ceil(
        count / (EXAMPLES if target.spec.is_image else min(MOST_POINTS, max(1, 2**22 // target.spec.size)))
    )

    loss, done, compared, kept = 0.0, 0, [], []
    with progress("Evaluating", count) as advance, explaining_bus_errors([samples.file] if samples.file else []):
        for outputs, _, batch_loss in Objective(model, samples.encoded(task)).answers(np.arange(count)):
            if not (math.isfinite(batch_loss) and np.isfinite(outputs).all()):
                raise DataError(f"{data}: the network's output is not finite near sample {done}")
            outputs = task.target.decode(outputs)
            compared.append(target.compare(outputs, as_floats(samples.targets[done : done + len(outputs)])))
            kept.append(outputs[-done % stride :: stride].copy())
            loss, done = loss + batch_loss, done + len(outputs)
            advance(len(outputs))
    if samples.file:
        samples.file.check()

    figures = {"samples": count, "loss": loss / count} | target.figures(np.concatenate(compared), samples.targets)
    inputs = (
        task.input.encode(as_floats(samples.inputs[::stride][:EXAMPLES]))
        if task.input.spec.is_image
        else samples.inputs[:0]
    )
    outputs, targets = np.concatenate(kept), as_floats(samples.targets[::stride])
    return Evaluation(target, figures, inputs.reshape(-1, *task.input.spec.shape), outputs, targets)


def _judged_as(model: Model, source: Source, samples: Samples) -> Target:
    """A model that does not say what its outputs are, as the original's do not, is judged by what the data holds."""
    task, target = model.task, model.task.target
    if getattr(target, "given_names", None) or not target.spec.is_vector:
        return target
    names = (source.as_classes() if isinstance(target, Classes) else source.known).classes
    if names or isinstance(target, Classes) or are_classes(samples, task, model.loss):
        return task.with_classes(names).target
    found = task.input.spec if task.autoencoder else Spec.of(*source.known.target_shape or target.spec.shape)
    return ImageTarget(found) if found.is_image else target
