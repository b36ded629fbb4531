"""Saves and loads `resume.state`, the checkpoint from which a run resumes bit for bit.

A run's *identity* is what must not change when it is resumed: "network" (the config's text), "data" (sample counts and
fingerprints) and "settings".
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import numpy as np

from netapix.backends.types import Array, Shape
from netapix.data import leakage
from netapix.errors import TrainingError, WeightsError
from netapix.features import legacy
from netapix.features.registry import UnknownKindError
from netapix.features.task import Task
from netapix.formats import resume
from netapix.model.model import Model, load_model
from netapix.training import folder

# These keys of [config] say when to stop, or have no bearing on the result, so they may change when a run is resumed.
CHANGEABLE_KEYS = ("epochs", "iterations", "patience", "accuracy", "backup", "threads")
_MAX_COUNTER = 2**62
_STATE_KEY = "position"  # of the `TrainerState` in the metadata
LEARNT_KEY = "learnt"  # of the number of inputs that the starting weights had seen, or None if that is unknown


@dataclass
class TrainerState:
    """The counters and best scores of a run. Its fields are keys in the stored file, where "error" means the loss."""

    rate: float  # the base learning rate, as the adaptive schedule has left it
    iteration: int = 0  # updates made
    epoch: int = 0  # epochs finished
    batch: int = 0  # batches finished in this epoch
    error_sum: float = 0.0  # the sum of those batches' losses
    previous_error: float = math.nan  # the last epoch's, which the adaptive schedule compares with
    best_error: float = math.inf
    best_accuracy: float = math.nan
    best_epoch: int = 0  # counting from 1, so 0 means none yet
    log_size: int = 0  # bytes of the log that belong to this state

    def validate(self) -> None:
        """Raise ValueError if a field that was read from a file has the wrong type or is out of range."""
        for field in fields(self):
            value = getattr(self, field.name)
            if type(value) is not field.type or (field.type is int and not 0 <= value < _MAX_COUNTER):
                raise ValueError(f"its '{field.name}' is malformed")


def save(path: Path, identity: dict[str, Any], model: Model, state: TrainerState, arrays: dict[str, Array]) -> None:
    """Write a checkpoint. Each array's name starts with its group: `weights/`, `best/`, `average/` or `optimizer/`."""
    metadata = identity | {_STATE_KEY: asdict(state), "task": model.task.to_dict()}
    resume.write(path, arrays, metadata)


class Checkpoint:
    """A checkpoint that has been read. Format version 1 has one flat array in place of named ones."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._arrays, self._metadata, self.version = resume.read(path)
        try:
            self.task = legacy.read_task(self._metadata)
            self.state = TrainerState(**self._metadata[_STATE_KEY])
            self.state.validate()
            is_complete = isinstance(self._metadata["settings"], dict) and self.task.input_spec.size > 0
        except UnknownKindError as error:  # an input or a target of a kind that is not registered
            raise WeightsError(f"{path}: {error}; import the module that defines it, or upgrade netapix") from None
        except (KeyError, TypeError, ValueError):
            raise self._damaged_error() from None
        if not is_complete:
            raise self._damaged_error()
        # Earlier releases split without regard to copies, and their calibration left the tilt of `balance` in.
        self.is_legacy = LEARNT_KEY not in self._metadata
        self.learnt = self._read_learnt()

    def _read_learnt(self) -> Array | None:
        """The digests of the inputs that the run's starting weights had seen, on which its split depends."""
        if self.is_legacy:
            return None if folder.starting_weights(self._path.parent) else leakage.NO_DIGESTS
        count = self._metadata[LEARNT_KEY]
        if count is None:
            return None
        digests = leakage.read(self._path.parent, leakage.LEARNT_FILE) if count else leakage.NO_DIGESTS
        if digests is None or len(digests) != count:
            raise self._mismatch_error(f"its {leakage.LEARNT_FILE} missing or changed")
        return digests

    def check(self, identity: dict[str, Any]) -> None:
        """Raise TrainingError unless the saved run agrees with `identity`. Only the parts in `identity` are checked."""
        current = json.loads(json.dumps(identity))  # as the file would give it back
        for part, difference in (("network", "another network"), ("data", "other data")):
            if part in current and current[part] != self._metadata.get(part):
                raise self._mismatch_error(difference)
        if "settings" not in current:
            return
        saved_settings = self._metadata["settings"]
        for name in sorted({*current["settings"], *saved_settings}):
            new = current["settings"].get(name, "its default")
            old = saved_settings.get(name, "its default")
            if new != old:
                raise self._mismatch_error(f"{name} changed from {old} to {new}")

    def check_columns(self, data_task: Task) -> None:
        """Raise TrainingError if the data is a table that lacks some of the saved run's input columns."""
        if data_task.columns and not set(self.task.columns) <= set(data_task.table_columns):
            raise self._mismatch_error("other data")

    def check_counters(self, batches_per_epoch: int) -> None:
        """Raise WeightsError unless the saved iteration, epoch and batch agree with each other."""
        state = self.state
        if state.batch >= batches_per_epoch or state.iteration != state.epoch * batches_per_epoch + state.batch:
            raise self._damaged_error()

    def with_saved_fingerprints(self, data: list[list[int]]) -> list[list[int]]:
        """The (sample count, fingerprint) pairs of `data`, with the fingerprints replaced by the saved run's.

        `check` then compares only the counts. It is for data whose numbers an older version rounded.
        """
        try:
            pairs = zip(data, self._metadata.get("data", ()), strict=True)
            return [[count, saved_fingerprint] for (count, _), (_, saved_fingerprint) in pairs]
        except (TypeError, ValueError):
            raise self._damaged_error() from None

    def weights(self, model: Model) -> dict[str, Array]:
        """All the model's weights. Large frozen ones are not in a checkpoint, and come from the run's initial file."""
        shapes = _weight_shapes(model)
        if not isinstance(self._arrays, dict):  # version 1, in which they follow the best weights
            return self._slice_version_1(shapes, start=_weight_count(model))
        absent_names = [name for name in shapes if f"weights/{name}" not in self._arrays]
        if absent_names:
            initial_path = self._path.with_name(folder.INITIAL)
            initial = load_model(initial_path, device="reference")
            if initial.config_text != model.config_text:
                raise TrainingError(f"{initial_path}: this is not the file that the run started with")
            self._arrays |= {f"weights/{name}": initial.slots[name].parameter.data for name in absent_names}
        return self.read_group("weights", shapes, model)

    def read_group(self, group: str, shapes: Mapping[str, Shape], model: Model) -> dict[str, Array]:
        """The arrays of one group, such as "optimizer", by name. Raises WeightsError unless they have the `shapes`."""
        if isinstance(self._arrays, dict):  # any version but 1
            arrays = {name: self._arrays.get(f"{group}/{name}", np.empty(0)) for name in shapes}
            if any(arrays[name].shape != shape for name, shape in shapes.items()):
                raise self._damaged_error()
            return arrays
        if group == "optimizer":  # in version 1, it follows the best and the current weights
            return self._slice_version_1(shapes, start=2 * _weight_count(model))
        # Version 1 has no other group, so the rest are read from the best weights.
        best_weights = self._slice_version_1(_weight_shapes(model), start=0)
        return {name: best_weights[name] for name in shapes}

    def _slice_version_1(self, shapes: Mapping[str, Shape], start: int) -> dict[str, Array]:
        """Cut arrays from version 1's flat one: all the best weights, all the current ones, then the optimizer's."""
        assert not isinstance(self._arrays, dict)
        arrays = {}
        for name, shape in shapes.items():
            stop = start + math.prod(shape)
            if stop > len(self._arrays):
                raise self._damaged_error()
            arrays[name] = self._arrays[start:stop].reshape(shape)
            start = stop
        return arrays

    def _mismatch_error(self, difference: str) -> TrainingError:
        return TrainingError(
            f"{self._path.parent}: cannot resume this run with {difference}; "
            "leave out --resume to start a new run, from last.npw if you wish"
        )

    def _damaged_error(self) -> WeightsError:
        return WeightsError(f"{self._path}: this file is damaged; start a new run from last.npw")


def _weight_shapes(model: Model) -> dict[str, Shape]:
    return {name: slot.descriptor.shape for name, slot in model.slots.items()}


def _weight_count(model: Model) -> int:
    return sum(slot.size for slot in model.slots.values())
