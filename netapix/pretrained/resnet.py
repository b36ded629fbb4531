"""ResNet (He and others, 2015), Wide ResNet and ResNeXt, from the weights of timm or transformers.

`backbone.add(name, layer, *inputs)` adds a layer, by default after the last one, and returns its output's vertex.
`backbone.aliases` are further names by which a config can refer to a vertex.
"""

import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple

from netapix.model.backbone import Backbone
from netapix.nn import Add, AvgPool, BatchNorm, Convolutional, MaxPool, Reshape
from netapix.nn.graph import Vertex
from netapix.pretrained.common import StateDict


class ConvNormKeys(NamedTuple):
    """The names of a convolution and its batch norm in a state dict."""

    conv: str
    norm: str

    def format(self, **numbers: int) -> "ConvNormKeys":
        return ConvNormKeys(self.conv.format(**numbers), self.norm.format(**numbers))


class KeyScheme(NamedTuple):
    """How a library names a ResNet's modules."""

    stem: ConvNormKeys
    branch: ConvNormKeys  # one layer of a block's residual branch
    shortcut: ConvNormKeys
    first_number: int  # of the stages, and of the layers in a block; blocks always count from 0


TIMM = KeyScheme(
    stem=ConvNormKeys("conv1", "bn1"),
    branch=ConvNormKeys("layer{stage}.{block}.conv{layer}", "layer{stage}.{block}.bn{layer}"),
    shortcut=ConvNormKeys("layer{stage}.{block}.downsample.0", "layer{stage}.{block}.downsample.1"),
    first_number=1,
)
TRANSFORMERS = KeyScheme(
    stem=ConvNormKeys("embedder.embedder.convolution", "embedder.embedder.normalization"),
    branch=ConvNormKeys(
        "encoder.stages.{stage}.layers.{block}.layer.{layer}.convolution",
        "encoder.stages.{stage}.layers.{block}.layer.{layer}.normalization",
    ),
    shortcut=ConvNormKeys(
        "encoder.stages.{stage}.layers.{block}.shortcut.convolution",
        "encoder.stages.{stage}.layers.{block}.shortcut.normalization",
    ),
    first_number=0,
)


class _ResidualKeys(NamedTuple):
    branch: list[ConvNormKeys]  # two for a basic block, and three for a bottleneck
    shortcut: ConvNormKeys | None  # None for an identity shortcut


def add_resnet(backbone: Backbone, state_dict: StateDict, scheme: KeyScheme, config: Mapping[str, Any]) -> Vertex:
    """Add a ResNet, and return its pooled features. The weights themselves tell its depth, widths and groups."""
    stem = _add_conv_norm(backbone, state_dict, "conv", backbone.graph.output, scheme.stem, stride=2, activation="relu")
    backbone.aliases["stem"] = stem
    x = backbone.add(None, MaxPool(3, 2, padding=1))

    for stage_number, blocks in enumerate(_find_stages(state_dict, scheme), start=1):
        downsamples = stage_number > 1 or config.get("downsample_in_first_stage")
        for block_number, keys in enumerate(blocks, start=1):
            stride = 2 if downsamples and block_number == 1 else 1
            x = _add_block(backbone, state_dict, f"stage{stage_number}.{block_number}", x, keys, stride, config)
        backbone.aliases[f"stage{stage_number}"] = x
        backbone.aliases["map"] = x  # the last stage's feature map, once the loop ends

    backbone.add(None, AvgPool("global"))
    return backbone.add("features", Reshape())


def _find_stages(state_dict: StateDict, scheme: KeyScheme) -> list[list[_ResidualKeys]]:
    """The blocks of each stage that the state dict holds."""
    stages: list[list[_ResidualKeys]] = []
    while True:
        stage = scheme.first_number + len(stages)
        blocks: list[_ResidualKeys] = []
        while block := _find_block(state_dict, scheme, stage, len(blocks)):
            blocks.append(block)
        if not blocks:
            return stages
        stages.append(blocks)


def _find_block(state_dict: StateDict, scheme: KeyScheme, stage: int, block: int) -> _ResidualKeys | None:
    branch = []
    for layer in itertools.count(scheme.first_number):
        keys = scheme.branch.format(stage=stage, block=block, layer=layer)
        if f"{keys.conv}.weight" not in state_dict:
            break
        branch.append(keys)
    if not branch:
        return None
    shortcut = scheme.shortcut.format(stage=stage, block=block)
    return _ResidualKeys(branch, shortcut if f"{shortcut.conv}.weight" in state_dict else None)


def _add_block(
    backbone: Backbone,
    state_dict: StateDict,
    name: str,
    x: Vertex,
    keys: _ResidualKeys,
    stride: int,
    config: Mapping[str, Any],
) -> Vertex:
    """relu(branch(x) + shortcut(x)). A bottleneck has its stride on the 3x3 convolution, unless the config says not."""
    backbone.begin_block()  # `unfreeze=n` trains the last n blocks
    depth = len(keys.branch)
    is_bottleneck = depth == 3
    strided_number = 2 if is_bottleneck and not config.get("downsample_in_bottleneck") else 1
    y = x
    for number, layer_keys in enumerate(keys.branch, start=1):
        layer_stride = stride if number == strided_number else 1
        activation = "linear" if number == depth else "relu"
        y = _add_conv_norm(backbone, state_dict, f"{name}.conv{number}", y, layer_keys, layer_stride, activation)
    if keys.shortcut:
        x = _add_conv_norm(backbone, state_dict, f"{name}.shortcut", x, keys.shortcut, stride, "linear")
    return backbone.add(name, Add("relu"), y, x)


def _add_conv_norm(
    backbone: Backbone, state_dict: StateDict, name: str, x: Vertex, keys: ConvNormKeys, stride: int, activation: str
) -> Vertex:
    weights = state_dict.convolution(keys.conv)
    out_channels, kernel_size, _, channels_per_group = weights["weight"].shape
    groups = x.spec.channels // channels_per_group
    layer = Convolutional(out_channels, kernel_size, bias=False, stride=stride, padding=kernel_size // 2, groups=groups)
    backbone.add(name, layer, x, **weights)
    return backbone.add(f"{name}.norm", BatchNorm(activation), **state_dict.batch_norm(keys.norm))
