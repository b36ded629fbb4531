"""Layers, templates, modules and the operators between them."""

from netapix.nn.combinators import Input, Residual, join, mtensor
from netapix.nn.layers import corrections  # noqa: F401  # registers layers that only saved models have
from netapix.nn.layers.joins import Add, Average, Concat, Multiply, Outer
from netapix.nn.layers.linear import Connected, Convolutional
from netapix.nn.layers.normalization import BatchNorm, LayerNorm, Normalize, Scale
from netapix.nn.layers.penalties import Reconstruct, Sparsity
from netapix.nn.layers.pooling import AvgPool, MaxPool, Upsample
from netapix.nn.layers.recurrent import GRU, LSTM
from netapix.nn.layers.selection import Dropout, Maxout, TopK
from netapix.nn.layers.sequences import Attention, Bag, Embedding, Masking, Positions
from netapix.nn.layers.series import Centre, Restore
from netapix.nn.layers.shaping import Identity, Mirror, Reshape, Slice
from netapix.nn.layers.table import Table
from netapix.nn.module import Module
from netapix.nn.network import Network
from netapix.nn.template import Template
from netapix.nn.weights import Parameter

__all__ = [
    "GRU", "LSTM", "Add", "Attention", "Average", "AvgPool", "Bag", "BatchNorm", "Centre", "Concat", "Connected",
    "Convolutional", "Dropout", "Embedding", "Identity", "Input", "LayerNorm", "Masking", "MaxPool", "Maxout",
    "Mirror", "Module", "Multiply", "Network", "Normalize", "Outer", "Parameter", "Positions", "Reconstruct",
    "Reshape", "Residual", "Restore", "Scale", "Slice", "Sparsity", "Table", "Template", "TopK", "Upsample",
    "join", "mtensor",
]  # fmt: skip
