"""Summarizes a config or a weights file, layer by layer.

A *vertex* is one use of a layer. Its *slots* hold its weights by role, such as "bias", and may be shared with others.
"""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.config.parsing import read_config
from netapix.model.building import build
from netapix.model.model import load_model
from netapix.nn.graph import Graph
from netapix.nn.summary import summarize_layers
from netapix.pretrained.sources import open_backbone


class Inspection(NamedTuple):
    graph: Graph
    summary: dict[str, Any]  # what `inspect --json` prints


def inspect(path: Path, with_values: bool) -> Inspection:
    """The graph and the summary of a weights file or a config. `with_values` also lists every weight's values."""
    if _is_weights_file(path):
        model = load_model(path, device="reference", allow_broken=True)
        graph = model.network.graph
        loss = model.loss
        # True if the 2018 C program can load the model, and would predict the same.
        suits_original_program = model.classic_headers() is not None
        details = model.task.summary() | {"classic": suits_original_program, "precision": model.precision}
    else:
        config = read_config(path)
        graph, loss, *_ = build(config, backbones=open_backbone)
        details = {"settings": config.settings.non_default_settings()}

    input_row, *layer_rows = summarize_layers(graph)
    owners = graph.owner_by_slot()
    layers = []
    for row, (vertex, layer) in zip(layer_rows, graph.layers.items(), strict=True):
        # A shared weight is listed once, under the first layer that has it.
        weights = {
            role: _statistics(slot.tensor.numpy(), with_values)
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
            "operations": row.flops,
            "weights": weights,
        })  # fmt: skip
    summary = {
        "parameters": graph.parameter_count(),
        "operations": sum(row.flops for row in (input_row, *layer_rows)),
        "loss": loss.kind,
        "input_shape": graph.input.shape,
        "output_shape": graph.output.shape,
        **details,
        "layers": layers,
    }
    return Inspection(graph, summary)


def _is_weights_file(path: Path) -> bool:
    """True for a weights file, by its suffix or else by its content.

    A weights file starts with a small int32, so its third and fourth bytes are zero, unlike a text's.
    """
    suffix = path.suffix.lower()
    if suffix in (".npw", ".npx"):
        return suffix == ".npw"
    with path.open("rb") as file:
        return file.read(4)[2:] == b"\0\0"


def _statistics(weight: Array, with_values: bool) -> dict[str, Any]:
    statistics: dict[str, Any] = {"shape": weight.shape}
    with np.errstate(all="ignore"):  # a broken file's weights may not be finite
        precise = weight.astype(np.float64)
        statistics["min"] = float(precise.min())
        statistics["max"] = float(precise.max())
        statistics["mean"] = float(precise.mean())
        statistics["std"] = float(precise.std())
    if with_values:
        statistics["values"] = weight.ravel().tolist()
    return statistics
