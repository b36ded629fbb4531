"""Caches the outputs of a network's frozen first layers, which are the same in every epoch, and often in later runs.

The *prefix* is those layers, with the input. A *view* is one fixed augmentation of a sample. The *objective* holds the
network, the samples, and the *feed* that makes batches of them.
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
from netapix.nn.layer import Layer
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
    at_or_after_frozen_weights = set[Vertex]()
    for vertex, layer in graph.layers.items():
        has_fixed_inputs = all(source in prefix for source in vertex.sources)
        follows_frozen_weights = any(source in at_or_after_frozen_weights for source in vertex.sources)
        # Such a layer is later fitted on the cached outputs, which saves a pass through the frozen layers.
        is_fitted_later = follows_frozen_weights and _is_unfitted_normalize(layer)
        if has_fixed_inputs and _is_cacheable(vertex, layer) and not is_fitted_later:
            prefix[vertex] = None
            if follows_frozen_weights or _has_parameters(vertex):
                at_or_after_frozen_weights.add(vertex)
    return list(prefix) if at_or_after_frozen_weights else []


def _is_cacheable(vertex: Vertex, layer: Layer) -> bool:
    """False if the layer trains, runs Python code, uses dropout, adds to the loss or makes a padding mask."""
    if any(slot.parameter.requires_grad for slot in vertex.slots.values()):
        return False
    return layer.replayable and not (layer.random or layer.penalises or layer.finds_padding)


def _is_unfitted_normalize(layer: Layer) -> bool:
    return isinstance(layer, Normalize) and not (layer.mean and layer.std)


def _has_parameters(vertex: Vertex) -> bool:
    """True if one of the layer's weights is a parameter, frozen or not, as opposed to a statistic."""
    return any(slot.descriptor.trained for slot in vertex.slots.values())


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
    objective.feed.feed_cached_outputs(dict(zip(outputs, by_vertex, strict=True)))


def _compute_outputs(objective: Objective, outputs: list[Vertex], settings: Settings, views: int) -> Iterator[Array]:
    """Yield the values of the `outputs` side by side: all batches of view 0, then all of view 1, and so on."""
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
