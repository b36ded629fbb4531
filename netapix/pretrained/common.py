"""What the architectures share: PyTorch's weights in our layout, the input normalization and the classifier.

A `Backbone` is a pretrained network's graph and weights. Its `add` appends a layer, by default after the last one.
Its `aliases` are further names by which a config can refer to a layer's output.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from netapix.backends.types import Array
from netapix.errors import ShapeError, WeightsError
from netapix.model.backbone import Backbone
from netapix.nn import Concat, Connected, Normalize
from netapix.nn.graph import Graph, Vertex
from netapix.spec import Spec

_ACTIVATIONS = {"gelu": "gelu", "gelu_python": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"}


class StateDict:
    """A PyTorch state dict, with or without the `prefix` that a model gets inside a classifier.

    Each method returns one module's weights under our layer's names for them, and in our layout.
    """

    def __init__(self, arrays: Mapping[str, Array], prefix: str = "") -> None:
        self._arrays = {name.removeprefix(prefix): array for name, array in arrays.items()}
        self.unused = set(self._arrays)  # the names of the weights that no layer has taken

    def __contains__(self, name: str) -> bool:
        return name in self._arrays

    def __getitem__(self, name: str) -> Array:
        if name not in self._arrays:
            raise WeightsError(f"its weights lack {name}")
        self.unused.discard(name)
        return self._arrays[name]

    def _optional(self, name: str) -> Array | None:
        self.unused.discard(name)
        return self._arrays.get(name)

    def linear(self, name: str) -> dict[str, Any]:
        return {"weight": self[f"{name}.weight"].T, "bias": self._optional(f"{name}.bias")}

    def attention(self, query: str, key: str, value: str, output: str) -> dict[str, Any]:
        """The weights of an `Attention`, from the names of its four projections."""
        weights = {}
        for role, name in {"query": query, "key": key, "value": value, "output": output}.items():
            projection = self.linear(name)
            weights[role] = projection["weight"]
            weights[f"{role}_bias"] = projection["bias"]
        return weights

    def convolution(self, name: str) -> dict[str, Any]:
        return {"weight": self[f"{name}.weight"].transpose(0, 2, 3, 1), "bias": self._optional(f"{name}.bias")}

    def layer_norm(self, name: str) -> dict[str, Any]:
        gain, bias = ("gamma", "beta") if f"{name}.gamma" in self else ("weight", "bias")  # the first BERTs' names
        return {"gain": self[f"{name}.{gain}"], "bias": self[f"{name}.{bias}"]}

    def batch_norm(self, name: str) -> dict[str, Any]:
        return self.layer_norm(name) | {"mean": self[f"{name}.running_mean"], "variance": self[f"{name}.running_var"]}


def read_activation(config: Mapping[str, Any], key: str = "hidden_act") -> str:
    """Our name for the activation in a transformer's `config.json`."""
    activation = _ACTIVATIONS.get(config.get(key, "gelu"))
    if activation is None:
        raise WeightsError(f"its activation {config[key]} is not supported")
    return activation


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


def add_classifier(backbone: Backbone, features: Vertex, state_dict: StateDict, name: str) -> None:
    """Add the linear classifier `name` after `features`, if the weights have it."""
    if f"{name}.weight" in state_dict:
        weights = state_dict.linear(name)
        backbone.aliases["logits"] = backbone.add("logits", Connected(weights["weight"].shape[1]), features, **weights)
