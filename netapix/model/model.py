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
from netapix.features.base import Input, Target
from netapix.features.image import is_picture, picture_of
from netapix.features.task import Task
from netapix.formats import npw, npx
from netapix.formats.description import Description
from netapix.model import classic
from netapix.model.building import build
from netapix.nn.graph import Graph
from netapix.nn.network import Network
from netapix.nn.weights import Slot


class Model:
    """A trained `network`, with its `classes` and its input `columns` where it has any."""

    def __init__(self, network: Network, task: Task | None = None, loss: Loss | None = None) -> None:
        self.network, graph = network, network.graph
        self.task = task or _remembered_task(graph)
        self.loss = loss or LossKeys().resolved(graph.final_activation())
        if task and (slots := list(graph.owners())):
            slots[0].fed_by, slots[-1].feeds = task.input, task.target

    @property
    def classes(self) -> list[str] | None:
        """The names of the classes or labels, in output order. A single output is the second one's probability."""
        return list(names) if (names := self.task.target.names) else None

    @property
    def columns(self) -> list[str] | None:
        """The table columns that `predict` takes, in order."""
        return list(self.task.input.columns) if self.task.input.columns else None

    def predict(self, x: ArrayLike | Any) -> Array:
        """Outputs for a batch, or for one sample. Table values go in and come out in their own units.

        It also takes a DataFrame or a list of dicts, whose columns go by name; and paths or Pillow images, which are
        prepared as in training. For a model that was trained on image files, bytes are pixels from 0 to 255.
        A mask or image model answers for an image at its own size, and for several that differ with a list.
        """
        source, target, _ = self.task
        if (
            type(x) is np.ndarray
            and x.dtype == np.float32
            and not (source.scaling or target.scaling or target.spec.is_image)
        ):
            return self.network.predict(x)  # there is nothing to prepare
        if self.task.keeps_size and (images := self._images_in(x)):
            answers = [self._at_own_size(image) for image in images]
            if images[0] is x:
                return answers[0]
            return np.stack(answers) if len({answer.shape for answer in answers}) == 1 else answers  # type: ignore[return-value]
        x = self.task.values_of(x)
        if source.scaling:
            self.network.is_one_sample(x.shape)
            x = source.encode(x.reshape(-1, source.spec.size)).reshape(x.shape)
        y = self.network.predict(x)
        return target.decode(y.reshape(-1, target.spec.size)).reshape(y.shape)

    def prepare(self, x: ArrayLike | Any) -> Array:
        """Whatever `predict` takes, as the batch of floats that this model's ONNX export takes."""
        return np.asarray(self.task.values_of(x), np.float32).reshape(-1, *self.task.input.spec.shape)

    def _images_in(self, x: Any) -> list[Any]:
        """Unless it is an array of the network's own size."""
        if isinstance(x, np.ndarray):
            spec = self.task.input.spec
            other_size = x.ndim in (3, 4) and x.shape[-1] == spec.channels and x.shape[-3:] != spec.shape
            return ([x] if x.ndim == 3 else list(x)) if other_size else []
        images = list(x) if isinstance(x, list | tuple) else [x]
        return images if all(map(is_picture, images)) else []

    def _at_own_size(self, image: Any) -> Array:
        from netapix.inference import tiling

        picture = image if isinstance(image, np.ndarray) else picture_of(image)
        height, width = picture.shape[:2] if isinstance(picture, np.ndarray) else picture.size[::-1]
        return tiling.assembled(tiling.pieces(self.network, self.task, picture, "the image"), height, width)

    @functools.cached_property
    def slots(self) -> dict[str, Slot]:
        return self.network.graph.named_slots()

    def sections(self) -> list[npx.Section]:
        return sections_of(self.network.graph, self.loss)

    @functools.cached_property
    def text(self) -> str:
        return npx.dump(self.sections())

    def facts(self) -> dict[str, Any]:
        return {"description": self.task.description().to_json(), "network": self.text}

    def classic_headers(self) -> list[npw.Header] | None:
        """None unless the original would give the same answers."""
        return (
            None
            if self.task.keeps_size or self.task.input.scaling or self.task.target.scaling
            else classic.headers_of(self.network.graph)
        )

    def save(self, path: Path, changed: Mapping[str, Array] | None = None) -> None:
        """With some weights `changed` from those that the network holds."""
        facts, changed = self.facts(), changed or {}
        weights = {
            name: changed[name] if name in changed else slot.value.on_host() for name, slot in self.slots.items()
        }
        for name, values in weights.items():
            if not np.isfinite(values).all():
                raise WeightsError(f"{path}: cannot save this network: {name} holds values that are not finite numbers")
        if headers := self.classic_headers():
            npw.write_classic(path, headers, list(weights.values()), facts, self.task.description().version)
        else:
            npw.write_extended(path, weights, facts)

    def __str__(self) -> str:
        return str(self.network)

    def __repr__(self) -> str:
        return f"<Model of {repr(self.network)[1:]}"


def task_of(graph: Graph, facts: Description) -> Task:
    return Task.of(facts, graph.input.spec, graph.output_spec(), graph.final_activation() == "softmax")


def _remembered_task(graph: Graph) -> Task:
    """A module that was trained in place still takes and gives what it did then, also as an end of another network."""
    task, slots = task_of(graph, Description()), list(graph.owners())
    if slots and isinstance(source := slots[0].fed_by, Input) and source.spec.size == graph.input.size:
        task = task._replace(input=source.replace(spec=graph.input.spec))
    if slots and isinstance(target := slots[-1].feeds, Target) and target.spec.size == graph.output.size:
        task = task._replace(target=target.replace(spec=graph.output_spec()))
    return task


def load_model(path: Path, device: str = "cpu", allow_broken: bool = False) -> Model:
    """`allow_broken` lets weights that are not finite through, for looking at."""
    return model_of(npw.read(path), path, device, allow_broken)


def model_of(stored: npw.Stored, path: Path, device: str, allow_broken: bool = False, exported: bool = False) -> Model:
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
        description = Description.from_json(stored.facts.get("description", {}))
        if stored.facts and (description.input_size, description.target_size) != (graph.input.size, graph.output.size):
            raise ValueError("its description does not fit its network")
        values, task = _values(graph, stored.weights), task_of(graph, description)
    except (ConfigError, ShapeError, ValueError) as error:
        raise WeightsError(f"{path}: this file is damaged: {str(error).splitlines()[0]}") from None
    for slot, vertex in graph.owners().items():
        if not (allow_broken or np.isfinite(values[slot]).all()):
            raise WeightsError(
                f"{path}: {graph.title(vertex)} holds weights that are not finite numbers; use an earlier checkpoint"
            )
    return Model(Network(graph, get_backend(device)).filled(values), task, loss)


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


def _structure(stored: npw.Stored) -> tuple[Graph, Loss | None]:
    if stored.headers and not stored.facts:
        return classic.graph_of(stored.headers), None
    if not isinstance(text := stored.facts.get("network"), str):
        raise ValueError("it does not describe its network")
    graph, loss, *_ = build(parse_config(text, "its network"))
    if stored.headers and stored.headers != classic.headers_of(graph):
        raise ValueError("its layers contradict its trailer")
    return graph, loss
