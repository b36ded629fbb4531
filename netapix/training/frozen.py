"""A frozen start gives the same outputs in every epoch, so they are computed once, and kept for later runs too."""

import hashlib
import zlib
from collections.abc import Iterator

import numpy as np

from netapix import __version__
from netapix.autograd.graph import no_grad
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.formats import cache
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layers.normalization import Normalize
from netapix.streams import blocks, progress, spill
from netapix.training.augmentation import draw_augmentations
from netapix.training.objective import Objective

MOST_BYTES = 8 * 2**30  # on disk, for the length of a run
MOST_KEPT_BYTES = 2**29  # in the cache folder, for all runs together


def frozen_start(graph: Graph) -> list[Vertex]:
    """The layers before which nothing learns or is left to chance, if any of them has frozen weights."""
    fixed = {graph.input: None}
    behind_weights = set[Vertex]()
    for vertex, layer in graph.layers.items():
        behind = any(source in behind_weights for source in vertex.sources)
        learns = any(slot.value.requires_grad for slot in vertex.slots.values())
        measures = (
            isinstance(layer, Normalize) and not (layer.mean and layer.std) and behind
        )  # it can do so on the cache
        if (
            all(source in fixed for source in vertex.sources)
            and layer.replayable
            and not (learns or measures or layer.random or layer.penalises or layer.finds_padding)
        ):
            fixed[vertex] = None
            if behind or any(slot.weight.trained for slot in vertex.slots.values()):
                behind_weights.add(vertex)
    return list(fixed) if behind_weights else []


def outlets(graph: Graph, start: list[Vertex]) -> list[Vertex]:
    """The layers of the start whose outputs the rest of the network takes."""
    inside = set(start)
    taken = {source for vertex in graph.layers if vertex not in inside for source in vertex.sources}
    return [vertex for vertex in start if vertex in taken]


def cache_outputs(objective: Objective, start: list[Vertex], settings: Settings, views: int) -> None:
    """Have the objective start from them. View 0 of a sample is the sample as it is."""
    ends = outlets(objective.network.graph, start)
    count = views * len(objective.samples)
    width = sum(vertex.size for vertex in ends)
    name = (
        f"features/{_key(objective, start, ends, settings, views)}"
        if 4 * count * width <= MOST_KEPT_BYTES / 2
        else None
    )
    if name and (content := cache.read(name)):
        rows = np.frombuffer(content, np.float32).reshape(count, width)
    else:
        rows = spill(_computed(objective, ends, settings, views), width)
        if name:
            cache.write(name, rows.data, MOST_KEPT_BYTES)
    cuts = np.cumsum([vertex.size for vertex in ends])[:-1]
    objective.feed.start_from(dict(zip(ends, np.split(rows, cuts, axis=1), strict=True)))


def _computed(objective: Objective, ends: list[Vertex], settings: Settings, views: int) -> Iterator[Array]:
    network = objective.network
    feed = objective.feed
    count = len(objective.samples)
    image_spec = objective.model.task.image_spec
    with progress("Running the frozen layers", views * count) as advance:
        for view in range(views):
            changes = draw_augmentations(settings, image_spec.shape, view, count) if view and image_spec else None
            done = 0
            for batch in feed.batches(np.arange(count)):
                if changes is not None:
                    batch = batch._replace(
                        augmentations=network.backend.from_numpy(changes[done : done + len(batch.rows)])
                    )
                with no_grad():
                    outputs, _ = network.compute(feed.inputs(batch), ends, False)
                yield np.hstack([output.flatten().numpy() for output in outputs])
                done += len(batch.rows)
                advance(len(batch.rows))


def _key(objective: Objective, start: list[Vertex], ends: list[Vertex], settings: Settings, views: int) -> str:
    """All that the outputs depend on, down to their bits."""
    graph = objective.network.graph
    backend = objective.backend
    samples = objective.samples
    places = {v: at for at, v in enumerate(start)}
    layers = [(graph.layers[vertex], [places[source] for source in vertex.sources]) for vertex in start[1:]]
    changes = [(name, getattr(settings, name)) for name in (*settings.augmentations, "seed")] if views > 1 else None
    engine = __version__, backend.identity(), objective.network.batch_size()
    key = hashlib.sha256(
        repr((engine, graph.input.spec, layers, [places[end] for end in ends], views, changes)).encode()
    )
    for vertex in start:
        for slot in vertex.slots.values():
            key.update(zlib.crc32(slot.value.on_host().data).to_bytes(4))
    for values in samples.inputs.values():
        for block in blocks(*values.shape):
            key.update(np.ascontiguousarray(values[block]).data)
    return key.hexdigest()[:32]
