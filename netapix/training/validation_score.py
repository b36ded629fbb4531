"""A finished run's main metric on its validation part, which `best.npw` keeps for the served page to quote."""

import math

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.data import leakage
from netapix.data.crops import Crops
from netapix.data.samples import Samples
from netapix.features.metrics import MainScore, Metrics
from netapix.features.task import Task
from netapix.formats.raw import as_floats
from netapix.training.job import Job

# A larger validation part is thinned out, so that this costs little beside the training.
MAX_SAMPLES = 10_000
MAX_VALUES = 2**24  # of their inputs and outputs


def validation_score(job: Job, task: Task, training_digests: Array, was_warm_started: bool) -> MainScore | None:
    """The score of the job's current weights. None unless some samples are known to have been kept out of training.

    `training_digests` are the `leakage.digests` of `job.samples`. It warns if the metrics speak against the model.
    """
    samples = job.validation_samples
    may_have_learnt = job.settings.holdout == "rotate" or (was_warm_started and not job.has_separate_validation)
    if not job.validation_size or may_have_learnt:
        return None
    parts = [(_without_repeated_crops(samples, rows), member) for rows, member in job.validation_parts(epoch=0)]
    affordable = max(1, min(MAX_SAMPLES, MAX_VALUES // (samples.width + task.target.spec.size)))
    stride = math.ceil(sum(len(rows) for rows, _ in parts) / affordable)
    parts = [(rows[::stride], member) for rows, member in parts]

    outputs = [batch.outputs for part in parts for batch in job.validation_objective.evaluate(*part)]
    rows = np.concatenate([rows for rows, _ in parts])
    targets = samples.targets[rows]
    baseline = task.target.baseline(targets, task.input, task.autoencoder)

    def metrics_of(predictions: Array) -> Metrics:
        metrics = task.target.backtest_metrics(samples.backtest and samples.backtest.take(rows))
        metrics.update(predictions, as_floats(targets))
        return metrics

    inputs = samples.batch(rows)
    metrics = metrics_of(task.target.decode_batch(np.concatenate(outputs), inputs))
    value = float(metrics.compute()[metrics.main])
    baseline_value = float(metrics_of(baseline.predict(inputs[task.input.kind])).compute()[metrics.main])
    for warning in metrics.warnings(baseline.name) if job.ranks.is_leader else ():
        notices.warn(f"{job.name}: on the held-out samples, {warning}")
    count = len(_originals(samples, rows))
    seen_count = _count_copies(job, [rows for rows, _ in parts], training_digests)
    if seen_count and samples.backtest and job.has_separate_validation and job.ranks.is_leader:
        notices.warn(
            f"{samples.source}: {seen_count:,} of its {count:,} samples were trained on, which flatters the model"
        )
    if seen_count >= count or not math.isfinite(value + baseline_value):
        return None
    return MainScore(count, value, baseline_value, baseline.name, seen_count)


def _without_repeated_crops(samples: Samples, rows: Array) -> Array:
    """The `rows` with each crop once. Training repeats those that show something, which would hide false alarms."""
    crops = samples.first_input
    if not isinstance(crops, Crops):
        return rows
    _, first_indices = np.unique(crops.windows[rows], axis=0, return_index=True)
    return rows[first_indices]


def _originals(samples: Samples, rows: Array) -> Array:
    """The indices of the samples as the user counts them, and as digests do: for crops, of their images."""
    crops = samples.first_input
    return np.unique(crops.windows[rows, 0]) if isinstance(crops, Crops) else rows


def _count_copies(job: Job, rows_by_fold: list[Array], training_digests: Array) -> int:
    """The number of scored samples whose input is also among those that their fold was trained on."""
    samples = job.validation_samples
    if job.has_separate_validation:
        (rows,) = rows_by_fold
        return int(np.isin(leakage.digests(samples)[_originals(samples, rows)], training_digests).sum())
    count = 0
    for fold, rows in enumerate(rows_by_fold):
        training_rows = job.batches.split.indices(fold=fold).train
        trained_on = training_digests[_originals(samples, training_rows)]
        count += int(np.isin(training_digests[_originals(samples, rows)], trained_on).sum())
    return count
