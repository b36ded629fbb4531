"""Detects a network whose outputs no longer depend on its input, and advises what to change."""

import numpy as np

from netapix.errors import format_list
from netapix.training.job import Job

MAX_PROBES = 256  # a probe is a training sample that is predicted on for this check
MIN_PROBES = 8  # with fewer, an output may be 0 on all of them by chance
MAX_PROBED_VALUES = 2**22  # output values of all probes together
CONSTANT_TOLERANCE = 1e-6  # the range of a constant output, relative to the largest output


def lower_rate_advice(job: Job) -> str:
    """The advice to lower the learning rate, whose config key is `eta`."""
    return f"lower eta (try {job.settings.learning_rate / 5:.2g})"


def describe_dead_outputs(job: Job) -> str | None:
    """A warning if all outputs are constant, or if some output ReLUs are always 0 though their targets vary."""
    target_spec = job.model.task.target.spec
    rows = job.batches.split.indices().train
    rows = rows[:: max(1, len(rows) // MAX_PROBES)][:MAX_PROBES]
    rows = rows[: max(MIN_PROBES, MAX_PROBED_VALUES // target_spec.size)]
    batches = list(job.training_objective.evaluate(rows))
    outputs = np.concatenate([batch.outputs for batch in batches])
    targets = np.concatenate([batch.targets for batch in batches])

    target_varies = np.ptp(targets, axis=0) > 0
    with np.errstate(all="ignore"):
        is_constant = np.ptp(outputs, axis=0) <= CONSTANT_TOLERANCE * np.abs(outputs).max()
    ends_in_relu = job.model.network.graph.final_activation() == "relu"
    advice = _advice(job, ends_in_relu)
    if len(outputs) > 1 and target_varies.any() and is_constant.all():
        return f"the outputs have died: they no longer depend on the input. To train this network, {advice}"

    if not ends_in_relu or len(outputs) < MIN_PROBES or not target_spec.is_vector:
        return None
    dead = np.flatnonzero(target_varies & (outputs == 0).all(axis=0)).tolist()
    if not dead:
        return None
    problem = f"{len(dead)} of {outputs.shape[1]} outputs have died ({format_list(dead)})"
    return f"{problem}: they are 0 for every input. To train them, {advice}"


def _advice(job: Job, ends_in_relu: bool) -> str:
    advice = lower_rate_advice(job)
    if not ends_in_relu:
        return advice
    ending = "activation=softmax, with activation=entropy under [loss]" if job.model.classes else "activation=linear"
    return f"{advice}, and give the last layer {ending}: an output ReLU that has died never recovers"
