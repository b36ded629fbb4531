"""Opens the model that `[pretrained]` or `netapix import` names: on the Hugging Face Hub, in a folder, or in a file.

The result is a `Backbone`: its layers converted to netapix's, their weights, and aliases such as "features".
"""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from netapix.config.settings import Settings
from netapix.errors import ConfigError, ShapeError, UnavailableError, WeightsError
from netapix.features.tokens import TokenInput
from netapix.model.backbone import Backbone, ImageSize
from netapix.model.model import Model, load_model
from netapix.pretrained import published, trained
from netapix.pretrained.hub import ModelFiles, is_hub_name
from netapix.spec import Spec


def resolve_path(source: str, config_path: str | None = None) -> Path | None:
    """The file or folder that `source` names, beside the config or in the working folder. None for a hub name."""
    path = Path(source).expanduser()
    candidates = [Path(config_path).parent / path, path] if config_path else [path]
    for candidate in candidates:
        if candidate.exists():
            return candidate
    if path.suffix.lower() in (".onnx", ".npw") or not is_hub_name(source):
        raise UnavailableError(
            f"{source}: there is no such file or folder, and it is no name like facebook/dinov2-small"
        )
    return None


def fetch(source: str) -> None:
    """Download a model's files if need be, and raise unless its architecture is supported."""
    path = resolve_path(source)
    if path is None or path.is_dir():
        with errors_naming(source):
            published.fetch(ModelFiles(source, path))


def open_text_input(source: str, settings: Settings, config_path: str | None = None) -> TokenInput | None:
    """How the text encoder that `source` names reads texts, under a config's keys. None for any other model."""
    path = resolve_path(source, config_path)
    text_input = None
    if path is None or path.is_dir():
        with errors_naming(source):
            text_input = published.read_text_input(ModelFiles(source, path))
    elif path.suffix.lower() == ".npw":
        text_input = trained.token_input_of(load_model(path, device="reference"))
    if text_input is None:
        return None
    if settings.max_tokens:
        text_input = text_input.replace(spec=Spec.of(settings.max_tokens))
    if settings.text_prefix:
        prefix = "" if settings.text_prefix == "none" else f"{settings.text_prefix.rstrip()} "
        text_input = text_input.replace(prefix=prefix)
    return text_input.replace(encoder=source)


def open_backbone(
    source: str, spec: Spec | None = None, config_path: str | None = None, is_legacy: bool = False
) -> Backbone:
    """The backbone that `source` names, for inputs of this `spec` or else of the size that it was made for.

    `is_legacy` builds it as earlier releases did, to resume one of their runs.
    """
    opened = open_source(source, spec, config_path, is_legacy)
    if isinstance(opened, Backbone):
        return opened
    with errors_naming(source):
        backbone = trained.from_model(opened, spec or opened.network.graph.input.spec)
    trained.name_parts(backbone, is_legacy)
    return backbone


def open_source(
    source: str, wanted_input: Spec | ImageSize | None, config_path: str | None = None, is_legacy: bool = False
) -> Model | Backbone:
    """One of netapix's own models as it is, or any other as a backbone for `wanted_input`."""
    path = resolve_path(source, config_path)
    if path is None or path.is_dir():
        with errors_naming(source):
            return published.open_published(ModelFiles(source, path), wanted_input, is_legacy)
    if path.suffix.lower() == ".npw":
        return load_model(path, device="reference")
    if path.suffix.lower() != ".onnx":
        raise WeightsError(f"{path}: a model is an .onnx, an .npw, or a folder with config.json and model.safetensors")
    from netapix.onnx.importing import open_onnx

    with errors_naming(path):
        opened = open_onnx(path, wanted_input)
    if isinstance(opened, Backbone):
        trained.name_parts(opened, is_legacy)
    return opened


@contextlib.contextmanager
def errors_naming(source: str | Path) -> Iterator[None]:
    """Prefix errors with the model's name, and turn those that malformed files cause into a `WeightsError`."""
    try:
        yield
    except (WeightsError, ShapeError) as error:
        message = str(error)
        if not message.startswith((f"{source}:", f"{source}/", f"{source}\\")):
            message = f"{source}: {message}"
        raise type(error)(message) from None
    except (KeyError, TypeError, IndexError, AttributeError, ZeroDivisionError, ValueError) as error:
        if isinstance(error, ConfigError):  # a ValueError too, but it has a good message already
            raise
        raise WeightsError(
            f"{source}: its settings or weights are not as its architecture has them ({error})"
        ) from None
