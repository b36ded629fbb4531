"""Builds a backbone from a model's files as timm or transformers publishes them."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

from netapix.errors import WeightsError, format_list
from netapix.features.classes import Classes
from netapix.features.labels import Labels
from netapix.features.numbers import Numbers
from netapix.features.target import Target
from netapix.features.task import Task
from netapix.features.tokens import TokenInput
from netapix.model.backbone import Backbone, ImageSize
from netapix.nn.graph import Graph
from netapix.pretrained import bert, common, legacy, preprocessing, resnet, transformer
from netapix.pretrained.hub import ModelFiles
from netapix.pretrained.preprocessing import NESTING_PROCESSOR_FILE, PROCESSOR_FILE, Preprocessing
from netapix.pretrained.text_pipeline import read_pipeline
from netapix.spec import Spec

_TIMM_RESNETS = re.compile(r"(tv_|wide_)?resnet\d+(_2)?|resnext\d+_\d+x\d+d")
_TRANSFORMERS = ("vit", "dinov2")
# The families whose ONNX exports are known to import, as transformers and as timm name them.
_IMPORTS_FROM_ONNX = re.compile(
    r"mobilenet_v2|efficientnet|regnet|convnext"
    r"|(tf_)?(mobilenetv[123]_\w+|efficientnet_(b|lite)\d)|regnet[xy]_\d+|convnext_[a-z]+|(se)?resnet\d+d?|densenet\d+"
)
# No features or logits depend on these, among which are the heads that a text encoder was pretrained with.
_SPARE_WEIGHTS = (
    "pooler.", "embeddings.mask_token", "embeddings.position_ids", "embeddings.token_type_ids", "cls.", "lm_head.",
    "vocab_",
)  # fmt: skip


def fetch(files: ModelFiles) -> None:
    """Download a model's files if need be, and raise unless its architecture is supported."""
    if read_text_input(files) is None:
        _read_preprocessing(files, _read_config(files))
    files.weight_files()


def read_text_input(files: ModelFiles) -> TokenInput | None:
    """How a text encoder reads its texts. None for a model of images."""
    config = _read_config(files)
    return read_pipeline(files, config).text_input if _architecture(config) in bert.FAMILIES else None


def open_published(files: ModelFiles, wanted_input: Spec | ImageSize | None, is_legacy: bool) -> Backbone:
    """A model's backbone, for `wanted_input` or else its own size. `is_legacy` is for resuming an earlier run."""
    config = _read_config(files)
    if _architecture(config) in bert.FAMILIES:
        return _open_text_encoder(files, config, wanted_input)
    return _open_image_model(files, config, wanted_input, is_legacy)


def _open_text_encoder(files: ModelFiles, config: Mapping[str, Any], spec: Spec | ImageSize | None) -> Backbone:
    if isinstance(spec, ImageSize):
        raise WeightsError("it reads texts, so leave out --size")
    pipeline = read_pipeline(files, config)
    backbone = Backbone(Graph(spec or pipeline.text_input.spec))
    state_dict = common.StateDict(files.read_weights(), prefix=bert.FAMILIES[config["model_type"]].prefix)
    bert.add_encoder(backbone, state_dict, config)
    bert.add_features(backbone, pipeline.poolings, pipeline.normalizes)
    bert.add_sequence_classifier(backbone, state_dict, config)

    backbone.task = Task.from_features(pipeline.text_input, target=_target(config, backbone))
    backbone.import_error = _find_import_error(config, state_dict)
    if pipeline.omitted:
        steps = format_list(pipeline.omitted)
        backbone.import_error = f"its {steps} cannot be followed; the rest can still serve in [pretrained]"
        backbone.warning = f"it is used without its {steps}"
    return backbone


def _open_image_model(
    files: ModelFiles, config: Mapping[str, Any], wanted_input: Spec | ImageSize | None, is_legacy: bool
) -> Backbone:
    if is_legacy:
        config = {**legacy.CONFIG_DEFAULTS, **config}
        expected = legacy.read_preprocessing(config, files.read_optional_json(PROCESSOR_FILE) or {})
    else:
        expected = _read_preprocessing(files, config)
    size = wanted_input or expected.size
    spec = size if isinstance(size, Spec) else size.to_spec(channels=len(expected.mean))
    backbone = common.start_backbone(spec, expected.mean, expected.std)
    state_dict = common.StateDict(files.read_weights(), prefix=f"{_architecture(config)}.")
    _add_layers(backbone, state_dict, config)

    target = _target(config, backbone)
    backbone.task = Task.from_features(expected.image_input().at_size(*spec.shape[:2]), target=target)
    backbone.import_error = _find_import_error(config, state_dict)
    if expected.unsupported and not wanted_input:
        backbone.import_error = (
            f"its way of resizing photos is not supported ({expected.unsupported}); "
            "give --size WxH to have them cropped to that size"
        )
    return backbone


def _architecture(config: Mapping[str, Any]) -> str:
    """The architecture's name, which transformers calls `model_type`, and timm `architecture`."""
    return config.get("model_type") or config.get("architecture") or "unknown"


def _timm_settings(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """timm's `pretrained_cfg`, which is the whole of its older files."""
    return config.get("pretrained_cfg", config)


def _read_config(files: ModelFiles) -> Mapping[str, Any]:
    """The model's `config.json`. Raises unless its architecture is supported."""
    config = files.read_json("config.json")
    if config is None:
        raise WeightsError("it has no config.json")
    architecture = _architecture(config)
    is_timm = "model_type" not in config
    if not is_timm and architecture in bert.FAMILIES:
        bert.check_config(config)
        return config
    if not (_TIMM_RESNETS.fullmatch(architecture) if is_timm else architecture in ("resnet", *_TRANSFORMERS)):
        remedy = "choose one like timm/resnet18.a1_in1k, google/vit-base-patch16-224 or facebook/dinov2-small"
        if "vocab_size" in config:
            raise WeightsError(
                f"its architecture, {architecture}, is not one of BERT, DistilBERT and RoBERTa; "
                "choose one like sentence-transformers/all-MiniLM-L6-v2"
            )
        if is_timm and architecture.startswith("vit"):
            raise WeightsError(
                f"its {architecture} is timm's, and only transformers' ViT and DINOv2 are read; {remedy}"
            )
        if _IMPORTS_FROM_ONNX.fullmatch(architecture):
            remedy = "export it to ONNX, and name that file"
        raise WeightsError(f"its architecture, {architecture}, is not one of ResNet, ViT and DINOv2; {remedy}")
    if config.get("model_args"):
        raise WeightsError(f"its model_args are not supported: {format_list(list(config['model_args']))}")
    if architecture == "resnet" and config.get("hidden_act", "relu") != "relu":
        raise WeightsError(f"its activation {config['hidden_act']} is not supported")
    return config


def _read_preprocessing(files: ModelFiles, config: Mapping[str, Any]) -> Preprocessing:
    if "model_type" not in config:
        return preprocessing.from_timm(_timm_settings(config))
    processor = files.read_optional_json(PROCESSOR_FILE)
    if processor is None:
        nesting = files.read_optional_json(NESTING_PROCESSOR_FILE) or {}
    else:  # few models have both files
        nesting = files.read_rare_json(NESTING_PROCESSOR_FILE) or {}
    processor = nesting.get("image_processor", processor)  # the nested form wins, as in transformers
    return preprocessing.from_transformers(config, processor)


def _add_layers(backbone: Backbone, state_dict: common.StateDict, config: Mapping[str, Any]) -> None:
    architecture = _architecture(config)
    if architecture in _TRANSFORMERS:
        features = transformer.add_transformer(backbone, state_dict, config)
        # DINOv2 classifies the class token beside the mean of the patch tokens.
        classifier_input = backbone.aliases["token_and_mean"] if architecture == "dinov2" else features
        common.add_classifier(backbone, classifier_input, state_dict, "classifier")
    elif architecture == "resnet":
        features = resnet.add_resnet(backbone, state_dict, resnet.TRANSFORMERS, config)
        common.add_classifier(backbone, features, state_dict, "classifier.1")
    else:
        features = resnet.add_resnet(backbone, state_dict, resnet.TIMM, config)
        common.add_classifier(backbone, features, state_dict, "fc")
    backbone.aliases["features"] = features


def _find_import_error(config: Mapping[str, Any], state_dict: common.StateDict) -> str | None:
    """Why the whole model is more than the layers that were built, if it is."""
    unused = sorted(name for name in state_dict.unused if not name.startswith(_SPARE_WEIGHTS))
    if unused:
        problem = f"it has weights that its architecture has no place for ({format_list(unused, 3)})"
    elif config.get("auto_map"):
        problem = "it comes with code of its own (auto_map), which is never run"
    elif config.get("global_pool", "avg") != "avg":
        problem = f"its global_pool, {config['global_pool']}, is not supported"
    else:
        return None
    return f"{problem}; its usual layers can still serve in [pretrained]"


def _target(config: Mapping[str, Any], backbone: Backbone) -> Target:
    """What the backbone's outputs mean. Like transformers' loss, it takes a single logit for a regression."""
    if "logits" not in backbone.aliases:
        return Numbers()
    output_count = backbone.aliases["logits"].size
    problem_type = config.get("problem_type")
    if problem_type == "multi_label_classification":
        return Labels(labels=_output_names(config, output_count))
    if problem_type == "regression" or output_count == 1:
        return Numbers()
    return Classes(classes=_output_names(config, output_count), logits=True)


def _output_names(config: Mapping[str, Any], output_count: int) -> tuple[str, ...]:
    """A unique name for each output, from a list or from a dict by index. Without one, it is the index."""
    timm_settings = _timm_settings(config)
    labels = config.get("label_names") or timm_settings.get("label_names") or config.get("labels")
    labels = labels or config.get("id2label") or {}
    if isinstance(labels, list):
        labels = dict(enumerate(labels)) if len(labels) == output_count else {}
    by_index = {int(index): label for index, label in labels.items()}
    if not by_index.keys() <= set(range(output_count)):  # they are another classifier's, or count from 1
        by_index = {}

    counts = Counter[str]()  # ImageNet has two kinds of crane, which become `crane` and `crane (2)`
    names = []
    for index in range(output_count):
        label = str(by_index.get(index, index))
        counts[label] += 1
        names.append(label if counts[label] == 1 else f"{label} ({counts[label]})")
    return tuple(names)
