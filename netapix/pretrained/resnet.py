"""ResNet (He and others, 2015), with its wide and grouped kin, as timm and transformers store them."""

import itertools
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from netapix.model.backbone import Backbone
from netapix.nn import Add, AvgPool, BatchNorm, Convolutional, MaxPool, Reshape
from netapix.nn.graph import Vertex
from netapix.pretrained.published import State


class Names(NamedTuple):
    """Where a library keeps each pair of a convolution and its batch norm. The blanks are stage, block and place."""

    stem: tuple[str, str]
    inner: tuple[str, str]
    shortcut: tuple[str, str]
    first: int  # the number of the first stage, and of the first place in a block


TIMM = Names(
    ("conv1", "bn1"),
    ("layer{}.{}.conv{}", "layer{}.{}.bn{}"),
    ("layer{}.{}.downsample.0", "layer{}.{}.downsample.1"),
    1,
)
TRANSFORMERS = Names(
    ("embedder.embedder.convolution", "embedder.embedder.normalization"),
    ("encoder.stages.{}.layers.{}.layer.{}.convolution", "encoder.stages.{}.layers.{}.layer.{}.normalization"),
    ("encoder.stages.{}.layers.{}.shortcut.convolution", "encoder.stages.{}.layers.{}.shortcut.normalization"),
    0,
)


def add_resnet(model: Backbone, state: State, names: Names, settings: Mapping[str, Any]) -> Vertex:
    """The weights themselves tell the depth, the widths and the groups. Returns the features."""

    def unit(name: str, x: Vertex, stored: tuple[str, ...], stride: int, activation: str) -> Vertex:
        weights = state.convolution(stored[0])
        filters, side, _, depth = weights["weight"].shape
        layer = Convolutional(
            filters, side, bias=False, stride=stride, padding=side // 2, groups=x.spec.channels // depth
        )
        model.add(name, layer, x, **weights)
        return model.add(f"{name}.norm", BatchNorm(activation), **state.batch_norm(stored[1]))

    def present(*place: int) -> Iterator[int]:
        """The blocks of a stage, or the places in a block."""
        numbers = itertools.count(names.first if len(place) == 2 else 0)
        return itertools.takewhile(
            lambda number: f"{names.inner[0].format(*place, number, names.first)}.weight" in state, numbers
        )

    model.aliases["stem"] = unit("conv", model.graph.output, names.stem, 2, "relu")
    x = model.add(None, MaxPool(3, 2, padding=1))
    for number, stage in enumerate(
        itertools.takewhile(lambda stage: list(present(stage)), itertools.count(names.first)), 1
    ):
        for block in present(stage):
            model.begin_block()
            name = f"stage{number}.{block + 1}"
            places = list(present(stage, block))
            y = x
            stride = 2 if block == 0 and (number > 1 or settings.get("downsample_in_first_stage")) else 1
            strided = places[1] if len(places) == 3 and not settings.get("downsample_in_bottleneck") else places[0]
            for index, place in enumerate(places, 1):
                stored = tuple(form.format(stage, block, place) for form in names.inner)
                y = unit(
                    f"{name}.conv{index}",
                    y,
                    stored,
                    stride if place == strided else 1,
                    "linear" if place == places[-1] else "relu",
                )
            stored = tuple(form.format(stage, block) for form in names.shortcut)
            if f"{stored[0]}.weight" in state:
                x = unit(f"{name}.shortcut", x, stored, stride, "linear")
            x = model.add(name, Add("relu"), y, x)
        model.aliases[f"stage{number}"] = model.aliases["map"] = x
    model.add(None, AvgPool("global"))
    return model.add("features", Reshape())
