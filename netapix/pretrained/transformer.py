"""ViT (Dosovitskiy and others, 2020) and DINOv2 (Oquab and others, 2023), as transformers stores them."""

import math
from collections.abc import Mapping
from typing import Any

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
from netapix.pretrained.published import State

SHARPNESS = -0.75  # of PyTorch's bicubic kernel


def add_transformer(model: Backbone, state: State, settings: Mapping[str, Any]) -> Vertex:
    """Returns the features: the class token after the last norm."""
    if (activation := settings.get("hidden_act", "gelu")) not in ("gelu", "relu", "silu"):
        raise WeightsError(f"its activation {activation} is not supported")
    patches = state.convolution("embeddings.patch_embeddings.projection")
    width, patch = patches["weight"].shape[:2]
    grid = model.add("patches", Convolutional(width, patch, stride=patch), **patches).shape[:2]
    positions = _resampled(state["embeddings.position_embeddings"][0], grid)
    token = state["embeddings.cls_token"].ravel()
    x = model.add("positions", Positions(class_token=True), weight=positions, token=token)
    norm = LayerNorm(epsilon=settings.get("layer_norm_eps", 1e-12))

    def connected(name: str, weights: dict[str, Any], activation: str, *x: Vertex) -> Vertex:
        return model.add(name, Connected(weights["weight"].shape[1], activation, along="channels"), *x, **weights)

    def residual(name: str, x: Vertex, scale: str) -> Vertex:
        if scale in state:
            model.add(f"{name}.scale", Scale(), gain=state[scale])
        return model.add(name, Add(), model.graph.output, x)

    for index in range(settings["num_hidden_layers"]):
        model.begin_block()
        name = f"block{index + 1}"
        stored = f"encoder.layer.{index}"
        is_dino = f"{stored}.norm1.weight" in state
        norms = ("norm1", "norm2") if is_dino else ("layernorm_before", "layernorm_after")
        model.add(f"{name}.norm1", norm, **state.layer_norm(f"{stored}.{norms[0]}"))
        projections: dict[str, Array] = {}
        for role in ("query", "key", "value", "output"):
            own = state.linear(f"{stored}.attention." + ("output.dense" if role == "output" else f"attention.{role}"))
            projections |= {role: own["weight"], f"{role}_bias": own["bias"]}
        model.add(f"{name}.attention", Attention(settings["num_attention_heads"]), **projections)
        x = residual(f"{name}.attended", x, f"{stored}.layer_scale1.lambda1")
        normed = model.add(f"{name}.norm2", norm, **state.layer_norm(f"{stored}.{norms[1]}"))
        if settings.get("use_swiglu_ffn"):
            both = state.linear(f"{stored}.mlp.weights_in")
            gate, value = ({role: np.split(array, 2, -1)[half] for role, array in both.items()} for half in (0, 1))
            halves = connected(f"{name}.gate", gate, "silu"), connected(f"{name}.expand", value, "linear", normed)
            model.add(None, Multiply(), *halves)
            last = "mlp.weights_out"
        else:
            first, last = ("mlp.fc1", "mlp.fc2") if is_dino else ("intermediate.dense", "output.dense")
            connected(f"{name}.expand", state.linear(f"{stored}.{first}"), activation)
        connected(f"{name}.contract", state.linear(f"{stored}.{last}"), "linear")
        x = model.aliases[name] = residual(name, x, f"{stored}.layer_scale2.lambda1")

    tokens = model.aliases["tokens"] = model.add("tokens", norm, **state.layer_norm("layernorm"))
    features = model.add("features", Slice(0, width), tokens)
    of_patches = model.add(None, Slice(1, along="positions"), tokens)
    model.aliases["map"] = model.add("map", Reshape(grid[0], grid[1], width))
    mean = model.add(None, AvgPool("global"), of_patches)
    model.aliases["token_and_mean"] = model.add("token_and_mean", Concat(), features, mean)
    return features


def _resampled(positions: Array, grid: tuple[int, ...]) -> Array:
    """The class token's, and then the patches' for another grid."""
    side = math.isqrt(len(positions) - 1)
    square = positions[1:].reshape(side, side, -1)
    resampled = np.einsum("ri,cj,ijk->rck", _bicubic(side, grid[0]), _bicubic(side, grid[1]), square, optimize=True)
    return np.concatenate([positions[:1], resampled.reshape(-1, positions.shape[1])])


def _bicubic(before: int, after: int) -> Array:
    """[new place, old place], with no antialiasing and the edges repeated."""
    places = (np.arange(after)[:, None] + 0.5) * before / after - 0.5
    taps = np.floor(places).astype(int) + np.arange(-1, 3)
    d = abs(places - taps)
    a = SHARPNESS
    matrix = np.zeros((after, before))
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    np.add.at(matrix, (np.arange(after)[:, None], taps.clip(0, before - 1)), weights)
    return matrix
