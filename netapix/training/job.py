"""Everything that is settled and checked before a run may touch its output folder."""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.parsing import Config
from netapix.data.samples import Samples
from netapix.data.source import Source
from netapix.errors import ConfigError
from netapix.features.classes import class_indices
from netapix.features.task import Task
from netapix.formats import npx
from netapix.model.model import Model
from netapix.nn.graph import Vertex
from netapix.training import calibration, frozen, task_setup
from netapix.training.batches import Batches
from netapix.training.building import Built, build_network
from netapix.training.checkpoint import FREE_KEYS, Checkpoint
from netapix.training.objective import Objective
from netapix.training.preparation import prepare_layers
from netapix.training.ranks import Ranks
from netapix.training.request import Request, resolve
from netapix.training.split import Split
from netapix.training.warm_start import warm_start

MOST_CALIBRATED = 2**23  # probabilities that the temperature is fitted to


class Score(NamedTuple):
    error: float
    accuracy: float | None
    factor: float = 1.0  # on the logits, which the error has been measured with


class Job:
    """A model ready to train, with its data. It is made in four steps: resolve, build, load and fit."""

    def __init__(self, request: Request, ranks: Ranks, resumed: Checkpoint | None = None) -> None:
        self.request = request
        self.ranks = ranks
        self._resolved = resolve(request, ranks.cores(), resumed.task if resumed else None)
        self.settings = self._resolved.settings
        self.source = self._resolved.name

        source = request.open_source(self._resolved.data, self._resolved.read_options)
        built = build_network(self._resolved, source, resumed.task if resumed else None)
        self.members = built.members
        if resumed:
            resumed.check({"network": Model(built.network, None, built.loss).text})
            resumed.check_columns(source.task)
        task, self.samples = self._load(source, built)  # as they were read
        del source  # and with it a table's text
        self._fit(task, built, resumed)

    def _load(self, source: Source, built: Built) -> tuple[Task, Samples]:
        """The training data, and the task as it proves to be."""
        start = self._resolved.start
        task = task_setup.warm_start_task(built.task, start.task) if start else built.task
        samples = source.load(task)
        for warning in samples.warnings:
            notices.warn(warning)
        task_setup.check_targets(samples, task, built.head, self.settings, self.source)
        if samples.are_classes(task, built.loss):
            task = task.with_classes()
        if not task.classes:
            samples.labels = None
        return task, samples

    def _load_validation(self, task: Task) -> Samples:
        """The data that is given for validation, read by the training data's schema; or else the training data."""
        if self._resolved.validation is None:
            return self.samples
        options = dataclasses.replace(self._resolved.read_options, task=task)
        samples = self.request.open_source(self._resolved.validation, options).load(task)
        for warning in samples.warnings:
            notices.warn(warning)
        return dataclasses.replace(samples, table=None)

    def _fit(self, task: Task, built: Built, resumed: Checkpoint | None) -> None:
        """Split the samples, fit the task and the layers' statistics on the training part, and set the weights."""
        settings = self.settings
        samples = self.samples
        split = Split(samples, settings, hold_out=self._resolved.validation is None)
        training_rows = split.learnt_from()
        if not resumed:
            task = task_setup.fit_task(task, samples, training_rows, built.head)
        self.model = Model(built.network, task, built.loss)
        self.calibrated: list[str] = []
        if settings.calibrate:
            self.calibrated = calibration.last_weights(self.model, list(self.members), self.source)
        held = self._load_validation(task)
        self._data = [[len(part), part.fingerprint] for part in (samples, held)]
        self.files = [part.file for part in (samples, held) if part.file]
        self.sample_weights = self._sample_weights(samples, training_rows)
        image_shape = (task.image_spec or task.input_spec).shape
        self.batches = Batches(split, settings, image_shape, self.sample_weights, samples)

        if resumed:
            self._restore(resumed, samples, held)
        elif self._resolved.start and self.request.weights:
            warm_start(self.model, self._resolved.start, self.request.weights, self.request.partial)
        self._check_memory()
        self.training = Objective(self.model, samples.encoded(task))
        self.validating = self.training if held is samples else Objective(self.model, held.encoded(task))
        prepare_layers(self.training, self.validating, settings, None if resumed else training_rows, self.source)

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to be the same run."""
        settings = {name: text for name, text in self.settings.as_text().items() if name not in FREE_KEYS}
        return {"network": self.model.text, "data": self._data, "settings": settings}

    def held_out(self, epoch: int) -> list[tuple[Array, Vertex | None]]:
        """The samples to validate on, and with folds the copy that has not seen them."""
        if self.validating is not self.training:
            return [(np.arange(len(self.validating.samples)), None)]
        return [
            (self.batches.split.parts(epoch, fold)[1], member) for fold, member in enumerate(self.members or [None])
        ]

    def score(self, epoch: int) -> Score:
        task = self.model.task
        size = task.target.spec.size
        count = correct = 0
        total_loss = 0.0
        outputs = [np.empty((0, size))]
        targets = [np.empty((0, size))]
        for rows, member in self.held_out(epoch):
            for batch in self.validating.answers(rows[self.ranks.share(len(rows))], member):
                count += len(batch.outputs)
                total_loss += batch.loss
                if task.classes:
                    correct += (class_indices(batch.outputs) == class_indices(batch.targets)).sum()
                if self.calibrated and count * size <= MOST_CALIBRATED:
                    outputs.append(batch.outputs)
                    targets.append(batch.targets)
        count, total_loss, correct = self.ranks.add_up(np.array([count, total_loss, correct])).tolist()
        accuracy = correct / count if task.classes else None
        if not (self.calibrated and math.isfinite(total_loss)):
            return Score(total_loss / count, accuracy)
        factor, loss = calibration.calibrated(np.concatenate(outputs), np.concatenate(targets), self.ranks)
        return Score(loss, accuracy, factor)

    def config_bytes(self) -> bytes:
        """A config that repeats this run."""
        config = self._resolved.network
        if not isinstance(config, Config):
            sections = self.model.sections()
            settings = self.settings.as_text()
            settings.pop("folds", None)  # the sections have the copies spelled out
            sections[0].values |= npx.section("config", **settings).values
            return npx.dump(sections).encode()
        return npx.dump(config.sections).encode() if self.request.overrides else Path(config.source).read_bytes()

    def _restore(self, resumed: Checkpoint, samples: Samples, held: Samples) -> None:
        identity = self.identity()
        task = self.model.task
        if resumed.version == 1:
            identity["data"] = [
                [len(part), part.version_1_fingerprint(task.target.spec.size)] for part in (samples, held)
            ]
            if samples.first_input.dtype == np.float32 and task.input.takes_pixels and not samples.file:
                del identity["data"]  # deep images, which version 1 rounded to 8 bits
        if resumed.version == 2 and str(samples.source).lower().endswith(".xlsx"):
            identity["data"] = resumed.with_its_fingerprints(identity["data"])  # that version rounded a sheet's numbers
        resumed.check(identity)
        resumed.check_counters(self.batches.per_epoch)
        for name, values in resumed.weights(self.model).items():
            self.model.slots[name].value.data = values

    def _check_memory(self) -> None:
        graph = self.model.network.graph
        batch = 1 if self.settings.learning == "lbfgs" else math.ceil(self.batches.size / self.ranks.size)
        copies = 70 if self.settings.learning == "lbfgs" else 8
        trained = sum(parameter.size for parameter in self.model.network.parameters())
        fixed = set(frozen.frozen_start(graph))
        values = graph.working_values()
        # Only the layers that learn keep their values for the backward pass.
        kept = sum(
            size for size, vertex in zip(values, (graph.input, *graph.layers), strict=True) if vertex not in fixed
        )
        held = kept / self.settings.folds + (max(values) if fixed else 0)
        self.require_memory(4 * (copies * trained + graph.parameter_count() + 2 * batch * held), batch)

    def require_memory(self, size: float, batch: int) -> None:
        what = f"{self.source}: training this network at batch={batch}"
        self.model.network.backend.require_memory(size, what, "lower batch, or make its layers smaller")

    def _sample_weights(self, samples: Samples, trained: Array) -> Array | None:
        if not self.settings.balance:
            return None
        if (labels := samples.labels) is None:
            raise ConfigError(f"{self.source}: balance=1 needs targets that are classes")
        counts = np.bincount(labels[trained], minlength=labels.max() + 1)
        return (len(trained) / (np.count_nonzero(counts) * np.maximum(counts, 1))).astype(np.float32)[labels]
