"""Layers, templates, modules and the operators between them."""

from netapix.nn.composites import Input, Residual, join, mtensor
from netapix.nn.layers.joins import Add, Concat, Multiply, Outer
from netapix.nn.layers.linear import Connected, Convolutional
from netapix.nn.layers.normalization import BatchNorm, Normalize
from netapix.nn.layers.penalties import Reconstruct, Sparsity
from netapix.nn.layers.pooling import AvgPool, MaxPool, Upsample
from netapix.nn.layers.selection import Dropout, Maxout, TopK
from netapix.nn.layers.shaping import Reshape, Slice
from netapix.nn.module import Module
from netapix.nn.network import Network
from netapix.nn.template import Template
from netapix.nn.weights import Parameter

__all__ = [
    "Add", "AvgPool", "BatchNorm", "Concat", "Connected", "Convolutional", "Dropout", "Input", "MaxPool", "Maxout",
    "Module", "Multiply", "Network", "Normalize", "Outer", "Parameter", "Reconstruct", "Reshape", "Residual", "Slice",
    "Sparsity", "Template", "TopK", "Upsample", "join", "mtensor",
]  # fmt: skip
