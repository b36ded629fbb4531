"""How earlier releases read a pretrained model, where today's reading differs. It serves only to resume their runs."""

from collections.abc import Mapping
from typing import Any

from netapix.model.backbone import ImageSize
from netapix.nn import Connected
from netapix.nn.graph import Graph, Vertex
from netapix.pretrained.preprocessing import DEFAULT_SIDE, IMAGENET, Preprocessing

CONFIG_DEFAULTS = {"layer_norm_eps": 1e-12}  # for DINOv2 too


def read_preprocessing(config: Mapping[str, Any], processor: Mapping[str, Any]) -> Preprocessing:
    """The normalization alone, without `rescale_factor` or each processor's own defaults. A run has its own size."""
    size = ImageSize(DEFAULT_SIDE, DEFAULT_SIDE)
    mean = IMAGENET["image_mean"]
    std = IMAGENET["image_std"]
    is_timm = "model_type" not in config
    if is_timm:
        settings = config.get("pretrained_cfg", {})
        return Preprocessing(settings.get("mean", mean), settings.get("std", std), size)

    channels = config.get("num_channels", 3)
    if not processor.get("do_normalize", True):
        return Preprocessing((0.0,) * channels, (1.0,) * channels, size)
    if config["model_type"] == "vit" or channels != 3:
        mean = std = (0.5,) * channels
    return Preprocessing(processor.get("image_mean", mean), processor.get("image_std", std), size)


def find_features(graph: Graph) -> Vertex:
    """The input of a last dense layer, or else the output. It does not look past folds or a temperature."""
    head = graph.head()
    while not head.slots and len(head.sources) == 1 and head.size == head.sources[0].size:
        head = head.sources[0]
    ends_in_classifier = isinstance(graph.layers.get(head), Connected) and head.sources[0] is not graph.input
    return head.sources[0] if ends_in_classifier else graph.output
