"""What a model goes by: the parts of an image, and the columns of a table."""

import math

import numpy as np

from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.backends.types import Array
from netapix.data.samples import Samples
from netapix.model.model import Model
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layers.sequences import Positions
from netapix.streams import blocks

MOST_ROWS, MOST_VALUES = 2000, 2**26  # that are answered for each column, and for all together


def _grid_of(graph: Graph, vertex: Vertex) -> tuple[int, int] | None:
    """The rows and columns of a layer's pixels, or of a vision transformer's patches."""
    if vertex.spec.is_sequence:
        patches = next(
            (own.sources[0].spec for own, layer in graph.layers.items() if isinstance(layer, Positions)), None
        )
        fits = patches and patches.is_image and vertex.shape[0] - math.prod(patches.shape[:2]) in (0, 1)
        return (patches.shape[0], patches.shape[1]) if patches and fits else None
    return (vertex.shape[0], vertex.shape[1]) if vertex.spec.is_image and min(vertex.shape[:2]) >= 3 else None


def saliency_map(model: Model, inputs: dict[str, Array], weights: Array) -> Array:
    """Where one sample's image speaks for a weighted sum of the logits, as a coarse grid from 0 to 1.

    It is HiResCAM (Draelos and Carin, 2020): value times gradient, at the last layer that still has places.
    """
    network = model.network
    graph = network.graph
    given = model.predictor.tensors(inputs)
    for vertex in reversed([graph.input, *graph.layers]):
        if grid := _grid_of(graph, vertex):
            with no_grad():
                (values,), _ = network.compute(given, [vertex], False)
            leaf = Tensor(values, requires_grad=True, device=network.device)
            output, _ = network.run(given | {vertex: leaf}, False, logits=True)
            if output.requires_grad:
                output.backward(weights.reshape(output.shape))
                network.zero_grad()
            if leaf.grad is not None:
                shares = (leaf.grad.numpy() * leaf.numpy()).sum(axis=-1).ravel()[-math.prod(grid) :]
                if (shares := np.maximum(shares - np.median(shares), 0)).any():
                    return shares.reshape(grid) / shares.max()
    return np.zeros((1, 1))


def column_importance(model: Model, samples: Samples) -> dict[str, float]:
    """By how much the mean loss rises when a column is shuffled among the rows, most first."""
    if not model.task.columns:
        return {}
    columns = {
        column: (name, indices)
        for name, feature in model.task.inputs.items()
        for column, indices in feature.column_indices().items()
    }
    generator = np.random.default_rng(0)
    count = min(len(samples), MOST_ROWS, max(50, MOST_VALUES // samples.width // len(columns)))
    rows = np.sort(generator.choice(len(samples), count, replace=False))
    inputs = samples.batch(rows)
    targets = samples.targets[rows]
    order = generator.permutation(count)

    def mean_loss(inputs: dict[str, Array]) -> float:
        total = 0.0
        for batch in blocks(count, 1, model.network.batch_size()):
            batch_inputs = {name: values[batch] for name, values in inputs.items()}
            total += model.predictor.score(batch_inputs, targets[batch], model.head)[1]
        return total / count

    def shuffled(name: str, indices: Array) -> dict[str, Array]:
        values = inputs[name].copy()
        values[:, indices] = values[order][:, indices]
        return inputs | {name: values}

    plain = mean_loss(inputs)
    rises = {column: mean_loss(shuffled(*location)) - plain for column, location in columns.items()}
    return dict(sorted(rises.items(), key=lambda pair: -pair[1]))
