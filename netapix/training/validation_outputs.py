"""A finished run's outputs on its held-out samples, which its threshold, its calibration and its score go by."""

import numpy as np

from netapix.backends.types import Array
from netapix.data.crops import Crops
from netapix.data.samples import Samples
from netapix.features.target import HeldOut
from netapix.training.corrections.fitting import Corrected
from netapix.training.job import Job
from netapix.training.objective import Objective


def choose_held_out_rows(job: Job, max_count: int) -> list[Array]:
    """The held-out samples of each of the job's validation parts, thinned out at random to `max_count` in all."""
    parts = [_without_repeated_crops(job.validation_samples, rows) for rows, _ in job.validation_parts(epoch=0)]
    all_rows = np.concatenate(parts)
    if len(all_rows) <= max_count:
        return parts
    chosen = np.random.default_rng(0).choice(all_rows, max_count, replace=False)
    return [rows[np.isin(rows, chosen)] for rows in parts]


def _without_repeated_crops(samples: Samples, rows: Array) -> Array:
    """The `rows` with each crop once. Training repeats those that show something, which would hide false alarms."""
    crops = samples.first_input
    if not isinstance(crops, Crops):
        return rows
    _, first_indices = np.unique(crops.windows[rows], axis=0, return_index=True)
    return rows[first_indices]


def predict_held_out(job: Job, rows_by_part: list[Array], corrected: Corrected | None) -> HeldOut:
    """The outputs for these rows of the validation parts, one part after another."""
    objective = job.validation_objective
    if corrected and job.has_separate_validation:
        objective = Objective(corrected.model, objective.samples)
    rows = np.concatenate(rows_by_part)
    if corrected and not job.has_separate_validation:
        outputs, targets = corrected.predict_held_out(rows)
    else:
        members = [member for _, member in job.validation_parts(epoch=0)]
        batches = [batch for part in zip(rows_by_part, members, strict=True) for batch in objective.evaluate(*part)]
        outputs = np.concatenate([batch.outputs for batch in batches])
        targets = np.concatenate([batch.targets for batch in batches])
    samples = job.validation_samples
    return HeldOut(
        outputs=outputs,
        targets=targets,
        weights=None if samples.weights is None else samples.weights[rows],
        backtest=samples.backtest and samples.backtest.take(rows),
    )
