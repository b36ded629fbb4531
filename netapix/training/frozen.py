"""Caches the outputs of a network's frozen first layers, which are the same in every epoch, and often in later runs.

The *prefix* is those layers, with the input. A *view* is one fixed augmentation of a sample. The *objective* holds the
network, the samples, and the *feed* that makes batches of them. A *variable* vertex is a text encoder's sequence.
"""

import hashlib
import math
import zlib
from collections.abc import Iterator

import numpy as np

from netapix import __version__
from netapix.backends.types import Array
from netapix.config.settings import Settings
from netapix.formats import cache
from netapix.nn.graph import Graph, Vertex
from netapix.nn.inference import Endpoints
from netapix.nn.layer import Layer
from netapix.nn.layers.normalization import Normalize
from netapix.nn.network import Network
from netapix.streams import block_slices, progress, spill_to_disk
from netapix.training.augmentation import draw_views
from netapix.training.feed import Ragged
from netapix.training.objective import Objective

_PROGRESS_TITLE = "Running the frozen layers"
MAX_RUN_BYTES = 8 * 2**30  # cached outputs in a temporary file, which lasts for one run
MAX_CACHE_BYTES = 2**29  # cached outputs in the cache folder, for all runs together
_MAX_ENTRY_BYTES = MAX_CACHE_BYTES // 2
_MAX_TOKENS = 2**24  # of cached sequences, which are indexed by float32
_SORTED_VALUES = 2**24  # the outputs of the texts that are sorted by length together, and then put back in order


def frozen_prefix(graph: Graph) -> list[Vertex]:
    """The input and the layers whose outputs never change in training. Empty unless one has frozen weights."""
    prefix = {graph.input: None}  # an ordered set
    at_or_after_frozen_weights = set[Vertex]()
    variable = graph.variable_vertices()
    for vertex, layer in graph.layers.items():
        has_fixed_inputs = all(source in prefix for source in vertex.sources)
        follows_frozen_weights = any(source in at_or_after_frozen_weights for source in vertex.sources)
        # Such a layer is later fitted on the cached outputs, which saves a pass through the frozen layers.
        is_fitted_later = follows_frozen_weights and _is_unfitted_normalize(layer)
        # A cached sequence loses its padding mask. Only a variable one gets that back.
        inherits_mask = vertex.spec.is_sequence and vertex.shape[0] > 1 and not variable.isdisjoint(vertex.sources)
        loses_mask = (layer.finds_padding or inherits_mask) and vertex not in variable
        if has_fixed_inputs and _is_cacheable(vertex, layer) and not (is_fitted_later or loses_mask):
            prefix[vertex] = None
            if follows_frozen_weights or _has_parameters(vertex):
                at_or_after_frozen_weights.add(vertex)
    return list(prefix) if at_or_after_frozen_weights else []


def _is_cacheable(vertex: Vertex, layer: Layer) -> bool:
    """False if the layer trains, runs Python code, uses dropout or adds to the loss."""
    if any(slot.parameter.requires_grad for slot in vertex.slots.values()):
        return False
    return layer.replayable and not (layer.random or layer.penalises)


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


def fits_on_disk(objective: Objective, prefix: list[Vertex], views: int) -> bool:
    """True if the prefix's outputs for so many `views` of all samples stay within `MAX_RUN_BYTES`."""
    graph = objective.network.graph
    lengths = objective.feed.lengths
    specs = graph.specs(length=None if lengths is None else math.ceil(lengths.mean()))
    outputs = prefix_outputs(graph, prefix)
    row_count = views * len(objective.samples)
    for vertex in graph.variable_vertices().intersection(outputs):
        if row_count * specs[vertex].shape[0] >= _MAX_TOKENS:
            return False
    width = sum(specs[vertex].size for vertex in outputs)
    return row_count * width * np.dtype(np.float32).itemsize <= MAX_RUN_BYTES


def cache_outputs(objective: Objective, prefix: list[Vertex], settings: Settings, views: int) -> None:
    """Compute or load the prefix's outputs for all samples, and have the `objective` start from them.

    `views` is the number of views of each sample. The first is the sample as it is, and the others are augmented.
    """
    graph = objective.network.graph
    variable = graph.variable_vertices()
    outputs = prefix_outputs(graph, prefix)
    fixed_outputs = [vertex for vertex in outputs if vertex not in variable]
    cached = _cache_fixed(objective, prefix, fixed_outputs, settings, views) if fixed_outputs else {}
    sequences = {vertex: _cache_sequences(objective, vertex, views) for vertex in outputs if vertex in variable}
    objective.feed.feed_cached_outputs(cached, sequences)


def _cache_fixed(
    objective: Objective, prefix: list[Vertex], outputs: list[Vertex], settings: Settings, views: int
) -> dict[Vertex, Array]:
    """The values at `outputs`, as [view and sample, value]. Later runs find them in the cache folder, if they fit."""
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
    return dict(zip(outputs, by_vertex, strict=True))


def _compute_outputs(objective: Objective, outputs: list[Vertex], settings: Settings, views: int) -> Iterator[Array]:
    """Yield the values of the `outputs` side by side: all samples of view 0, then all of view 1, and so on."""
    network = _temporary_network(objective)
    sample_count = len(objective.samples)
    image_spec = objective.model.task.image_spec
    width = sum(vertex.size for vertex in outputs)
    block_size = network.batch_size() if objective.feed.lengths is None else max(1, _SORTED_VALUES // width)
    view_parameters = draw_views(settings, image_spec.shape, views, sample_count) if image_spec and views > 1 else None
    with progress(_PROGRESS_TITLE, views * sample_count) as advance:
        for view in range(views):
            augmentations = view_parameters[view] if view > 0 and view_parameters is not None else None
            for start in range(0, sample_count, block_size):
                block = np.arange(start, min(start + block_size, sample_count))
                values = np.empty((len(block), width), np.float32)
                for rows, arrays in _run(objective, network, outputs, block, augmentations):
                    values[rows - start] = np.hstack(list(map(_flatten_and_pad, arrays, outputs)))
                    advance(len(rows))
                yield values


def _flatten_and_pad(x: Array, vertex: Vertex) -> Array:
    """[sample, value] at the vertex's size. Tokens are an output if their encoder trains, and they come trimmed."""
    rows = x.reshape(len(x), -1)
    return np.pad(rows, [(0, 0), (0, vertex.size - rows.shape[1])])


def _cache_sequences(objective: Objective, vertex: Vertex, views: int) -> Ragged:
    """The values at a variable `vertex` without their padding. Texts are not augmented, so all views share them."""
    sample_count = len(objective.samples)
    network = _temporary_network(objective)
    channels = vertex.spec.channels
    indices = np.zeros((sample_count, vertex.shape[0]), np.float32)

    def vectors() -> Iterator[Array]:
        yield np.zeros(channels, np.float32)
        next_index = 1
        with progress(_PROGRESS_TITLE, sample_count) as advance:
            for rows, (values,) in _run(objective, network, [vertex], np.arange(sample_count), augmentations=None):
                samples, positions = np.nonzero(values.any(axis=2))
                indices[rows[samples], positions] = next_index + np.arange(len(samples))
                next_index += len(samples)
                advance(len(rows))
                yield values[samples, positions]

    stored_vectors = spill_to_disk(vectors(), channels)
    return Ragged(stored_vectors, np.tile(indices, (views, 1)))


def _temporary_network(objective: Objective) -> Network:
    """The objective's network as another object, whose recordings are freed with it."""
    return objective.network.with_graph(objective.network.graph)


def _run(
    objective: Objective, network: Network, outputs: list[Vertex], rows: Array, augmentations: Array | None
) -> Iterator[tuple[Array, list[Array]]]:
    """Yield batches of the `rows`, with their values at `outputs`. Texts of similar lengths come together."""
    feed = objective.feed
    for batch in feed.batches(rows[feed.order_by_length(rows)]):
        batch_rows = network.backend.to_numpy(batch.rows)
        if augmentations is not None:
            batch = batch._replace(augmentations=network.backend.from_numpy(augmentations[batch_rows]))
        inputs = feed.inputs(batch)
        inference_pass = network.inference_pass(Endpoints(tuple(inputs), tuple(outputs), keep_trimmed=True))
        yield batch_rows, inference_pass([x.on_host() for x in inputs.values()])


def _cache_key(
    objective: Objective, prefix: list[Vertex], outputs: list[Vertex], settings: Settings, views: int
) -> str:
    """A hash of all that the outputs' bits depend on: the engine, the layers, their weights and the samples."""
    graph = objective.network.graph
    index_of = {vertex: index for index, vertex in enumerate(prefix)}
    engine: tuple[object, ...] = __version__, objective.backend.fingerprint(), objective.network.batch_size()
    quantizable = objective.network.quantizable_vertices
    if quantizable:
        engine += (objective.network.precision, [vertex in quantizable for vertex in prefix])
    if objective.feed.lengths is not None:
        engine += (objective.network.batch_size_at(length=1),)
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
