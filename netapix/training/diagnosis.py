"""Notices a network that has stopped answering, and says what to change."""

import numpy as np

from netapix.errors import listing
from netapix.training.job import Job

PROBES = 256


def lower_rate(job: Job) -> str:
    return f"lower eta (try {job.settings.rate / 5:.2g})"


def diagnose(job: Job) -> str | None:
    trained, _ = job.batches.split.parts(0)
    numbers = trained[:: max(1, len(trained) // PROBES)][:PROBES]
    answers = list(job.training.answers(numbers[: max(8, 2**22 // job.model.task.target.spec.size)]))
    outputs, targets = (np.concatenate(side) for side in list(zip(*answers, strict=True))[:2])
    wanted = np.ptp(targets, axis=0) > 0
    with np.errstate(all="ignore"):
        stuck = np.ptp(outputs, axis=0) <= 1e-6 * np.abs(outputs).max()
    activation = job.model.network.graph.final_activation()
    advice = lower_rate(job)
    if activation == "relu":
        ending = (
            "activation=softmax, with activation=entropy under [loss]" if job.model.classes else "activation=linear"
        )
        advice += f", and give the last layer {ending}: an output ReLU that has died never recovers"
    if len(outputs) > 1 and wanted.any() and stuck.all():
        return f"the outputs have died: they no longer depend on the input. To train this network, {advice}"
    if activation != "relu" or len(outputs) < 8 or not job.model.task.target.spec.is_vector:
        return None
    if len(dead := np.flatnonzero(wanted & (outputs == 0).all(axis=0))):
        finding = f"{len(dead)} of {outputs.shape[1]} outputs have died ({listing(dead.tolist())})"
        return f"{finding}: they are 0 for every input. To train them, {advice}"
    return None
