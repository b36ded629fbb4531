"""Opens whatever `[pretrained]` or `netapix import` names."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from netapix.errors import ConfigError, ShapeError, UnavailableError, WeightsError
from netapix.model.backbone import Backbone
from netapix.model.model import Model, load_model
from netapix.nn import Add, Connected, Normalize
from netapix.nn.graph import Graph
from netapix.nn.weights import Slot
from netapix.pretrained import published, resnet, transformer
from netapix.pretrained.hub import Files
from netapix.spec import Spec

_TIMM_RESNETS = re.compile(r"(tv_|wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d")
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*/[\w.-]+", re.ASCII)


def located(source: str, beside: str | None = None) -> Path | None:
    """A file or a folder, looked for beside the config and then here. None stands for a name on the hub."""
    path = Path(source).expanduser()
    for place in (Path(beside).parent / path if beside else path, path):
        if place.exists():
            return place
    if path.suffix.lower() in (".onnx", ".npw") or not _HUB_NAME.fullmatch(source):
        raise UnavailableError(
            f"{source}: there is no such file or folder, and it is no name like facebook/dinov2-small"
        )
    return None


def fetch(source: str) -> None:
    """Make sure that a model can be had."""
    if (path := located(source)) is None or path.is_dir():
        with _blamed_on(source):
            files = Files(source, path)
            _normalisation(files, _architecture(files))
            files.weight_files()


def open_backbone(source: str, spec: Spec | None = None, beside: str | None = None) -> Backbone:
    """For inputs of this `spec`, or else of the size that the model was made for."""
    path = located(source, beside)
    if path and path.is_file():
        return _from_file(path, spec)
    with _blamed_on(source):
        return _published(Files(source, path), spec)


def stored_model(path: Path) -> Model | None:
    """The model in an `.npw`, or in one of our own exports."""
    if path.suffix.lower() == ".npw":
        return load_model(path, "reference")
    if path.suffix.lower() != ".onnx":
        raise WeightsError(f"{path}: a model is an .onnx, an .npw, or a folder with config.json and model.safetensors")
    from netapix.onnx.files import our_export, read_onnx

    return our_export(read_onnx(path), path)


@contextlib.contextmanager
def _blamed_on(source: object) -> Iterator[None]:
    try:
        yield
    except (WeightsError, ShapeError) as error:
        raise type(error)(str(error) if str(error).startswith(str(source)) else f"{source}: {error}") from None
    except (KeyError, TypeError, IndexError, AttributeError, ZeroDivisionError, ValueError) as error:
        if isinstance(error, ConfigError):
            raise
        raise WeightsError(
            f"{source}: its settings or weights are not as its architecture has them ({error})"
        ) from None


def _architecture(files: Files) -> Mapping[str, Any]:
    settings = files.settings("config.json")
    kind = settings.get("model_type") or settings.get("architecture") or "unknown"
    plain_resnet = (kind == "resnet" and settings.get("hidden_act", "relu") == "relu") or _TIMM_RESNETS.fullmatch(kind)
    if not (kind in ("vit", "dinov2") or plain_resnet) or settings.get("model_args"):
        raise WeightsError(
            f"its architecture, {kind}, is not one of ResNet, ViT and DINOv2; export it to ONNX, and name that file"
        )
    return settings | {"kind": kind}


def _normalisation(files: Files, settings: Mapping[str, Any]) -> tuple[Any, Any, int]:
    """The mean, the deviation and the side of the images that it was made for."""
    if "model_type" not in settings:
        own = settings.get("pretrained_cfg", {})
        return (
            own.get("mean", published.IMAGENET[0]),
            own.get("std", published.IMAGENET[1]),
            own.get("input_size", [224])[-1],
        )
    own = files.settings("preprocessor_config.json", required=False)
    channels = settings.get("num_channels", 3)
    mean, std = published.IMAGENET if settings["kind"] != "vit" and channels == 3 else ((0.5,) * channels,) * 2
    if not own.get("do_normalize", True):
        mean = (0.0,) * channels
        std = (1.0,) * channels
        own = {}
    return (
        own.get("image_mean", mean),
        own.get("image_std", std),
        settings.get("image_size", 224) if settings["kind"] == "vit" else 224,
    )


def _published(files: Files, spec: Spec | None) -> Backbone:
    settings = _architecture(files)
    mean, std, side = _normalisation(files, settings)
    kind = settings["kind"]
    model = published.begun(spec or Spec.of(side, side, len(mean)), mean, std)
    state = published.State(files.weights(), f"{kind}.")
    names = settings.get("id2label", {})
    labels = settings.get("label_names") or [names[number] for number in sorted(names, key=int)]
    if kind in ("vit", "dinov2"):
        features = transformer.add_transformer(model, state, settings)
        published.add_classifier(
            model, model.aliases["token_and_mean"] if kind == "dinov2" else features, state, "classifier", labels
        )
        model.aliases["features"] = features
    else:
        features = resnet.add_resnet(model, state, resnet.TRANSFORMERS if kind == "resnet" else resnet.TIMM, settings)
        published.add_classifier(model, features, state, "classifier.1" if kind == "resnet" else "fc", labels)
    return model


def _from_file(path: Path, spec: Spec | None) -> Backbone:
    if stored := stored_model(path):
        with _blamed_on(path):
            model = _rebuilt(stored, spec or stored.network.graph.input.spec)
    else:
        from netapix.onnx.files import read_onnx
        from netapix.onnx.layers import translated

        with _blamed_on(path):
            model = translated(read_onnx(path), spec)
    graph = model.graph
    model.aliases.setdefault("logits", graph.output)
    head = graph.head()
    while head.sources and not head.slots and len(head.sources) == 1 and head.size == head.sources[0].size:
        head = head.sources[0]
    ends_in_classifier = isinstance(graph.layers.get(head), Connected) and head.sources[0] is not graph.input
    model.aliases.setdefault("features", head.sources[0] if ends_in_classifier else graph.output)
    # A block ends at each residual sum or, where there is none, starts at each layer with a matrix or filters.
    inner = [vertex for vertex in graph.layers if vertex.index <= model.aliases["features"].index]
    sums = [vertex.index + 1 for vertex in inner if isinstance(graph.layers[vertex], Add)]
    model.block_starts = [1, *sums[:-1]] if sums else [vertex.index for vertex in inner if "weight" in vertex.slots]
    return model


def _rebuilt(stored: Model, spec: Spec) -> Backbone:
    """The same layers on another input, as far as their weights allow. A classifier that does not fit is left out."""
    graph = stored.network.graph
    model = Backbone(Graph(spec))
    placed = {graph.input: model.graph.input}
    if stored.columns and (stored.task.input.scaling or stored.task.input.has_schema):
        raise WeightsError("it is a model of a table; give it as the starting weights, after DATA")
    if scaling := stored.task.input.scaling:
        placed[graph.input] = model.add(None, Normalize(scaling.mean, scaling.std))
    slots: dict[Slot, Slot] = {}
    for vertex, layer in graph.layers.items():
        sources = [placed[source] for source in vertex.sources]
        if vertex is graph.head() and isinstance(layer, Connected) and sources[0].size != vertex.sources[0].size:
            model.aliases["features"] = sources[0]
            return model
        shared = {role: slots[slot] for role, slot in vertex.slots.items() if slot in slots}
        placed[vertex] = model.graph.add(dataclasses.replace(layer, frozen=False), sources, shared, vertex.name)
        for role, slot in vertex.slots.items():
            slots[slot] = placed[vertex].slots[role]
            if slots[slot].weight.shape != slot.weight.shape:
                raise ShapeError(
                    f"its {graph.title(vertex)} needs the input of {graph.input.spec} that it was trained on"
                )
            model.values[slots[slot]] = slot.value.data
    model.graph.output = placed[graph.output]
    return model
