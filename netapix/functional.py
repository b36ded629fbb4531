"""Every layer, activation and loss as a function on tensors. Images are [sample, row, column, channel]."""

from netapix.autograd.activations import activate, dropout, gelu, leaky, logistic, relu, softmax, softplus, tanh, top_k
from netapix.autograd.losses import binary_cross_entropy, mae, mse, reconstruction, softmax_cross_entropy, sparsity
from netapix.autograd.normalization import batch_norm, normalize
from netapix.autograd.pooling import avg_pool, max_pool, maxout, upsample
from netapix.autograd.products import connected, convolve
from netapix.autograd.wiring import add, concat, multiply, outer, take_slice

sigmoid = logistic

__all__ = [
    "activate", "add", "avg_pool", "batch_norm", "binary_cross_entropy", "concat", "connected", "convolve", "dropout",
    "gelu", "leaky", "logistic", "mae", "max_pool", "maxout", "mse", "multiply", "normalize", "outer", "reconstruction",
    "relu", "sigmoid", "softmax", "softmax_cross_entropy", "softplus", "sparsity", "take_slice", "tanh", "top_k",
    "upsample",
]  # fmt: skip
