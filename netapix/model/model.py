"""`Model`: a network with its preprocessing and decoding, which is what an `.npw` holds; and its loading.

The *task* is the inputs and the target, with their preprocessing. A *slot* holds one weight tensor. *Classic* is the
format of the C program that netapix replaces, and the *trailer* is the metadata that netapix appends to a file.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netapix.backends import get_backend
from netapix.backends.types import INFERENCE_PRECISIONS, Array, Loss
from netapix.config.parsing import parse_config
from netapix.config.section_keys import LossKeys
from netapix.config.serialization import graph_to_sections
from netapix.errors import ConfigError, ShapeError, WeightsError
from netapix.features import legacy, registry
from netapix.features.metrics import MainScore
from netapix.features.registry import UnknownKindError
from netapix.features.target import Head
from netapix.features.task import Task
from netapix.formats import npw, npx
from netapix.inference.novelty import NoveltyDetector
from netapix.inference.predictor import Predictor
from netapix.model import classic, task_tags
from netapix.model.building import build
from netapix.nn.graph import Graph
from netapix.nn.network import Network
from netapix.nn.weights import Slot


class Model:
    """A trained `network`, with its `classes` and its input `columns` where it has any."""

    def __init__(
        self, network: Network, task: Task | None = None, loss: Loss | None = None,
        detector: NoveltyDetector | None = None,
    ) -> None:  # fmt: skip
        self.network = network
        self.detector = detector  # of unfamiliar inputs
        graph = network.graph
        if task:  # tag the weights with it, so that saving the bare network also keeps its preprocessing
            task_tags.write_tags(graph, task)
        else:  # recover the one that the weights were tagged with, if any
            task = task_for(graph, task_tags.read_tags(graph)).as_fitted()
        self.task = task
        self.loss = loss or LossKeys().resolved(graph.final_activation())  # entropy after softmax, else squared error

    @property
    def classes(self) -> list[str] | None:
        """The classes or labels, in output order. One output for two classes is the probability of the second."""
        names = self.task.target.names
        return list(names) if names else None

    @property
    def columns(self) -> list[str] | None:
        """The table columns that `predict` takes, in order."""
        return list(self.task.columns) or None

    @functools.cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.network, self.task, self.detector)

    def with_threshold(self, probability: float) -> Model:
        """A model with the same weights, whose `answers` say its positive class, a label or a box from there on."""
        target = self.task.target.with_threshold(str(probability))
        return Model(self.network, self.task.replace(target=target), self.loss, self.detector)

    @property
    def precision(self) -> str:
        """How its answers are multiplied out: "float32", "int16" or "int8"."""
        return self.network.precision

    def with_precision(self, precision: str) -> Model:
        """A model with the same weights and this `precision`, which it keeps when it is saved."""
        return Model(self.network.with_precision(precision), self.task, self.loss, self.detector)

    @property
    def head(self) -> Head:
        """The network's output shape, final activation and loss."""
        return Head.from_graph(self.network.graph, self.loss)

    def predict(self, x: ArrayLike | Any) -> Array:
        """Outputs for a batch, or for one sample. Table values go in and come out in their own units.

        It also takes a DataFrame, a list of dicts or a table's path, whose columns go by name; paths or Pillow images,
        which are prepared as in training; and strings, if a text is the only input. For a model that was trained on
        image files, uint8 values are pixels from 0 to 255. A mask or image model gives each output at its image's own
        size, as a list if the sizes differ. A model of boxes gives an image a row for each box, of left, top, right,
        bottom, probability and the class's index; and several images a list. A doubtful input gives a `DataWarning`.
        """
        if type(x) is np.ndarray and x.dtype == np.float32 and self.task.is_identity:
            return self.network.predict(x)  # one small sample takes microseconds, so every step counts
        return self.predictor.predict(x)

    def answers(self, x: ArrayLike | Any) -> list[dict[str, Any]]:
        """For whatever `predict` takes: a dict for each sample, as `run --json` prints it.

        Unlike the probabilities of `predict`, its `label` or `labels` follow the model's threshold, and it has
        `unfamiliar` and any `warnings`.
        """
        return self.predictor.answers(x)

    def forecast(self, frame: Any) -> Any:
        """For a model of series: a frame of the steps after each series' last value, in the order of `frame`.

        Its columns are the series' names, `time`, `prediction`, and `quantile_0.1` and so on, as in `run --csv`. It is
        of pandas if `frame` is, and else of Polars. `frame` may also be a list of dicts or a table's path.
        """
        return self.predictor.forecast(frame)

    def prepare(self, x: ArrayLike | Any) -> Any:
        """Whatever `predict` takes, as the batch that this model's ONNX export takes.

        That is one array, or a dict of them by name for a model of images beside other columns.
        """
        return self.predictor.prepare(x)

    @functools.cached_property
    def slots(self) -> dict[str, Slot]:
        """The network's weights by name, like a `state_dict`."""
        return self.network.graph.named_slots()

    def sections(self) -> list[npx.Section]:
        return graph_to_sections(self.network.graph, self.loss)

    @functools.cached_property
    def config_text(self) -> str:
        """The network as the text of a config."""
        return npx.dump(self.sections())

    def metadata(self) -> dict[str, Any]:
        """What a saved file holds beside the weights."""
        metadata = {"task": self.task.to_dict(), "network": self.config_text}
        if self.precision != "float32":
            metadata["precision"] = self.precision
        if self.detector:
            metadata["unfamiliar"] = registry.to_dict(self.detector)
        return metadata

    def classic_headers(self) -> list[npw.LayerHeader] | None:
        """The layers as headers of the C program's format, or None unless that program would predict the same."""
        task = self.task
        is_encoded = not (task.input.is_identity and task.target.is_identity)
        if task.takes_any_size or is_encoded:
            return None
        return classic.graph_to_headers(self.network.graph)

    def save(self, path: Path, changed: Mapping[str, Array] | None = None, score: MainScore | None = None) -> None:
        """Write an `.npw`. The weights in `changed`, by name, are saved in place of the network's.

        `score` is their validation score. Only the file keeps it, since a loaded model's weights may change.
        """
        metadata = self.metadata()
        if score:
            metadata["validation"] = registry.to_dict(score)
        changed = changed or {}
        weights = {
            name: changed[name] if name in changed else slot.parameter.on_host() for name, slot in self.slots.items()
        }
        for name, values in weights.items():
            if not np.isfinite(values).all():
                raise WeightsError(f"{path}: cannot save this network: {name} holds values that are not finite numbers")

        headers = self.classic_headers()
        if headers:
            npw.write_classic(path, headers, list(weights.values()), metadata)
        else:
            npw.write_extended(path, weights, metadata)

    def __str__(self) -> str:
        return str(self.network)

    def __repr__(self) -> str:
        return "<Model of " + repr(self.network).removeprefix("<")


def task_for(graph: Graph, task: Task) -> Task:
    """The task, adapted to a graph's shapes and final activation."""
    return task.for_network(graph.input.spec, graph.output_spec(), graph.final_activation())


def load_model(path: Path, device: str = "cpu", allow_broken: bool = False) -> Model:
    """The model in an `.npw`. `allow_broken` lets weights that are not finite through, for inspection."""
    return restore_model(npw.read(path), path, device, allow_broken)


def read_score(weights_file: npw.WeightsFile, path: Path) -> MainScore | None:
    """The validation score that a finished run has stored with its best weights. `path` is for messages."""
    fields = weights_file.metadata.get("validation")
    try:
        return None if fields is None else registry.from_dict(MainScore, fields)
    except ValueError as error:
        raise WeightsError(f"{path}: this file is damaged: {error}") from None


def restore_model(
    weights_file: npw.WeightsFile, path: Path, device: str, allow_broken: bool = False, from_onnx: bool = False
) -> Model:
    """The model in a file's content. `path` is for messages. `from_onnx` says that it comes from an export."""
    try:
        graph, loss = _restore_graph(weights_file)
        weights = weights_file.weights
        if from_onnx and isinstance(weights, dict):
            weights = _weights_from_export(graph, weights)
        task = legacy.read_task(weights_file.metadata)
        fits_graph = task.input_spec.size == graph.input.size and task.target.spec.size == graph.output.size
        if weights_file.metadata and not fits_graph:  # a file from the C program describes no task
            raise ValueError("its description does not fit its network")
        values = _weights_by_slot(graph, weights)
        detector = _read_detector(weights_file.metadata, graph)
        precision = weights_file.metadata.get("precision", "float32")
        if precision not in INFERENCE_PRECISIONS:
            raise ValueError("its 'precision' is malformed")
    except UnknownKindError as error:
        raise WeightsError(f"{path}: {error}; import the module that defines it, or upgrade netapix") from None
    except (ConfigError, ShapeError, ValueError) as error:
        raise WeightsError(f"{path}: this file is damaged: {str(error).splitlines()[0]}") from None

    for slot, vertex in graph.owner_by_slot().items():
        if not (allow_broken or np.isfinite(values[slot]).all()):
            raise WeightsError(
                f"{path}: {graph.title(vertex)} holds weights that are not finite numbers; use an earlier checkpoint"
            )
    network = Network(graph, get_backend(device), precision=precision).load_weights(values)
    return Model(network, task_for(graph, task), loss, detector)


def _read_detector(metadata: Mapping[str, Any], graph: Graph) -> NoveltyDetector | None:
    """The stored detector, if there is one. Raises ValueError if it is malformed, or belongs to another graph."""
    if "unfamiliar" not in metadata:
        return None
    detector = registry.from_dict(NoveltyDetector, metadata["unfamiliar"])
    detector.find_vertex(graph)
    return detector


def _weights_from_export(graph: Graph, constants: Mapping[str, Array]) -> dict[str, Array]:
    """The graph's weights among an export's constants. Those that only a penalty uses are absent, and become zeros."""
    return {
        name: constants.get(name, np.zeros(slot.descriptor.shape, np.float32))
        for name, slot in graph.named_slots().items()
    }


def _weights_by_slot(graph: Graph, weights: Mapping[str, Array] | Array) -> dict[Slot, Array]:
    """The values for each slot, from arrays by name or from one flat array in the graph's order."""
    slots = graph.named_slots()
    if isinstance(weights, Mapping):
        for name in sorted({*slots, *weights}):
            if name not in slots or name not in weights or slots[name].descriptor.shape != weights[name].shape:
                raise ValueError(f"its weights and its network disagree about {name}")
        return {slot: weights[name] for name, slot in slots.items()}

    sizes = [slot.size for slot in slots.values()]
    if sum(sizes) != len(weights):
        raise ValueError(f"its network has {sum(sizes):,} weights, and it holds {len(weights):,}")
    pieces = np.split(weights, np.cumsum(sizes))
    return {slot: piece.reshape(slot.descriptor.shape) for slot, piece in zip(slots.values(), pieces, strict=False)}


def _restore_graph(weights_file: npw.WeightsFile) -> tuple[Graph, Loss | None]:
    """The graph and the loss that a file describes. A file from the C program has only layer headers, and no loss."""
    headers = weights_file.headers
    if headers and not weights_file.metadata:
        return classic.headers_to_graph(headers), None
    config_text = weights_file.metadata.get("network")
    if not isinstance(config_text, str):
        raise ValueError("it does not describe its network")
    blueprint = build(parse_config(config_text, "its network"))
    if headers and headers != classic.graph_to_headers(blueprint.graph):
        raise ValueError("its layers contradict its trailer")
    return blueprint.graph, blueprint.loss
