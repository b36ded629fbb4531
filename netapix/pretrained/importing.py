"""A published model, whole, as an `.npw`."""

from pathlib import Path

from netapix.backends.types import Array
from netapix.config.pretrained import Pretrained
from netapix.formats.description import Description
from netapix.model.model import Model, task_of
from netapix.nn.graph import Graph
from netapix.nn.network import Network
from netapix.nn.weights import Slot
from netapix.pretrained.sources import located, open_backbone, stored_model
from netapix.spec import Spec


def imported(source: str, size: tuple[int, int] | None) -> Model:
    """A classifier gives its logits, as it did before; `run` turns them into a class and its probability."""
    path: Path | None = located(source)
    if path and path.is_file() and size is None and (model := stored_model(path)):
        return model
    backbone = open_backbone(source, size and Spec.of(size[1], size[0], 3))
    graph, values = Graph(backbone.graph.input.spec), dict[Slot, Array]()
    keys = Pretrained(source, "logits" if "logits" in backbone.aliases else "features")
    graph.output, _ = backbone.splice(keys, "", (), graph, graph.input, values)
    facts = Description(
        classes=backbone.classes,
        resize="crop" if graph.input.spec.is_image else None,
        logits=bool(backbone.classes) or None,
    )
    return Model(Network.initialised(graph, 0, "auto", "reference", values), task_of(graph, facts))
