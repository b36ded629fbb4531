"""`Tensor`: an array that remembers how it was computed, with NumPy's arithmetic.

Every operator runs on the backend's primitives, so any tensor code can be recorded. What cannot be, such as reading a
value into Python, raises while a recording is being made.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from netapix.autograd import changes, indexing, primitives
from netapix.autograd.graph import Backward, Leaf, Node, mode, summed, walk
from netapix.backends import get_backend, replay
from netapix.backends.functions import UNARY
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Shape
from netapix.errors import DataError, GradientError, ShapeError

Operand: TypeAlias = ArrayLike  # which a tensor is too, through `__array__`
Axes: TypeAlias = int | tuple[int, ...] | None
Gradient: TypeAlias = "Callable[[Tensor], Tensor] | None"  # from a result's gradient to one operand's

# For each binary function of a and b with the result y. A gradient keeps alive only the values that it names.
_GRADIENTS: dict[str, Callable[[Tensor, Tensor, Tensor], tuple[Gradient, Gradient]]] = {
    "add": lambda a, b, y: (lambda dy: dy, lambda dy: dy),
    "subtract": lambda a, b, y: (lambda dy: dy, lambda dy: -dy),
    "multiply": lambda a, b, y: (lambda dy: dy * b, lambda dy: dy * a),
    "divide": lambda a, b, y: (lambda dy: dy / b, lambda dy: dy * y / -b),
    # Adding the comparisons keeps x⁰ and 0ˣ at their true slope of zero, in place of 0·∞.
    "power": lambda a, b, y: (
        lambda dy: dy * b * a ** (b - 1 + b.binary(0, "equal")),
        lambda dy: dy * y * (a + a.binary(0, "equal")).log(),
    ),
    "maximum": lambda a, b, y: (lambda dy: dy * _share(a, b), lambda dy: dy * _share(b, a)),
    "minimum": lambda a, b, y: (lambda dy: dy * _share(b, a), lambda dy: dy * _share(a, b)),
    "mask": lambda a, b, y: (lambda dy: dy.binary(b, "mask"), None),
}

_receiving = threading.Lock()  # backward passes in several threads may reach one leaf
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: globals().update(_receiving=threading.Lock()))


class Tensor:
    """Values on a device. They are float32, unless they come as NumPy's float64 or `dtype` says so.

    The tuned kernels are float32, so float64 tensors, which suit gradient checks, always run on plain NumPy. An int32
    tensor holds indices, and arithmetic on it gives float32.
    """

    __slots__ = ("_is_mask", "_node", "_recorded", "_view_of", "backend", "buffer", "grad", "requires_grad")
    __array_priority__ = 1000  # so that `array + tensor` is a tensor

    buffer: Array  # for kernels; unlike `data`, it can be had during a recording
    backend: Backend
    grad: Tensor | None
    requires_grad: bool
    _node: Node | None
    _is_mask: bool  # its ones and zeros stand for booleans
    _recorded: bool  # it was made during a recording
    _view_of: tuple[Tensor, Callable[[Array], Array]] | None  # what NumPy would have made it a view of, and how

    def __init__(
        self, data: Operand, requires_grad: bool = False, *, dtype: DTypeLike | None = None, device: str = "cpu"
    ) -> None:
        if dtype is None:
            dtype = np.float64 if getattr(data, "dtype", None) == np.float64 else np.float32
        if np.dtype(dtype) not in (np.float32, np.float64, np.int32):
            raise DataError(f"a tensor holds float32, float64 or int32, not {np.dtype(dtype)}")
        if requires_grad and np.dtype(dtype) == np.int32:
            raise GradientError("a tensor of whole numbers has no gradient")
        try:
            given = np.asarray(data)
            values = np.asarray(given, np.float32 if device == "gpu" and np.dtype(dtype) == np.float64 else dtype)
        except (TypeError, ValueError) as error:
            raise DataError(f"a tensor needs a regular array of numbers: {error}") from None
        backend = get_backend("reference" if values.dtype == np.float64 else device)
        self._hold(backend.from_numpy(values), backend)
        self.requires_grad = requires_grad
        self._is_mask = data._is_mask if isinstance(data, Tensor) else given.dtype == bool

    @classmethod
    def wrap(cls, buffer: Array, backend: Backend) -> Self:
        """A tensor on this very buffer."""
        tensor = cls.__new__(cls)
        tensor._hold(buffer, get_backend("reference") if buffer.dtype == np.float64 else backend)
        return tensor

    def _hold(self, buffer: Array, backend: Backend) -> None:
        self.buffer = buffer
        self.backend = backend
        self._recorded = replay.state.tape is not None
        self._node = self._view_of = self.grad = None
        self.requires_grad = self._is_mask = False

    # What it holds

    @property
    def data(self) -> Array:
        """The buffer itself, on the tensor's device. Assigning to it copies values in."""
        replay.refuse_while_recording("reads a tensor's `data`")
        changes.expose(self.buffer)
        return self.buffer

    @data.setter
    def data(self, values: Operand) -> None:
        replay.refuse_while_recording("assigns to a tensor's `data`")
        changes.note()
        if values is not self.buffer:
            with shape_errors("assign"):
                self.buffer[...] = self.operand(values).buffer

    @property
    def shape(self) -> Shape:
        return self.buffer.shape

    @property
    def ndim(self) -> int:
        return self.buffer.ndim

    @property
    def size(self) -> int:
        return self.buffer.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.buffer.dtype

    @property
    def device(self) -> str:
        return self.backend.name

    def numpy(self) -> Array:
        """A copy of the values, on the host."""
        replay.refuse_while_recording("reads a tensor's values into Python")
        return self.backend.to_numpy(self.buffer)

    def on_host(self) -> Array:
        """The values to read at once, copied only if they lie on another device."""
        return self.buffer if self.backend.xp is np and replay.state.tape is None else self.numpy()

    def item(self) -> float:
        if self.size != 1:
            raise ShapeError(f"a tensor of shape {self.shape} is not one number")
        return float(self.numpy().item())

    __float__ = item

    def __bool__(self) -> bool:
        return bool(self.item())

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Array:
        return np.asarray(self.numpy(), dtype)

    def __len__(self) -> int:
        return len(self.buffer)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        name = type(self).__name__
        if replay.state.tape is not None:
            return f"<{name} of shape {self.shape}, being recorded>"
        parts = [np.array2string(self.numpy(), separator=", ", prefix=name + "(")]
        if self.requires_grad:
            parts.append("requires_grad=True")
        if self.device == "gpu":
            parts.append("device='gpu'")
        return f"{name}({', '.join(parts)})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        values = self.numpy().astype(bool) if self._is_mask else self.numpy()
        return _restore, (type(self), values, self.requires_grad, self.device), getattr(self, "__dict__", None)

    # Gradients

    def backward(self, gradient: Operand | None = None) -> None:
        """Add this tensor's gradient to the `grad` of every leaf under it, and free the graph.

        A tensor of several values needs the `gradient` of the final result with respect to it.
        """
        if (edge := self.edge()) is None:
            raise GradientError("this tensor does not depend on any tensor with requires_grad=True")
        if gradient is None and self.size != 1:
            raise GradientError(f"backward() needs one number, not shape {self.shape}: sum first, or pass a gradient")
        seed = np.ones(self.shape, self.dtype) if gradient is None else np.asarray(gradient, self.dtype)
        if seed.shape != self.shape:
            raise ShapeError(f"a gradient of shape {seed.shape} does not fit a tensor of shape {self.shape}")
        walk([(edge, self.backend.from_numpy(seed))])

    def detach(self) -> Tensor:
        """The same values, outside the graph."""
        detached = Tensor.wrap(self.buffer, self.backend)
        detached._is_mask = self._is_mask
        return detached

    def to(self, device: str) -> Tensor:
        """This tensor on `cpu`, `gpu` or `reference`. Gradients flow back across."""
        narrowed = device == "gpu" and self.dtype == np.float64
        return self.converted(get_backend(device), np.float32 if narrowed else self.dtype)

    def converted(self, backend: Backend, dtype: DTypeLike) -> Tensor:
        if backend is self.backend and dtype == self.dtype:
            return self
        if backend.xp is self.backend.xp and np.float64 not in (dtype, self.dtype) and dtype != self.dtype:
            out = backend.empty(self.shape, dtype)
            if out.size:
                backend.cast(self.buffer, out)
            return derive("cast", out, [self], None, backend=backend)

        def carry(buffer: Array, source: Backend, target: Backend, dtype: Any) -> Array:
            if source.xp is target.xp and buffer.dtype == dtype:
                return buffer
            replay.refuse_while_recording("moves a tensor to another device or precision")
            return target.from_numpy(source.to_numpy(buffer).astype(dtype, copy=False))

        home = self.backend
        own_dtype = self.dtype
        moved = carry(self.buffer, home, backend, dtype)
        backward = None if dtype == np.int32 else lambda dy: [carry(dy, backend, home, own_dtype)]
        return self._rearranged(derive("identity", moved, [self], backward, backend=backend))

    def edge(self) -> Node | Leaf | None:
        """Where this tensor's gradient goes."""
        return self._node or (self if self.requires_grad else None)

    def _receive(self, gradient: Array, owned: bool) -> None:
        with _receiving:
            if self.grad is not None:
                earlier = self.operand(self.grad).converted(self.backend, self.dtype).reshape(self.shape)
                gradient = summed(self.backend, earlier.buffer, gradient)
            elif not owned:
                gradient = primitives.unary(self.backend, gradient, "linear")
            self.grad = Tensor.wrap(gradient, self.backend)

    # Arithmetic, with broadcasting

    def operand(self, other: Operand) -> Tensor:
        """Numbers and arrays take this tensor's precision and device. In a recording, they are constants."""
        if not isinstance(other, Tensor):
            dtype = np.float32 if self.dtype == np.int32 else self.dtype
            return Tensor.wrap(self.backend.from_numpy(np.asarray(other, dtype)), self.backend)
        if other.backend.xp is not self.backend.xp:
            raise ShapeError(f"one tensor is on {self.device} and the other on {other.device}: move one with .to()")
        return other

    def floating(self) -> Tensor:
        return self.converted(self.backend, np.float32) if self.dtype == np.int32 else self

    def binary(self, other: Operand, function: str) -> Tensor:
        """One of `backends.functions.BINARY`."""
        a, b = alike(self, other)
        backend = a.backend
        shapes = (a.shape, b.shape)
        with shape_errors(f"apply {function}"):
            y = primitives.binary(backend, a.buffer, b.buffer, function)
        if function not in _GRADIENTS or not (mode.tracking and (a.requires_grad or b.requires_grad)):
            return derive("binary", y, [a, b], None, function=function)
        both = _GRADIENTS[function](a.detach(), b.detach(), Tensor.wrap(y, backend))
        wanted = [gradient if x.requires_grad else None for gradient, x in zip(both, (a, b), strict=True)]

        def backward(dy: Array) -> list[Array | None]:
            return [
                gradient and primitives.sum_to(backend, gradient(Tensor.wrap(dy, backend)).buffer, shape)
                for gradient, shape in zip(wanted, shapes, strict=True)
            ]

        return derive("binary", y, [a, b], backward, function=function)

    def __add__(self, other: Operand) -> Tensor:
        return self.binary(other, "add")

    def __sub__(self, other: Operand) -> Tensor:
        return self.binary(other, "subtract")

    def __mul__(self, other: Operand) -> Tensor:
        return self.binary(other, "multiply")

    def __truediv__(self, other: Operand) -> Tensor:
        return self.binary(other, "divide")

    def __pow__(self, other: Operand) -> Tensor:
        if isinstance(other, int | float) and other in (2, 3):  # products are many times quicker
            return self * self if other == 2 else self * self * self
        return self.binary(other, "power")

    def __neg__(self) -> Tensor:
        return self * -1

    def __matmul__(self, other: Operand) -> Tensor:
        a, b = alike(self, other)
        if not (a.ndim and b.ndim):
            raise ShapeError("cannot multiply matrices: one of them is a single number")
        if b.ndim == 1:
            product = a @ b.reshape(len(b), 1)
            return product.reshape(product.shape[:-1])
        if a.ndim == 1:
            product = a.reshape(1, len(a)) @ b
            return product.reshape(*product.shape[:-2], b.shape[-1])
        if a.ndim > b.ndim == 2:  # one tall product, whose gradient needs no sum over the batch
            return (a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b).reshape(*a.shape[:-1], b.shape[-1])
        backend = a.backend
        left = a.buffer
        right = b.buffer
        wanted = (a.requires_grad, b.requires_grad)
        with shape_errors("multiply matrices"):
            y = primitives.matmul(backend, left, right)

        def backward(dy: Array) -> list[Array | None]:
            da = db = None
            if wanted[0]:
                da = primitives.sum_to(backend, primitives.matmul(backend, dy, right, transpose_b=True), left.shape)
            if wanted[1]:
                db = primitives.sum_to(backend, primitives.matmul(backend, left, dy, transpose_a=True), right.shape)
            return [da, db]

        return derive("matmul", y, [a, b], backward, fresh=True)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Tensor:
        return self.operand(other) - self

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.operand(other) / self

    def __rpow__(self, other: Operand) -> Tensor:
        return self.operand(other) ** self

    def __rmatmul__(self, other: Operand) -> Tensor:
        return self.operand(other) @ self

    def _become(self, result: Tensor) -> Tensor:
        """`a += b` changes `a` itself when no gradient is involved. Graphs that used its old values keep them."""
        if result.requires_grad and self.requires_grad and self._node is None:
            raise GradientError("change a tensor that requires a gradient only inside `with no_grad():`")
        if result.requires_grad or self._node is not None or result.shape != self.shape:
            return result
        if not self._recorded:
            replay.refuse_while_recording("changes a tensor that outlives the call")
            changes.note()
        self.buffer = result.converted(self.backend, self.dtype).buffer
        self._is_mask = False
        return self

    def __iadd__(self, other: Operand) -> Tensor:
        return self._become(self + other)

    def __isub__(self, other: Operand) -> Tensor:
        return self._become(self - other)

    def __imul__(self, other: Operand) -> Tensor:
        return self._become(self * other)

    def __itruediv__(self, other: Operand) -> Tensor:
        return self._become(self / other)

    # Comparisons give NumPy's booleans, which serve as masks and as indices. A recording has no values to give, so
    # there the booleans stay a tensor, which works the same in arithmetic, in `where` and with `& | ~`.

    def _compare(self, other: Operand, function: str, swapped: bool = False) -> Any:
        if replay.state.tape is None:
            values = self.numpy(), other if isinstance(other, int | float) else np.asarray(other)
            with shape_errors("compare"):
                return getattr(np, function)(*(reversed(values) if swapped else values))
        return _mask(self.operand(other).binary(self, function) if swapped else self.binary(other, function))

    def __lt__(self, other: Operand) -> Array:
        return self._compare(other, "less")

    def __le__(self, other: Operand) -> Array:
        return self._compare(other, "less_equal")

    def __gt__(self, other: Operand) -> Array:
        return self._compare(other, "less", swapped=True)

    def __ge__(self, other: Operand) -> Array:
        return self._compare(other, "less_equal", swapped=True)

    def __eq__(self, other: Any) -> Any:
        return self._compare(other, "equal") if _is_numeric(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return ~self._compare(other, "equal") if _is_numeric(other) else NotImplemented

    __hash__ = object.__hash__

    def __invert__(self) -> Tensor:
        return _mask(self.binary(0, "equal"))

    def __and__(self, other: Operand) -> Tensor:
        return _mask((~~self).binary(other, "mask"))

    def __or__(self, other: Operand) -> Tensor:
        return ~(~self & ~self.operand(other))

    __rand__ = __and__
    __ror__ = __or__

    # Functions of each value

    def unary(self, function: str) -> Tensor:
        """One of `backends.functions.UNARY`."""
        x = self.floating()
        backend = self.backend
        y = primitives.unary(backend, x.buffer, function)
        saved = x.buffer if UNARY[function].saves == "input" else y

        def backward(dy: Array) -> list[Array]:
            return [primitives.unary_backward(backend, saved, dy, function)]

        return derive("unary", y, [x], backward, fresh=True, function=function)

    def abs(self) -> Tensor:
        return self.unary("abs")

    __abs__ = abs

    def exp(self) -> Tensor:
        return self.unary("exp")

    def log(self) -> Tensor:
        return self.unary("log")

    def sqrt(self) -> Tensor:
        return self.unary("sqrt")

    def tanh(self) -> Tensor:
        return self.unary("th")

    def sin(self) -> Tensor:
        return self.unary("sin")

    def cos(self) -> Tensor:
        return self.unary("cos")

    def clip(self, least: float | None = None, most: float | None = None) -> Tensor:
        raised = self if least is None else self.binary(least, "maximum")
        return raised if most is None else raised.binary(most, "minimum")

    # Reductions

    def _reduce(self, function: str, axis: Axes, keepdims: bool, mean: bool = False) -> Tensor:
        x = self.floating()
        backend = self.backend
        before = self.shape
        with shape_errors("reduce"):
            axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
        count = math.prod(before[axis] for axis in axes)
        if count == 0 and function != "add":
            raise ShapeError(f"there is no {function} of no values")
        scale = 1 / count if mean and count else 1
        y = primitives.reduce(backend, x.buffer, function, axes, scale)

        def spread(dy: Array) -> list[Array]:
            return [primitives.broadcast(backend, (Tensor.wrap(dy, backend) * scale).buffer if mean else dy, before)]

        def to_extremes(dy: Array) -> list[Array]:
            chosen = Tensor.wrap(primitives.binary(backend, values, y, "equal"), backend)
            return [(chosen * (Tensor.wrap(dy, backend) / chosen.sum(axes, keepdims=True).clip(1))).buffer]

        values = x.buffer
        result = derive(
            "reduce", y, [x], spread if function == "add" else to_extremes, function=function, axes=axes, mean=mean
        )
        result = result * math.nan if mean and not count else result
        return result if keepdims else result.reshape([length for at, length in enumerate(before) if at not in axes])

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("add", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("add", axis, keepdims, mean=True)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Equal maxima share the gradient evenly."""
        return self._reduce("maximum", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("minimum", axis, keepdims)

    def argmax(self, axis: int | None = None) -> Array:
        return self.numpy().argmax(axis)  # type: ignore[return-value]

    # Rearranging

    def _rearranged(self, result: Tensor, how: Callable[[Array], Array] | None = None) -> Tensor:
        """`how` makes the same view in NumPy, so that an assignment to the result can reach this tensor."""
        result._is_mask = self._is_mask
        if how and not result._recorded:
            result._view_of = self, how
        return result

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        before = self.shape
        with shape_errors("reshape"):
            view = self.buffer.reshape(_spread(shape))
        if (after := view.shape) == before:
            return self
        result = derive("reshape", view, [self], lambda dy: [dy.reshape(before)])
        return self._rearranged(result, lambda array: array.reshape(after))

    def flatten(self) -> Tensor:
        """[sample, everything else]"""
        if self.ndim == 0:
            raise ShapeError("one number has no samples to flatten")
        return self if self.ndim == 2 else self.reshape(len(self), math.prod(self.shape[1:]))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """As in NumPy: the new order of all the axes, by default the reverse."""
        with shape_errors("transpose"):
            order = normalize_axis_tuple(_spread(axes) or tuple(reversed(range(self.ndim))), self.ndim)
            if len(order) != self.ndim:
                raise ValueError(f"{order} is no order of {self.ndim} axes")
        backend = self.backend
        undo = np.argsort(order).tolist()
        turned = primitives.transpose(backend, self.buffer, order)
        result = derive("transpose", turned, [self], lambda dy: [primitives.transpose(backend, dy, undo)], order=order)
        return self._rearranged(result, lambda array: array.transpose(order))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def broadcast_to(self, *shape: int | Sequence[int]) -> Tensor:
        backend = self.backend
        before = self.shape
        after = _spread(shape)
        with shape_errors("broadcast"):
            if np.broadcast_shapes(before, after) != after:
                raise ValueError(f"shape {before} does not fit into {after}")
        y = primitives.broadcast(backend, self.buffer, after)
        return self._rearranged(derive("broadcast", y, [self], lambda dy: [primitives.sum_to(backend, dy, before)]))

    def take(self, indices: Operand, axis: int = 0) -> Tensor:
        """The entries along `axis` that `indices` name. In a replay, an index out of range gives NaN."""
        with shape_errors("take"):
            (axis,) = normalize_axis_tuple(axis, self.ndim)
        backend = self.backend
        before = self.shape
        if isinstance(indices, Tensor) and replay.state.tape is not None:
            picks = self.operand(indices).converted(backend, np.int32)
        else:
            numbers = _whole(np.asarray(indices))
            if (wrong := numbers[(numbers < -before[axis]) | (numbers >= before[axis])]).size:
                raise IndexError(f"index {wrong[0]} is out of bounds for axis {axis} with size {before[axis]}")
            picks = Tensor.wrap(backend.from_numpy(numbers.astype(np.int32)), backend)
        chosen = picks.buffer

        def backward(dy: Array) -> list[Array | None]:
            return [primitives.scatter_add(backend, dy, chosen, axis, before), None]

        y = primitives.take(backend, self.buffer, chosen, axis)
        return self._rearranged(derive("take", y, [self, picks], backward, fresh=True, axis=axis))

    def _slice(self, parts: tuple[Any, ...]) -> Tensor:
        backend = self.backend
        before = self.shape
        chosen = indexing.selection(parts, self.shape)
        view = chosen.view(before)

        def backward(dy: Array) -> list[Array]:
            return [primitives.insert(backend, dy, view, primitives.zeros(backend, before, dy))]

        y = primitives.extract(backend, self.buffer, view, chosen.lengths)
        result = derive("slice", y, [self], backward, fresh=True, ranges=chosen.ranges).reshape(chosen.shape)
        return self._rearranged(result, lambda array: array[parts])

    def __getitem__(self, index: Any) -> Tensor:
        parts = index if isinstance(index, tuple) else (index,)
        if not (arrays := [part for part in parts if not indexing.is_basic(part)]):
            return self._slice(parts)
        only_slices = all(part is arrays[0] or part is ... or isinstance(part, slice) for part in parts)
        if len(arrays) == 1 and only_slices and not _is_boolean(arrays[0]):
            spelled = indexing.spelled_out(parts, self.ndim)
            axis = next(axis for axis, part in enumerate(spelled) if part is arrays[0])
            return self._slice((*spelled[:axis], slice(None), *spelled[axis + 1 :])).take(arrays[0], axis)
        return self.reshape(-1).take(self._places()[_on_host(parts)])

    def __setitem__(self, index: Any, values: Operand) -> None:
        values = self.operand(values)
        if mode.tracking and (self.requires_grad or values.requires_grad):
            raise GradientError(
                "assignment has no gradient: use `with no_grad():`, or build a new tensor with concatenate"
            )
        replay.refuse_while_recording("assigns to part of a tensor")
        # Graphs that used the old values keep them, so each tensor that this reaches gets a new buffer.
        parts = _on_host(index if isinstance(index, tuple) else (index,))
        changed = self.numpy()
        with shape_errors("assign"):
            changed[parts] = values.numpy()
        self.buffer = self.backend.from_numpy(changed)
        changes.note()
        if self._view_of:
            parent, how = self._view_of
            places = np.asarray(how(parent._places()))[parts]
            parent[np.unravel_index(places, parent.shape) if parent.ndim else None] = changed[parts]

    def _places(self) -> Array:
        return np.arange(self.size).reshape(self.shape)


def as_tensor(value: Operand) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value)


def alike(first: Tensor, *others: Operand) -> list[Tensor]:
    """The operands as floats of one precision: the widest among those that are tensors."""
    tensors = [first.floating(), *(first.operand(other).floating() for other in others)]
    wide = next((tensor for tensor in tensors if tensor.dtype == np.float64), None)
    return tensors if wide is None else [tensor.converted(wide.backend, wide.dtype) for tensor in tensors]


def derive(
    name: str, buffer: Array, inputs: Sequence[Tensor | None], backward: Backward | None,
    *, fresh: bool = False, backend: Backend | None = None, **attributes: Any,
) -> Tensor:  # fmt: skip
    """The result of an op, by default on its first input's backend.

    `backward` maps its gradient to a contiguous buffer, or None, for each input.
    Export goes by `name` and `attributes`.
    """
    result = Tensor.wrap(buffer, backend or next(tensor.backend for tensor in inputs if tensor is not None))
    if backward and mode.tracking:
        sources = [None if tensor is None else tensor.edge() for tensor in inputs]
        if any(source is not None for source in sources):
            result._node = Node(sources, backward, result.backend, fresh)
            result.requires_grad = True
    if mode.observer:
        mode.observer(name, [None if tensor is None else tensor.buffer for tensor in inputs], buffer, attributes)
    return result


@contextlib.contextmanager
def shape_errors(action: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ShapeError(f"cannot {action}: {str(error).strip()}") from None


def _mask(tensor: Tensor) -> Tensor:
    tensor._is_mask = True
    return tensor


def _share(a: Tensor, b: Tensor) -> Tensor:
    """1 where a is the larger, and a half where the two are equal."""
    return b.binary(a, "less") + 0.5 * a.binary(b, "equal")


def _is_numeric(value: Any) -> bool:
    return isinstance(value, Tensor | int | float | list | tuple | np.ndarray | np.generic)


def _is_boolean(index: Any) -> bool:
    return index._is_mask if isinstance(index, Tensor) else np.asarray(index).dtype == bool


def _whole(indices: Array) -> Array:
    if indices.dtype.kind not in "biuf" or not (abs(indices) < 2**62).all() or (indices % 1).any():
        raise IndexError("indices must be whole numbers")
    return indices.astype(np.int64)


def _on_host(parts: tuple[Any, ...]) -> tuple[Any, ...]:
    def plain(part: Tensor) -> Array:
        return part.numpy().astype(bool) if part._is_mask else _whole(part.numpy())

    return tuple(plain(part) if isinstance(part, Tensor) else part for part in parts)


def _spread(numbers: tuple[Any, ...]) -> tuple[int, ...]:
    """f(2, 3) and f((2, 3)) mean the same."""
    return tuple(numbers[0]) if len(numbers) == 1 and isinstance(numbers[0], Sequence) else numbers


def _restore(kind: type[Tensor], values: Array, requires_grad: bool, device: str) -> Tensor:
    tensor = kind.__new__(kind)
    Tensor.__init__(tensor, values, requires_grad, dtype=np.int32 if values.dtype == np.int32 else None, device=device)
    return tensor
