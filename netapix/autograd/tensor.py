"""`Tensor`: NumPy's operators and methods, each of which records itself in the autograd graph.

The methods check and promote their operands; `arithmetic` and `rearranging` compute the values and the gradients.
Every op runs on the backend's kernels, whose calls can be captured in a "recording" and replayed, as a CUDA graph is.
Anything that a replay could not repeat, such as reading a value into Python, raises during a recording.
Every in-place change is reported to `versioning`, so that caches with copies of weights can tell that they are stale.
"""

from __future__ import annotations

import contextlib
import math
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import ArrayLike, DTypeLike

from netapix.autograd import arithmetic, indexing, primitives, rearranging, versioning
from netapix.autograd.graph import Backward, Leaf, Node, add_gradients, backpropagate, mode
from netapix.autograd.storage import TensorBase
from netapix.backends import get_backend, replay
from netapix.backends.reference import Backend
from netapix.backends.types import Array
from netapix.errors import GradientError, ShapeError

Operand: TypeAlias = ArrayLike  # includes tensors, which have `__array__`
Axes: TypeAlias = int | tuple[int, ...] | None
ViewFunction: TypeAlias = Callable[[Array], Array]  # repeats a reshape, a transpose or a slice on a NumPy array

_grad_lock = threading.Lock()  # backward passes in several threads may reach one leaf


def _reset_grad_lock() -> None:
    global _grad_lock
    _grad_lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_reset_grad_lock)


class Tensor(TensorBase):
    """Values on a device. They are float32, unless they come as NumPy's float64 or `dtype` says so.

    The tuned kernels are float32, so float64 tensors, which suit gradient checks, always run on plain NumPy. An int32
    tensor holds indices, and arithmetic on it gives float32.
    """

    __slots__ = ("_is_recorded", "_node", "_view_of", "grad")
    __array_priority__ = 1000  # so that `array + tensor` is a tensor

    grad: Tensor | None
    _node: Node | None  # the op that computed it, like PyTorch's `grad_fn`
    _is_recorded: bool  # it was created during a recording
    _view_of: tuple[Tensor, ViewFunction] | None  # the tensor that it would be a view of in NumPy

    def _init_from_buffer(self, buffer: Array, backend: Backend) -> None:
        self.buffer = buffer
        self.backend = backend
        self.requires_grad = False
        self.grad = None
        self._is_mask = False
        self._is_recorded = replay.state.tape is not None
        self._node = None
        self._view_of = None

    @property
    def data(self) -> Array:
        """The buffer itself, on the tensor's device. Assigning to it copies values in."""
        replay.refuse_while_recording("reads a tensor's `data`")
        versioning.mark_exposed(self.buffer)
        return self.buffer

    @data.setter
    def data(self, values: Operand) -> None:
        replay.refuse_while_recording("assigns to a tensor's `data`")
        versioning.bump_version()
        if values is not self.buffer:
            with shape_errors("assign"):
                self.buffer[...] = self.coerce(values).buffer

    # Gradients

    def backward(self, gradient: Operand | None = None) -> None:
        """Add this tensor's gradient to the `grad` of every leaf under it, and free the graph.

        A tensor of several values needs the `gradient` of the final result with respect to it.
        """
        edge = self.edge()
        if edge is None:
            raise GradientError("this tensor does not depend on any tensor with requires_grad=True")
        if gradient is None and self.size != 1:
            raise GradientError(f"backward() needs one number, not shape {self.shape}: sum first, or pass a gradient")
        gradient = np.ones(self.shape, self.dtype) if gradient is None else np.asarray(gradient, self.dtype)
        if gradient.shape != self.shape:
            raise ShapeError(f"a gradient of shape {gradient.shape} does not fit a tensor of shape {self.shape}")
        backpropagate([(edge, self.backend.from_numpy(gradient))])

    def detach(self) -> Tensor:
        """The same values, outside the graph."""
        detached = Tensor.wrap(self.buffer, self.backend)
        detached._is_mask = self._is_mask
        return detached

    def edge(self) -> Node | Leaf | None:
        """Where this tensor's gradient goes: to the op that computed it, to itself if it is a leaf, or nowhere."""
        if self._node is not None:
            return self._node
        return self if self.requires_grad else None

    def _accumulate_grad(self, gradient: Array, is_owned: bool) -> None:
        with _grad_lock:
            if self.grad is not None:
                previous = self.coerce(self.grad).convert(self.backend, self.dtype).reshape(self.shape)
                gradient = add_gradients(self.backend, previous.buffer, gradient)
            elif not is_owned:
                gradient = primitives.unary(self.backend, gradient, "linear")  # a copy
            self.grad = Tensor.wrap(gradient, self.backend)

    # Devices and dtypes

    def to(self, device: str) -> Tensor:
        """This tensor on `cpu`, `gpu` or `reference`. Gradients flow back across."""
        needs_float32 = device == "gpu" and self.dtype == np.float64
        return self.convert(get_backend(device), np.float32 if needs_float32 else self.dtype)

    def convert(self, backend: Backend, dtype: DTypeLike) -> Tensor:
        """This tensor on `backend`, as `dtype`."""
        if backend is self.backend and dtype == self.dtype:
            return self
        is_integer_cast = dtype != self.dtype and np.float64 not in (dtype, self.dtype)  # int32 to or from float32
        is_same_device = backend.xp is self.backend.xp  # `xp` is NumPy or CuPy
        if is_integer_cast and is_same_device:
            output = backend.empty(self.shape, dtype)
            if output.size:
                backend.cast(self.buffer, output)
            return record_op("cast", output, [self], backward=None, backend=backend)
        output, backward = rearranging.transfer(self.backend, self.buffer, backend, dtype)
        return self._mark_as_view(record_op("identity", output, [self], backward, backend=backend))

    def as_float(self) -> Tensor:
        return self.convert(self.backend, np.float32) if self.dtype == np.int32 else self

    def coerce(self, other: Operand) -> Tensor:
        """`other` as a tensor on this one's device.

        A number or an array also takes this tensor's precision, and in a recording it is a constant.
        """
        if not isinstance(other, Tensor):
            dtype = np.float32 if self.dtype == np.int32 else self.dtype
            return Tensor.wrap(self.backend.from_numpy(np.asarray(other, dtype)), self.backend)
        if other.backend.xp is not self.backend.xp:
            raise ShapeError(f"one tensor is on {self.device} and the other on {other.device}: move one with .to()")
        return other

    # Arithmetic, with broadcasting

    def binary(self, other: Operand, function: str) -> Tensor:
        """function(self, other), for a name in `backends.functions.BINARY`."""
        a, b = promote(self, other)
        needs_input_grad = (a.requires_grad, b.requires_grad) if mode.is_grad_enabled else (False, False)
        with shape_errors(f"apply {function}"):
            output, backward = arithmetic.binary(a.backend, a.buffer, b.buffer, function, needs_input_grad)
        return record_op("binary", output, [a, b], backward, function=function)

    def apply_mask(self, mask: Operand) -> Tensor:
        """This tensor with zeros wherever `mask` is 0. Unlike a product, that also removes a NaN."""
        return self.binary(mask, "mask")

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
        a, b = promote(self, other)
        if a.ndim == 0 or b.ndim == 0:
            raise ShapeError("cannot multiply matrices: one of them is a single number")
        if b.ndim == 1:
            product = a @ b.reshape(len(b), 1)
            return product.reshape(product.shape[:-1])
        if a.ndim == 1:
            product = a.reshape(1, len(a)) @ b
            return product.reshape(*product.shape[:-2], b.shape[-1])
        if a.ndim > 2 and b.ndim == 2:  # one tall product, whose gradient needs no sum over the batch
            product = a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) @ b
            return product.reshape(*a.shape[:-1], b.shape[-1])

        with shape_errors("multiply matrices"):
            output, backward = arithmetic.matmul(a.backend, a.buffer, b.buffer, (a.requires_grad, b.requires_grad))
        return record_op("matmul", output, [a, b], backward, owns_gradients=True)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: Operand) -> Tensor:
        return self.coerce(other) - self

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self.coerce(other) / self

    def __rpow__(self, other: Operand) -> Tensor:
        return self.coerce(other) ** self

    def __rmatmul__(self, other: Operand) -> Tensor:
        return self.coerce(other) @ self

    def __iadd__(self, other: Operand) -> Tensor:
        return self._update_in_place(self + other)

    def __isub__(self, other: Operand) -> Tensor:
        return self._update_in_place(self - other)

    def __imul__(self, other: Operand) -> Tensor:
        return self._update_in_place(self * other)

    def __itruediv__(self, other: Operand) -> Tensor:
        return self._update_in_place(self / other)

    def _update_in_place(self, result: Tensor) -> Tensor:
        """Take over the buffer of `result`, unless a gradient is involved or the shape changes.

        In those cases it returns `result` itself. The old buffer is never overwritten, so graphs keep its values.
        """
        is_trainable_leaf = self.requires_grad and self._node is None
        if result.requires_grad and is_trainable_leaf:
            raise GradientError("change a tensor that requires a gradient only inside `with no_grad():`")
        is_in_graph = result.requires_grad or self._node is not None
        if is_in_graph or result.shape != self.shape:
            return result
        if not self._is_recorded:
            replay.refuse_while_recording("changes a tensor that outlives the call")
            versioning.bump_version()
        self.buffer = result.convert(self.backend, self.dtype).buffer
        self._is_mask = False
        return self

    # Comparisons. The operators give NumPy's booleans, which serve as masks and as indices. A recording has no values
    # to give, so there the booleans stay a tensor, which works the same in arithmetic, in `where` and with `& | ~`.

    def eq(self, other: Operand) -> Tensor:
        """`self == other` as ones and zeros, which always stay on the device."""
        return self.binary(other, "equal")

    def lt(self, other: Operand) -> Tensor:
        """`self < other` as ones and zeros, which always stay on the device."""
        return self.binary(other, "less")

    def _compare(self, other: Operand, function: str, is_reflected: bool = False) -> Any:
        """function(self, other), or function(other, self) if `is_reflected`."""
        if replay.is_recording():
            result = self.coerce(other).binary(self, function) if is_reflected else self.binary(other, function)
            return _as_mask(result)
        left = self.numpy()
        right = other if isinstance(other, int | float) else np.asarray(other)
        ufunc = getattr(np, function)
        with shape_errors("compare"):
            return ufunc(right, left) if is_reflected else ufunc(left, right)

    def __lt__(self, other: Operand) -> Array:
        return self._compare(other, "less")

    def __le__(self, other: Operand) -> Array:
        return self._compare(other, "less_equal")

    def __gt__(self, other: Operand) -> Array:
        return self._compare(other, "less", is_reflected=True)

    def __ge__(self, other: Operand) -> Array:
        return self._compare(other, "less_equal", is_reflected=True)

    def __eq__(self, other: Any) -> Any:
        return self._compare(other, "equal") if _is_numeric(other) else NotImplemented

    def __ne__(self, other: Any) -> Any:
        return ~self._compare(other, "equal") if _is_numeric(other) else NotImplemented

    __hash__ = object.__hash__

    def __invert__(self) -> Tensor:
        return _as_mask(self.eq(0))

    def __and__(self, other: Operand) -> Tensor:
        is_nonzero = ~self.eq(0)
        return _as_mask(is_nonzero.apply_mask(other))

    def __or__(self, other: Operand) -> Tensor:
        return ~(~self & ~self.coerce(other))

    __rand__ = __and__
    __ror__ = __or__

    # Element-wise functions

    def unary(self, function: str) -> Tensor:
        """function(self), for a name in `backends.functions.UNARY`."""
        x = self.as_float()
        output, backward = arithmetic.unary(self.backend, x.buffer, function)
        return record_op("unary", output, [x], backward, owns_gradients=True, function=function)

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
        clipped = self if least is None else self.binary(least, "maximum")
        return clipped if most is None else clipped.binary(most, "minimum")

    # Reductions

    def sum(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("add", axis, keepdims)

    def mean(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("add", axis, keepdims, is_mean=True)

    def max(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        """The maximum along the axes. Equal maxima share the gradient evenly."""
        return self._reduce("maximum", axis, keepdims)

    def min(self, axis: Axes = None, keepdims: bool = False) -> Tensor:
        return self._reduce("minimum", axis, keepdims)

    def argmax(self, axis: int | None = None) -> Array:
        return self.numpy().argmax(axis)  # type: ignore[return-value]

    def _reduce(self, function: str, axis: Axes, keepdims: bool, is_mean: bool = False) -> Tensor:
        """Reduce with `add`, `maximum` or `minimum`. `is_mean` divides a sum by its number of terms."""
        x = self.as_float()
        with shape_errors("reduce"):
            axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
        count = math.prod(x.shape[axis] for axis in axes)

        if function == "add":
            scale = 1 / max(count, 1) if is_mean else None
            output, backward = arithmetic.reduce_sum(x.backend, x.buffer, axes, scale)
        elif count == 0:
            raise ShapeError(f"there is no {function} of no values")
        else:
            output, backward = arithmetic.reduce_extremum(x.backend, x.buffer, function, axes)
        result = record_op("reduce", output, [x], backward, function=function, axes=axes, mean=is_mean)

        if is_mean and count == 0:
            result = result * math.nan
        if keepdims:
            return result
        return result.reshape([length for axis, length in enumerate(x.shape) if axis not in axes])

    # Shapes

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        input_shape = self.shape
        with shape_errors("reshape"):
            output = self.buffer.reshape(_unpack_ints(shape))
        output_shape = output.shape
        if output_shape == input_shape:
            return self
        result = record_op("reshape", output, [self], lambda grad_output: [grad_output.reshape(input_shape)])
        return self._mark_as_view(result, lambda array: array.reshape(output_shape))

    def flatten(self) -> Tensor:
        """Each sample as a vector: all axes but the first are merged."""
        if self.ndim == 0:
            raise ShapeError("one number has no samples to flatten")
        return self if self.ndim == 2 else self.reshape(len(self), math.prod(self.shape[1:]))

    def transpose(self, *axes: int | Sequence[int]) -> Tensor:
        """Permute the axes. As in NumPy, `axes` is the new order of them all, by default the reverse."""
        order = _unpack_ints(axes)
        if not order:
            order = tuple(reversed(range(self.ndim)))
        with shape_errors("transpose"):
            order = normalize_axis_tuple(order, self.ndim)
            if len(order) != self.ndim:
                raise ValueError(f"{order} is no order of {self.ndim} axes")
        output, backward = rearranging.transpose(self.backend, self.buffer, order)
        result = record_op("transpose", output, [self], backward, order=order)
        return self._mark_as_view(result, lambda array: array.transpose(order))

    @property
    def T(self) -> Tensor:
        return self.transpose()

    def broadcast_to(self, *shape: int | Sequence[int]) -> Tensor:
        output_shape = _unpack_ints(shape)
        with shape_errors("broadcast"):
            if np.broadcast_shapes(self.shape, output_shape) != output_shape:
                raise ValueError(f"shape {self.shape} does not fit into {output_shape}")
        output, backward = rearranging.broadcast(self.backend, self.buffer, output_shape)
        return self._mark_as_view(record_op("broadcast", output, [self], backward))

    def _mark_as_view(self, result: Tensor, view_function: ViewFunction | None = None) -> Tensor:
        """Mark `result` as made of this tensor's values, so that a boolean mask stays one.

        With a `view_function`, and outside a recording, assignments to `result` also write through to this tensor.
        """
        result._is_mask = self._is_mask
        if view_function is not None and not result._is_recorded:
            result._view_of = (self, view_function)
        return result

    # Indexing

    def take(self, indices: Operand, axis: int = 0) -> Tensor:
        """The entries along `axis` that `indices` name. In a replay, an index out of range gives NaN."""
        with shape_errors("take"):
            (axis,) = normalize_axis_tuple(axis, self.ndim)
        backend = self.backend
        if isinstance(indices, Tensor) and replay.is_recording():
            index_tensor = self.coerce(indices).convert(backend, np.int32)
        else:
            host_indices = indexing.check_indices(np.asarray(indices), axis, self.shape[axis])
            index_tensor = Tensor.wrap(backend.from_numpy(host_indices), backend)
        output, backward = rearranging.take(backend, self.buffer, index_tensor.buffer, axis)
        result = record_op("take", output, [self, index_tensor], backward, owns_gradients=True, axis=axis)
        return self._mark_as_view(result)

    def __iter__(self) -> Iterator[Tensor]:
        return (self[index] for index in range(len(self)))

    def __getitem__(self, index: Any) -> Tensor:
        if not isinstance(index, tuple):
            index = (index,)
        arrays = [item for item in index if not indexing.is_basic(item)]
        if not arrays:
            return self._slice(index)

        # One integer array among slices is a `take`, whose indices may be a recorded tensor.
        array = arrays[0]
        others_are_slices = all(item is array or item is ... or isinstance(item, slice) for item in index)
        if len(arrays) == 1 and others_are_slices and not indexing.is_boolean(array):
            items = indexing.expand_ellipsis(index, self.ndim)
            axis = next(axis for axis, item in enumerate(items) if item is array)
            items[axis] = slice(None)
            return self._slice(tuple(items)).take(array, axis)

        # For any other advanced index, NumPy works out which values it selects.
        return self.reshape(-1).take(indexing.flat_indices(self.shape)[indexing.to_numpy_index(index)])

    def _slice(self, index: indexing.Index) -> Tensor:
        basic_index = indexing.parse_basic_index(index, self.shape)
        output, backward = rearranging.strided_slice(self.backend, self.buffer, basic_index)
        result = record_op("slice", output, [self], backward, owns_gradients=True, ranges=basic_index.ranges)
        return self._mark_as_view(result.reshape(basic_index.shape), lambda array: array[index])

    def __setitem__(self, index: Any, values: Operand) -> None:
        values = self.coerce(values)
        if mode.is_grad_enabled and (self.requires_grad or values.requires_grad):
            raise GradientError(
                "assignment has no gradient: use `with no_grad():`, or build a new tensor with concatenate"
            )
        replay.refuse_while_recording("assigns to part of a tensor")

        # Graphs that used the old values keep them, so each tensor that this reaches gets a new buffer.
        index = indexing.to_numpy_index(index if isinstance(index, tuple) else (index,))
        updated = self.numpy()
        with shape_errors("assign"):
            updated[index] = values.numpy()
        self.buffer = self.backend.from_numpy(updated)
        versioning.bump_version()

        if self._view_of is not None:
            # As in NumPy, assigning to a view also changes its base.
            base, view_function = self._view_of
            offsets_in_base = np.asarray(view_function(indexing.flat_indices(base.shape)))
            base_index = np.unravel_index(offsets_in_base[index], base.shape) if base.ndim else np.newaxis
            base[base_index] = updated[index]


def as_tensor(value: Operand) -> Tensor:
    return value if isinstance(value, Tensor) else Tensor(value)


def promote(first: Tensor, *others: Operand) -> list[Tensor]:
    """The operands as float tensors of one precision: the widest among those that are tensors already."""
    tensors = [first.as_float(), *(first.coerce(other).as_float() for other in others)]
    widest = next((tensor for tensor in tensors if tensor.dtype == np.float64), None)
    if widest is None:
        return tensors
    return [tensor.convert(widest.backend, widest.dtype) for tensor in tensors]


def record_op(
    name: str, output: Array, inputs: Sequence[Tensor | None], backward: Backward | None,
    *, owns_gradients: bool = False, backend: Backend | None = None, **attributes: Any,
) -> Tensor:  # fmt: skip
    """Wrap an op's output as a tensor, and add the op to the graph and to any trace.

    `backend` defaults to the first input's. `owns_gradients` promises that `backward` returns unshared buffers.
    Export translates the op by its `name` and `attributes`.
    """
    if backend is None:
        backend = next(tensor.backend for tensor in inputs if tensor is not None)
    result = Tensor.wrap(output, backend)

    if backward is not None and mode.is_grad_enabled:
        edges = [None if tensor is None else tensor.edge() for tensor in inputs]
        if any(edge is not None for edge in edges):
            result._node = Node(edges, backward, result.backend, owns_gradients)
            result.requires_grad = True

    if mode.op_hook is not None:
        input_buffers = [None if tensor is None else tensor.buffer for tensor in inputs]
        mode.op_hook(name, input_buffers, output, attributes)
    return result


@contextlib.contextmanager
def shape_errors(action: str) -> Iterator[None]:
    """Re-raise NumPy's `ValueError` as a `ShapeError` that names the action."""
    try:
        yield
    except ValueError as error:
        raise ShapeError(f"cannot {action}: {str(error).strip()}") from None


def _as_mask(tensor: Tensor) -> Tensor:
    tensor._is_mask = True
    return tensor


def _is_numeric(value: object) -> bool:
    return isinstance(value, Tensor | int | float | list | tuple | np.ndarray | np.generic)


def _unpack_ints(arguments: tuple[Any, ...]) -> tuple[int, ...]:
    """The integers of a call that may be written as f(2, 3) or as f((2, 3))."""
    if len(arguments) == 1 and isinstance(arguments[0], Sequence):
        return tuple(arguments[0])
    return arguments
