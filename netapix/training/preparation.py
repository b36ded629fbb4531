"""The passes over the data that come before the first update."""

from collections.abc import Iterator

import numpy as np

from netapix.autograd.graph import no_grad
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


def prepare_layers(
    training: Objective, validating: Objective, settings: Settings, rows: Array | None, name: str
) -> None:
    """Measure the `[table]` and `[normalize]` layers on the `rows`, if any, and cache a frozen start's outputs."""
    graph = training.network.graph
    for vertex, layer in graph.layers.items():
        if (
            isinstance(layer, Table)
            and rows is not None
            and not any(slot.value.numpy().any() for slot in vertex.slots.values())
        ):
            some = rows[:: max(1, len(rows) // MAX_FITTED_ROWS)]
            statistics = layer.measured(
                np.concatenate([x.reshape(len(x), -1) for x in _inputs_of(training, vertex, some)])
            )
            for role, slot in vertex.slots.items():
                slot.value.data = statistics[role]
    start = frozen.frozen_start(graph)
    size = 4 * max(1, settings.views) * len(training.samples) * sum(v.size for v in frozen.outlets(graph, start))
    cacheable = (
        start
        and size <= frozen.MOST_BYTES
        and not settings.mixup
        and not isinstance(training.samples.first_input, Crops)
    )
    task = training.model.task
    target_moves = task.target.aligned_spec(task.image_spec) is not None
    if settings.views and not (cacheable and settings.augmentations and not target_moves):
        raise ConfigError(
            f"{name}: views needs augmentation, and frozen first layers whose outputs can be cached: "
            f"at most {frozen.MOST_BYTES / 2**30:g} GiB of them, with no mixup and no image as the target"
        )
    pending = [vertex for vertex, layer in graph.layers.items() if isinstance(layer, Normalize)]
    for vertex in pending:
        if rows is not None and vertex in start:
            _measure(training, vertex, rows)
    if cacheable and (settings.views or not settings.augmentations):
        frozen.cache_outputs(training, start, settings, max(1, settings.views))
    if cacheable and validating is not training:
        frozen.cache_outputs(validating, start, settings, 1)
    for vertex in pending:
        if rows is not None and vertex not in start:
            _measure(training, vertex, rows)


def _measure(objective: Objective, vertex: Vertex, rows: Array) -> None:
    """Figures that the config or the starting weights give are left alone."""
    network = objective.network
    wanted = [
        role
        for role, start in (("mean", 0), ("std", 1))
        if getattr(network.graph.layers[vertex], role) is None and (vertex.slots[role].value.numpy() == start).all()
    ]
    if wanted:
        scaling = Scaling.fit(x.reshape(-1, vertex.spec.channels) for x in _inputs_of(objective, vertex, rows))
        for role in wanted:
            vertex.slots[role].value.data = np.array(getattr(scaling, role))


def _inputs_of(objective: Objective, vertex: Vertex, rows: Array) -> Iterator[Array]:
    for batch in objective.feed.batches(rows):
        with no_grad():
            (x,), _ = objective.network.compute(objective.feed.inputs(batch), vertex.sources, False)
        yield x.numpy()
