"""Layers, activations and losses as functions on tensors.

Images are [sample, row, column, channel], and sequences [sample, position, channel].
"""

from netapix.autograd.activations import (
    activate,
    dropout,
    gelu,
    hardsigmoid,
    hardswish,
    leaky,
    logistic,
    relu,
    relu6,
    silu,
    softmax,
    softplus,
    tanh,
    top_k,
)
from netapix.autograd.joins import add, concat, multiply, outer, take_slice
from netapix.autograd.losses import (
    binary_cross_entropy,
    dice,
    mae,
    mse,
    one_hot,
    reconstruction,
    softmax_cross_entropy,
    sparsity,
)
from netapix.autograd.normalization import batch_norm, layer_norm, normalize
from netapix.autograd.pooling import avg_pool, max_pool, maxout, upsample
from netapix.autograd.products import connected, connected_channels, convolve
from netapix.autograd.recurrent import gru, lstm
from netapix.autograd.sequences import attention, embedding, embedding_bag

sigmoid = logistic

__all__ = [
    "activate", "add", "attention", "avg_pool", "batch_norm", "binary_cross_entropy", "concat", "connected",
    "connected_channels", "convolve", "dice", "dropout", "embedding", "embedding_bag", "gelu", "gru", "hardsigmoid",
    "hardswish", "layer_norm", "leaky", "logistic", "lstm", "mae", "max_pool", "maxout", "mse", "multiply",
    "normalize", "one_hot", "outer", "reconstruction", "relu", "relu6", "sigmoid", "silu", "softmax",
    "softmax_cross_entropy", "softplus", "sparsity", "take_slice", "tanh", "top_k", "upsample",
]  # fmt: skip
