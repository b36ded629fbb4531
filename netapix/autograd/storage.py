"""`TensorBase`: a buffer on a device, and its conversions to Python and NumPy values.

A recording captures kernel calls for later replay without running them, so no values can be read during one.
"""

from __future__ import annotations

from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from netapix.backends import get_backend, replay
from netapix.backends.reference import Backend
from netapix.backends.types import Array, Shape
from netapix.errors import DataError, GradientError, ShapeError


class TensorBase:
    """The part of `Tensor` that holds values. It has no ops and no graph.

    Only the "reference" backend, which is plain NumPy, computes in float64. So float64 values go to that backend,
    unless the device is the GPU, where they become float32.
    """

    __slots__ = ("_is_mask", "backend", "buffer", "requires_grad")

    buffer: Array  # for kernels; unlike `Tensor.data`, it is available during a recording
    backend: Backend
    requires_grad: bool
    _is_mask: bool  # its ones and zeros stand for booleans

    def __init__(
        self, data: ArrayLike, requires_grad: bool = False, *, dtype: DTypeLike | None = None, device: str = "cpu"
    ) -> None:
        if dtype is None:
            dtype = np.float64 if getattr(data, "dtype", None) == np.float64 else np.float32
        dtype = np.dtype(dtype)
        if dtype not in (np.float32, np.float64, np.int32):
            raise DataError(f"a tensor holds float32, float64 or int32, not {dtype}")
        if requires_grad and dtype == np.int32:
            raise GradientError("a tensor of whole numbers has no gradient")
        if device == "gpu" and dtype == np.float64:
            dtype = np.float32

        try:
            array = np.asarray(data)
            values = np.asarray(array, dtype)
        except (TypeError, ValueError) as error:
            raise DataError(f"a tensor needs a regular array of numbers: {error}") from None

        backend = get_backend("reference" if values.dtype == np.float64 else device)
        self._init_from_buffer(backend.from_numpy(values), backend)
        self.requires_grad = requires_grad
        self._is_mask = data._is_mask if isinstance(data, TensorBase) else array.dtype == bool

    @classmethod
    def wrap(cls, buffer: Array, backend: Backend) -> Self:
        """A tensor that uses this buffer, without a copy."""
        if buffer.dtype == np.float64:
            backend = get_backend("reference")
        tensor = cls.__new__(cls)
        tensor._init_from_buffer(buffer, backend)
        return tensor

    def _init_from_buffer(self, buffer: Array, backend: Backend) -> None:
        """Set every slot. `Tensor` has more of them, and overrides this."""
        raise NotImplementedError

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
        """The values on the host, for immediate reading. Unlike `numpy`, it copies only from another device."""
        is_on_host = self.backend.xp is np  # `xp` is NumPy or CuPy
        if is_on_host and not replay.is_recording():  # in a recording, `numpy` raises
            return self.buffer
        return self.numpy()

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

    def __repr__(self) -> str:
        name = type(self).__name__
        if replay.is_recording():
            return f"<{name} of shape {self.shape}, being recorded>"
        arguments = [np.array2string(self.numpy(), separator=", ", prefix=name + "(")]
        if self.requires_grad:
            arguments.append("requires_grad=True")
        if self.device == "gpu":
            arguments.append("device='gpu'")
        return f"{name}({', '.join(arguments)})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __reduce__(self) -> tuple[Any, ...]:
        values = self.numpy().astype(bool) if self._is_mask else self.numpy()
        arguments = (type(self), values, self.requires_grad, self.device)
        return _rebuild_tensor, arguments, getattr(self, "__dict__", None)


def _rebuild_tensor(cls: type[TensorBase], values: Array, requires_grad: bool, device: str) -> TensorBase:
    """Recreate a copied or pickled tensor, without calling a subclass's `__init__`."""
    tensor = cls.__new__(cls)
    dtype = np.int32 if values.dtype == np.int32 else None
    TensorBase.__init__(tensor, values, requires_grad, dtype=dtype, device=device)
    return tensor
