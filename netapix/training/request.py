"""`Request`, the arguments of a training run, and `resolve`, which reads the config and warm-start model it names."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from netapix.backends import get_backend
from netapix.backends.reference import Backend
from netapix.config.parsing import Config, checked_settings, read_config
from netapix.config.pretrained import Pretrained
from netapix.config.section_keys import LossKeys
from netapix.config.settings import Settings
from netapix.data.source import ReadOptions, Source
from netapix.data.sources import Data, open_source, training_splits
from netapix.errors import ConfigError
from netapix.features.task import Task
from netapix.features.tokens import TokenInput
from netapix.model.model import Model, load_model
from netapix.nn.layers.linear import Connected
from netapix.nn.layers.sequences import Bag, Embedding
from netapix.nn.template import Template
from netapix.pretrained.sources import open_text_input, resolve_path


@dataclass
class Request:
    """The arguments of `netapix train` or `nx.train`."""

    network: Path | Config | Template
    data: Data
    validation: Data | None = None
    weights: Path | None = None  # the model to warm-start from
    partial: bool = False  # True if the layers of `weights` that do not fit are to be skipped
    overrides: Mapping[str, Any] = field(default_factory=dict)  # values for the config's keys, as from --set
    loss: LossKeys = field(default_factory=LossKeys)  # for a network built in Python, which has no [loss] section
    device: str = "cpu"
    skip_bad: bool = False  # leave out the samples that cannot be read, in place of raising
    open_source: Callable[[Data, ReadOptions], Source] = open_source  # `tune` passes one that caches
    is_legacy: bool = False  # split and calibrate as earlier releases did, for a search that one of them began


class ResolvedRequest(NamedTuple):
    """A request with its config parsed, its backend chosen and its warm-start model loaded."""

    name: str  # the network's name, for messages
    network: Config | Template
    settings: Settings
    loss: LossKeys
    backend: Backend
    warm_start_model: Model | None  # None without `weights`, and for a resumed run, which loads its checkpoint
    data: Data
    validation: Data | None
    read_options: ReadOptions

    def backbone_files(self) -> list[Path]:
        """The `.npw` files that `[pretrained]` sections name, which may have learnt from any of the samples."""
        sections = self.network.sections if isinstance(self.network, Config) else []
        names = [section.values["model"].text for section in sections if section.name == "pretrained"]
        return [resolve_path(name, self.name) or Path(name) for name in names if name.lower().endswith(".npw")]


def resolve(request: Request, cores: int, resumed_task: Task | None) -> ResolvedRequest:
    """Resolve a request for a process that may use `cores` cores. `resumed_task` is the checkpoint's task, if any."""
    network = request.network
    if isinstance(network, Path):
        network = read_config(network, request.overrides)
    config = network if isinstance(network, Config) else None
    settings = config.settings if config else checked_settings(request.overrides)
    threads = min(settings.threads or cores, cores)
    backend = get_backend(request.device, threads, bf16=settings.precision == "bf16")
    backend.precompile()
    warm_start_model = None
    if request.weights and resumed_task is None:
        warm_start_model = load_model(request.weights, device="reference")
    options = read_options(config, request.skip_bad) if config else ReadOptions(settings, request.skip_bad)
    data, validation_split = training_splits(request.data, options)  # a folder may hold ready-made splits
    if resumed_task and resumed_task.query_form == "image":  # the saved run took no columns beside its images
        options = replace(options, images_alone=True)
    if resumed_task and resumed_task.query_form == "series":  # today's guesses may differ from those of its release
        options = replace(options, task=resumed_task)
    return ResolvedRequest(
        name=config.source if config else "the network",
        network=network,
        settings=settings,
        loss=config.loss if config else request.loss,
        backend=backend,
        warm_start_model=warm_start_model,
        data=data,
        validation=validation_split if request.validation is None else request.validation,
        read_options=options,
    )


def read_options(config: Config, skip_bad: bool) -> ReadOptions:
    """The options for reading the data, with hints from the config's layers and loss.

    The hints settle what keys such as `task=` and `texts=` leave open. This is the only place where the layers affect
    how data is read.
    """
    layers = [entry.content for entry in config.entries]
    return ReadOptions(
        config.settings,
        skip_bad,
        binary=config.loss.activation == "binary",
        needs_vocabulary=any(isinstance(layer, Bag | Embedding) for layer in layers),
        token_input=_token_input(config, [layer.model for layer in layers if isinstance(layer, Pretrained)]),
        convolutional=not any(isinstance(layer, Connected) for layer in layers),
    )


def _token_input(config: Config, models: list[str]) -> TokenInput | None:
    """The input of the text encoder among these pretrained `models`, if there is one."""
    opened = (open_text_input(model, config.settings, config.source) for model in dict.fromkeys(models))
    inputs = list(filter(None, opened))
    if len(inputs) > 1:
        encoders = " and ".join(feature.encoder for feature in inputs)
        raise ConfigError(f"{config.source}: a network takes one text encoder, and this has {encoders}")
    return inputs[0] if inputs else None
