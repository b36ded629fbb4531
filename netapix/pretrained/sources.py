"""Opens the model that `[pretrained]` or `netapix import` names: on the Hugging Face Hub, in a folder, or in a file.

The result is a `Backbone`: its layers converted to netapix's, their weights, and aliases such as "features".
In a graph, a *vertex* is one use of a layer, and a *slot* holds one weight.
"""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from netapix.errors import ConfigError, ShapeError, UnavailableError, WeightsError
from netapix.model.backbone import Backbone
from netapix.model.model import Model, load_model
from netapix.nn import Add, Connected, Normalize
from netapix.nn.graph import Graph, Vertex
from netapix.nn.weights import Slot
from netapix.pretrained import common, resnet, transformer
from netapix.pretrained.hub import ModelFiles
from netapix.spec import Spec

_TIMM_RESNETS = re.compile(r"(tv_|wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d")
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+", re.ASCII)
_TRANSFORMERS = ("vit", "dinov2")
_DEFAULT_IMAGE_SIZE = 224


class _Preprocessing(NamedTuple):
    """What a model expects of its images."""

    mean: Sequence[float]
    std: Sequence[float]
    image_size: int


def resolve_path(source: str, config_path: str | None = None) -> Path | None:
    """The file or folder that `source` names, beside the config or in the working folder. None for a hub name."""
    path = Path(source).expanduser()
    candidates = [Path(config_path).parent / path, path] if config_path else [path]
    for candidate in candidates:
        if candidate.exists():
            return candidate
    if path.suffix.lower() in (".onnx", ".npw") or not _HUB_NAME.fullmatch(source):
        raise UnavailableError(
            f"{source}: there is no such file or folder, and it is no name like facebook/dinov2-small"
        )
    return None


def fetch(source: str) -> None:
    """Download a model's files if need be, and raise unless its architecture is supported."""
    path = resolve_path(source)
    if path is None or path.is_dir():
        with _errors_naming(source):
            files = ModelFiles(source, path)
            _read_preprocessing(files, _read_config(files))
            files.weight_files()


def open_backbone(source: str, spec: Spec | None = None, config_path: str | None = None) -> Backbone:
    """The backbone that `source` names, for inputs of this `spec` or else of the size that it was made for."""
    path = resolve_path(source, config_path)
    if path and path.is_file():
        return _from_file(path, spec)
    with _errors_naming(source):
        return _from_hub_files(ModelFiles(source, path), spec)


def load_netapix_model(path: Path) -> Model | None:
    """The model in an `.npw` or in one of our own ONNX exports. None for any other ONNX file."""
    if path.suffix.lower() == ".npw":
        return load_model(path, device="reference")
    if path.suffix.lower() != ".onnx":
        raise WeightsError(f"{path}: a model is an .onnx, an .npw, or a folder with config.json and model.safetensors")
    from netapix.onnx.reading import read_onnx, restore_export

    return restore_export(read_onnx(path), path)


@contextlib.contextmanager
def _errors_naming(source: str | Path) -> Iterator[None]:
    """Prefix errors with the model's name, and turn those that malformed files cause into a `WeightsError`."""
    try:
        yield
    except (WeightsError, ShapeError) as error:
        message = str(error)
        if not message.startswith(str(source)):
            message = f"{source}: {message}"
        raise type(error)(message) from None
    except (KeyError, TypeError, IndexError, AttributeError, ZeroDivisionError, ValueError) as error:
        if isinstance(error, ConfigError):  # a ValueError too, but it has a good message already
            raise
        raise WeightsError(
            f"{source}: its settings or weights are not as its architecture has them ({error})"
        ) from None


def _architecture(config: Mapping[str, Any]) -> str:
    """The architecture's name, which transformers calls `model_type`, and timm `architecture`."""
    return config.get("model_type") or config.get("architecture") or "unknown"


def _read_config(files: ModelFiles) -> Mapping[str, Any]:
    """The model's `config.json`. Raises unless its architecture is supported."""
    config = files.read_json("config.json")
    architecture = _architecture(config)
    is_relu_resnet = architecture == "resnet" and config.get("hidden_act", "relu") == "relu"
    is_supported = is_relu_resnet or _TIMM_RESNETS.fullmatch(architecture) or architecture in _TRANSFORMERS
    has_custom_arguments = config.get("model_args")
    if not is_supported or has_custom_arguments:
        raise WeightsError(
            f"its architecture, {architecture}, is not one of ResNet, ViT and DINOv2; "
            "export it to ONNX, and name that file"
        )
    return config


def _read_preprocessing(files: ModelFiles, config: Mapping[str, Any]) -> _Preprocessing:
    """The normalization and the image size that a timm or a transformers model was trained with."""
    is_timm = "model_type" not in config
    if is_timm:
        timm_config = config.get("pretrained_cfg", {})
        return _Preprocessing(
            mean=timm_config.get("mean", common.IMAGENET_MEAN),
            std=timm_config.get("std", common.IMAGENET_STD),
            image_size=timm_config.get("input_size", [_DEFAULT_IMAGE_SIZE])[-1],
        )

    preprocessor = files.read_json("preprocessor_config.json", required=False)
    is_vit = _architecture(config) == "vit"
    channels = config.get("num_channels", 3)
    image_size = config.get("image_size", _DEFAULT_IMAGE_SIZE) if is_vit else _DEFAULT_IMAGE_SIZE
    if not preprocessor.get("do_normalize", True):
        return _Preprocessing(mean=(0.0,) * channels, std=(1.0,) * channels, image_size=image_size)

    uses_imagenet = not is_vit and channels == 3
    default_mean = common.IMAGENET_MEAN if uses_imagenet else (0.5,) * channels
    default_std = common.IMAGENET_STD if uses_imagenet else (0.5,) * channels
    mean = preprocessor.get("image_mean", default_mean)
    std = preprocessor.get("image_std", default_std)
    return _Preprocessing(mean, std, image_size)


def _from_hub_files(files: ModelFiles, spec: Spec | None) -> Backbone:
    """Build a backbone from a model's config and weights, for the input `spec` or else its own size."""
    config = _read_config(files)
    architecture = _architecture(config)
    mean, std, image_size = _read_preprocessing(files, config)
    backbone = common.start_backbone(spec or Spec.of(image_size, image_size, len(mean)), mean, std)
    state_dict = common.StateDict(files.read_weights(), prefix=f"{architecture}.")
    id2label = config.get("id2label", {})
    labels = config.get("label_names") or [id2label[index] for index in sorted(id2label, key=int)]

    if architecture in _TRANSFORMERS:
        features = transformer.add_transformer(backbone, state_dict, config)
        # DINOv2 classifies the class token beside the mean of the patch tokens.
        classifier_input = backbone.aliases["token_and_mean"] if architecture == "dinov2" else features
        common.add_classifier(backbone, classifier_input, state_dict, "classifier", labels)
        backbone.aliases["features"] = features
    elif architecture == "resnet":
        features = resnet.add_resnet(backbone, state_dict, resnet.TRANSFORMERS, config)
        common.add_classifier(backbone, features, state_dict, "classifier.1", labels)
    else:
        features = resnet.add_resnet(backbone, state_dict, resnet.TIMM, config)
        common.add_classifier(backbone, features, state_dict, "fc", labels)
    return backbone


def _from_file(path: Path, spec: Spec | None) -> Backbone:
    """The backbone in an `.npw` or an `.onnx`."""
    model = load_netapix_model(path)
    if model:
        with _errors_naming(path):
            backbone = _from_model(model, spec or model.network.graph.input.spec)
    else:
        from netapix.onnx.reading import read_onnx
        from netapix.onnx.translation import translate

        with _errors_naming(path):
            backbone = translate(read_onnx(path), spec)

    backbone.aliases.setdefault("logits", backbone.graph.output)
    backbone.aliases.setdefault("features", _find_features(backbone.graph))
    backbone.block_starts = _find_block_starts(backbone.graph, backbone.aliases["features"])
    return backbone


def _find_features(graph: Graph) -> Vertex:
    """The input of the final linear classifier or, if there is none, the graph's output."""
    head = graph.head()  # the vertex with the final activation
    while not head.slots and len(head.sources) == 1 and head.size == head.sources[0].size:  # such as a softmax
        head = head.sources[0]
    ends_in_classifier = isinstance(graph.layers.get(head), Connected) and head.sources[0] is not graph.input
    return head.sources[0] if ends_in_classifier else graph.output


def _find_block_starts(graph: Graph, features: Vertex) -> list[int]:
    """The index of each block's first layer, for `unfreeze`.

    A block ends at each residual sum or, if there are none, starts at each dense or convolutional layer.
    """
    body = [vertex for vertex in graph.layers if vertex.index <= features.index]
    sums = [vertex for vertex in body if isinstance(graph.layers[vertex], Add)]
    if sums:
        return [1, *(vertex.index + 1 for vertex in sums[:-1])]  # vertex 0 is the input
    return [vertex.index for vertex in body if "weight" in vertex.slots]


def _from_model(model: Model, spec: Spec) -> Backbone:
    """A model's layers, unfrozen and rebuilt for inputs of `spec`, with any input scaling as a first layer.

    Its classifier is dropped if its size no longer fits. Raises if any other weight would need a new shape.
    """
    graph = model.network.graph
    backbone = Backbone(Graph(spec))
    copies = {graph.input: backbone.graph.input}
    # A table's scaling, and its schema of categories or tokens, belong to its own columns.
    if model.columns and (model.task.input.scaling or model.task.input.has_schema):
        raise WeightsError("it is a model of a table; give it as the starting weights, after DATA")
    scaling = model.task.input.scaling
    if scaling:
        copies[graph.input] = backbone.add(None, Normalize(scaling.mean, scaling.std))

    new_slots: dict[Slot, Slot] = {}
    for vertex, layer in graph.layers.items():
        sources = [copies[source] for source in vertex.sources]
        is_classifier = vertex is graph.head() and isinstance(layer, Connected)
        if is_classifier and sources[0].size != vertex.sources[0].size:
            backbone.aliases["features"] = sources[0]
            return backbone
        shared_slots = {role: new_slots[slot] for role, slot in vertex.slots.items() if slot in new_slots}
        copies[vertex] = backbone.graph.add(
            dataclasses.replace(layer, frozen=False), sources, shared_slots, vertex.name
        )
        for role, slot in vertex.slots.items():
            new_slots[slot] = copies[vertex].slots[role]
            if new_slots[slot].descriptor.shape != slot.descriptor.shape:
                raise ShapeError(
                    f"its {graph.title(vertex)} needs the input of {graph.input.spec} that it was trained on"
                )
            backbone.values[new_slots[slot]] = slot.parameter.data
    backbone.graph.output = copies[graph.output]
    return backbone
