"""`Job`: a model with its data, loaded and checked before a run may touch its output folder.

A *task* is a model's inputs and target, with their preprocessing. *Ranks* are the run's MPI processes. With folds, the
network is an ensemble, and a *member* is one fold's copy.
"""

from __future__ import annotations

import dataclasses
import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix import notices
from netapix.backends.types import Array
from netapix.config.parsing import Config
from netapix.data import leakage
from netapix.data.samples import Samples
from netapix.data.source import Source
from netapix.errors import ConfigError, DataError
from netapix.features.scores import class_indices
from netapix.features.task import Task
from netapix.features.tokens import TokenInput
from netapix.formats import npx
from netapix.model.model import Model
from netapix.nn.graph import Vertex
from netapix.nn.padding import TRAINING_BITS, round_lengths
from netapix.training import calibration, frozen, task_setup, weighting
from netapix.training.batches import BatchSampler
from netapix.training.building import BuiltNetwork, build_network, rebuild_network
from netapix.training.checkpoint import CHANGEABLE_KEYS, LEARNT_KEY, Checkpoint
from netapix.training.holdout import Holdout, have_same_digests, read_learnt
from netapix.training.objective import Objective
from netapix.training.preparation import prepare_layers
from netapix.training.ranks import Ranks
from netapix.training.request import Request, resolve
from netapix.training.warm_start import warm_start, warn_of_what_is_lost

MAX_CALIBRATION_VALUES = 2**23  # probabilities that the temperature is fitted on
# About how many copies of each trained weight a run holds: gradients, optimizer state, and the best weights.
WEIGHT_COPIES = 8
LBFGS_WEIGHT_COPIES = 70


class Score(NamedTuple):
    """The result of validation."""

    loss: float  # the mean loss
    accuracy: float | None
    logit_scale: float = 1.0  # 1 / temperature, from calibration; the loss was measured with it


class Job:
    """A model ready to train, with its data. It is made in four steps: resolve, build, load and fit."""

    def __init__(self, request: Request, ranks: Ranks, resumed: Checkpoint | None = None) -> None:
        self.request = request
        self.ranks = ranks
        resumed_task = resumed.task if resumed else None
        self._resolved = resolve(request, ranks.cores(), resumed_task)
        self.settings = self._resolved.settings
        self.name = self._resolved.name  # the config's name, for messages

        source = request.open_source(self._resolved.data, self._resolved.read_options)
        if resumed:
            built = rebuild_network(self._resolved, source, resumed)
            resumed.check_columns(source.task)
        else:
            built = build_network(self._resolved, source, resumed_task=None)
        self.members = built.members
        self.backbone_output = built.backbone_output
        task, self.samples = self._load(source, built)  # in the user's units
        del source  # frees a table's text
        self._fit(task, built, resumed)

    def identity(self) -> dict[str, Any]:
        """What must stay the same for a run to be resumed: its network, its data and its settings."""
        settings = {name: text for name, text in self.settings.as_text().items() if name not in CHANGEABLE_KEYS}
        return {"network": self.model.config_text, "data": self._data_identity, "settings": settings}

    def config_bytes(self) -> bytes:
        """A config file that repeats this run: the user's own, unless it was overridden or there was none."""
        config = self._resolved.network
        if isinstance(config, Config):
            return npx.dump(config.sections).encode() if self.request.overrides else Path(config.source).read_bytes()
        sections = self.model.sections()
        settings = self.settings.as_text()
        settings.pop("folds", None)  # the sections have the copies spelled out
        sections[0].values |= npx.make_section("config", **settings).values
        return npx.dump(sections).encode()

    def require_memory(self, size: float, batch_size: int) -> None:
        """Raise ConfigError if the device does not have `size` bytes."""
        subject = f"{self.name}: training this network at batch={batch_size}"
        self.model.network.backend.require_memory(size, subject, "lower batch, or make its layers smaller")

    def split_metadata(self) -> dict[str, Any]:
        """What a checkpoint must hold for a resumed run to split the samples in the same way."""
        if self._is_legacy:
            return {}
        learnt = self.holdout.learnt
        return {LEARNT_KEY: None if learnt is None else len(learnt)}

    def on_all_samples(self, weights: Path | None) -> Job:
        """The same job, with nothing held out. `weights` are those that it starts from."""
        overrides = {**self.request.overrides, "validation": 0, "refit": 0}
        with notices.muted():
            return Job(dataclasses.replace(self.request, overrides=overrides, weights=weights), self.ranks)

    # Validation

    @property
    def has_separate_validation(self) -> bool:
        """True if the validation samples are data of their own, and not a part of the training data."""
        return self.validation_samples is not self.samples

    def validation_parts(self, epoch: int) -> list[tuple[Array, Vertex | None]]:
        """The rows to validate on. With folds there are several parts, each with the member that has not seen it.

        With separate validation data, there is one part: all of that, for the whole network.
        """
        if self.has_separate_validation:
            return [(np.arange(len(self.validation_objective.samples)), None)]
        split = self.batches.split
        return [(split.indices(epoch, fold).validation, member) for fold, member in enumerate(self.members or [None])]

    @property
    def validation_size(self) -> int:
        return sum(len(rows) for rows, _ in self.validation_parts(0))

    def score(self, epoch: int, is_calibrated: bool = False) -> Score:
        """Validate the current weights, across all ranks. If the config calibrates, it also fits the temperature.

        The loss is then the calibrated one, on those samples whose outputs fit in `MAX_CALIBRATION_VALUES`.
        `is_calibrated` says that the weights are the best ones, into which a calibration has been folded.
        """
        task = self.model.task
        output_size = task.target.spec.size
        calibrator = self.calibrator
        count = 0
        correct = total_loss = total_weight = 0.0
        logits = [np.empty((0, output_size))]
        targets = [np.empty((0, output_size))]
        weights = [np.empty(0)]
        parts = self.validation_parts(epoch)
        calibrates_on_all = sum(len(rows) for rows, _ in parts) * output_size <= MAX_CALIBRATION_VALUES
        for rows, member in parts:
            rows = rows[self.ranks.shard(len(rows))]
            if calibrates_on_all:  # else sorting would leave it only the short texts
                rows = rows[self.validation_objective.feed.order_by_length(rows)]
            for batch in self.validation_objective.evaluate(rows, member):
                outputs = calibrator.logits(batch.outputs, is_calibrated) if calibrator else batch.outputs
                count += len(outputs)
                total_loss += batch.loss
                total_weight += float(batch.weights.sum())
                if task.classes:
                    correct += float(batch.weights[class_indices(outputs) == class_indices(batch.targets)].sum())
                if calibrator and count * output_size <= MAX_CALIBRATION_VALUES:
                    logits.append(outputs)
                    targets.append(batch.targets)
                    weights.append(batch.weights)

        sums = self.ranks.all_reduce(np.array([correct, total_loss, total_weight]))
        correct, total_loss, total_weight = sums.tolist()
        accuracy = correct / total_weight if task.classes else None
        if not (calibrator and math.isfinite(total_loss)):
            return Score(total_loss / total_weight, accuracy)
        arrays = np.concatenate(logits), np.concatenate(targets), np.concatenate(weights)
        logit_scale, loss = calibration.fit_logit_scale(*arrays, self.ranks)
        return Score(loss, accuracy, logit_scale)

    # Setting up

    def _load(self, source: Source, built: BuiltNetwork) -> tuple[Task, Samples]:
        """Load the training data. The task is returned too, since the targets may prove to be classes."""
        start = self._resolved.warm_start_model
        task = task_setup.warm_start_task(built.task, start.task) if start else built.task
        samples = source.load(task)
        for warning in samples.warnings:
            notices.warn(warning)
        task_setup.check_targets(samples, task, built.head, self.settings, self.name)
        if samples.are_classes(task, built.loss):
            task = task.with_classes()
        if not task.classes:
            samples.labels = None  # loading sets them for any targets that could be classes
        if self.settings.weight and samples.weights is None:
            raise DataError(f"{samples.source}: weight= names a column, so it needs a table")
        return task, samples

    def _load_validation(self, task: Task) -> Samples:
        """Load the separate validation data by the training schema. Without any, return the training samples."""
        if self._resolved.validation is None:
            return self.samples
        options = dataclasses.replace(self._resolved.read_options, task=task, purpose="validate")
        if self.settings.scaling == "series":  # older configs take their windows from the validation data alone
            options = dataclasses.replace(options, history=self._resolved.data)
        samples = self.request.open_source(self._resolved.validation, options).load(task)
        for warning in samples.warnings:
            notices.warn(warning)
        return dataclasses.replace(samples, table=None)  # frees a table's text

    def _fit(self, task: Task, built: BuiltNetwork, resumed: Checkpoint | None) -> None:
        """Split the samples, fit the task and the layers' statistics on the training part, and set the weights.

        A resumed run fits nothing: its task and its weights come from the checkpoint.
        """
        settings = self.settings
        samples = self.samples
        self._is_legacy = resumed.is_legacy if resumed else self.request.is_legacy
        has_separate_validation = self._resolved.validation is not None
        learnt = self._read_learnt(task, resumed)
        self.holdout = Holdout(samples, settings, has_separate_validation, learnt, self._is_legacy)
        split = self.holdout.split
        training_rows = split.fitting_rows()
        if not resumed:
            task = task_setup.fit_task(task, samples, training_rows, built.head)
            task = task_setup.apply_threshold(task, samples, settings, self.name)
        if settings.scaling == "series" and built.head.activation != "linear":
            raise ConfigError(f"{self.name}: scaling=series needs a last layer without an activation")
        self.model = Model(built.network, task, built.loss)
        class_weights = self._class_weights(training_rows)
        self.sample_weights = weighting.training_weights(samples, class_weights)
        self.calibrator = None
        if settings.calibrate:
            tilting_weights = None if self._is_legacy else class_weights  # so that its losses stay comparable
            self.calibrator = calibration.Calibrator(self.model, self.members, tilting_weights, self.name)

        self.validation_samples = validation_samples = self._load_validation(task)  # in the user's units
        parts = samples, validation_samples
        self._data_identity = [[len(part), part.fingerprint] for part in parts]
        self.mapped_files = [part.file for part in parts if part.file]
        image_shape = (task.image_spec or task.input_spec).shape
        self.batches = BatchSampler(split, settings, image_shape, self.sample_weights, samples)

        if resumed:
            self._restore(resumed, validation_samples)
        elif self._resolved.warm_start_model and self.request.weights:
            warm_start(self.model, self._resolved.warm_start_model, self.request.weights, self.request.partial)
            warn_of_what_is_lost(self._resolved.warm_start_model, task, samples)
        self._check_memory()

        if samples.backtest and settings.holdout == "latest":
            targets = samples.backtest.without_held_out(samples.targets, split.indices().validation)
            samples = dataclasses.replace(samples, targets=targets)
        self.training_objective = Objective(self.model, samples.encoded(task))
        self.validation_objective = self.training_objective
        if self.has_separate_validation:
            self.validation_objective = Objective(self.model, validation_samples.encoded(task))
        rows_to_fit = None if resumed else training_rows
        self._check_validation()
        prepare_layers(self.training_objective, self.validation_objective, settings, rows_to_fit, self.name)
        lengths = self.training_objective.feed.lengths
        if lengths is not None:
            self.batches.lengths = round_lengths(lengths, TRAINING_BITS, task.inputs[TokenInput.kind].spec.size)

    def _read_learnt(self, task: Task, resumed: Checkpoint | None) -> Array | None:
        """The digests of the inputs that the starting weights have seen, or None if they are unknown."""
        if resumed and not resumed.is_legacy:
            return resumed.learnt
        start = self._resolved.warm_start_model
        if start and self.request.weights:
            return read_learnt(self.request.weights) if have_same_digests(start.task, task) else None
        backbone_files = self._resolved.backbone_files()
        if backbone_files:
            return read_learnt(backbone_files[0])
        return resumed.learnt if resumed else leakage.NO_DIGESTS

    def _check_validation(self) -> None:
        """Refuse a threshold that has nothing to be fitted on, and warn of what validation will not do as expected."""
        rule = self.settings.threshold
        if rule and self.model.task.target.needs_calibration and not self.validation_size:
            raise ConfigError(
                f"{self.name}: threshold={rule} is settled on held-out samples, and there are none; "
                "set validation= or folds=, or give a probability"
            )
        self.holdout.warn_if_learnt(self.request.weights)
        if self.settings.balance and self.settings.calibrate and self.validation_size and not self._is_legacy:
            alternative = ", or use threshold=" if len(self.model.task.classes or ()) == 2 else ""
            notices.warn(
                f"{self.name}: calibrate=1 makes the probabilities true again, so balance=1 will not make a rare "
                f"class said more often; for that, set calibrate=0{alternative}"
            )

    def _class_weights(self, training_rows: Array) -> Array | None:
        if not self.settings.balance:
            return None
        classes = self.model.task.classes
        if not classes or self.samples.labels is None:
            raise ConfigError(f"{self.name}: balance=1 needs targets that are classes")
        return weighting.balanced_class_weights(self.samples, training_rows, len(classes))

    def _restore(self, resumed: Checkpoint, validation_samples: Samples) -> None:
        """Check that the checkpoint belongs to this job, and load its weights."""
        samples = self.samples
        task = self.model.task
        identity = self.identity()
        if resumed.version == 1:
            size = task.target.spec.size
            identity["data"] = [[len(part), part.version_1_fingerprint(size)] for part in (samples, validation_samples)]
            were_decoded_from_images = task.input.takes_pixels and not samples.file  # and not mapped from a file
            if samples.first_input.dtype == np.float32 and were_decoded_from_images:
                del identity["data"]  # images of over 8 bits, which checkpoint version 1 rounded to 8
        if resumed.version == 2 and str(samples.source).lower().endswith(".xlsx"):
            # Version 2 rounded a spreadsheet's numbers, so only the sample counts can be compared.
            identity["data"] = resumed.with_saved_fingerprints(identity["data"])
        resumed.check(identity)
        resumed.check_counters(self.batches.per_epoch)
        for name, values in resumed.weights(self.model).items():
            self.model.slots[name].parameter.data = values

    def _check_memory(self) -> None:
        """Refuse a job that clearly cannot fit, by an estimate, before anything large is allocated."""
        network = self.model.network
        graph = network.graph
        is_lbfgs = self.settings.learning == "lbfgs"
        batch_size = 1 if is_lbfgs else math.ceil(self.batches.batch_size / self.ranks.size)
        copies = LBFGS_WEIGHT_COPIES if is_lbfgs else WEIGHT_COPIES
        weight_values = copies * sum(parameter.size for parameter in network.parameters()) + graph.parameter_count()

        # Only layers that train keep their activations for the backward pass, and only one fold's at a time.
        frozen_vertices = set(frozen.frozen_prefix(graph))
        lengths = self.model.task.token_lengths(self.samples.inputs)
        counts = graph.activation_counts(length=None if lengths is None else int(lengths.mean()))
        sizes = dict(zip((graph.input, *graph.layers), counts, strict=True))
        saved_values = sum(size for vertex, size in sizes.items() if vertex not in frozen_vertices)
        frozen_peak = max(sizes.values()) if frozen_vertices else 0  # frozen layers reuse their buffers
        sample_values = saved_values / self.settings.folds + frozen_peak
        activation_values = 2 * batch_size * sample_values  # with their gradients
        float32_bytes = 4 * (weight_values + activation_values)
        self.require_memory(float32_bytes, batch_size)
