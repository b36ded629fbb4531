"""All that a run must remember to go on exactly where it was."""

import json
import math
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from netapix.backends.types import Array
from netapix.errors import TrainingError, WeightsError
from netapix.formats import resume
from netapix.formats.description import Description
from netapix.training.job import Job

# These say when to stop, or have no bearing on the result, so they may change when a run is resumed.
FREE_KEYS = ("epochs", "iterations", "patience", "accuracy", "backup", "threads")


@dataclass
class Position:
    rate: float  # eta, as the adaptive rule has left it
    iteration: int = 0  # updates made
    epoch: int = 0  # epochs finished
    batch: int = 0  # batches finished in this epoch
    error_sum: float = 0.0  # of those batches
    previous_error: float = math.nan  # what the adaptive rule compares with
    best_error: float = math.inf
    best_accuracy: float = math.nan
    best_epoch: int = 0
    log_size: int = 0


def identity(job: Job) -> dict[str, Any]:
    """What must stay the same for a run to be the same run."""
    settings = {name: text for name, text in job.settings.as_text().items() if name not in FREE_KEYS}
    data = [[len(objective.samples), objective.samples.fingerprint] for objective in (job.training, job.validating)]
    return {"network": job.model._text(), "data": data, "settings": settings}


def save(path: Path, job: Job, position: Position, arrays: list[Array]) -> None:
    facts = identity(job) | {"position": asdict(position), "description": job.model._description.to_json()}
    resume.write(path, arrays, facts)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._values, self._facts = resume.read(path)
        try:
            self.description = Description.from_json(self._facts["description"])
            self.position = Position(**self._facts["position"])
            values = [(field.type, getattr(self.position, field.name)) for field in fields(Position)]
            if not isinstance(self._facts["settings"], dict) or any(
                type(value) is not kind or (kind is int and not 0 <= value < 2**62) for kind, value in values
            ):
                raise ValueError
        except (KeyError, TypeError, ValueError):
            raise self._damaged() from None

    def arrays_for(self, job: Job, like: list[Array]) -> list[Array]:
        """The saved arrays in the shapes of `like`, once it is clear that `job` is the run that saved them."""
        now, saved = json.loads(json.dumps(identity(job))), self._facts
        refusal = f"{self._path.parent}: cannot resume this run with"
        remedy = "leave out --resume to start a new run, from last.npw if you wish"
        if now["network"] != saved.get("network"):
            raise TrainingError(f"{refusal} another network; {remedy}")
        if now["data"] != saved.get("data"):
            raise TrainingError(f"{refusal} other data; {remedy}")
        for name in sorted({*now["settings"], *saved["settings"]}):
            new, old = (side["settings"].get(name, "its default") for side in (now, saved))
            if new != old:
                raise TrainingError(f"{refusal} {name} changed from {old} to {new}; {remedy}")
        sizes, position = [array.size for array in like], self.position
        counters_agree = (
            position.batch < job.batches.per_epoch
            and position.iteration == position.epoch * job.batches.per_epoch + position.batch
        )
        if sum(sizes) != len(self._values) or not counters_agree:
            raise self._damaged()
        return [
            part.reshape(array.shape)
            for part, array in zip(np.split(self._values, np.cumsum(sizes)), like, strict=False)
        ]

    def _damaged(self) -> WeightsError:
        return WeightsError(f"{self._path}: this file is damaged; start a new run from last.npw")
