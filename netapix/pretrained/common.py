"""What the architectures share: PyTorch's weights in our layout, the input normalization and the classifier.

A `Backbone` is a pretrained network's graph and weights. Its `add` appends a layer, by default after the last one.
Its `aliases` are further names by which a config can refer to a layer's output.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from netapix.backends.types import Array
from netapix.errors import ShapeError, WeightsError
from netapix.model.backbone import Backbone
from netapix.nn import Concat, Connected, Normalize
from netapix.nn.graph import Graph, Vertex
from netapix.spec import Spec

IMAGENET_MEAN = (0.485, 0.456, 0.406)
IMAGENET_STD = (0.229, 0.224, 0.225)


class StateDict:
    """A PyTorch state dict, with or without the `prefix` that a model gets inside a classifier.

    Each method returns one module's weights under our layer's names for them, and in our layout.
    """

    def __init__(self, arrays: Mapping[str, Array], prefix: str = "") -> None:
        self._arrays = {name.removeprefix(prefix): array for name, array in arrays.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            raise WeightsError(f"its weights lack {name}")
        return self._arrays[name]

    def linear(self, name: str) -> dict[str, Any]:
        return {"weight": self[f"{name}.weight"].T, "bias": self._arrays.get(f"{name}.bias")}

    def convolution(self, name: str) -> dict[str, Any]:
        return {"weight": self[f"{name}.weight"].transpose(0, 2, 3, 1), "bias": self._arrays.get(f"{name}.bias")}

    def layer_norm(self, name: str) -> dict[str, Any]:
        return {"gain": self[f"{name}.weight"], "bias": self[f"{name}.bias"]}

    def batch_norm(self, name: str) -> dict[str, Any]:
        return self.layer_norm(name) | {"mean": self[f"{name}.running_mean"], "variance": self[f"{name}.running_var"]}


def start_backbone(spec: Spec, mean: Sequence[float], std: Sequence[float]) -> Backbone:
    """A backbone whose first layer normalises its image. A grey image is repeated for all the colours."""
    if not spec.is_image or spec.channels not in (1, len(mean)):
        raise ShapeError(
            f"it takes an image of {len(mean)} channels or a grey one, not {spec}; set width, "
            "height and channels in [config]"
        )
    backbone = Backbone(Graph(spec))
    if spec.channels < len(mean):
        grey_copies = [backbone.graph.input] * len(mean)
        backbone.add(None, Concat(), *grey_copies)
    backbone.add(name=None, layer=Normalize(tuple(mean), tuple(std)))
    return backbone


def add_classifier(
    backbone: Backbone, features: Vertex, state_dict: StateDict, name: str, labels: Sequence[str]
) -> None:
    """End the backbone at its `features`, and then add the linear classifier `name` if the weights have it.

    Its classes are the `labels` if there is one for each output, and else their indices.
    """
    backbone.aliases["features"] = features
    backbone.graph.output = features
    if f"{name}.weight" not in state_dict:
        return
    class_count = len(state_dict[f"{name}.weight"])
    backbone.aliases["logits"] = backbone.add("logits", Connected(class_count), features, **state_dict.linear(name))
    if len(labels) != class_count:
        labels = [str(index) for index in range(class_count)]
    backbone.classes = _number_duplicates(labels)


def _number_duplicates(labels: Sequence[str]) -> tuple[str, ...]:
    """The labels made unique. ImageNet has two kinds of crane, which become `crane` and `crane (2)`."""
    counts = Counter[str]()
    names = []
    for label in labels:
        counts[label] += 1
        names.append(label if counts[label] == 1 else f"{label} ({counts[label]})")
    return tuple(names)
