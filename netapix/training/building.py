"""Builds the network to train, with the sizes that the data gives, from a config or a *template* of Python layers.

A *task* is a model's inputs and its target, with their preprocessing. A *blueprint* is a graph and its loss, before
any weights are allocated.
"""

import contextlib
import functools
from collections.abc import Sequence
from typing import NamedTuple

from netapix import notices
from netapix.autograd.operands import SOFTMAXES
from netapix.backends.types import INTEGER_PRECISIONS, Loss
from netapix.config.expansion import Expansion
from netapix.config.parsing import Config
from netapix.config.settings import Settings
from netapix.data.source import Source
from netapix.errors import ConfigError, NetapixError, TrainingError
from netapix.features.target import Head
from netapix.features.task import Task
from netapix.formats import npx
from netapix.inference.novelty import MAX_FEATURES
from netapix.model.backbone import BackboneLoader
from netapix.model.building import Blueprint, build
from netapix.model.model import Model, task_for
from netapix.nn.combinators import Input
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layers.shaping import Identity
from netapix.nn.network import Network
from netapix.nn.placement import build_graph
from netapix.nn.template import Template
from netapix.nn.weights import FanScaledInit
from netapix.pretrained.sources import open_backbone
from netapix.training import task_setup
from netapix.training.checkpoint import Checkpoint
from netapix.training.request import ResolvedRequest


class BuiltNetwork(NamedTuple):
    """A network with initial weights, its loss and its task."""

    network: Network
    loss: Loss
    members: Sequence[Vertex]  # with folds, the output of each fold's copy of the network
    task: Task  # with the network's shapes
    backbone_output: Vertex | None  # the features of its `[pretrained]`, if it has one

    @property
    def head(self) -> Head:
        return Head.from_graph(self.network.graph, self.loss)


def build_network(
    resolved: ResolvedRequest, source: Source, resumed_task: Task | None, load_backbone: BackboneLoader = open_backbone
) -> BuiltNetwork:
    """Build and initialise the network for the data in `source`, or for the task of a resumed run."""
    settings = resolved.settings
    if isinstance(resolved.network, Config):
        # The task sizes the graph, yet depends on the last activation. So that is read from the config beforehand.
        activation = Expansion(resolved.network, npx.Problems(resolved.name)).final_activation()
        task = resumed_task or _propose_task(resolved, source, activation)
        blueprint = build(resolved.network, task, load_backbone)
    else:
        graph = _graph_of_template(resolved.network, source.task)
        task = resumed_task or _propose_task(resolved, source, graph.final_activation())
        blueprint = Blueprint(graph, resolved.loss.resolved(graph.final_activation()))
    blueprint = blueprint.with_folds(settings.folds)
    graph = blueprint.graph
    # Both give the task the graph's shapes. A resumed task has its image settings already.
    task = task_for(graph, task) if resumed_task else task_setup.apply_settings(task, source, graph, settings)
    try:
        _check_settings(settings, graph, task)
        _check_novelty(settings, blueprint.backbone_output, task)
    except ConfigError as error:
        raise ConfigError(f"{resolved.name}: {error}") from None

    network = blueprint.network(settings.seed, settings.init, resolved.backend)
    if settings.precision in INTEGER_PRECISIONS:
        network = network.with_precision(settings.precision)
    if not network.parameters():
        raise ConfigError(f"{resolved.name}: there is nothing to train: no layer has weights that are not frozen")
    if not settings.decay_biases:
        for slot in graph.owner_by_slot():
            # Only weights that are initialised by their fan-in and fan-out decay: not biases, nor a norm's gains.
            slot.parameter.decays = isinstance(slot.descriptor.start, FanScaledInit)
    return BuiltNetwork(network, blueprint.loss, blueprint.fold_outputs, task, blueprint.backbone_output)


def rebuild_network(resolved: ResolvedRequest, source: Source, resumed: Checkpoint) -> BuiltNetwork:
    """Build the network of a resumed run, and raise unless it is the one that was saved.

    A run that an earlier release began goes on with its `[pretrained]` as that release read it.
    """

    def build_and_check(load_backbone: BackboneLoader) -> BuiltNetwork:
        built = build_network(resolved, source, resumed.task, load_backbone)
        resumed.check({"network": Model(built.network, task=None, loss=built.loss).config_text})
        return built

    try:
        return build_and_check(open_backbone)
    except (ConfigError, TrainingError):
        with contextlib.suppress(NetapixError), notices.muted():
            return build_and_check(functools.partial(open_backbone, is_legacy=True))
        raise


def _propose_task(resolved: ResolvedRequest, source: Source, activation: str) -> Task:
    """The task that the data suggests. A numeric target is taken as classes if the network is a classifier.

    A warm start keeps its model's vocabularies and classes where the columns match, so that the weights fit.
    """
    loss_name = resolved.loss.activation  # the key that names the loss is called `activation`
    is_binary = loss_name == "binary"
    classifies = is_binary or loss_name == "entropy" or activation in SOFTMAXES
    task = source.as_classes(is_binary) if classifies else source.task
    return task_setup.reuse_schemas(task, resolved.warm_start_model.task) if resolved.warm_start_model else task


def _graph_of_template(template: Template, task: Task) -> Graph:
    """A template's graph, preceded by the encoding layer that a table with categories needs."""
    if len(task.inputs) > 1:
        raise ConfigError(f"a template takes one input, and this data has {' and '.join(task.inputs)}; use a config")
    adapter = task.input.adapter(Identity())  # `Identity` stands for any ordinary first layer
    if adapter:
        template = Input(task.input_spec.size) >> adapter >> template
    return build_graph(template, task.input_spec.shape if task.input_spec.size else None)


def _check_novelty(settings: Settings, features: Vertex | None, task: Task) -> None:
    if not settings.unfamiliar:
        return
    if features is None:
        raise ConfigError("unfamiliar= goes by the features of a [pretrained]; remove it, or add one")
    if not task.target.spec.is_vector:
        raise ConfigError("unfamiliar= does not go with an image as the target")
    if features.size > MAX_FEATURES:
        raise ConfigError(
            f"unfamiliar= takes at most {MAX_FEATURES:,} features, and [pretrained] gives {features.size:,}"
        )


def _check_settings(settings: Settings, graph: Graph, task: Task) -> None:
    """Raise ConfigError for settings that this network or this task cannot follow."""
    image = task.image_spec
    output = graph.output_spec()
    if task.autoencoder and output.size != graph.input.size:
        raise ConfigError(f"target=input needs as many outputs as inputs, not {output.size} and {graph.input.size}")
    if settings.augmentations:
        if image is None:
            keys = " and ".join(settings.augmentations)
            raise ConfigError(f"{keys} need images; set width, height and channels in [config]")
        if settings.shift >= max(image.shape[:2]):
            raise ConfigError(f"shift={settings.shift} would move a {image} image out of view")
        is_misaligned = output.is_image and output.size != image.size and output.shape[:2] != image.shape[:2]
        if is_misaligned and not task.finds_boxes:
            raise ConfigError("augmentation needs an image target to be as wide and high as its input")
    if settings.learning == "lbfgs" and any(layer.random for layer in graph.layers.values()):
        raise ConfigError("L-BFGS needs the same loss at every step: remove [dropout]")
    can_feed_inputs_separately = graph.input_parts(task.input_sizes) is not None
    if not can_feed_inputs_separately:
        raise ConfigError(f"its layers must take {' and '.join(task.inputs)} apart, as from=input.NAME does")
