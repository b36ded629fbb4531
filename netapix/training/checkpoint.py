"""All that a run must remember to go on exactly where it was."""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from netapix.backends.types import Array, Shape
from netapix.errors import TrainingError, WeightsError
from netapix.features import legacy
from netapix.features.registry import UnknownKindError
from netapix.features.task import Task
from netapix.formats import resume
from netapix.model.model import Model, load_model
from netapix.training import folder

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


def save(path: Path, identity: dict[str, Any], model: Model, position: Position, arrays: dict[str, Array]) -> None:
    """Each array's name starts with its group: `weights/`, `best/`, `average/` or `optimizer/`."""
    facts = identity | {"position": asdict(position), "task": model.task.to_dict()}
    resume.write(path, arrays, facts)


class Checkpoint:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._arrays, self._facts, self.version = resume.read(path)
        try:
            self.task = legacy.read_task(self._facts)
            self.position = Position(**self._facts["position"])
            values = [(field.type, getattr(self.position, field.name)) for field in fields(Position)]
            if not (isinstance(self._facts["settings"], dict) and self.task.input_spec.size) or any(
                type(value) is not kind or (kind is int and not 0 <= value < 2**62) for kind, value in values
            ):
                raise ValueError
        except UnknownKindError as error:
            raise WeightsError(f"{path}: {error}; import the module that defines it, or upgrade netapix") from None
        except (KeyError, TypeError, ValueError):
            raise self._damaged() from None

    def check(self, identity: dict[str, Any]) -> None:
        """Refuses to go on unless the run that saved this had as much in common with the one at hand."""
        now = json.loads(json.dumps(identity))
        saved = self._facts
        for part, words in (("network", "another network"), ("data", "other data")):
            if part in now and now[part] != saved.get(part):
                raise self._refusal(words)
        for name in sorted({*now["settings"], *saved["settings"]}) if "settings" in now else ():
            new, old = (side["settings"].get(name, "its default") for side in (now, saved))
            if new != old:
                raise self._refusal(f"{name} changed from {old} to {new}")

    def check_columns(self, found: Task) -> None:
        """Refuses a table that would give other inputs than the run's own did."""
        if found.columns and not set(self.task.columns) <= set(found.table_columns):
            raise self._refusal("other data")

    def with_its_fingerprints(self, data: list[list[int]]) -> list[list[int]]:
        """These counts of samples with the saved fingerprints, so that only the counts are compared."""
        saved = self._facts.get("data")
        try:
            return [[count, fingerprint] for (count, _), (_, fingerprint) in zip(data, saved, strict=True)]  # type: ignore[arg-type]
        except (TypeError, ValueError):
            raise self._damaged() from None

    def _refusal(self, change: str) -> TrainingError:
        return TrainingError(
            f"{self._path.parent}: cannot resume this run with {change}; "
            "leave out --resume to start a new run, from last.npw if you wish"
        )

    def check_counters(self, per_epoch: int) -> None:
        position = self.position
        if position.batch >= per_epoch or position.iteration != position.epoch * per_epoch + position.batch:
            raise self._damaged()

    def weights(self, model: Model) -> dict[str, Array]:
        """All of them. Heavy ones that never change are left out of the state, and come from the run's first file."""
        shapes = {name: slot.weight.shape for name, slot in model.slots.items()}
        if not isinstance(self._arrays, dict):
            return self._version_1(shapes, sum(map(math.prod, shapes.values())))
        if absent := [name for name in shapes if f"weights/{name}" not in self._arrays]:
            first = load_model(self._path.with_name(folder.FIRST), "reference")
            if first.text != model.text:
                raise TrainingError(
                    f"{self._path.with_name(folder.FIRST)}: this is not the file that the run started with"
                )
            self._arrays |= {f"weights/{name}": first.slots[name].value.data for name in absent}
        return self.group("weights", shapes, model)

    def group(self, group: str, shapes: Mapping[str, Shape], model: Model) -> dict[str, Array]:
        if isinstance(self._arrays, dict):
            found = {name: self._arrays.get(f"{group}/{name}", np.empty(0)) for name in shapes}
            if any(found[name].shape != shape for name, shape in shapes.items()):
                raise self._damaged()
            return found
        if group == "optimizer":
            return self._version_1(shapes, 2 * sum(slot.size for slot in model.slots.values()))
        everything = self._version_1({name: slot.weight.shape for name, slot in model.slots.items()}, 0)
        return {name: everything[name] for name in shapes}

    def _version_1(self, shapes: Mapping[str, Shape], start: int) -> dict[str, Array]:
        """It holds all the best weights, all the current ones and the optimizer's state, back to back."""
        assert not isinstance(self._arrays, dict)
        arrays = {}
        for name, shape in shapes.items():
            if (stop := start + math.prod(shape)) > len(self._arrays):
                raise self._damaged()
            arrays[name] = self._arrays[start:stop].reshape(shape)
            start = stop
        return arrays

    def _damaged(self) -> WeightsError:
        return WeightsError(f"{self._path}: this file is damaged; start a new run from last.npw")
