"""What a config or a weights file holds."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.config.parsing import read_config
from netapix.model.building import build
from netapix.model.model import load_model
from netapix.nn.graph import Graph
from netapix.nn.summary import rows_of
from netapix.pretrained.sources import open_backbone


class Inspection(NamedTuple):
    graph: Graph
    facts: dict[str, Any]


def inspect(path: Path, with_values: bool) -> Inspection:
    if path.suffix.lower() == ".npw" or (path.suffix.lower() != ".npx" and _is_binary(path)):
        model = load_model(path, "reference", allow_broken=True)
        graph = model.network.graph
        loss = model.loss
        extras = model.task.summary() | {"classic": model.classic_headers() is not None}
    else:
        config = read_config(path)
        graph, loss, *_ = build(config, backbones=open_backbone)
        extras = {"settings": config.settings.chosen()}

    rows = rows_of(graph)
    owners = graph.owners()
    layers = []
    for row, (vertex, layer) in zip(rows[1:], graph.layers.items(), strict=True):
        own = {
            role: slot.tensor.numpy()
            for role, slot in vertex.slots.items()
            if slot.tensor is not None and owners[slot] is vertex
        }
        layers.append({
            "number": vertex.index,
            "type": layer.section,
            "name": vertex.name,
            "from": [source.index for source in vertex.sources],
            "settings": {name: value for name, value in vars(layer).items() if value is not None},
            "output_shape": vertex.shape,
            "parameters": row.parameters,
            "operations": row.operations,
            "weights": {role: _statistics(values, with_values) for role, values in own.items()},
        })  # fmt: skip
    totals = {
        "parameters": graph.parameter_count(),
        "operations": sum(row.operations for row in rows),
        "loss": loss.kind,
    }
    return Inspection(
        graph,
        totals | {"input_shape": graph.input.shape, "output_shape": graph.output.shape} | extras | {"layers": layers},
    )


def _is_binary(path: Path) -> bool:
    """A weights file starts with a small int32, and no text has two zero bytes there."""
    with path.open("rb") as file:
        return file.read(4)[2:] == b"\0\0"


def _statistics(values: Array, with_values: bool) -> dict[str, Any]:
    with np.errstate(all="ignore"):
        figures = {name: float(getattr(values.astype(np.float64), name)()) for name in ("min", "max", "mean", "std")}
    return {"shape": values.shape, **figures} | ({"values": values.ravel().tolist()} if with_values else {})
