"""Everything that is settled and checked before a run may touch its output folder."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from netapix import limits
from netapix.autograd.graph import no_grad
from netapix.backends import get_backend
from netapix.backends.types import Array
from netapix.data.samples import Samples, blocks, measure
from netapix.data.sources import Data, Reading, Source, open_source
from netapix.errors import ConfigError
from netapix.formats import npx
from netapix.formats.description import Description
from netapix.model.building import Blueprint, build
from netapix.model.config import Config, checked_settings, read_config
from netapix.model.model import Model, load_model
from netapix.model.settings import LossKeys
from netapix.nn.graph import Graph, shape_text
from netapix.nn.layers.normalization import Normalize
from netapix.nn.network import Network
from netapix.nn.template import Template
from netapix.training.batches import Batches, Split
from netapix.training.inheritance import adopt_weights, inherit_description
from netapix.training.objective import Objective, are_classes
from netapix.training.ranks import Ranks


@dataclass
class Request:
    """What the user asks for."""

    network: Path | Template
    data: Data
    validation: Data | None = None
    weights: Path | None = None
    partial: bool = False
    overrides: Mapping[str, Any] = field(default_factory=dict)
    loss: LossKeys = field(default_factory=LossKeys)  # for a template, which has no [loss]
    device: str = "cpu"
    skip_bad: bool = False


class Job:
    """A model ready to train, with its data. `resumed` is the description of a run that is being continued."""

    def __init__(self, request: Request, ranks: Ranks, resumed: Description | None = None) -> None:
        self.request, self.ranks = request, ranks
        config = read_config(request.network, request.overrides) if isinstance(request.network, Path) else None
        settings = self.settings = config.settings if config else checked_settings(request.overrides)
        self._config, self.source = config, config.source if config else "the network"
        backend = get_backend(request.device, min(settings.threads or 2**31, ranks.cores()))
        start = load_model(request.weights, "reference") if request.weights and not resumed else None
        inherited = resumed or (start._description if start else None)

        reading = Reading(settings.target, settings.ignore, self._wants_classes(config), request.skip_bad)
        source = open_source(request.data, reading)
        graph, loss = self._blueprint(config, source, inherited)
        self._check_settings(graph)
        network = Network._initialised(graph, settings.seed, settings.init, backend)
        if not network.parameters():
            raise ConfigError(f"{self.source}: there is nothing to train: no layer has weights that are not frozen")
        if start and request.weights:
            adopt_weights(network, start.network._wiring, request.weights, request.partial)

        description = inherit_description(source.known, inherited, network)
        samples = source.load(description)
        description = _with_classes(description, samples, Model(network, None, loss), reading.autoencoder)
        self.batches = Batches(Split(samples, settings, hold_out=request.validation is None), settings)
        self._check_memory(graph)
        trained, _ = self.batches.split.parts(0)
        if description.columns and not (inherited and inherited.input_size == description.input_size):
            description = _with_scaling(description, samples, trained, graph)

        self.model = Model(network, description, loss)
        self.training = self.validating = Objective(self.model, samples.scaled(description))
        if request.validation is not None:
            held = open_source(request.validation, reading).load(description)
            self.validating = Objective(self.model, held.scaled(description))
        self.class_weights = self._class_weights(trained)
        self._check_moves()
        if not resumed:
            self._measure_normalizers(trained)

    def held_out(self, epoch: int) -> Array:
        if self.validating is self.training:
            return self.batches.split.parts(epoch)[1]
        return np.arange(len(self.validating.samples))

    def _wants_classes(self, config: Config | None) -> bool:
        if config:
            return config.wants_classes()
        template = self.request.network
        assert isinstance(template, Template)
        softmax = template.input_shape is not None and template._graph().final_activation() == "softmax"
        return softmax or self.request.loss.activation in ("entropy", "binary")

    def _blueprint(self, config: Config | None, source: Source, inherited: Description | None) -> Blueprint:
        known = source.known
        if inherited and inherited.classes and known.classes and set(known.classes) <= set(inherited.classes):
            known = known.replace(target_shape=inherited.target_shape)
        if config:
            if config.loss.activation == "binary" and len(known.classes or ()) == 2:
                known = known.replace(target_shape=(1,))
            return build(config, known)
        assert isinstance(self.request.network, Template)
        graph = self.request.network._graph(known.input_shape)
        return Blueprint(graph, self.request.loss.resolved(graph.final_activation()))

    def _check_settings(self, graph: Graph) -> None:
        settings, shape = self.settings, graph.input.shape
        if settings.target == "input" and graph.output.size != graph.input.size:
            raise ConfigError(
                f"{self.source}: "
                f"target=input needs as many outputs as inputs, not {graph.output.size} and {graph.input.size}"
            )
        if (settings.flip or settings.shift) and len(shape) != 3:
            raise ConfigError(f"{self.source}: flip and shift need images; set width, height and channels in [config]")
        if settings.shift and settings.shift >= max(shape[:2]):
            raise ConfigError(
                f"{self.source}: shift={settings.shift} would move a {shape_text(shape)} image out of view"
            )
        if settings.learning == "lbfgs" and any(layer.random for layer in graph.layers.values()):
            raise ConfigError(f"{self.source}: L-BFGS needs the same loss at every step: remove [dropout]")

    def _check_moves(self) -> None:
        output = self.model.network.output_shape
        if (self.settings.flip or self.settings.shift) and len(output) == 3 and not self.training.target_moves:
            raise ConfigError(f"{self.source}: flip and shift need an image target to be as wide and high as its input")

    def _check_memory(self, graph: Graph) -> None:
        batch = 1 if self.settings.learning == "lbfgs" else math.ceil(self.batches.size / self.ranks.size)
        copies = 70 if self.settings.learning == "lbfgs" else 8
        values = copies * graph.parameter_count() + 2 * batch * sum(
            vertex.size for vertex in (graph.input, *graph.layers)
        )
        limits.require_memory(
            4 * values,
            f"{self.source}: training this network at batch={batch}",
            "lower batch, or make its layers smaller",
        )

    def _class_weights(self, trained: Array) -> Array | None:
        if not self.settings.balance:
            return None
        if (labels := self.training.samples.labels) is None:
            raise ConfigError(f"{self.source}: balance=1 needs targets that are classes")
        counts = np.bincount(labels[trained], minlength=labels.max() + 1)
        return (len(trained) / (np.count_nonzero(counts) * np.maximum(counts, 1))).astype(np.float32)

    def _measure_normalizers(self, trained: Array) -> None:
        network = self.model.network
        for vertex, layer in network._wiring.layers.items():
            if not isinstance(layer, Normalize):
                continue
            wanted = [
                role
                for role, start in (("mean", 0), ("std", 1))
                if getattr(layer, role) is None and (vertex.slots[role].value.numpy() == start).all()
            ]
            if wanted:
                with no_grad():
                    outcomes = (
                        network._run(self.training.inputs(picks), False, until=vertex.sources[0])
                        for picks in self.training.picks(trained)
                    )
                    scaling = measure(outcome.output.numpy().reshape(-1, vertex.shape[-1]) for outcome in outcomes)
                for role in wanted:
                    vertex.slots[role].value.data = np.array(getattr(scaling, role))

    def config_bytes(self) -> bytes:
        """A config that repeats this run."""
        if (config := self._config) is None:
            sections = self.model._sections()
            sections[0].values |= npx.section("config", **self.settings.as_text()).values
            return npx.dump(sections).encode()
        return npx.dump(config.sections).encode() if self.request.overrides else Path(config.source).read_bytes()


def _with_classes(description: Description, samples: Samples, model: Model, autoencoder: bool) -> Description:
    """Classes that lack a name for each output are numbered. Samples keep their labels only if they are classes."""
    size, classes = description.target_size, description.classes
    if len(classes or ()) not in (size, 2 * (size == 1)) or not classes:
        classes = tuple(map(str, range(max(2, size)))) if are_classes(samples, model) else None
    if autoencoder or classes is None:
        classes = samples.labels = None
    return description.replace(classes=classes, autoencoder=autoencoder or None)


def _with_scaling(description: Description, samples: Samples, trained: Array, graph: Graph) -> Description:
    """A table's columns are standardised. So is a number to predict, unless an activation bounds the output."""
    inputs, targets = (
        measure(values[trained[block]] for block in blocks(len(trained), values.shape[1]))
        for values in (samples.inputs, samples.targets)
    )
    free = description.classes is None and graph.final_activation() == "linear"
    return description.replace(input_scaling=inputs, target_scaling=targets if free else None)
