"""`Tensor`: an array that remembers how it was computed, with NumPy's arithmetic."""

from __future__ import annotations

import contextlib
import itertools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from netapix.autograd.graph import Backward, Leaf, Node, mode, summed, walk
from netapix.backends import get_backend
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Shape
from netapix.errors import DataError, GradientError, ShapeError

Operand: TypeAlias = ArrayLike  # which a tensor is too, through `__array__`
Axes: TypeAlias = int | tuple[int, ...] | None
_Slope: TypeAlias = Callable[[Array, Array, Array, Array], Array]  # (a, b, result, its gradient) to one input's
_receiving = threading.Lock()  # backward passes in several threads may reach one leaf


class Tensor:
    """Values on a device. They are float32, unless they come as NumPy's float64 or `dtype` says so.

    The tuned kernels are float32, so float64 tensors, which suit gradient checks, always run on plain NumPy.
    """

    __slots__ = ("_data", "_node", "backend", "grad", "requires_grad")
    __array_priority__ = 1000  # so that `array + tensor` is a tensor

    def __init__(
        self, data: Operand, requires_grad: bool = False, *, dtype: DTypeLike | None = None, device: str = "cpu"
    ) -> None:
        if dtype is None:
            dtype = np.float64 if getattr(data, "dtype", None) == np.float64 else np.float32
        if np.dtype(dtype) not in (np.float32, np.float64):
            raise DataError(f"a tensor holds float32 or float64, not {np.dtype(dtype)}")
        try:
            values = np.asarray(data, dtype)
        except (TypeError, ValueError) as error:
            raise DataError(f"a tensor needs a regular array of numbers: {error}") from None
        if device == "gpu":
            values = values.astype(np.float32, copy=False)
        self.backend = get_backend(device if values.dtype == np.float32 else "reference")
        self._data = self.backend.from_numpy(values)
        self._node: Node | None = None
        self.grad: Tensor | None = None
        self.requires_grad = requires_grad

    @classmethod
    def _wrap(cls, buffer: Array, backend: Backend) -> Self:
        tensor = cls.__new__(cls)
        tensor._data, tensor._node, tensor.grad, tensor.requires_grad = buffer, None, None, False
        tensor.backend = backend if buffer.dtype == np.float32 else get_backend("reference")
        return tensor

    # What it holds

    @property
    def data(self) -> Array:
        """The buffer itself, on the tensor's device. Assigning to it copies values in."""
        return self._data

    @data.setter
    def data(self, values: Operand) -> None:
        if values is not self._data:
            with _shapes("assign"):
                self._data[...] = self._operand(values)._data

    @property
    def shape(self) -> Shape:
        return self._data.shape

    @property
    def ndim(self) -> int:
        return self._data.ndim

    @property
    def size(self) -> int:
        return self._data.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return self._data.dtype

    @property
    def device(self) -> str:
        return self.backend.name

    def numpy(self) -> Array:
        """A copy of the values, on the host."""
        return self.backend.to_numpy(self._data)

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
        return len(self._data)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        name = type(self).__name__
        notes = ", requires_grad=True" * self.requires_grad + f", device='{self.device}'" * (self.device == "gpu")
        return f"{name}({np.array2string(self.numpy(), separator=', ', prefix=name + '(')}{notes})"

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification) if specification else repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (type(self), self.numpy(), self.requires_grad, self.device), getattr(self, "__dict__", None)

    # Gradients

    def backward(self, gradient: Operand | None = None) -> None:
        """Add this tensor's gradient to the `grad` of every leaf under it, and free the graph.

        A tensor of several values needs the `gradient` of the final result with respect to it.
        """
        if (edge := self._edge()) is None:
            raise GradientError("this tensor does not depend on any tensor with requires_grad=True")
        if gradient is None and self.size != 1:
            raise GradientError(f"backward() needs one number, not shape {self.shape}: sum first, or pass a gradient")
        seed = np.ones(self.shape, self.dtype) if gradient is None else np.asarray(gradient, self.dtype)
        if seed.shape != self.shape:
            raise ShapeError(f"a gradient of shape {seed.shape} does not fit a tensor of shape {self.shape}")
        walk([(edge, self.backend.from_numpy(seed))])

    def detach(self) -> Tensor:
        """The same values, outside the graph."""
        return Tensor._wrap(self._data, self.backend)

    def to(self, device: str) -> Tensor:
        """This tensor on `cpu`, `gpu` or `reference`. Gradients flow back across."""
        backend = get_backend(device)
        return self._moved(backend, np.float32 if device == "gpu" else self.dtype)

    def _moved(self, backend: Backend, dtype: DTypeLike) -> Tensor:
        if backend is self.backend and dtype == self.dtype:
            return self

        def carry(buffer: Array, source: Backend, target: Backend, dtype: Any) -> Array:
            if source.xp is target.xp:
                return buffer.astype(dtype, copy=False)
            return target.from_numpy(source.to_numpy(buffer).astype(dtype, copy=False))

        home, own_dtype = self.backend, self.dtype
        moved = carry(self._data, home, backend, dtype)
        return derive(moved, backend, [self], lambda dy: [carry(dy, backend, home, own_dtype)])

    def _edge(self) -> Node | Leaf | None:
        return self._node or (self if self.requires_grad else None)

    def _receive(self, gradient: Array, owned: bool) -> None:
        with _receiving:
            if self.grad is not None:
                earlier = self._operand(self.grad)._moved(self.backend, self.dtype).reshape(self.shape)
                gradient = summed(self.backend, earlier._data, gradient)
            elif not owned:
                copy = self.backend.empty(self.shape, self.dtype)
                self.backend.activate(gradient, "linear", copy)
                gradient = copy
            self.grad = Tensor._wrap(gradient, self.backend)

    # Arithmetic, with broadcasting

    def _operand(self, other: Operand) -> Tensor:
        """Numbers and arrays take this tensor's precision and device."""
        if not isinstance(other, Tensor):
            return Tensor._wrap(self.backend.from_numpy(np.asarray(other, self.dtype)), self.backend)
        if other.backend.xp is not self.backend.xp:
            raise ShapeError(f"one tensor is on {self.device} and the other on {other.device}: move one with .to()")
        return other

    def _binary(self, other: Operand, name: str, left: _Slope, right: _Slope) -> Tensor:
        other = self._operand(other)
        a, b, wanted = self._data, other._data, (self.requires_grad, other.requires_grad)
        with _shapes(name.replace("power", "raise to a power")):
            y = getattr(self.backend.xp, name)(a, b)

        def backward(dy: Array) -> list[Array | None]:
            sides = zip((a, b), (left, right), wanted, strict=True)
            return [_unbroadcast(slope(a, b, y, dy), x.shape) if want else None for x, slope, want in sides]

        return _general(y, [self, other], backward)

    def __add__(self, other: Operand) -> Tensor:
        return self._binary(other, "add", lambda a, b, y, dy: dy, lambda a, b, y, dy: dy)

    def __sub__(self, other: Operand) -> Tensor:
        return self._binary(other, "subtract", lambda a, b, y, dy: dy, lambda a, b, y, dy: -dy)

    def __mul__(self, other: Operand) -> Tensor:
        return self._binary(other, "multiply", lambda a, b, y, dy: dy * b, lambda a, b, y, dy: dy * a)

    def __truediv__(self, other: Operand) -> Tensor:
        return self._binary(other, "divide", lambda a, b, y, dy: dy / b, lambda a, b, y, dy: -dy * y / b)

    def __pow__(self, other: Operand) -> Tensor:
        # Adding the comparisons keeps x⁰ and 0ˣ at their true slope of zero, in place of 0·∞.
        log = self.backend.xp.log
        return self._binary(
            other,
            "power",
            lambda a, b, y, dy: dy * b * a ** (b - 1 + (b == 0)),
            lambda a, b, y, dy: dy * y * log(a + (a == 0)),
        )

    def __matmul__(self, other: Operand) -> Tensor:
        other = self._operand(other)
        if self.ndim == 1 and other.ndim:
            product = self.reshape(1, -1) @ other
            return product.reshape(()) if other.ndim == 1 else product.reshape(product.shape[:-2] + product.shape[-1:])
        if other.ndim == 1:
            product = self @ other.reshape(-1, 1)
            return product.reshape(product.shape[:-1])
        return self._binary(
            other, "matmul", lambda a, b, y, dy: dy @ b.swapaxes(-1, -2), lambda a, b, y, dy: a.swapaxes(-1, -2) @ dy
        )

    __radd__, __rmul__ = __add__, __mul__

    def __rsub__(self, other: Operand) -> Tensor:
        return self._operand(other) - self

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self._operand(other) / self

    def __rpow__(self, other: Operand) -> Tensor:
        return self._operand(other) ** self

    def __rmatmul__(self, other: Operand) -> Tensor:
        return self._operand(other) @ self

    def _become(self, result: Tensor) -> Tensor:
        """`a += b` changes `a` itself when no gradient is involved. Graphs that used its old values keep them."""
        if result.requires_grad and self.requires_grad and self._node is None:
            raise GradientError("change a tensor that requires a gradient only inside `with no_grad():`")
        if result.requires_grad or self._node is not None or result.shape != self.shape:
            return result
        self._data = result._data.astype(self.dtype, copy=False)
        return self

    def __iadd__(self, other: Operand) -> Tensor:
        return self._become(self + other)

    def __isub__(self, other: Operand) -> Tensor:
        return self._become(self - other)

    def __imul__(self, other: Operand) -> Tensor:
        return self._become(self * other)

    def __itruediv__(self, other: Operand) -> Tensor:
        return self._become(self / other)

    # Comparisons give NumPy's booleans, which serve as masks and as indices.

    def __lt__(self, other: Operand) -> Array:
        return self.numpy() < np.asarray(other)

    def __le__(self, other: Operand) -> Array:
        return self.numpy() <= np.asarray(other)

    def __gt__(self, other: Operand) -> Array:
        return self.numpy() > np.asarray(other)

    def __ge__(self, other: Operand) -> Array:
        return self.numpy() >= np.asarray(other)

    # Functions of each value

    def _unary(self, name: str, slope: Callable[[Array, Array], Array | float]) -> Tensor:
        x = self._data
        y = getattr(self.backend.xp, name)(x)
        return _general(y, [self], lambda dy: [dy * slope(x, y)])

    def __neg__(self) -> Tensor:
        return self._unary("negative", lambda x, y: -1)

    def abs(self) -> Tensor:
        return self._unary("abs", lambda x, y: self.backend.xp.sign(x))

    __abs__ = abs

    def exp(self) -> Tensor:
        return self._unary("exp", lambda x, y: y)

    def log(self) -> Tensor:
        return self._unary("log", lambda x, y: 1 / x)

    def sqrt(self) -> Tensor:
        return self._unary("sqrt", lambda x, y: 0.5 / y)

    def tanh(self) -> Tensor:
        return self._unary("tanh", lambda x, y: 1 - y * y)

    def sin(self) -> Tensor:
        return self._unary("sin", lambda x, y: self.backend.xp.cos(x))

    def cos(self) -> Tensor:
        return self._unary("cos", lambda x, y: -self.backend.xp.sin(x))

    # Reductions

    def _reduce(self, name: str, axis: Axes, keepdims: bool) -> Tensor:
        x, xp = self._data, self.backend.xp
        with _shapes(f"take the {name}"):
            y = getattr(x, name)(axis=axis, keepdims=True)

        def backward(dy: Array) -> list[Array]:
            if name in ("sum", "mean"):
                return [xp.broadcast_to(dy.reshape(y.shape) / (1 if name == "sum" else x.size / y.size), x.shape)]
            chosen = x == y
            return [dy.reshape(y.shape) * chosen / xp.maximum(chosen.sum(axis=axis, keepdims=True), 1)]

        return _general(y if keepdims else y.squeeze(axis), [self], backward)

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("sum", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("mean", axis, keepdims)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """Equal maxima share the gradient evenly."""
        return self._reduce("max", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("min", axis, keepdims)

    def argmax(self, axis: int | None = None) -> Array:
        return self.numpy().argmax(axis)  # type: ignore[return-value]

    # Rearranging

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        before = self.shape
        with _shapes("reshape"):
            view = self._data.reshape(_spread(shape))
        return self if view.shape == before else derive(view, self.backend, [self], lambda dy: [dy.reshape(before)])

    def flatten(self) -> Tensor:
        """[sample, everything else]"""
        if self.ndim == 0:
            raise ShapeError("one number has no samples to flatten")
        return self if self.ndim == 2 else self.reshape(len(self), math.prod(self.shape[1:]))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """As in NumPy: the new order of all the axes, by default the reverse."""
        order = _spread(axes) or tuple(reversed(range(self.ndim)))
        with _shapes("transpose"):
            turned = self._data.transpose(order)
        undo = np.argsort([axis % self.ndim for axis in order]).tolist()
        return _general(turned, [self], lambda dy: [dy.transpose(undo)])

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def _index(self, index: Any) -> Any:
        parts = [
            part.numpy().astype(np.int64) if isinstance(part, Tensor) else part
            for part in (index if isinstance(index, tuple) else (index,))
        ]
        if self.backend.xp is np:
            return tuple(parts)
        np.broadcast_to(0, self.shape)[tuple(parts)]  # CuPy wraps an index that is out of range; NumPy refuses it
        return tuple(self.backend.xp.asarray(part) if isinstance(part, np.ndarray | list) else part for part in parts)

    def __getitem__(self, index: Any) -> Tensor:
        index, shape, xp = self._index(index), self.shape, self.backend.xp

        def backward(dy: Array) -> list[Array]:
            dx = xp.zeros(shape, dy.dtype)
            if all(part is None or part is ... or isinstance(part, int | slice) for part in index):
                dx[index] = dy
            else:
                xp.add.at(dx, index, dy)  # an index may repeat
            return [dx]

        return _general(self._data[index], [self], backward)

    def __setitem__(self, index: Any, values: Operand) -> None:
        values = self._operand(values)
        if mode.tracking and (self.requires_grad or values.requires_grad):
            raise GradientError(
                "assignment has no gradient: use `with no_grad():`, or build a new tensor with concatenate"
            )
        changed = self._data.copy()
        with _shapes("assign"):
            changed[self._index(index)] = values._data
        self._data = changed


def concatenate(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors along an existing axis."""
    if not len(tensors):
        raise ShapeError("there is nothing to concatenate")
    first = as_tensor(next((tensor for tensor in tensors if isinstance(tensor, Tensor)), tensors[0]))
    parts, xp = [first._operand(tensor) for tensor in tensors], first.backend.xp
    with _shapes("concatenate"):
        joined = xp.concatenate([part._data for part in parts], axis)
    cuts = list(itertools.accumulate(part.shape[axis] for part in parts[:-1]))
    return _general(joined, parts, lambda dy: xp.split(dy, cuts, axis))


def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = [as_tensor(tensor) for tensor in tensors]
    with _shapes("stack"):
        shapes = [np.expand_dims(np.broadcast_to(0, part.shape), axis).shape for part in parts]
    return concatenate([part.reshape(shape) for part, shape in zip(parts, shapes, strict=True)], axis)


def as_tensor(value: Operand) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value)


def derive(
    buffer: Array, backend: Backend, inputs: Sequence[Tensor | None], backward: Backward, fresh: bool = False
) -> Tensor:
    """The result of an op. `backward` maps its gradient to a contiguous buffer, or None, for each input."""
    result = Tensor._wrap(buffer, backend)
    if mode.tracking:
        sources = [None if tensor is None else tensor._edge() for tensor in inputs]
        if any(source is not None for source in sources):
            result._node, result.requires_grad = Node(sources, backward, result.backend, fresh), True
    return result


def _general(values: Array, inputs: Sequence[Tensor], backward: Backward) -> Tensor:
    """`derive` for array expressions, whose results may be strided or of a wider type than kernels accept."""
    backend, dtypes = inputs[0].backend, [tensor.dtype for tensor in inputs]

    def tidy(dy: Array) -> list[Array | None]:
        pairs = zip(backward(dy), dtypes, strict=True)
        return [None if dx is None else backend.xp.asarray(dx, dtype, order="C") for dx, dtype in pairs]

    return derive(backend.xp.asarray(values, np.result_type(*dtypes), order="C"), backend, inputs, tidy)


def _unbroadcast(gradient: Array, shape: Shape) -> Array:
    extra = gradient.ndim - len(shape)
    axes = (
        *range(extra),
        *(extra + axis for axis, length in enumerate(shape) if length != gradient.shape[extra + axis]),
    )
    return gradient.sum(axis=axes).reshape(shape) if axes else gradient


def _spread(numbers: tuple[Any, ...]) -> tuple[int, ...]:
    """f(2, 3) and f((2, 3)) mean the same."""
    return tuple(numbers[0]) if len(numbers) == 1 and isinstance(numbers[0], Sequence) else numbers


def _restore(kind: type[Tensor], values: Array, requires_grad: bool, device: str) -> Tensor:
    return kind(values, requires_grad, device=device)


@contextlib.contextmanager
def _shapes(action: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ShapeError(f"cannot {action}: {str(error).strip()}") from None
