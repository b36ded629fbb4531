"""Caches the outputs of a network's frozen first layers, which are the same in every epoch, and often in later runs.

The *prefix* is those layers, with the input. A *view* is one fixed augmentation of a sample.
"""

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
from netapix.streams import block_slices, progress, spill_to_disk
from netapix.training.augmentation import draw_augmentations
from netapix.training.objective import Objective

MAX_RUN_BYTES = 8 * 2**30  # cached outputs in a temporary file, which lasts for one run
MAX_CACHE_BYTES = 2**29  # cached outputs in the cache folder, for all runs together
_MAX_ENTRY_BYTES = MAX_CACHE_BYTES // 2


def frozen_prefix(graph: Graph) -> list[Vertex]:
    """The input and the layers whose outputs never change in training. Empty unless one has frozen weights."""
    prefix = {graph.input: None}  # an ordered set
    after_frozen_weights = set[Vertex]()
    for vertex, layer in graph.layers.items():
        follows_frozen_weights = any(source in after_frozen_weights for source in vertex.sources)
        has_changing_input = any(source not in prefix for source in vertex.sources)
        requires_grad = any(slot.parameter.requires_grad for slot in vertex.slots.values())
        # An unfitted [normalize] is later fitted on the cached outputs, which saves a pass through the frozen layers.
        is_unfitted_normalize = isinstance(layer, Normalize) and not (layer.mean and layer.std)
        is_fitted_later = follows_frozen_weights and is_unfitted_normalize
        # A cache can replace neither Python code, nor dropout, nor a term of the loss, nor a padding mask.
        is_cacheable = layer.replayable and not (layer.random or layer.penalises or layer.finds_padding)
        if has_changing_input or requires_grad or is_fitted_later or not is_cacheable:
            continue
        prefix[vertex] = None
        # A slot holds one weight. `trained` tells a parameter, which here must be frozen, from a statistic.
        has_frozen_parameters = any(slot.descriptor.trained for slot in vertex.slots.values())
        if follows_frozen_weights or has_frozen_parameters:
            after_frozen_weights.add(vertex)
    return list(prefix) if after_frozen_weights else []


def prefix_outputs(graph: Graph, prefix: list[Vertex]) -> list[Vertex]:
    """The vertices of the `prefix` that the rest of the network takes."""
    in_prefix = set(prefix)
    consumed = {source for vertex in graph.layers if vertex not in in_prefix for source in vertex.sources}
    return [vertex for vertex in prefix if vertex in consumed]


def cache_outputs(objective: Objective, prefix: list[Vertex], settings: Settings, views: int) -> None:
    """Compute or load the prefix's outputs for all samples, and have the `objective` start from them.

    `views` is the number of views of each sample. The first is the sample as it is, and the others are augmented.
    """
    outputs = prefix_outputs(objective.network.graph, prefix)
    sizes = [vertex.size for vertex in outputs]
    row_count = views * len(objective.samples)
    width = sum(sizes)
    cache_entry = None
    fits_cache_folder = row_count * width * np.dtype(np.float32).itemsize <= _MAX_ENTRY_BYTES
    if fits_cache_folder:
        cache_entry = f"features/{_cache_key(objective, prefix, outputs, settings, views)}"

    content = cache.read(cache_entry) if cache_entry else None
    if content:
        rows = np.frombuffer(content, np.float32).reshape(row_count, width)
    else:
        rows = spill_to_disk(_compute_outputs(objective, outputs, settings, views), width)
        if cache_entry:
            cache.write(cache_entry, rows.data, MAX_CACHE_BYTES)
    by_vertex = np.split(rows, np.cumsum(sizes)[:-1], axis=1)
    objective.feed.start_from(dict(zip(outputs, by_vertex, strict=True)))


def _compute_outputs(objective: Objective, outputs: list[Vertex], settings: Settings, views: int) -> Iterator[Array]:
    """Yield the values of the `outputs` side by side, batch by batch and then view by view."""
    network = objective.network
    feed = objective.feed
    sample_count = len(objective.samples)
    image_spec = objective.model.task.image_spec
    with progress("Running the frozen layers", views * sample_count) as advance:
        for view in range(views):
            augmentations = None
            if view > 0 and image_spec:
                augmentations = draw_augmentations(settings, image_spec.shape, epoch=view, count=sample_count)
            start = 0
            for batch in feed.batches(np.arange(sample_count)):
                stop = start + len(batch.rows)
                if augmentations is not None:
                    batch = batch._replace(augmentations=network.backend.from_numpy(augmentations[start:stop]))
                with no_grad():
                    tensors, _ = network.compute(feed.inputs(batch), outputs, training=False)
                yield np.hstack([tensor.flatten().numpy() for tensor in tensors])
                advance(stop - start)
                start = stop


def _cache_key(
    objective: Objective, prefix: list[Vertex], outputs: list[Vertex], settings: Settings, views: int
) -> str:
    """A hash of all that the outputs' bits depend on: the engine, the layers, their weights and the samples."""
    graph = objective.network.graph
    index_of = {vertex: index for index, vertex in enumerate(prefix)}
    engine = __version__, objective.backend.fingerprint(), objective.network.batch_size()
    layers = [(graph.layers[vertex], [index_of[source] for source in vertex.sources]) for vertex in prefix[1:]]
    output_indices = [index_of[vertex] for vertex in outputs]
    augmentation = None
    if views > 1:
        augmentation = [(name, getattr(settings, name)) for name in (*settings.augmentations, "seed")]

    digest = hashlib.sha256(repr((engine, graph.input.spec, layers, output_indices, views, augmentation)).encode())
    for vertex in prefix:
        for slot in vertex.slots.values():
            digest.update(zlib.crc32(slot.parameter.on_host().data).to_bytes(4))
    for values in objective.samples.inputs.values():
        for block in block_slices(*values.shape):
            digest.update(np.ascontiguousarray(values[block]).data)
    return digest.hexdigest()[:32]
