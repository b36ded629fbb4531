"""`Module`: anything that owns weights."""

from __future__ import annotations

import inspect
import threading
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from netapix.autograd import changes
from netapix.autograd.graph import no_grad
from netapix.autograd.tensor import Tensor
from netapix.backends import get_backend
from netapix.backends.reference import Backend
from netapix.backends.types import Array
from netapix.errors import ShapeError
from netapix.nn.graph import Graph, Vertex
from netapix.nn.layer import Context, Layer
from netapix.nn.placement import place
from netapix.nn.template import Template
from netapix.nn.weights import Parameter, Slot, Weight
from netapix.spec import Spec


class _Enclosing(threading.local):
    """The pass that a hand-written `forward` is part of, for the networks that it calls."""

    context: Context | None = None


enclosing = _Enclosing()


class Module(Template):
    """Owns weights and gradients, never a call's activations, and shares them wherever it appears.

    A subclass defines `forward`, and keeps its parameters and modules in attributes, lists or dicts. Within a composed
    network, the networks that it calls follow `training` and add their penalties; `forward` may take `training` too.
    """

    def forward(self, *inputs: Any, **settings: Any) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} must define forward()")

    def __call__(self, *inputs: Any, **settings: Any) -> Tensor:
        return self.forward(*inputs, **settings)

    def parameters(self) -> list[Parameter]:
        """The tensors to train, each once, in a fixed order. Frozen weights and statistics are left out."""
        return [tensor for tensor in self._tensors() if tensor.requires_grad]

    def zero_grad(self) -> None:
        for parameter in self.parameters():
            parameter.grad = None

    def to(self, device: str) -> Self:
        """Move the weights, in place. Make the optimizer afterwards."""
        return self._move(get_backend(device))

    def flat_weights(self) -> Array:
        """All of `parameters()` as one vector."""
        return _flat([parameter.numpy() for parameter in self.parameters()])

    def flat_gradients(self) -> Array:
        """Their gradients as one vector, with zeros where there is none."""
        return _flat([np.zeros(p.shape, p.dtype) if p.grad is None else p.grad.numpy() for p in self.parameters()])

    def set_flat_weights(self, vector: ArrayLike) -> None:
        for parameter, values in self._unflattened(vector):
            parameter.data = values

    def set_flat_gradients(self, vector: ArrayLike) -> None:
        for parameter, values in self._unflattened(vector):
            parameter.grad = parameter.operand(values)

    def _unflattened(self, vector: ArrayLike) -> Iterator[tuple[Parameter, Array]]:
        values = np.asarray(vector)
        parameters = self.parameters()
        start = 0
        if values.shape != (total := (sum(parameter.size for parameter in parameters),)):
            raise ShapeError(f"this module's flat vector has shape {total}, not {values.shape}")
        for parameter in parameters:
            yield parameter, values[start : start + parameter.size].reshape(parameter.shape)
            start += parameter.size

    def _tensors(self) -> list[Parameter]:
        found: dict[int, Parameter] = {}
        seen = set()
        waiting = [self._members()]
        while waiting:
            member = waiting.pop()
            if id(member) in seen:
                continue
            seen.add(id(member))
            if isinstance(member, Parameter):
                found[id(member)] = member
            elif isinstance(member, Module):
                waiting += reversed(member._members())
            elif isinstance(member, list | tuple | Mapping):
                waiting += reversed(list(member.values() if isinstance(member, Mapping) else member))
        return list(found.values())

    def _members(self) -> Any:
        return list(vars(self).values())

    def _move(self, backend: Backend) -> Self:
        changes.note()
        for tensor in self._tensors():
            if tensor.backend.xp is not backend.xp:
                tensor.buffer = backend.from_numpy(tensor.numpy())
                tensor.grad = None
            tensor.backend = backend
        return self


@dataclass(frozen=True, repr=False, eq=False)
class _Foreign(Layer):
    """A module with a hand-written `forward`, as one layer of a composed network. No file can describe it."""

    replayable: ClassVar[bool] = False
    module: Module
    activation: str = "linear"

    def __post_init__(self) -> None:
        pass

    def slots(self) -> dict[str, Slot]:
        """The same slots at every place, so that sharing shows."""
        known = vars(self.module).setdefault("_slots", {})
        return {
            str(index): known.setdefault(tensor, Slot(Weight(tensor.shape, trained=tensor.requires_grad), tensor))
            for index, tensor in enumerate(self.module._tensors())
        }

    def weights(self, x: Spec) -> dict[str, Weight]:
        return {role: slot.weight for role, slot in self.slots().items()}

    def output_spec(self, *inputs: Spec) -> Spec:
        device = next((tensor.device for tensor in self.module._tensors()), "cpu")
        with no_grad():
            x = Tensor(np.zeros((1, *inputs[0].shape), np.float32), device=device)
            return Spec.of(*self.forward(Context({}, "linear", False, None, 0, inputs[0], []), x).shape[1:])

    def forward(self, context: Context, *inputs: Tensor) -> Tensor:
        settings = (
            {"training": context.training} if "training" in inspect.signature(self.module.forward).parameters else {}
        )
        before = enclosing.context
        enclosing.context = context
        try:
            return self.module(*inputs, **settings)
        finally:
            enclosing.context = before

    def detail(self) -> str:
        return type(self.module).__name__


_Foreign.section = "python"  # set here, since a section that the class named would become one for configs


@place.register
def _(module: Module, graph: Graph, source: Vertex) -> Vertex:
    layer = _Foreign(module=module)
    return graph.add(layer, [source], layer.slots())


def _flat(arrays: list[Array]) -> Array:
    return np.concatenate([np.zeros(0, np.float32), *(array.ravel() for array in arrays)])
