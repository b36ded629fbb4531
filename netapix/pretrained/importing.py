"""`netapix import`: a whole pretrained model as a `Model`, which can be saved as an `.npw`."""

from netapix.backends.types import Array, Loss
from netapix.config.pretrained import Pretrained
from netapix.errors import WeightsError
from netapix.features.image import ImageInput
from netapix.features.labels import Labels
from netapix.model.backbone import Backbone, ImageSize
from netapix.model.model import Model, task_for
from netapix.nn.graph import Graph
from netapix.nn.network import Network
from netapix.nn.weights import Slot
from netapix.pretrained import trained
from netapix.pretrained.sources import errors_naming, open_source


def import_pretrained(source: str, size: ImageSize | None) -> Model:
    """The model that `source` names, for images of `size` if that is given.

    Without a `size`, one of netapix's own files is loaded as it is.
    A classifier keeps giving logits, as it was published; `netapix run` turns them into a class and its probability.
    """
    opened = open_source(source, size)
    with errors_naming(source):
        if isinstance(opened, Model):
            return _resized(opened, size) if size else opened
        task = opened.task
        if opened.graph.input.spec.is_image and not isinstance(task.input, ImageInput):
            opened.task = task.with_inputs(ImageInput(resize="crop"))
        if isinstance(task.target, Labels):
            return _to_model(opened, Labels.activation, Loss(Labels.loss_name))
        return _to_model(opened)


def _resized(model: Model, size: ImageSize) -> Model:
    """One of our own models for images of another size, with its preprocessing and its classes."""
    graph = model.network.graph
    if not graph.input.spec.is_image:
        raise WeightsError("its input is not an image alone, so leave out --size")
    backbone = trained.copy_layers(graph, size.to_spec(graph.input.spec.channels), scaling=None)
    backbone.aliases["logits"] = backbone.graph.output
    backbone.task = model.task
    if isinstance(model.task.input, ImageInput):
        backbone.task = model.task.with_inputs(model.task.input.at_size(size.height, size.width))
    if model.task.target.scaling and backbone.graph.output.size != graph.output.size:
        backbone.import_error = f"its outputs are scaled for the input of {graph.input.spec} that it was trained on"
    return _to_model(backbone, loss=model.loss)


def _to_model(backbone: Backbone, activation: str = "linear", loss: Loss | None = None) -> Model:
    """A backbone's layers up to the logits, or else the features, with its task."""
    if backbone.import_error:
        raise WeightsError(backbone.import_error)
    graph = Graph(backbone.graph.input.spec)
    weights = dict[Slot, Array]()  # filled by `splice`, which copies the layers as a config's `[pretrained]` would
    end = "logits" if "logits" in backbone.aliases else "features"
    section = Pretrained(model="imported", end=end, activation=activation)
    graph.output, _ = backbone.splice(section, prefix="", taps=(), graph=graph, source=graph.input, values=weights)
    network = Network.from_graph(graph, seed=0, init="auto", device="reference", preset_values=weights)
    return Model(network, task_for(graph, backbone.task).as_fitted(), loss)  # so that training fits no scaling to it
