"""`netapix import`: a whole pretrained model as a `Model`, which can be saved as an `.npw`."""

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
from netapix.pretrained.sources import load_netapix_model, open_backbone, resolve_path
from netapix.spec import Spec


def import_pretrained(source: str, size: tuple[int, int] | None) -> Model:
    """The model that `source` names, for images of `size` (width, height) if that is given.

    Without a `size`, one of netapix's own files is loaded as it is.
    A classifier keeps giving logits, as it was published; `netapix run` turns them into a class and its probability.
    """
    path: Path | None = resolve_path(source)
    if path and path.is_file() and size is None:
        model = load_netapix_model(path)
        if model:
            return model

    input_spec = None
    if size:
        width, height = size
        input_spec = Spec.of(height, width, 3)
    backbone = open_backbone(source, input_spec)
    graph = Graph(backbone.graph.input.spec)
    # Copy the layers up to the logits, or else the features, as a config's `[pretrained]` would. This fills `weights`.
    # `taps` would name inner layers whose outputs are needed too.
    weights = dict[Slot, Array]()
    section = Pretrained(model=source, end="logits" if "logits" in backbone.aliases else "features")
    graph.output, _ = backbone.splice(section, prefix="", taps=(), graph=graph, source=graph.input, values=weights)

    task = NO_TASK  # the model's preprocessing and class names; `task_for` adds the graph's shapes
    if graph.input.spec.is_image:
        task = task.with_inputs(ImageInput(resize="crop"))
    if backbone.classes:
        task = task.replace(target=Classes(classes=backbone.classes, logits=True))
    network = Network.from_graph(graph, seed=0, init="auto", device="reference", preset_values=weights)
    return Model(network, task_for(graph, task).as_fitted())  # so that later training keeps this preprocessing
