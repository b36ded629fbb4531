"""Made-up samples like a model's training data, from its stored schema, on which an export is checked.

Each function returns [sample, value] in the user's units.
"""

import numpy as np
from numpy.random import Generator

from netapix.backends.types import Array
from netapix.features.base import InputFeature
from netapix.features.series.input import SeriesInput
from netapix.features.series.schema import Series
from netapix.features.table.input import TableInput
from netapix.features.text import PADDING, UNKNOWN_WORD, TextColumn, TextInput
from netapix.features.tokens import TokenInput
from netapix.model.model import Model
from netapix.nn import Bag, Embedding, Table
from netapix.nn.graph import Graph

_MISSING_SHARE = 0.2  # of the values, in the samples that have any missing
_BLOBS_PER_SIDE = 4


def example_inputs(model: Model, count: int, with_missing: bool) -> dict[str, Array]:
    """Samples for each of the model's inputs, by name. `with_missing` puts NaN wherever the model takes it."""
    generator = np.random.default_rng(0)
    inputs = {}
    for name, feature in model.task.inputs.items():
        if isinstance(feature, TextInput):
            inputs[name] = np.hstack([_texts(column, count, generator) for column in feature.schema])
            continue
        if isinstance(feature, TokenInput):
            inputs[name] = _tokens(feature, count, generator)
            continue
        values = _numbers(feature, model.network.graph, count, generator)
        has_table_layer = isinstance(feature, TableInput) and not feature.plain
        if with_missing and (has_table_layer or feature.imputes_missing):
            is_missing = generator.random(values.shape) < _MISSING_SHARE
            is_missing[::2] = False
            is_missing[1] = True
            values[is_missing] = np.nan
        if isinstance(feature, TableInput):
            for index, size in enumerate(feature.category_sizes, feature.number_count):
                values[:, index] = generator.integers(size, size=count)
        if isinstance(feature, SeriesInput) and feature.series.is_scaled_by_series:
            _give_own_units(values, feature.series, generator)
        inputs[name] = values
    return inputs


def _numbers(feature: InputFeature, graph: Graph, count: int, generator: Generator) -> Array:
    """Pixels, or numbers around each value's centre. Without a schema, the layers say if they must be indices."""
    shape = (count, feature.spec.size)
    index_limit = None if feature.has_schema or feature.scaling else _index_limit(graph)
    if feature.spec.is_image and (feature.takes_pixels or not index_limit):
        values = _pixels(feature.spec.shape, count, generator).reshape(shape)
    elif index_limit:
        values = generator.integers(index_limit, size=shape).astype(float)
    else:
        values = generator.normal(size=shape)
        values[::3] = abs(values[::3])  # for layers that take a logarithm or a root
    if feature.spec.is_sequence or index_limit:
        steps = values.reshape(count, feature.spec.shape[0], -1)
        steps[1, (steps.shape[1] + 1) // 2 :] = PADDING
    if feature.scaling:
        mean, std = feature.scaling.arrays
        return values * std + mean
    return values


def _give_own_units(values: Array, series: Series, generator: Generator) -> None:
    """Move each sample's targets to a level and a scale of its own, from thousandths to millions."""
    scaling = series.input_scaling
    assert scaling
    level_indices, scale_indices = series.part_indices("units").reshape(2, -1)
    scales = 10 ** generator.uniform(-3, 6, (len(values), series.targets))
    levels = scales * generator.uniform(0, 5, scales.shape)
    standardized = np.nan_to_num(values[:, list(scaling.indices)])
    values[:, level_indices] = levels
    values[:, scale_indices] = scales
    centres, spreads = scaling.gather(np.nan_to_num(values))
    values[:, list(scaling.indices)] = centres + spreads * standardized
    values[:, level_indices] = levels
    values[:, scale_indices] = scales


def _index_limit(graph: Graph) -> int | None:
    """The number of indices that every layer which looks one up can take, or None if there is no such layer."""
    limits: list[int] = []
    for layer in graph.layers.values():
        if isinstance(layer, Embedding | Bag) and layer.tokens:
            limits.append(layer.tokens)
        elif isinstance(layer, Table):
            limits += layer.categories or ()
    return min(limits, default=None)


def _pixels(shape: tuple[int, ...], count: int, generator: Generator) -> Array:
    """Images from 0 to 1: patches of colour with some noise, since pure noise pools to the same grey everywhere."""
    height, width, channels = shape
    colours = generator.random((count, _BLOBS_PER_SIDE, _BLOBS_PER_SIDE, channels))
    rows = np.arange(height) * _BLOBS_PER_SIDE // height
    columns = np.arange(width) * _BLOBS_PER_SIDE // width
    return 0.7 * colours[:, rows[:, None], columns] + 0.3 * generator.random((count, *shape))


def _tokens(feature: TokenInput, count: int, generator: Generator) -> Array:
    """A tokenizer's ids, in texts of any length. The first has the greatest."""
    max_tokens = feature.spec.size
    tokens = generator.integers(1, len(feature.tokenizer.vocabulary), (count, max_tokens))
    lengths = generator.integers(2, max_tokens + 1, (count, 1))
    lengths[0] = max_tokens
    return np.where(np.arange(max_tokens) < lengths, tokens, PADDING).astype(float)


def _texts(column: TextColumn, count: int, generator: Generator) -> Array:
    """Tokens in order, or pairs of a token and its weight. One text fills the column's length, and one is empty."""
    shape = (count, column.length)
    tokens = generator.integers(column.first - 1, column.token_stop, shape)
    tokens[tokens < column.first] = UNKNOWN_WORD
    lengths = generator.integers(1, column.length + 1, (count, 1))
    lengths[:2, 0] = column.length, 0
    is_used = np.arange(column.length) < lengths
    tokens[~is_used] = PADDING
    if column.ordered:
        return tokens.astype(float)
    weights = is_used * generator.uniform(0.5, 1, shape) / np.sqrt(np.maximum(lengths, 1))
    return np.stack([tokens, weights.astype(np.float32)], axis=2).reshape(count, -1)
