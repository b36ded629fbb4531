"""What the architectures share: PyTorch's weights in our layout, and the first and the last layer."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from netapix.backends.types import Array
from netapix.errors import ShapeError, WeightsError
from netapix.model.backbone import Backbone
from netapix.nn import Concat, Connected, Normalize
from netapix.nn.graph import Graph, Vertex
from netapix.spec import Spec

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class State:
    """A state dict, with or without the `prefix` that a model gets inside a classifier."""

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


def begun(spec: Spec, mean: Sequence[float], std: Sequence[float]) -> Backbone:
    """A network that has normalised its image. A grey one serves as all of the colours."""
    if not spec.is_image or spec.channels not in (1, len(mean)):
        raise ShapeError(
            f"it takes an image of {len(mean)} channels or a grey one, not {spec}; set width, "
            "height and channels in [config]"
        )
    model = Backbone(Graph(spec))
    if spec.channels < len(mean):
        model.add(None, Concat(), *[model.graph.input] * len(mean))
    model.add(None, Normalize(tuple(mean), tuple(std)))
    return model


def add_classifier(model: Backbone, features: Vertex, state: State, name: str, labels: Sequence[str]) -> None:
    """If the weights have one."""
    model.aliases["features"] = model.graph.output = features
    if f"{name}.weight" in state:
        count = len(state[f"{name}.weight"])
        model.aliases["logits"] = model.add("logits", Connected(count), features, **state.linear(name))
        seen = Counter[str]()
        names = []
        for label in labels if len(labels) == count else map(str, range(count)):
            seen[label] += 1  # ImageNet has two kinds of crane
            names.append(label if seen[label] == 1 else f"{label} ({seen[label]})")
        model.classes = tuple(names)
