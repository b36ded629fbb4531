"""A published model, whole, as an `.npw`."""

from pathlib import Path

from netapix.backends.types import Array
from netapix.config.pretrained import Pretrained
from netapix.features.classes import Classes
from netapix.features.image import ImageInput
from netapix.features.task import NO_TASK
from netapix.model.model import Model, task_for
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
    graph = Graph(backbone.graph.input.spec)
    values = dict[Slot, Array]()
    keys = Pretrained(source, "logits" if "logits" in backbone.aliases else "features")
    graph.output, _ = backbone.splice(keys, "", (), graph, graph.input, values)
    task = NO_TASK
    if graph.input.spec.is_image:
        task = task.with_inputs(ImageInput(resize="crop"))
    if backbone.classes:
        task = task.replace(target=Classes(classes=backbone.classes, logits=True))
    return Model(Network.initialised(graph, 0, "auto", "reference", values), task_for(graph, task).as_fitted())
