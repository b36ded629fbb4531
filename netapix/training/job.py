"""Everything that is settled and checked before a run may touch its output folder."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix.autograd.operands import SOFTMAXES
from netapix.backends import get_backend
from netapix.backends.types import Array
from netapix.config.expansion import Expansion
from netapix.config.parsing import Config, checked_settings, read_config
from netapix.config.settings import LossKeys
from netapix.data.samples import Samples
from netapix.data.source import ReadOptions, Source
from netapix.data.sources import Data, open_source, training_parts
from netapix.errors import ConfigError
from netapix.features.classes import classes_of
from netapix.features.table import category_sizes, columns_of
from netapix.formats import npx
from netapix.formats.description import Description
from netapix.model.building import Blueprint, build
from netapix.model.model import Model, load_model, task_of
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layers.linear import Connected
from netapix.nn.layers.sequences import Bag, Embedding
from netapix.nn.layers.table import Table
from netapix.nn.placement import Input, graph_of
from netapix.nn.template import Template
from netapix.nn.weights import Fans
from netapix.pretrained.sources import open_backbone
from netapix.training import calibration, frozen, settling
from netapix.training.batches import Batches
from netapix.training.checkpoint import FREE_KEYS, Checkpoint
from netapix.training.objective import Objective
from netapix.training.preparation import prepare_layers
from netapix.training.ranks import Ranks
from netapix.training.split import Split
from netapix.training.warm_start import warm_start

MOST_CALIBRATED = 2**23  # probabilities that the temperature is fitted to


@dataclass
class Request:
    """What the user asks for."""

    network: Path | Config | Template
    data: Data
    validation: Data | None = None
    weights: Path | None = None
    partial: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)
    loss: LossKeys = field(default_factory=LossKeys)  # for a template, which has no [loss]
    device: str = "cpu"
    skip_bad: bool = False
    open_source: Callable[[Data, ReadOptions], Source] = open_source  # `tune` remembers what this gives


class Score(NamedTuple):
    error: float
    accuracy: float | None
    factor: float = 1.0  # on the logits, which the error has been measured with


class Job:
    """A model ready to train, with its data."""

    def __init__(self, request: Request, ranks: Ranks, resumed: Checkpoint | None = None) -> None:
        self.request, self.ranks = request, ranks
        given = request.network
        config = (
            read_config(given, request.overrides)
            if isinstance(given, Path)
            else given
            if isinstance(given, Config)
            else None
        )
        settings = self.settings = config.settings if config else checked_settings(request.overrides)
        self._config, self.source = config, config.source if config else "the network"
        backend = get_backend(
            request.device, min(settings.threads or 2**31, ranks.cores()), settings.precision == "bf16"
        )
        start = load_model(request.weights, "reference") if request.weights and not resumed else None
        earlier = start.task if start else None

        data, validation = training_parts(request.data)
        validation = validation if request.validation is None else request.validation  # type: ignore[assignment]
        reading = ReadOptions(settings.target, settings.ignore, request.skip_bad, settings=settings)
        if config:
            ends_in_values = any(isinstance(entry.content, Connected) for entry in config.entries)
            reading = dataclasses.replace(
                reading,
                binary=config.loss.activation == "binary",
                convolutional=not ends_in_values,
                reads_text=any(isinstance(entry.content, Bag | Embedding) for entry in config.entries),
            )
        source = request.open_source(data, reading)
        found, blueprint = self._blueprint(
            source, resumed.description if resumed else earlier and earlier.description()
        )
        graph, loss, self.members = blueprint.graph, blueprint.loss, blueprint.members
        self._check_settings(graph)
        network = blueprint.network(settings.seed, settings.init, backend)
        if not network.parameters():
            raise ConfigError(f"{self.source}: there is nothing to train: no layer has weights that are not frozen")

        if not settings.decay_biases:
            for slot in graph.owners():
                slot.value.decays = isinstance(slot.weight.start, Fans)

        if resumed:
            resumed.check({"network": Model(network, None, loss).text})
            task = task_of(graph, resumed.description)
        else:
            task = settling.proposed_task(found, source, graph, settings)
            task = settling.inheriting(task, earlier) if earlier else task
        samples = source.load(task)
        settling.check_targets(samples, task, graph, loss, settings, self.source)
        if not (task.classes or settling.are_classes(samples, task, loss)):
            samples.labels = None
        split = Split(samples, settings, hold_out=validation is None)
        task = settling.measured_task(task, source, samples, split.learnt_from(), graph, loss, earlier)
        self.model = Model(network, task, loss)
        self.calibrated = (
            calibration.last_weights(self.model, list(self.members), self.source) if settings.calibrate else []
        )
        reading = dataclasses.replace(reading, task=task)
        held = samples if validation is None else request.open_source(validation, reading).load(task)
        self._data = [[len(part), part.fingerprint] for part in (samples, held)]
        self.inputs = samples.inputs  # as they were read
        self.files = [part.file for part in (samples, held) if part.file]
        self.sample_weights = self._sample_weights(samples, split.learnt_from())
        self.batches = Batches(split, settings, graph.input.shape, self.sample_weights, samples)

        if resumed:
            self._restore(resumed, samples, held)
        elif start and request.weights:
            warm_start(self.model, start, request.weights, request.partial)
        self._check_memory(graph)
        self.training = Objective(self.model, samples.encoded(task))
        self.validating = self.training if held is samples else Objective(self.model, held.encoded(task))
        prepare_layers(self.training, self.validating, settings, None if resumed else split.learnt_from(), self.source)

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
        shares = [(rows[self.ranks.share(len(rows))], member) for rows, member in self.held_out(epoch)]
        sums, size = np.zeros(3), self.model.task.target.spec.size
        outputs, targets = [np.empty((0, size))], [np.empty((0, size))]
        for answers in (answers for share in shares for answers in self.validating.answers(*share)):
            hits = (
                classes_of(answers.outputs) == classes_of(answers.targets) if self.model.task.classes else np.zeros(0)
            )
            sums += len(answers.outputs), answers.loss, hits.sum()
            if self.calibrated and sums[0] * size <= MOST_CALIBRATED:
                outputs.append(answers.outputs)
                targets.append(answers.targets)
        count, error, hits = self.ranks.add_up(sums).tolist()
        score = Score(error / count, hits / count if self.model.task.classes else None)
        if not (self.calibrated and math.isfinite(error)):
            return score
        factor, error = calibration.calibrated(np.concatenate(outputs), np.concatenate(targets), self.ranks)
        return Score(error, score.accuracy, factor)

    def config_bytes(self) -> bytes:
        """A config that repeats this run."""
        if (config := self._config) is None:
            sections, settings = self.model.sections(), self.settings.as_text()
            settings.pop("folds", None)  # the sections have the copies spelled out
            sections[0].values |= npx.section("config", **settings).values
            return npx.dump(sections).encode()
        return npx.dump(config.sections).encode() if self.request.overrides else Path(config.source).read_bytes()

    def _blueprint(self, source: Source, earlier: Description | None) -> tuple[Description, Blueprint]:
        """What the data holds, which depends on whether the network classifies; and the network, sized by that."""
        config, template, graph = self._config, self.request.network, None
        if config:
            keys, activation = config.loss, Expansion(config, npx.Problems(config.source)).final_activation()
        else:
            assert isinstance(template, Template)
            if source.known.kinds:
                table = Table(categories=category_sizes(columns_of(source.known) or ()) or None)
                template = Input(source.known.input_size) >> table >> template
            graph = graph_of(template, source.known.input_shape)
            keys, activation = self.request.loss, graph.final_activation()
        binary = keys.activation == "binary"
        classifies = binary or keys.activation == "entropy" or activation in SOFTMAXES
        found = settling.with_known_classes(source.as_classes(binary) if classifies else source.known, earlier)
        found = settling.with_known_categories(found, earlier)
        if config:
            blueprint = build(
                config,
                found.replace(target_shape=(1,)) if binary and len(found.classes or ()) == 2 else found,
                open_backbone,
            )
        else:
            assert graph
            blueprint = Blueprint(graph, keys.resolved(activation))
        return found, blueprint.with_folds(self.settings.folds)

    def _restore(self, resumed: Checkpoint, samples: Samples, held: Samples) -> None:
        identity, task = self.identity(), self.model.task
        if resumed.version == 1:
            identity["data"] = [
                [len(part), part.version_1_fingerprint(task.target.spec.size)] for part in (samples, held)
            ]
            if samples.inputs.dtype == np.float32 and task.image_input.resize and not samples.file:
                del identity["data"]  # deep images, which version 1 rounded to 8 bits
        resumed.check(identity)
        resumed.check_counters(self.batches.per_epoch)
        for name, values in resumed.weights(self.model).items():
            self.model.slots[name].value.data = values

    def _check_settings(self, graph: Graph) -> None:
        settings, spec = self.settings, graph.input.spec
        if settings.target == "input" and graph.output.size != spec.size:
            raise ConfigError(
                f"{self.source}: target=input needs as many outputs as inputs, not {graph.output.size} and {spec.size}"
            )
        if settings.augmentations and not spec.is_image:
            raise ConfigError(
                f"{self.source}: {' and '.join(settings.augmentations)} need images; set width, "
                "height and channels in [config]"
            )
        if settings.shift and settings.shift >= max(spec.shape[:2]):
            raise ConfigError(f"{self.source}: shift={settings.shift} would move a {spec} image out of view")
        output = graph.output_spec()
        if (
            settings.augmentations
            and output.is_image
            and output.size != spec.size
            and output.shape[:2] != spec.shape[:2]
        ):
            raise ConfigError(f"{self.source}: augmentation needs an image target to be as wide and high as its input")
        if settings.learning == "lbfgs" and any(layer.random for layer in graph.layers.values()):
            raise ConfigError(f"{self.source}: L-BFGS needs the same loss at every step: remove [dropout]")

    def _check_memory(self, graph: Graph) -> None:
        batch = 1 if self.settings.learning == "lbfgs" else math.ceil(self.batches.size / self.ranks.size)
        copies = 70 if self.settings.learning == "lbfgs" else 8
        trained = sum(parameter.size for parameter in self.model.network.parameters())
        fixed, values = set(frozen.frozen_start(graph)), graph.working_values()
        # Only the layers that learn keep their values for the backward pass.
        kept = sum(own for own, vertex in zip(values, (graph.input, *graph.layers), strict=True) if vertex not in fixed)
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
