"""The record of how tensors were computed, and the walk back through it."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol, TypeAlias

from netapix.autograd import primitives
from netapix.backends import replay
from netapix.backends.reference import Backend
from netapix.backends.types import Array
from netapix.errors import GradientError

Backward: TypeAlias = Callable[[Array], Sequence[Array | None]]


class Leaf(Protocol):
    def _receive(self, gradient: Array, owned: bool) -> None: ...


class _Mode(threading.local):
    tracking = True
    observer: Callable[..., None] | None = None  # is told of each op, while `trace` listens


mode = _Mode()
_ages = itertools.count()


@contextlib.contextmanager
def tracking(enabled: bool) -> Iterator[None]:
    before = mode.tracking
    mode.tracking = enabled
    try:
        yield
    finally:
        mode.tracking = before


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """A block, or a decorated function, in which this thread records nothing for `backward`."""
    return tracking(False)


class Node:
    """One op. It holds its inputs' nodes and not their values, so a value lives only while a `backward` needs it.

    `fresh` promises that each gradient from `backward` is a buffer of its own, which a leaf can keep without a copy.
    """

    __slots__ = ("age", "backend", "backward", "fresh", "label", "sources")

    def __init__(
        self, sources: Sequence[Node | Leaf | None], backward: Backward, backend: Backend, fresh: bool
    ) -> None:
        self.sources = sources
        self.backend = backend
        self.fresh = fresh
        self.backward: Backward | None = backward
        self.age = next(_ages)
        self.label = replay.state.label


def walk(roots: Iterable[tuple[Node | Leaf, Array]]) -> None:
    """Carry gradients from the roots to the leaves, freeing the graph on the way.

    A node is younger than its sources, so taking the youngest first finds every gradient complete, without recursion.
    """
    gradients: dict[Node, Array] = {}
    waiting: list[tuple[int, Node]] = []

    def send(target: Node | Leaf, gradient: Array, owned: bool) -> None:
        if not isinstance(target, Node):
            target._receive(gradient, owned)
        elif target in gradients:
            gradients[target] = summed(target.backend, gradients[target], gradient)
        else:
            gradients[target] = gradient
            heapq.heappush(waiting, (-target.age, target))

    def visit(node: Node) -> None:
        if node.backward is None:
            raise GradientError(
                "backward() has already freed this graph; compute the result again, or add up the losses first"
            )
        replay.state.label = node.label
        for source, gradient in zip(node.sources, node.backward(gradients.pop(node)), strict=True):
            if source is not None and gradient is not None:
                send(source, gradient, node.fresh)
        node.backward = None
        node.sources = ()

    for root, seed in roots:
        send(root, seed, False)
    while waiting:
        visit(heapq.heappop(waiting)[1])


def summed(backend: Backend, a: Array, b: Array) -> Array:
    """Never in place: an op may pass one gradient to several inputs."""
    return primitives.binary(backend, a, b, "add")
