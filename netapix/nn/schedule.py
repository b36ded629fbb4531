"""The schedule of a forward pass: which layers run, which of them fuse, and when each value can be freed."""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple, TypeGuard

from netapix.autograd.tensor import Tensor
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Layer
from netapix.nn.layers.linear import Convolutional
from netapix.nn.layers.pooling import MaxPool
from netapix.nn.layers.shaping import Identity


class LayerCall(NamedTuple):
    """One step of a forward pass."""

    vertex: Vertex
    layer: Layer
    forward: Callable[..., Tensor]  # `layer.forward`, unless fusion has replaced it
    title: str
    last_uses: tuple[Vertex, ...] = ()  # the inputs that no later call needs, whose buffers can then be reused


def build_schedule(graph: Graph, inputs: Collection[Vertex], outputs: Collection[Vertex]) -> list[LayerCall]:
    """The calls that compute the values at `outputs` from those at `inputs`, in order."""
    calls = _required_calls(graph, inputs, outputs)
    calls = _fuse_pooling(calls, outputs)
    return _mark_last_uses(calls, outputs)


def _required_calls(graph: Graph, inputs: Collection[Vertex], outputs: Collection[Vertex]) -> list[LayerCall]:
    required = set(outputs)
    calls = []
    for vertex, layer in reversed(graph.layers.items()):
        if vertex in required and vertex not in inputs:
            required.update(vertex.sources)
            calls.append(LayerCall(vertex, layer, layer.forward, graph.title(vertex)))
    return calls[::-1]


def _fuse_pooling(calls: list[LayerCall], outputs: Collection[Vertex]) -> list[LayerCall]:
    """Let a convolution whose only user is a plain max pool do the pooling itself, while its result is in cache."""
    users: dict[Vertex, list[LayerCall]] = {}
    for call in calls:
        for source in call.vertex.sources:
            users.setdefault(source, []).append(call)

    replacements = {}
    for call in calls:
        is_image_convolution = isinstance(call.layer, Convolutional) and call.vertex.spec.is_image
        if not is_image_convolution or call.vertex in outputs or len(users[call.vertex]) != 1:
            continue
        (user,) = users[call.vertex]
        if _is_fusable_pool(user.layer):
            forward_with_pool = functools.partial(call.forward, pool=user.layer.size)
            replacements[call.vertex] = call._replace(forward=forward_with_pool)
            replacements[user.vertex] = user._replace(forward=Identity().forward)
    return [replacements.get(call.vertex, call) for call in calls]


def _is_fusable_pool(layer: Layer) -> TypeGuard[MaxPool]:
    """True for a max pool whose windows tile the image, without overlap or padding."""
    if not isinstance(layer, MaxPool):
        return False
    return layer.size != "global" and layer.stride in (None, layer.size) and not layer.padding


def _mark_last_uses(calls: list[LayerCall], outputs: Collection[Vertex]) -> list[LayerCall]:
    last_users: dict[Vertex, Vertex] = {}
    for call in calls:
        for source in call.vertex.sources:
            last_users[source] = call.vertex

    marked_calls = []
    for call in calls:
        sources = dict.fromkeys(call.vertex.sources)  # each once
        last_uses = tuple(source for source in sources if source not in outputs and last_users[source] is call.vertex)
        marked_calls.append(call._replace(last_uses=last_uses))
    return marked_calls
