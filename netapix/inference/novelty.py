"""`NoveltyDetector`: tells inputs that are unlike the training data, by the features of a pretrained network."""

import functools
from dataclasses import dataclass

import numpy as np

from netapix.backends.types import Array
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layers.joins import Concat
from netapix.nn.network import Network

MAX_FEATURES = 8192
MAX_STORED_VALUES = 2**23  # of all centres together, which must fit in a file's JSON
_STORED_DTYPE = np.dtype("<f2")


def normalize(features: Array) -> Array:
    """The rows at a length of 1, so that their products are cosine similarities."""
    return features / np.maximum(np.linalg.norm(features, axis=1, keepdims=True), 1e-30)


@dataclass(frozen=True)
class NoveltyDetector:
    """An input is unfamiliar if the cosine similarity of its features to every centre is below `min_similarity`."""

    layer: str  # the label of the layer that gives the features
    width: int  # their number
    centres: bytes  # [centre, feature] as float16: the training samples' features, or their clusters' means
    min_similarity: float

    @staticmethod
    def from_centres(layer: str, centres: Array, min_similarity: float) -> "NoveltyDetector":
        return NoveltyDetector(layer, centres.shape[1], centres.astype(_STORED_DTYPE).tobytes(), min_similarity)

    def validate(self) -> None:
        row_bytes = self.width * _STORED_DTYPE.itemsize
        if not (self.centres and self.width > 0 and len(self.centres) % row_bytes == 0):
            raise ValueError("its 'centres' are malformed")
        if not np.isfinite(self._centres).all():
            raise ValueError("its 'centres' are not finite")

    def find_vertex(self, graph: Graph) -> Vertex:
        """The vertex that gives the features. Raises ValueError if the graph has none that fits."""
        for vertex, label in graph.labels().items():
            if label == self.layer and vertex.size == self.width:
                return vertex
        raise ValueError("its features for unfamiliar inputs come from no layer")

    def with_features(self, network: Network) -> Network:
        """A network that shares the weights of `network`, and gives the features after each sample's outputs."""
        graph = network.graph
        features = self.find_vertex(graph)
        last = max(graph.output, features, key=lambda vertex: vertex.index)
        extended, copies = graph.copy_up_to(last)
        extended.add(Concat(along="values"), [copies[graph.output], copies[features]])
        return network.with_graph(extended)

    @functools.cached_property
    def _centres(self) -> Array:
        return np.frombuffer(self.centres, _STORED_DTYPE).reshape(-1, self.width).astype(np.float32)

    def is_unfamiliar(self, features: Array) -> Array:
        """A mask of the rows of `features` that are unlike all centres."""
        return (normalize(features) @ self._centres.T).max(axis=1) < self.min_similarity
