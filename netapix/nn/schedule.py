"""The order of a forward pass. Three passes over the graph decide what is needed, what fuses and what can be freed."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

from netapix.autograd.tensor import Tensor
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.linear import Convolutional
from netapix.nn.layers.pooling import MaxPool
from netapix.nn.layers.shaping import Identity


class Step(NamedTuple):
    vertex: Vertex
    layer: Layer
    forward: Callable[..., Tensor]
    title: str
    freed: tuple[Vertex, ...] = ()  # values that no later step needs, so that their buffers can serve again


def schedule(graph: Graph, given: Collection[Vertex], wanted: Collection[Vertex]) -> list[Step]:
    return _with_lifetimes(_fused(_needed(graph, given, wanted), wanted), wanted)


def _needed(graph: Graph, given: Collection[Vertex], wanted: Collection[Vertex]) -> list[Step]:
    needed = set(wanted)
    steps = []
    for vertex, layer in reversed(graph.layers.items()):
        if vertex in needed and vertex not in given:
            needed.update(vertex.sources)
            steps.append(Step(vertex, layer, layer.forward, graph.title(vertex)))
    return steps[::-1]


def _fused(steps: list[Step], wanted: Collection[Vertex]) -> list[Step]:
    """A convolution whose only user is a plain max pool does the pooling itself, while its result is in cache."""
    users: dict[Vertex, list[Step]] = {}
    for step in steps:
        for source in step.vertex.sources:
            users.setdefault(source, []).append(step)
    changed = {}
    for step in steps:
        if (
            isinstance(step.layer, Convolutional)
            and step.vertex.spec.is_image
            and step.vertex not in wanted
            and len(users[step.vertex]) == 1
        ):
            (user,) = users[step.vertex]
            pool = user.layer
            if (
                isinstance(pool, MaxPool)
                and pool.size != "global"
                and pool.stride in (None, pool.size)
                and not pool.padding
            ):
                changed[step.vertex] = step._replace(forward=functools.partial(step.forward, pool=pool.size))
                changed[user.vertex] = user._replace(forward=Identity().forward)
    return [changed.get(step.vertex, step) for step in steps]


def _with_lifetimes(steps: list[Step], wanted: Collection[Vertex]) -> list[Step]:
    last_user = {source: step.vertex for step in steps for source in step.vertex.sources if source not in wanted}
    return [
        step._replace(
            freed=tuple({source: None for source in step.vertex.sources if last_user.get(source) is step.vertex})
        )
        for step in steps
    ]
