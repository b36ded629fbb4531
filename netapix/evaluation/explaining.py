"""Explanations of a model: a saliency map for an image, and the permutation importance of a table's columns."""

import math

import numpy as np

from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.evaluation.words import read_texts
from netapix.features.tokens import TokenInput
from netapix.model.model import Model
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layers.sequences import Positions
from netapix.nn.network import Network
from netapix.spec import Spec

MIN_ROWS = 50  # rows that each column's importance is measured on, if there are that many
MAX_ROWS = 2000
MAX_VALUES = 2**26  # input values that are predicted on, for all columns together
MAX_TOKENS = 2**18  # likewise, for a text encoder
MIN_GRID_SIDE = 3  # a coarser saliency map says nothing


def _spatial_grid(graph: Graph, vertex: Vertex) -> tuple[int, int] | None:
    """The height and width of a layer's pixels, or of a vision transformer's patches. None if it has no such grid."""
    if vertex.spec.is_sequence:
        patches = _patch_spec(graph)
        if not (patches and patches.is_image):
            return None
        height, width = patches.shape[:2]
        extra_tokens = vertex.shape[0] - height * width
        return (height, width) if extra_tokens in (0, 1) else None  # there may be a class token
    if vertex.spec.is_image and min(vertex.shape[:2]) >= MIN_GRID_SIDE:
        return vertex.shape[0], vertex.shape[1]
    return None


def _patch_spec(graph: Graph) -> Spec | None:
    """The input shape of the first position embedding, which in a vision transformer is the grid of patches."""
    for vertex, layer in graph.layers.items():
        if isinstance(layer, Positions):
            return vertex.sources[0].spec
    return None


def saliency_map(model: Model, inputs: dict[str, Array], logit_weights: Array) -> Array:
    """How much each part of one sample's image raises a weighted sum of the logits, as a coarse grid from 0 to 1.

    It is HiResCAM (Draelos and Carin, 2020): activation times gradient, at the last layer that has a spatial grid.
    The median is then subtracted, and negative values become 0. If that layer gets no gradient or gives a flat map,
    earlier ones are tried; if all fail, the result is a single 0.
    """
    graph = model.network.graph
    feeds = model.predictor.tensors(inputs)
    text_sequences = graph.variable_vertices()
    for vertex in reversed([graph.input, *graph.layers]):
        grid = _spatial_grid(graph, vertex)
        if grid is None or vertex in text_sequences:
            continue
        attributions = _attributions(model.network, feeds, vertex, logit_weights)
        if attributions is None:
            continue
        attributions = attributions[-math.prod(grid) :]  # without a class token
        saliency = np.maximum(attributions - np.median(attributions), 0)
        if saliency.any():
            return saliency.reshape(grid) / saliency.max()
    return np.zeros((1, 1))


def _attributions(network: Network, feeds: dict[Vertex, Tensor], vertex: Vertex, logit_weights: Array) -> Array | None:
    """Activation times gradient at each position of `vertex`, summed over channels. None if it gets no gradient."""
    with no_grad():
        (activations,), _ = network.compute(feeds, [vertex], training=False)
    leaf = Tensor(activations, requires_grad=True, device=network.device)
    logits, _ = network.run(feeds | {vertex: leaf}, training=False, logits=True)
    if logits.requires_grad:
        logits.backward(logit_weights.reshape(logits.shape))
        network.zero_grad()
    if leaf.grad is None:
        return None
    return (leaf.grad.numpy() * leaf.numpy()).sum(axis=-1).ravel()


def column_importance(model: Model, samples: Samples) -> dict[str, float]:
    """Permutation importance: the rise in mean loss when each column is shuffled, largest first."""
    task = model.task
    if len(task.columns) < 2:  # one has nothing to be compared with
        return {}
    # For each column: the name of the input that holds it, and its indices within that input
    locations = {
        column: (name, indices)
        for name, feature in task.inputs.items()
        for column, indices in feature.column_indices().items()
    }
    # An encoder reads its columns joined, so those are shuffled as texts.
    encoded_columns = task.inputs[TokenInput.kind].columns if TokenInput.kind in task.inputs else ()
    columns = list(dict.fromkeys([*locations, *encoded_columns]))
    if not columns:  # a forecast from its own past alone
        return {}
    if encoded_columns and samples.table is None:  # there are no texts to shuffle
        return {}
    generator = np.random.default_rng(0)
    affordable_rows = MAX_VALUES // samples.width // len(columns)
    lengths = task.token_lengths(samples.inputs)
    if lengths is not None:
        affordable_rows = min(affordable_rows, int(MAX_TOKENS / lengths.mean() / len(columns)))
    count = min(len(samples), MAX_ROWS, max(MIN_ROWS, affordable_rows))
    rows = np.sort(generator.choice(len(samples), count, replace=False))
    inputs = samples.batch(rows)
    targets = samples.targets[rows]
    order = generator.permutation(count)

    def mean_loss(inputs: dict[str, Array]) -> float:
        _, total_loss = model.predictor.score(inputs, targets, model.head)
        return total_loss / count

    def permute_column(column: str) -> dict[str, Array]:
        if column in encoded_columns:
            assert samples.table is not None
            texts = {name: samples.table[name].text.gather(rows) for name in task.text_columns}
            return inputs | read_texts(task, texts | {column: texts[column].gather(order)})
        name, indices = locations[column]
        values = inputs[name].copy()
        values[:, indices] = values[order][:, indices]
        return inputs | {name: values}

    base_loss = mean_loss(inputs)
    importances = {column: mean_loss(permute_column(column)) - base_loss for column in columns}
    return dict(sorted(importances.items(), key=lambda pair: -pair[1]))
