"""ViT (Dosovitskiy et al., 2020) and DINOv2 (Oquab et al., 2023), from Hugging Face `transformers` checkpoints.

A `Backbone` is the network that is being built, and a `Vertex` is the output of one of its layers.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from netapix.backends.types import Array
from netapix.errors import WeightsError
from netapix.model.backbone import Backbone
from netapix.nn import (
    Add,
    Attention,
    AvgPool,
    Concat,
    Connected,
    Convolutional,
    LayerNorm,
    Multiply,
    Positions,
    Reshape,
    Scale,
    Slice,
)
from netapix.nn.graph import Vertex
from netapix.pretrained.common import StateDict, read_activation

CUBIC_COEFFICIENT = -0.75  # of PyTorch's bicubic kernel
# The library's defaults, for a `config.json` that leaves them out.
_EPSILON = {"vit": 1e-12, "dinov2": 1e-6}
_DEPTH = 12
_HEAD_COUNT = 12


class _BlockModules(NamedTuple):
    """The names of the modules in which the two architectures' blocks differ."""

    norm1: str
    norm2: str
    expand: str
    contract: str


_VIT = _BlockModules(
    norm1="layernorm_before", norm2="layernorm_after", expand="intermediate.dense", contract="output.dense"
)
_DINOV2 = _BlockModules(norm1="norm1", norm2="norm2", expand="mlp.fc1", contract="mlp.fc2")


def add_transformer(backbone: Backbone, state_dict: StateDict, config: Mapping[str, Any]) -> Vertex:
    """Add a vision transformer, and return its features: the class token after the last norm.

    It also registers the outputs that a config can name: `blockN`, `tokens`, `map` and `token_and_mean`.
    """
    activation = read_activation(config)
    patch_weights = state_dict.convolution("embeddings.patch_embeddings.projection")
    hidden_size, patch_size, patch_width, _ = patch_weights["weight"].shape
    if patch_width != patch_size:
        raise WeightsError(f"its patch_size, {patch_width}x{patch_size}, is not supported, since it is not square")
    patches = backbone.add("patches", Convolutional(hidden_size, patch_size, stride=patch_size), **patch_weights)
    grid_height, grid_width = patches.shape[:2]
    positions = state_dict["embeddings.position_embeddings"][0]
    trained_grid = _trained_grid(config, len(positions) - 1, patch_size)
    positions = _interpolate_positions(positions, trained_grid, (grid_height, grid_width))
    class_token = state_dict["embeddings.cls_token"].ravel()
    x = backbone.add("positions", Positions(class_token=True), patches, weight=positions, token=class_token)

    norm = LayerNorm(epsilon=config.get("layer_norm_eps", _EPSILON[config["model_type"]]))
    for index in range(config.get("num_hidden_layers", _DEPTH)):
        backbone.begin_block()
        block = _BlockBuilder(backbone, state_dict, index)
        x = block.add_attention(x, norm, config.get("num_attention_heads", _HEAD_COUNT))
        x = block.add_mlp(x, norm, activation, is_swiglu=bool(config.get("use_swiglu_ffn")))
        backbone.aliases[block.name] = x

    tokens = backbone.add("tokens", norm, x, **state_dict.layer_norm("layernorm"))
    backbone.aliases["tokens"] = tokens
    features = backbone.add("features", Slice(0, hidden_size), tokens)  # the class token comes first
    patch_tokens = backbone.add(None, Slice(1, along="positions"), tokens)
    backbone.aliases["map"] = backbone.add("map", Reshape(grid_height, grid_width, hidden_size), patch_tokens)
    patch_mean = backbone.add(None, AvgPool("global"), patch_tokens)
    backbone.aliases["token_and_mean"] = backbone.add("token_and_mean", Concat(), features, patch_mean)
    return features


class _BlockBuilder:
    """Adds one pre-norm encoder block to a backbone."""

    def __init__(self, backbone: Backbone, state_dict: StateDict, index: int) -> None:
        self.name = f"block{index + 1}"
        self._backbone = backbone
        self._state_dict = state_dict
        self._prefix = f"encoder.layer.{index}"  # of its keys in the state dict
        self._modules = _DINOV2 if f"{self._prefix}.norm1.weight" in state_dict else _VIT

    def add_attention(self, x: Vertex, norm: LayerNorm, head_count: int) -> Vertex:
        """x + attention(norm(x))."""
        normed = self._add_norm("norm1", x, norm, self._modules.norm1)
        projections = ("attention.query", "attention.key", "attention.value", "output.dense")
        weights = self._state_dict.attention(*(f"{self._prefix}.attention.{module}" for module in projections))
        attended = self._backbone.add(f"{self.name}.attention", Attention(head_count), normed, **weights)
        return self._add_residual(f"{self.name}.attended", attended, x, "layer_scale1")

    def add_mlp(self, x: Vertex, norm: LayerNorm, activation: str, is_swiglu: bool) -> Vertex:
        """x + mlp(norm(x))."""
        normed = self._add_norm("norm2", x, norm, self._modules.norm2)
        if is_swiglu:
            hidden = self._add_swiglu(normed)
            contract_module = "mlp.weights_out"
        else:
            hidden = self._add_linear("expand", normed, self._linear_weights(self._modules.expand), activation)
            contract_module = self._modules.contract
        y = self._add_linear("contract", hidden, self._linear_weights(contract_module), "linear")
        return self._add_residual(self.name, y, x, "layer_scale2")

    def _add_swiglu(self, x: Vertex) -> Vertex:
        """silu(gate(x)) · value(x). The two projections are stored as one."""
        gate_weights = {}
        value_weights = {}
        for role, array in self._linear_weights("mlp.weights_in").items():
            gate_weights[role], value_weights[role] = np.split(array, 2, axis=-1)
        gate = self._add_linear("gate", x, gate_weights, "silu")
        value = self._add_linear("expand", x, value_weights, "linear")
        return self._backbone.add(None, Multiply(), gate, value)

    def _linear_weights(self, module: str) -> dict[str, Any]:
        return self._state_dict.linear(f"{self._prefix}.{module}")

    def _add_linear(self, name: str, x: Vertex, weights: dict[str, Any], activation: str) -> Vertex:
        layer = Connected(weights["weight"].shape[1], activation, along="channels")
        return self._backbone.add(f"{self.name}.{name}", layer, x, **weights)

    def _add_norm(self, name: str, x: Vertex, norm: LayerNorm, module: str) -> Vertex:
        weights = self._state_dict.layer_norm(f"{self._prefix}.{module}")
        return self._backbone.add(f"{self.name}.{name}", norm, x, **weights)

    def _add_residual(self, name: str, branch: Vertex, x: Vertex, scale_module: str) -> Vertex:
        """x + branch, after the branch's LayerScale if it has one, as in DINOv2."""
        scale_key = f"{self._prefix}.{scale_module}.lambda1"
        if scale_key in self._state_dict:
            branch = self._backbone.add(f"{name}.scale", Scale(), branch, gain=self._state_dict[scale_key])
        return self._backbone.add(name, Add(), branch, x)


def _trained_grid(config: Mapping[str, Any], patch_count: int, patch_size: int) -> tuple[int, int]:
    """The rows and columns of patches that the position embeddings are for."""
    side = math.isqrt(patch_count)
    if config["model_type"] == "dinov2" and side**2 == patch_count:  # its library takes it as square, whatever it is
        return side, side
    height, width = np.broadcast_to(config.get("image_size", side * patch_size), 2).tolist()
    return height // patch_size, width // patch_size


def _interpolate_positions(positions: Array, old_grid: tuple[int, int], new_grid: tuple[int, int]) -> Array:
    """Position embeddings for another grid of patches. The first, which is the class token's, stays as it is."""
    grid = positions[1:].reshape(*old_grid, positions.shape[1])
    row_weights, column_weights = map(_bicubic_matrix, old_grid, new_grid)
    resized = np.einsum("ri,cj,ijk->rck", row_weights, column_weights, grid, optimize=True)
    return np.concatenate([positions[:1], resized.reshape(-1, positions.shape[1])])


def _bicubic_matrix(in_size: int, out_size: int) -> Array:
    """The [out_size, in_size] matrix of bicubic interpolation, with no antialiasing and the edges repeated."""
    out_indices = np.arange(out_size)[:, None]
    centres = (out_indices + 0.5) * in_size / out_size - 0.5
    in_indices = np.floor(centres).astype(int) + np.arange(-1, 3)

    # Keys' cubic convolution kernel, of the distance d.
    a = CUBIC_COEFFICIENT
    d = abs(centres - in_indices)
    near_weights = ((a + 2) * d - (a + 3)) * d * d + 1
    far_weights = a * (((d - 5) * d + 8) * d - 4)

    matrix = np.zeros((out_size, in_size))
    np.add.at(matrix, (out_indices, in_indices.clip(0, in_size - 1)), np.where(d <= 1, near_weights, far_weights))
    return matrix
