"""A finished run's main metric on its validation part, which `best.npw` keeps for the served page to quote."""

import math

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.data import leakage
from netapix.data.crops import Crops
from netapix.data.samples import Samples
from netapix.features.metrics import FEW_SAMPLES, MainScore
from netapix.features.target import HeldOut
from netapix.features.task import Task
from netapix.formats.raw import as_floats
from netapix.streams import block_slices
from netapix.training.job import Job

MAX_SEEN_SHARE = 0.05  # of the held-out samples, with a copy in training, before a warning


def validation_score(
    job: Job, task: Task, rows_by_part: list[Array], held_out: HeldOut, seen_digests: Array
) -> MainScore | None:
    """The score of the `held_out` outputs. None unless some samples are known to have been kept out of training.

    `seen_digests` are of all inputs that the weights have seen. It warns if the metrics speak against the model.
    """
    if job.holdout.may_be_learnt:
        return None
    samples = job.validation_samples
    rows = np.concatenate(rows_by_part)
    scored = np.arange(len(rows)) if held_out.weights is None else _resample(held_out.weights)
    targets = samples.targets[rows[scored]]
    baseline = task.target.baseline(targets, task.input, task.autoencoder)
    metrics = task.target.backtest_metrics(held_out.backtest)
    baseline_metrics = task.target.baseline_metrics(held_out.backtest)
    for block in block_slices(len(rows), samples.width):
        inputs = samples.batch(rows[scored[block]])
        metrics.update(task.target.decode_batch(held_out.outputs[scored[block]], inputs), as_floats(targets[block]))
        baseline_metrics.update(baseline.predict(inputs[task.input.kind]), as_floats(targets[block]))

    value = float(metrics.compute()[metrics.main])
    baseline_value = float(baseline_metrics.compute()[metrics.main])
    for warning in metrics.warnings(baseline.name):
        notices.warn(f"{job.name}: on the held-out samples, {warning}")
    count = len(_originals(samples, rows))
    seen_count = _count_copies(job, rows_by_part, seen_digests)
    is_users_split = job.has_separate_validation or job.settings.split_group or job.settings.split_time
    max_seen_count = 0 if samples.backtest else MAX_SEEN_SHARE * count
    if is_users_split and seen_count > max_seen_count:  # the run's own split has kept copies together
        notices.warn(
            f"{samples.source}: {seen_count:,} of its {count:,} held-out samples were trained on as exact copies, "
            "which flatters the model"
        )
    if seen_count >= count or not math.isfinite(value + baseline_value):
        return None
    score = MainScore(count, value, baseline_value, baseline.name, seen_count, metrics.detections())
    has_own_warnings = score.detections or samples.backtest
    if not has_own_warnings and metrics.is_no_better(score) and count >= FEW_SAMPLES:
        notices.note(f"On the held-out samples, {metrics.verdict(score)}")
    return score


def _resample(weights: Array) -> Array:
    """As many indices as `weights`, in which each occurs in proportion to its weight: systematic resampling."""
    order = np.random.default_rng(0).permutation(len(weights))  # or the even steps could follow a pattern in the rows
    cumulative = np.cumsum(weights[order], dtype=np.float64)
    return order[np.searchsorted(cumulative, (np.arange(len(weights)) + 0.5) * cumulative[-1] / len(weights))]


def _originals(samples: Samples, rows: Array) -> Array:
    """The indices of the samples as the user counts them, and as digests do: for crops, of their images."""
    crops = samples.first_input
    return np.unique(crops.windows[rows, 0]) if isinstance(crops, Crops) else rows


def _count_copies(job: Job, rows_by_fold: list[Array], seen_digests: Array) -> int:
    """The number of scored samples whose input is also among those that their fold was trained on."""
    samples = job.validation_samples
    if job.has_separate_validation:
        (rows,) = rows_by_fold
        return int(np.isin(leakage.digests(samples)[_originals(samples, rows)], seen_digests).sum())
    count = 0
    for fold, rows in enumerate(rows_by_fold):
        training_rows = job.batches.split.indices(fold=fold).train
        trained_on = job.holdout.digests[_originals(samples, training_rows)]
        count += int(np.isin(job.holdout.digests[_originals(samples, rows)], trained_on).sum())
    return count
