"""What a run fits and measures with its best weights, once it has stopped.

In order: corrections of a table model, the target's calibration or threshold, the score, and a novelty detector.
"""

import contextlib
from typing import NamedTuple

from netapix import notices
from netapix.backends.types import Array
from netapix.features.metrics import MainScore
from netapix.model.model import Model
from netapix.training.corrections.fitting import fit_corrections
from netapix.training.job import MAX_CALIBRATION_VALUES, Job
from netapix.training.novelty import fit_detector
from netapix.training.validation_outputs import choose_held_out_rows, predict_held_out
from netapix.training.validation_score import validation_score

# Unless it calibrates, a run thins out a larger validation part, so that its score costs little beside the training.
MAX_SCORED_SAMPLES = 10_000
MAX_SCORED_VALUES = 2**24  # of their inputs and outputs


class FinalModel(NamedTuple):
    """What `best.npw` holds at the end of a run."""

    model: Model
    score: MainScore | None
    digests: Array  # of the inputs that its weights have seen, in this run or before it


def changes_model(job: Job) -> bool:
    """True if `finish_model` does more than to measure."""
    settings = job.settings
    return bool(
        settings.lookup or settings.neighbours or settings.unfamiliar or job.model.task.target.needs_calibration
    )


def finish_model(job: Job) -> FinalModel:
    """The job's model, which must have the best weights, as it is to be used. Every MPI rank does the same work."""
    with contextlib.nullcontext() if job.ranks.is_leader else notices.muted():
        corrected = fit_corrections(job)
        network = (corrected.model if corrected else job.model).network
        task = job.model.task
        digests = job.holdout.seen_digests()
        score = None
        if job.validation_size:
            rows_by_part = choose_held_out_rows(job, _max_held_out(job))
            held_out = predict_held_out(job, rows_by_part, corrected)
            if task.target.needs_calibration:
                task = task.replace(target=task.target.calibrate(held_out))
            score = validation_score(job, task, rows_by_part, held_out, digests)
        elif task.target.needs_calibration:  # a forecast, since a threshold is refused before training
            notices.warn(
                f"{job.name}: nothing is held out, so the forecasts are not calibrated; a band is likely too narrow"
            )
        detector = fit_detector(job) if job.settings.unfamiliar else None
    return FinalModel(Model(network, task, job.model.loss, detector), score, digests)


def _max_held_out(job: Job) -> int:
    target = job.model.task.target
    if target.needs_calibration:
        return max(1, MAX_CALIBRATION_VALUES // target.spec.size)
    return max(1, min(MAX_SCORED_SAMPLES, MAX_SCORED_VALUES // (job.validation_samples.width + target.spec.size)))
