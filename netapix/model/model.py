"""`Model`: a network with all that it takes to answer from a raw input, which is what an `.npw` holds."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from netapix.backends import get_backend
from netapix.backends.types import Array, Loss
from netapix.config.parsing import parse_config
from netapix.config.sections import sections_of
from netapix.config.settings import LossKeys
from netapix.errors import ConfigError, ShapeError, WeightsError
from netapix.features import legacy
from netapix.features.registry import UnknownKindError
from netapix.features.target import Head, Target
from netapix.features.task import NO_TASK, Task
from netapix.formats import npw, npx
from netapix.inference.predictor import Predictor
from netapix.model import classic
from netapix.model.building import build
from netapix.nn.graph import Graph
from netapix.nn.network import Network
from netapix.nn.weights import Slot


class Model:
    """A trained `network`, with its `classes` and its input `columns` where it has any."""

    def __init__(self, network: Network, task: Task | None = None, loss: Loss | None = None) -> None:
        self.network = network
        graph = network.graph
        self.task = task or _remembered_task(graph)
        self.loss = loss or LossKeys().resolved(graph.final_activation())
        if task and (slots := list(graph.owners())):
            slots[0].fed_by = tuple(task.inputs.values())
            slots[-1].feeds = task.target

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes or labels, in output order. A single output is the second one's probability."""
        return list(names) if (names := self.task.target.names) else None

    @property
    def columns(self) -> list[str] | None:
        """The table columns that `predict` takes, in order."""
        return list(self.task.columns) or None

    @functools.cached_property
    def predictor(self) -> Predictor:
        return Predictor(self.network, self.task)

    @property
    def head(self) -> Head:
        return Head.of(self.network.graph, self.loss)

    def predict(self, x: ArrayLike | Any) -> Array:
        """Outputs for a batch, or for one sample. Table values go in and come out in their own units.

        It also takes a DataFrame, a list of dicts or a table's path, whose columns go by name; paths or Pillow images,
        which are prepared as in training; and strings, if a text is the only input. For a model that was trained on
        image files, bytes are pixels from 0 to 255. A mask or image model answers for an image at its own size, and
        for several that differ with a list. Whatever casts doubt on an answer is raised as a `DataWarning`.
        """
        if type(x) is np.ndarray and x.dtype == np.float32 and self.task.is_identity:
            return self.network.predict(x)  # one small sample takes microseconds, so every step counts
        return self.predictor.predict(x)

    def prepare(self, x: ArrayLike | Any) -> Any:
        """Whatever `predict` takes, as the batch that this model's ONNX export takes.

        That is one array, or a dict of them by name for a model of images beside other columns.
        """
        return self.predictor.prepare(x)

    @functools.cached_property
    def slots(self) -> dict[str, Slot]:
        return self.network.graph.named_slots()

    def sections(self) -> list[npx.Section]:
        return sections_of(self.network.graph, self.loss)

    @functools.cached_property
    def text(self) -> str:
        return npx.dump(self.sections())

    def facts(self) -> dict[str, Any]:
        return {"task": self.task.to_dict(), "network": self.text}

    def classic_headers(self) -> list[npw.LayerHeader] | None:
        """None unless the original would give the same answers."""
        task = self.task
        is_encoded = not (task.input.is_identity and task.target.is_identity)
        return None if task.keeps_size or is_encoded else classic.headers_of(self.network.graph)

    def save(self, path: Path, changed: Mapping[str, Array] | None = None) -> None:
        """With some weights `changed` from those that the network holds."""
        facts = self.facts()
        changed = changed or {}
        weights = {
            name: changed[name] if name in changed else slot.value.on_host() for name, slot in self.slots.items()
        }
        for name, values in weights.items():
            if not np.isfinite(values).all():
                raise WeightsError(f"{path}: cannot save this network: {name} holds values that are not finite numbers")
        if headers := self.classic_headers():
            npw.write_classic(path, headers, list(weights.values()), facts)
        else:
            npw.write_extended(path, weights, facts)

    def __str__(self) -> str:
        return str(self.network)

    def __repr__(self) -> str:
        return f"<Model of {repr(self.network)[1:]}"


def task_for(graph: Graph, task: Task) -> Task:
    """The task with this network's shapes."""
    return task.for_network(graph.input.spec, graph.output_spec(), graph.final_activation())


def _remembered_task(graph: Graph) -> Task:
    """A module that was trained in place still takes and gives what it did then, also as an end of another network."""
    task = NO_TASK
    slots = list(graph.owners())
    inputs = slots[0].fed_by if slots else None
    target = slots[-1].feeds if slots else None
    if isinstance(inputs, tuple) and task.with_inputs(*inputs).input_spec.size == graph.input.size:
        task = task.with_inputs(*inputs)
    if isinstance(target, Target) and target.spec.size == graph.output.size:
        task = task.replace(target=target)
    return task_for(graph, task).as_fitted()


def load_model(path: Path, device: str = "cpu", allow_broken: bool = False) -> Model:
    """`allow_broken` lets weights that are not finite through, for looking at."""
    return model_of(npw.read(path), path, device, allow_broken)


def model_of(
    stored: npw.WeightsFile, path: Path, device: str, allow_broken: bool = False, exported: bool = False
) -> Model:
    """What was `exported` has other constants besides, and lacks any weights that only a penalty uses."""
    try:
        graph, loss = _structure(stored)
        if exported and isinstance(stored.weights, dict):
            slots = graph.named_slots().items()
            stored = stored._replace(
                weights={
                    name: stored.weights.get(name, np.zeros(slot.weight.shape, np.float32)) for name, slot in slots
                }
            )
        task = legacy.read_task(stored.metadata)
        if stored.metadata and (task.input_spec.size, task.target.spec.size) != (graph.input.size, graph.output.size):
            raise ValueError("its description does not fit its network")
        values = _values(graph, stored.weights)
    except UnknownKindError as error:
        raise WeightsError(f"{path}: {error}; import the module that defines it, or upgrade netapix") from None
    except (ConfigError, ShapeError, ValueError) as error:
        raise WeightsError(f"{path}: this file is damaged: {str(error).splitlines()[0]}") from None
    for slot, vertex in graph.owners().items():
        if not (allow_broken or np.isfinite(values[slot]).all()):
            raise WeightsError(
                f"{path}: {graph.title(vertex)} holds weights that are not finite numbers; use an earlier checkpoint"
            )
    return Model(Network(graph, get_backend(device)).filled(values), task_for(graph, task), loss)


def _values(graph: Graph, weights: Mapping[str, Array] | Array) -> dict[Slot, Array]:
    slots = graph.named_slots()
    if isinstance(weights, Mapping):
        for name in sorted({*slots, *weights}):
            if name not in slots or name not in weights or slots[name].weight.shape != weights[name].shape:
                raise ValueError(f"its weights and its network disagree about {name}")
        return {slot: weights[name] for name, slot in slots.items()}
    sizes = [slot.size for slot in slots.values()]
    if sum(sizes) != len(weights):
        raise ValueError(f"its network has {sum(sizes):,} weights, and it holds {len(weights):,}")
    pieces = np.split(weights, np.cumsum(sizes))
    return {slot: piece.reshape(slot.weight.shape) for slot, piece in zip(slots.values(), pieces, strict=False)}


def _structure(stored: npw.WeightsFile) -> tuple[Graph, Loss | None]:
    if stored.headers and not stored.metadata:
        return classic.graph_of(stored.headers), None
    if not isinstance(text := stored.metadata.get("network"), str):
        raise ValueError("it does not describe its network")
    graph, loss, *_ = build(parse_config(text, "its network"))
    if stored.headers and stored.headers != classic.headers_of(graph):
        raise ValueError("its layers contradict its trailer")
    return graph, loss
