"""What a run measures with its best weights, once it has stopped: a calibration, a score and any warnings."""

from typing import NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.data import leakage
from netapix.features.metrics import MainScore
from netapix.features.target import Target
from netapix.model.model import Model
from netapix.training.job import Job
from netapix.training.validation_score import validation_score

MAX_CALIBRATION_VALUES = 2**23


class FinalModel(NamedTuple):
    """What `best.npw` holds at the end of a run."""

    model: Model
    score: MainScore | None
    digests: Array  # of the training inputs


def validate_best(job: Job, was_warm_started: bool) -> FinalModel:
    """The job's model with a calibrated target, and its score. The model must have the best weights."""
    model = job.model
    if model.task.target.needs_calibration:
        model = Model(model.network, model.task.replace(target=_calibrated_target(job)), model.loss)
    digests = leakage.digests(job.samples)
    return FinalModel(model, validation_score(job, model.task, digests, was_warm_started), digests)


def _calibrated_target(job: Job) -> Target:
    target = job.model.task.target
    if not job.validation_size:
        notices.warn(
            f"{job.name}: nothing is held out, so the forecasts are not calibrated; a band is likely too narrow"
        )
        return target
    ((rows, _),) = job.validation_parts(epoch=0)
    max_count = max(1, MAX_CALIBRATION_VALUES // target.spec.size)
    if len(rows) > max_count:
        rows = np.sort(np.random.default_rng(0).choice(rows, max_count, replace=False))
    batches = list(job.validation_objective.evaluate(rows))
    outputs = np.concatenate([batch.outputs for batch in batches])
    targets = np.concatenate([batch.targets for batch in batches])
    backtest = job.validation_samples.backtest
    return target.calibrate(outputs, targets, backtest and backtest.take(rows))
