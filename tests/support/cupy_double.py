"""A stand-in for CuPy that runs our CUDA source on the host, and refuses what CuPy refuses.

It has only the names that netapix may use. Device and host arrays do not mix; kernels take only exact types; and while
a stream is being captured, nothing may allocate, copy or call cuBLAS.
"""

import ctypes
import functools
import re
import subprocess
import sys
import types
from collections import Counter

import numpy as np

ATTRIBUTES = ("shape", "size", "ndim", "dtype", "strides", "nbytes", "T")
METHODS = ("reshape", "astype", "copy", "view")
OPERATORS = ("__add__", "__getitem__")


def _unwrap(value):
    """`value` with each device array replaced by its host array. A NumPy array is refused, as CuPy refuses it."""
    if isinstance(value, DeviceArray):
        return value.host
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(map(_unwrap, value)) if isinstance(value, tuple | list) else value


def _wrap(value, parent=None):
    """A NumPy result as a device array. A view keeps the array that owns its memory alive.

    CuPy has no scalars, so a NumPy scalar becomes an array of no axes.
    """
    if not isinstance(value, np.ndarray | np.generic):
        return value
    array = object.__new__(DeviceArray)
    array.host = np.asarray(value)
    array.base = None
    if isinstance(parent, DeviceArray) and np.may_share_memory(array.host, parent.host):
        array.base = parent if parent.base is None else parent.base
    return array


def _on_device(function):
    """A NumPy function as one on device arrays."""

    def call(*args, **kwargs):
        state.require_no_capture("an array operation")
        host_kwargs = {name: _unwrap(value) for name, value in kwargs.items()}
        return _wrap(function(*_unwrap(args), **host_kwargs), parent=args[0])

    return call


class DeviceArray:
    """Stands in for `cupy.ndarray`."""

    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, shape, dtype, memptr, strides=None):
        """A new array on existing memory, which it keeps alive. It is no view, so it has no base."""
        start = np.lib.stride_tricks.as_strided(memptr, (memptr.size,), (memptr.itemsize,)).view(dtype)
        self.host = np.lib.stride_tricks.as_strided(start, shape, strides or np.empty(shape, dtype).strides)
        self.base = None

    @property
    def data(self):
        return self.host

    def __getattr__(self, name):
        if name in ATTRIBUTES:
            return _wrap(getattr(self.host, name), self)
        if name in METHODS:
            return functools.partial(_on_device(getattr(np.ndarray, name)), self)
        raise AttributeError(name)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __len__(self):
        return len(self.host)

    def __setitem__(self, index, value):
        _on_device(np.ndarray.__setitem__)(self, index, value)

    def set(self, array):
        state.require_no_capture("a copy to the device")
        if not isinstance(array, np.ndarray) or (array.dtype, array.shape) != (self.dtype, self.shape):
            raise TypeError(f"cannot set {self.dtype}{self.shape} from {array!r}")
        if not self.host.flags.c_contiguous:
            raise RuntimeError("Cannot set to non-contiguous array")
        self.host[...] = array


for _name in OPERATORS:
    setattr(DeviceArray, _name, _on_device(getattr(np.ndarray, _name)))


class _DeviceState:
    """The fake GPU: counters of what was done, any capture in progress, and the sizes that tests may change."""

    def __init__(self):
        self.counts = Counter()
        self.capture = None
        self.free = 2**34
        self.cards = 1
        self.total = 2**34

    def require_no_capture(self, action):
        if self.capture is not None:
            raise RuntimeError(f"{action} is not permitted while a stream is capturing")


state = _DeviceState()


class _Stream:
    def __init__(self, non_blocking):
        self.is_current = False

    def __enter__(self):
        self.is_current = True
        return self

    def __exit__(self, *_):
        self.is_current = False

    def begin_capture(self):
        assert self.is_current, "kernels go to the current stream"
        state.capture = []

    def end_capture(self):
        calls = state.capture
        state.capture = None

        def launch():
            state.counts["graphs"] += 1
            for function, arguments in calls:
                function(*arguments)

        return types.SimpleNamespace(launch=launch)


class _RawModule:
    def __init__(self, library, code):
        self._library = library
        self._code = code

    def get_function(self, name):
        state.require_no_capture("loading a kernel")
        parameters = re.search(rf"KERNEL {name}\((.*?)\)", self._code, re.DOTALL)[1].split(",")

        def kernel(grid, block, args):
            assert 0 < grid[0] < 2**31 and 0 < block[0] <= 1024
            # As in a real graph, only addresses are kept.
            arguments = [_to_ctypes(parameter, value) for parameter, value in zip(parameters, args, strict=True)]
            if state.capture is None:
                state.counts["launches"] += 1
                getattr(self._library, name)(*arguments)
            else:
                state.capture.append((getattr(self._library, name), arguments))

        return kernel


def _to_ctypes(parameter, value):
    if "*" not in parameter:
        numpy_type, c_type = (np.int64, ctypes.c_longlong) if "Index" in parameter else (np.float32, ctypes.c_float)
        assert type(value) is numpy_type, f"{parameter} got {value!r}"
        return c_type(value)
    if type(value) is np.uintp and value == 0:
        return None
    assert isinstance(value, DeviceArray), f"{parameter} got {type(value)}"
    dtypes = {"float*": np.float32, "int*": np.int32, "Index*": np.int64, "char*": np.uint8}
    assert value.dtype == dtypes[parameter.split()[-2]], f"{parameter} got {value.dtype}"
    assert value.host.flags.forc, f"{parameter} is strided"
    return ctypes.c_void_p(value.host.ctypes.data)


def build_for_host(code, folder):
    """Compile the CUDA source as C++, and load it."""
    (folder / "kernels.cpp").write_text(code, "utf-8")
    subprocess.run(
        ["c++", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "kernels.cpp", "-o", "kernels.so"],
        cwd=folder,
        check=True,
    )
    return ctypes.CDLL(str(folder / "kernels.so"))


def install(monkeypatch, library):
    """Make `import cupy` give the double, with the kernels of `library`. Returns its state."""

    def empty(shape, dtype):
        state.require_no_capture("an allocation")
        array = np.empty(shape, dtype)
        array.reshape(-1).view(np.uint8)[:] = 255  # NaN, or -1

        return _wrap(array)

    def asnumpy(array):
        state.require_no_capture("a copy to the host")
        state.counts["downloads"] += 1
        return _unwrap(array).copy()

    def dot(a, b, out):
        state.counts["cublas"] += 1
        assert out.host.flags.c_contiguous
        _on_device(np.dot)(a, b, out=out)

    def device_count():
        if not state.cards:
            raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
        return state.cards

    state.__init__()
    cupy = types.ModuleType("cupy")
    cupy.ndarray = DeviceArray
    cupy.__version__ = "double"
    cupy.empty = empty
    cupy.asnumpy = asnumpy
    cupy.dot = dot
    cupy.RawModule = lambda code: _RawModule(library, code)
    runtime = types.SimpleNamespace(
        getDeviceCount=device_count, memGetInfo=lambda: (state.free, state.total), deviceSynchronize=lambda: None
    )
    cupy.cuda = types.SimpleNamespace(
        Stream=_Stream, Device=lambda number: types.SimpleNamespace(use=lambda: None), runtime=runtime
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return state
