"""The autograd graph, the switch that turns gradient tracking off, and the backward pass over it."""

from __future__ import annotations

import contextlib
import heapq
import itertools
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Protocol, TypeAlias

from netapix.autograd import primitives
from netapix.backends import replay
from netapix.backends.reference import Backend
from netapix.backends.types import Array
from netapix.errors import GradientError

# Maps the gradient of an op's output to a contiguous gradient, or None, for each of its inputs.
Backward: TypeAlias = Callable[[Array], Sequence[Array | None]]
# Is called with an op's name, inputs, output and attributes.
OpHook: TypeAlias = Callable[[str, Sequence[Array | None], Array, dict[str, Any]], None]


class Leaf(Protocol):
    """A tensor in whose `grad` gradients accumulate."""

    def _accumulate_grad(self, gradient: Array, is_owned: bool) -> None:
        """Add `gradient` to `grad`. `is_owned` says that nothing else holds its buffer, so it need not be copied."""


class _AutogradMode(threading.local):
    is_grad_enabled = True
    op_hook: OpHook | None = None  # set while `trace.tracing` is active


mode = _AutogradMode()
_sequence_numbers = itertools.count()


@contextlib.contextmanager
def set_grad_enabled(enabled: bool) -> Iterator[None]:
    """A block in which this thread does, or does not, record ops for `backward`."""
    previous = mode.is_grad_enabled
    mode.is_grad_enabled = enabled
    try:
        yield
    finally:
        mode.is_grad_enabled = previous


def no_grad() -> contextlib._GeneratorContextManager[None]:
    """A block, or a decorated function, in which this thread records nothing for `backward`."""
    return set_grad_enabled(enabled=False)


class Node:
    """One op in the graph, like PyTorch's `grad_fn`.

    It holds its inputs' nodes and not their values, so a value lives only while some `backward` needs it.
    `owns_gradients` promises that `backward` returns unshared buffers, which a leaf can keep without a copy.
    """

    __slots__ = ("backend", "backward", "inputs", "label", "owns_gradients", "sequence_number")

    def __init__(
        self, inputs: Sequence[Node | Leaf | None], backward: Backward, backend: Backend, owns_gradients: bool
    ) -> None:
        self.inputs = inputs
        self.backend = backend
        self.owns_gradients = owns_gradients
        self.backward: Backward | None = backward
        self.sequence_number = next(_sequence_numbers)
        self.label = replay.state.label  # the layer that ran the op, for messages


def backpropagate(roots: Iterable[tuple[Node | Leaf, Array]]) -> None:
    """Backpropagate from each root, given with its gradient, to the leaves, and free the graph on the way.

    A node is created after its inputs, so taking the latest first finds every gradient complete, without recursion.
    """
    gradients: dict[Node, Array] = {}
    queue: list[tuple[int, Node]] = []  # a heap, with the latest node on top

    def accumulate(target: Node | Leaf, gradient: Array, is_owned: bool) -> None:
        if not isinstance(target, Node):
            target._accumulate_grad(gradient, is_owned)
        elif target in gradients:
            gradients[target] = add_gradients(target.backend, gradients[target], gradient)
        else:
            gradients[target] = gradient
            heapq.heappush(queue, (-target.sequence_number, target))

    def run_node(node: Node) -> None:
        if node.backward is None:
            raise GradientError(
                "backward() has already freed this graph; compute the result again, or add up the losses first"
            )
        replay.state.label = node.label
        grad_inputs = node.backward(gradients.pop(node))
        for target, gradient in zip(node.inputs, grad_inputs, strict=True):
            if target is not None and gradient is not None:
                accumulate(target, gradient, node.owns_gradients)
        node.backward = None
        node.inputs = ()

    for root, gradient in roots:
        accumulate(root, gradient, is_owned=False)
    while queue:
        _, node = heapq.heappop(queue)
        run_node(node)


def add_gradients(backend: Backend, a: Array, b: Array) -> Array:
    """a + b in a new buffer. It is never in place, since an op may pass one gradient to several inputs."""
    return primitives.binary(backend, a, b, "add")
