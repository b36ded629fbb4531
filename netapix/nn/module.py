"""`Module`, the base class of anything that owns weights, and the layer that lets one be part of a graph.

In a graph, a *slot* holds one weight tensor, and a *vertex* is one use of a layer.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from netapix.autograd import versioning
from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.backends import get_backend
from netapix.backends.reference import Backend
from netapix.backends.types import Array
from netapix.errors import ShapeError
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Context, Layer
from netapix.nn.placement import add_template
from netapix.nn.template import Template
from netapix.nn.weights import Parameter, Slot, Weight
from netapix.spec import Spec


class _EnclosingPass(threading.local):
    """The `Context` of the pass that is running a hand-written `forward` on this thread.

    Networks that are called inside it take `training` from it, and add their penalties to it.
    """

    context: Context | None = None


enclosing_pass = _EnclosingPass()


class Module(Template):
    """The base class of anything with weights, like PyTorch's. Every use of one instance shares its weights.

    A subclass defines `forward`, and keeps its parameters and modules in attributes, lists or dicts. Within a composed
    network, the networks that it calls follow `training` and add their penalties; `forward` may take `training` too.
    """

    def forward(self, *inputs: Any, **settings: Any) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def __call__(self, *inputs: Any, **settings: Any) -> Tensor:
        return self.forward(*inputs, **settings)

    def parameters(self) -> list[Parameter]:
        """The tensors to train, each once, in a fixed order. Frozen weights and statistics are left out."""
        return [tensor for tensor in self._all_tensors() if tensor.requires_grad]

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def to(self, device: str) -> Self:
        """Move the weights, in place. Make the optimizer afterwards."""
        return self._move(get_backend(device))

    def flat_weights(self) -> Array:
        """All of `parameters()` as one vector."""
        return _concatenate_flat([parameter.numpy() for parameter in self.parameters()])

    def flat_gradients(self) -> Array:
        """The gradients of `parameters()` as one vector, with zeros where there is none."""
        gradients = [
            np.zeros(parameter.shape, parameter.dtype) if parameter.grad is None else parameter.grad.numpy()
            for parameter in self.parameters()
        ]
        return _concatenate_flat(gradients)

    def set_flat_weights(self, vector: ArrayLike) -> None:
        for parameter, values in self._unflatten(vector):
            parameter.data = values

    def set_flat_gradients(self, vector: ArrayLike) -> None:
        for parameter, values in self._unflatten(vector):
            parameter.grad = parameter.coerce(values)

    def _unflatten(self, vector: ArrayLike) -> Iterator[tuple[Parameter, Array]]:
        """Each parameter with its slice of a flat vector."""
        values = np.asarray(vector)
        parameters = self.parameters()
        expected_shape = (sum(parameter.size for parameter in parameters),)
        if values.shape != expected_shape:
            raise ShapeError(f"this module's flat vector has shape {expected_shape}, not {values.shape}")
        start = 0
        for parameter in parameters:
            yield parameter, values[start : start + parameter.size].reshape(parameter.shape)
            start += parameter.size

    def _all_tensors(self) -> list[Parameter]:
        """Every `Parameter` within, frozen or not, each once, in depth-first order."""
        tensors = []
        visited_ids = set()
        stack: list[object] = [self._children()]
        while stack:
            child = stack.pop()
            if id(child) in visited_ids:
                continue
            visited_ids.add(id(child))
            if isinstance(child, Parameter):
                tensors.append(child)
            elif isinstance(child, Module):
                stack.extend(reversed(child._children()))
            elif isinstance(child, Mapping):
                stack.extend(reversed(list(child.values())))
            elif isinstance(child, list | tuple):
                stack.extend(reversed(child))
        return tensors

    def _children(self) -> Sequence[object]:
        """The values in which to look for parameters and submodules."""
        return list(vars(self).values())

    def _move(self, backend: Backend) -> Self:
        versioning.bump_version()
        for tensor in self._all_tensors():
            changes_array_library = tensor.backend.xp is not backend.xp  # "cpu" and "reference" share NumPy arrays
            if changes_array_library:
                tensor.buffer = backend.from_numpy(tensor.numpy())
                tensor.grad = None
            tensor.backend = backend
        return self


@dataclass(frozen=True, repr=False, eq=False)
class _ModuleLayer(Layer):
    """A module with a hand-written `forward`, as one layer of a composed network. No config can describe it."""

    replayable: ClassVar[bool] = False  # its Python must run at every step, so the step cannot be recorded

    module: Module
    activation: str = "linear"

    def __post_init__(self) -> None:
        """Skip parsing, since the fields are not config keys."""

    def slots(self) -> dict[str, Slot]:
        """A slot for each of the module's tensors. They are cached on it, so that all its uses share them."""
        cache = vars(self.module).setdefault("_slots", {})
        slots = {}
        for index, tensor in enumerate(self.module._all_tensors()):
            if tensor not in cache:
                cache[tensor] = Slot(Weight(tensor.shape, trained=tensor.requires_grad), tensor)
            slots[str(index)] = cache[tensor]
        return slots

    def weights(self, x: Spec) -> dict[str, Weight]:
        return {role: slot.descriptor for role, slot in self.slots().items()}

    def output_spec(self, *inputs: Spec) -> Spec:
        """The spec of the module's output for one sample of zeros."""
        device = next((tensor.device for tensor in self.module._all_tensors()), "cpu")
        x = Tensor(np.zeros((1, *inputs[0].shape), np.float32), device=device)
        context = Context(
            weights={},
            activation="linear",
            training=False,
            rng_key=None,
            vertex_index=0,
            output=inputs[0],
            penalties=[],
        )
        with no_grad():
            y = self.forward(context, x)
        return Spec.of(*y.shape[1:])

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        takes_training = "training" in inspect.signature(self.module.forward).parameters
        kwargs = {"training": context.training} if takes_training else {}
        previous_context = enclosing_pass.context
        enclosing_pass.context = context
        try:
            return self.module(*inputs, **kwargs)
        finally:
            enclosing_pass.context = previous_context

    def detail(self) -> str:
        return type(self.module).__name__


_ModuleLayer.section = "python"  # outside the class body, where it would register a section for configs


@add_template.register
def _add_module(module: Module, graph: Graph, source: Vertex) -> Vertex:
    """Add a module to a graph as one layer. This is the case of `add_template` for hand-written modules."""
    layer = _ModuleLayer(module=module)
    return graph.add(layer, [source], layer.slots())


def _concatenate_flat(arrays: list[Array]) -> Array:
    empty = np.zeros(0, np.float32)  # for a module without parameters
    return np.concatenate([empty, *(array.ravel() for array in arrays)])
