"""What a published model expects of its images, from timm's `pretrained_cfg` or transformers' image processor."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from netapix.errors import WeightsError
from netapix.features.framing import FILTERS, Framing
from netapix.features.image import ImageInput
from netapix.model.backbone import ImageSize

PROCESSOR_FILE = "preprocessor_config.json"
NESTING_PROCESSOR_FILE = "processor_config.json"  # where transformers 5 may keep the same, as `image_processor`
DEFAULT_SIDE = 224
_DEFAULT_CROP_FRACTION = 0.875
_CONVNEXT_STRETCHES_FROM = 384  # at this side or more, ConvNeXt's processor stretches, and cuts nothing off
IMAGENET: dict[str, tuple[float, ...]] = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_CLIP = {"image_mean": (0.48145466, 0.4578275, 0.40821073), "image_std": (0.26862954, 0.26130258, 0.27577711)}
_CENTRE_CROP = {"do_center_crop": True, "crop_size": DEFAULT_SIDE, "resample": FILTERS.index("bicubic")}
# Each processor's defaults in transformers, by the start of its class's name.
_PROCESSORS: dict[str, dict[str, Any]] = {
    "ViT": _HALVES | {"size": DEFAULT_SIDE, "resample": FILTERS.index("bilinear")},
    "DeiT": _HALVES | _CENTRE_CROP | {"size": 256},
    "ConvNext": _HALVES | {"size": 384, "default_to_square": False, "resample": FILTERS.index("bicubic")},
    "Bit": _CLIP | _CENTRE_CROP | {"size": DEFAULT_SIDE, "default_to_square": False},
    "CLIP": _CLIP | _CENTRE_CROP | {"size": DEFAULT_SIDE, "default_to_square": False},
}
_USUAL_PROCESSOR = {"vit": "ViT", "resnet": "ConvNext", "dinov2": "Bit"}  # by `model_type`


class Preprocessing(NamedTuple):
    """A model's normalization, for pixels from 0 to 1, and how a photo becomes its input."""

    mean: tuple[float, ...]
    std: tuple[float, ...]
    size: ImageSize
    resize: str = "crop"  # or "stretch"
    framing: Framing | None = None  # None if the model does not say, or if `unsupported`
    unsupported: str | None = None  # a way of resizing that netapix cannot follow

    def image_input(self) -> ImageInput:
        return ImageInput(spec=self.size.to_spec(len(self.mean)), resize=self.resize, framing=self.framing)


class _UnsupportedResizeError(Exception):
    """The message names the setting."""


def from_timm(settings: Mapping[str, Any]) -> Preprocessing:
    """The preprocessing in timm's `pretrained_cfg`."""
    channels, height, width = settings.get("input_size", (3, DEFAULT_SIDE, DEFAULT_SIDE))
    mean = _per_channel(settings.get("mean", IMAGENET["image_mean"]), channels, "mean")
    std = _per_channel(settings.get("std", IMAGENET["image_std"]), channels, "std")
    preprocessing = Preprocessing(mean, std, ImageSize(height, width))

    crop_fraction = settings.get("crop_pct") or _DEFAULT_CROP_FRACTION
    crop_mode = settings.get("crop_mode") or "center"
    filter_name = settings.get("interpolation") or "bicubic"
    if crop_mode not in ("center", "squash") or crop_fraction > 1 or filter_name not in FILTERS:
        return preprocessing._replace(unsupported=f"{filter_name}, crop_mode={crop_mode}, crop_pct={crop_fraction}")
    framing = Framing(
        height=int(height / crop_fraction), width=int(width / crop_fraction), filter=filter_name, rounds_offset=True
    )
    return preprocessing._replace(resize="stretch" if crop_mode == "squash" else "crop", framing=framing)


def from_transformers(config: Mapping[str, Any], processor: Mapping[str, Any] | None) -> Preprocessing:
    """The preprocessing of a transformers model. Without a `processor`, it is the usual one for its family."""
    channels = config.get("num_channels", 3)
    has_fixed_size = config["model_type"] == "vit"
    side_or_pair = config.get("image_size", DEFAULT_SIDE) if has_fixed_size else DEFAULT_SIDE
    size = ImageSize(*np.broadcast_to(side_or_pair, 2).tolist())
    if processor is None:
        mean, std = _normalization(IMAGENET if channels == 3 and not has_fixed_size else _HALVES, channels)
        return Preprocessing(mean, std, size, resize="stretch" if has_fixed_size else "crop")

    usual_name = _USUAL_PROCESSOR[config["model_type"]]
    class_name = processor.get("image_processor_type") or processor.get("feature_extractor_type") or usual_name
    name = class_name.partition("ImageProcessor")[0].partition("FeatureExtractor")[0]
    settings = _PROCESSORS.get(name, _PROCESSORS[usual_name]) | {
        key: value for key, value in processor.items() if value is not None
    }
    preprocessing = Preprocessing(*_normalization(settings, channels), size)
    try:
        if name not in _PROCESSORS:
            raise _UnsupportedResizeError(class_name)
        if has_fixed_size and not settings.get("do_resize", True) and not settings.get("do_center_crop"):
            return preprocessing._replace(resize="stretch")  # its library takes only images of that size
        preprocessing = _with_framing(preprocessing, name, settings)
    except _UnsupportedResizeError as error:
        return preprocessing._replace(unsupported=str(error))
    except (KeyError, TypeError, IndexError, AttributeError) as error:  # no matter to [pretrained], which never resizes
        return preprocessing._replace(unsupported=f"incomplete or malformed settings: {error}")
    if has_fixed_size:
        return preprocessing._replace(size=size, framing=preprocessing.image_input().at_size(*size).framing)
    return preprocessing


def _normalization(settings: Mapping[str, Any], channels: int) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """The mean and the std for pixels from 0 to 1. A processor's are for its bytes times `rescale_factor`."""
    normalizes = settings.get("do_normalize", True)
    mean = _per_channel(settings["image_mean"] if normalizes else 0, channels, "image_mean")
    std = _per_channel(settings["image_std"] if normalizes else 1, channels, "image_std")
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
    white = round(255 * factor, 6)  # files have 1/255 to any number of digits
    return tuple(value / white for value in mean), tuple(value / white for value in std)


def _per_channel(values: Any, channels: int, name: str) -> tuple[float, ...]:
    if np.size(values) not in (1, channels):
        raise WeightsError(f"its {name} has {np.size(values)} values, and its images have {channels} channels")
    return tuple(np.broadcast_to(np.array(values, float), channels).tolist())


def _with_framing(preprocessing: Preprocessing, processor_name: str, settings: Mapping[str, Any]) -> Preprocessing:
    """The preprocessing with a processor's size and its way of resizing and cropping."""
    if not settings.get("do_resize", True):
        raise _UnsupportedResizeError("do_resize=false")
    if settings.get("do_pad"):
        raise _UnsupportedResizeError("do_pad=true")
    frame, stretches = _read_size(settings["size"], settings.get("default_to_square", True))
    size = frame if stretches else None  # a photo that keeps its proportions has a fixed size only after a crop
    if processor_name == "ConvNext":
        size = frame
        stretches = stretches or frame.height >= _CONVNEXT_STRETCHES_FROM
        if not stretches:
            side = int(frame.height / settings.get("crop_pct", _DEFAULT_CROP_FRACTION))
            frame = ImageSize(side, side)
    largest_crop = size or frame
    if settings.get("do_center_crop"):
        size, _ = _read_size(settings["crop_size"], default_to_square=True)
    if size is None:
        raise _UnsupportedResizeError("a shortest_edge without a crop")
    if (np.array(size) > np.minimum(frame, largest_crop)).any():
        raise _UnsupportedResizeError("a crop that is larger than the resized image")
    framing = Framing(height=frame.height, width=frame.width, filter=FILTERS[settings["resample"]])
    return preprocessing._replace(size=size, resize="stretch" if stretches else "crop", framing=framing)


def _read_size(value: Any, default_to_square: bool) -> tuple[ImageSize, bool]:
    """A processor's `size` as a frame, and whether a photo is stretched to it or only has to cover it."""
    if isinstance(value, int):
        return ImageSize(value, value), default_to_square
    if isinstance(value, list):
        return ImageSize(*value), True
    sides = {name: side for name, side in value.items() if side is not None}
    if sides.keys() == {"height", "width"}:
        return ImageSize(**sides), True
    if sides.keys() == {"shortest_edge"}:
        return ImageSize(sides["shortest_edge"], sides["shortest_edge"]), False
    raise _UnsupportedResizeError(f"a size by {' and '.join(sides)}")
