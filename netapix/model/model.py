"""`Model`: a network with all that it takes to answer from a raw input, which is what an `.npw` holds."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from netapix.backends import get_backend
from netapix.backends.types import Array, Loss
from netapix.errors import ConfigError, ShapeError, WeightsError
from netapix.formats import npw, npx
from netapix.formats.description import Description
from netapix.model import classic
from netapix.model.building import build, sections_of
from netapix.model.config import parse_config
from netapix.model.settings import LossKeys
from netapix.nn.graph import Graph
from netapix.nn.network import Network


class Model:
    """A trained `network`, with its `classes` and its input `columns` where it has any."""

    def __init__(self, network: Network, description: Description | None = None, loss: Loss | None = None) -> None:
        self.network, graph = network, network._wiring
        self._description = (description or Description()).replace(
            input_shape=graph.input.shape, target_shape=network.output_shape
        )
        self._loss = loss or LossKeys().resolved(graph.final_activation())

    @property
    def classes(self) -> list[str] | None:
        """A classifier's class names, in output order. A single output is the second one's probability."""
        size = self._description.target_size
        if self._description.classes:
            return list(self._description.classes)
        # A softmax that ends a network of the original's, which stored no names.
        if len(self.network.output_shape) == 1 and size > 1 and self.network._wiring.final_activation() == "softmax":
            return [str(number) for number in range(size)]
        return None

    @property
    def columns(self) -> list[str] | None:
        """The table columns that `predict` takes, in order."""
        return list(self._description.columns) if self._description.columns else None

    def predict(self, x: ArrayLike) -> Array:
        """Outputs for a batch, or for one sample. Table values go in and come out in their own units."""
        x, inputs, targets = np.asarray(x), self._description.input_scaling, self._description.target_scaling
        if inputs:
            self.network._is_one_sample(x.shape)
            x = inputs.apply(x.reshape(-1, len(inputs.mean))).reshape(x.shape)
        y = self.network.predict(x)
        return targets.undo(y.reshape(-1, len(targets.mean))).reshape(y.shape) if targets else y

    def _arrays(self) -> list[Array]:
        """A copy of every weight and statistic, in stored order."""
        return [slot.value.numpy() for slot in self.network._wiring.owners()]

    def _sections(self) -> list[npx.Section]:
        return sections_of(self.network._wiring, self._loss)

    def _text(self) -> str:
        return npx.dump(self._sections())

    def _save(self, path: Path, arrays: list[Array] | None = None) -> None:
        description, text = self._description, self._text()
        headers = (
            None
            if description.input_scaling or description.target_scaling
            else classic.headers_of(self.network._wiring)
        )
        facts = {"description": description.to_json(), "network": text}
        npw.write(path, npw.Stored(headers, arrays or self._arrays(), facts))

    def __str__(self) -> str:
        return str(self.network)

    def __repr__(self) -> str:
        return f"<Model of {repr(self.network)[1:]}"


def load_model(path: Path, device: str = "cpu", allow_broken: bool = False) -> Model:
    """`allow_broken` lets weights that are not finite through, for looking at."""
    stored = npw.read(path)
    try:
        graph, loss = _structure(stored)
        description = Description.from_json(stored.facts.get("description", {}))
        if stored.facts and (description.input_size, description.target_size) != (graph.input.size, graph.output.size):
            raise ValueError("its description does not fit its network")
    except (ConfigError, ShapeError, ValueError) as error:
        raise WeightsError(f"{path}: this file is damaged: {str(error).splitlines()[0]}") from None
    values, owners = np.concatenate(stored.arrays, dtype=np.float32), graph.owners()
    if (needed := sum(slot.size for slot in owners)) != len(values):
        raise WeightsError(
            f"{path}: this file is damaged: its network has {needed:,} weights, and it holds {len(values):,}"
        )
    pieces = np.split(values, np.cumsum([slot.size for slot in owners]))
    filling = {slot: piece.reshape(slot.weight.shape) for slot, piece in zip(owners, pieces, strict=False)}
    for slot, vertex in owners.items():
        if not (allow_broken or np.isfinite(filling[slot]).all()):
            raise WeightsError(
                f"{path}: {graph.title(vertex)} holds weights that are not finite numbers; use an earlier checkpoint"
            )
    return Model(Network(graph, get_backend(device))._filled(filling), description, loss)


def _structure(stored: npw.Stored) -> tuple[Graph, Loss | None]:
    if stored.headers and not stored.facts:
        return classic.graph_of(stored.headers), None
    if not isinstance(text := stored.facts.get("network"), str):
        raise ValueError("it does not describe its network")
    graph, loss = build(parse_config(text, "its network"))
    if stored.headers and stored.headers != classic.headers_of(graph):
        raise ValueError("its layers contradict its trailer")
    return graph, loss
