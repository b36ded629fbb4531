"""The passes over the data before the first update: fitting layers' statistics, and caching frozen layers' outputs.

An `Objective` is the model with one set of samples. The frozen *prefix* is the leading layers, whose outputs never
change, and `views` is the number of augmented copies of each sample for which those outputs are cached.
"""

import numpy as np

from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.data.crops import Crops
from netapix.errors import ConfigError
from netapix.features.scaling import Scaling
from netapix.features.table.input import MAX_FITTED_ROWS
from netapix.nn.graph import Vertex
from netapix.nn.layers.normalization import Normalize
from netapix.nn.layers.table import Table
from netapix.training import frozen
from netapix.training.objective import Objective

MAX_CACHED_TABLE_VALUES = 2**25


def prepare_layers(
    train_objective: Objective,
    validation_objective: Objective,
    settings: Settings,
    rows: Array | None,
    config_name: str,
) -> None:
    """Fit the `[table]` and `[normalize]` layers on the training `rows`, and cache a frozen prefix's outputs.

    `rows` is None for a resumed run, whose layers are fitted already.
    """
    graph = train_objective.network.graph
    if rows is not None:
        for vertex, layer in graph.layers.items():
            if isinstance(layer, Table):
                _fit_table_layer(train_objective, vertex, layer, rows)

    prefix = frozen.frozen_prefix(graph)
    can_cache = _can_cache(train_objective, prefix, settings)
    task = train_objective.model.task
    # A target that is an image, such as a mask, is augmented along with the input, so each view would need its own.
    target_is_warped = task.target.aligned_spec(task.image_spec) is not None
    if settings.views and not (can_cache and settings.augmentations and not target_is_warped):
        raise ConfigError(
            f"{config_name}: views needs augmentation, and frozen first layers whose outputs can be cached: "
            f"at most {frozen.MAX_RUN_BYTES / 2**30:g} GiB of them, with no mixup and no image as the target"
        )

    # Normalizers within the prefix are fitted first, since the cache depends on them. Later ones then read the cache.
    normalizers = [vertex for vertex, layer in graph.layers.items() if isinstance(layer, Normalize)]
    for vertex in normalizers:
        if rows is not None and vertex in prefix:
            _fit_normalize_layer(train_objective, vertex, rows)
    has_fixed_inputs = settings.views or not settings.augmentations  # otherwise, each epoch augments them anew
    if can_cache and has_fixed_inputs:
        frozen.cache_outputs(train_objective, prefix, settings, views=max(1, settings.views))
    if can_cache and validation_objective is not train_objective:
        frozen.cache_outputs(validation_objective, prefix, settings, views=1)
    if not (prefix or settings.mixup or settings.augmentations):
        _cache_table_encoding(train_objective)
    for vertex in normalizers:
        if rows is not None and vertex not in prefix:
            _fit_normalize_layer(train_objective, vertex, rows)


def _can_cache(objective: Objective, prefix: list[Vertex], settings: Settings) -> bool:
    """True if there is a frozen prefix whose inputs repeat from epoch to epoch, and whose outputs fit on disk."""
    has_random_crops = isinstance(objective.samples.first_input, Crops)
    if not prefix or settings.mixup or has_random_crops:
        return False
    return frozen.fits_on_disk(objective, prefix, views=max(1, settings.views))


def _cache_table_encoding(objective: Objective) -> None:
    """Encode a small table once, which every fold would otherwise do again in each epoch."""
    graph = objective.network.graph
    inputs = graph.input_parts(objective.model.task.input_sizes) or ()
    rows = np.arange(len(objective.samples))
    for vertex, layer in graph.layers.items():
        is_fixed = isinstance(layer, Table) and vertex.sources[0] in inputs and vertex is not graph.head()
        if is_fixed and len(rows) * vertex.size <= MAX_CACHED_TABLE_VALUES:
            objective.feed.also_feed(vertex, np.concatenate(list(objective.values_at(vertex, rows))))


def _fit_table_layer(objective: Objective, vertex: Vertex, layer: Table, rows: Array) -> None:
    """Fit a `[table]` layer's statistics on a sample of the rows, unless a warm start has set them."""
    is_fitted = any(slot.parameter.numpy().any() for slot in vertex.slots.values())  # the statistics start as zeros
    if is_fitted:
        return
    sampled_rows = rows[:: max(1, len(rows) // MAX_FITTED_ROWS)]
    inputs = np.concatenate([x.reshape(len(x), -1) for x in objective.values_at(vertex.sources[0], sampled_rows)])
    statistics = layer.fit_statistics(inputs)
    for role, slot in vertex.slots.items():
        slot.parameter.data = statistics[role]


def _fit_normalize_layer(objective: Objective, vertex: Vertex, rows: Array) -> None:
    """Fit a `[normalize]` layer's mean and std, except where the config or a warm start has set them."""
    layer = objective.network.graph.layers[vertex]
    unset_roles = []
    for role, initial_value in (("mean", 0), ("std", 1)):
        if getattr(layer, role) is None and (vertex.slots[role].parameter.numpy() == initial_value).all():
            unset_roles.append(role)
    if not unset_roles:
        return
    scaling = Scaling.fit(x.reshape(-1, vertex.spec.channels) for x in objective.values_at(vertex.sources[0], rows))
    for role in unset_roles:
        vertex.slots[role].parameter.data = np.array(getattr(scaling, role))
