"""A finished run's main metric on its validation part, which `best.npw` keeps for the served page to quote."""

import math

import numpy as np

from netapix.backends.types import Array
from netapix.features.metrics import MainScore
from netapix.formats.raw import as_floats
from netapix.training.job import Job

# A larger validation part is thinned out, so that this costs little beside the training.
MAX_SAMPLES = 10_000
MAX_VALUES = 2**24  # of their inputs and outputs


def validation_score(job: Job) -> MainScore | None:
    """The score of the job's current weights. None if no samples were kept out of all training."""
    if not job.validation_size or job.settings.holdout == "rotate":
        return None
    task = job.model.task
    samples = job.validation_samples
    affordable = max(1, min(MAX_SAMPLES, MAX_VALUES // (samples.width + task.target.spec.size)))
    stride = math.ceil(job.validation_size / affordable)
    parts = [(rows[::stride], member) for rows, member in job.validation_parts(epoch=0)]

    outputs = [batch.outputs for part in parts for batch in job.validation_objective.evaluate(*part)]
    rows = np.concatenate([rows for rows, _ in parts])
    targets = samples.targets[rows]
    baseline = task.target.baseline(targets, task.input, task.autoencoder)

    def main_metric(predictions: Array) -> float:
        metrics = task.target.metrics()
        metrics.update(predictions, as_floats(targets))
        return float(metrics.compute()[metrics.main])

    value = main_metric(task.target.decode(np.concatenate(outputs)))
    baseline_value = main_metric(baseline.predict(samples.first_input[rows]))
    return MainScore(len(rows), value, baseline_value, baseline.name) if np.isfinite(value + baseline_value) else None
