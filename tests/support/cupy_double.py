"""A stand-in for CuPy that runs our CUDA source on the host, and refuses what CuPy refuses.

It has only the names that netapix may use. Device and host arrays do not mix; kernels take only exact types; and while
a stream is being captured, nothing may allocate, copy or call cuBLAS.
"""

import ctypes
import re
import subprocess
import sys
import types
from collections import Counter

import numpy as np

UFUNCS = "add subtract multiply divide power matmul negative abs exp log sqrt tanh sin cos sign maximum"
FUNCTIONS = f"{UFUNCS} broadcast_to concatenate split zeros"
METHODS = "reshape astype copy view sum mean max min squeeze transpose swapaxes"
OPERATORS = "add sub mul truediv pow matmul radd rsub rmul rtruediv rpow neg eq getitem"


def _unwrap(value):
    if isinstance(value, DeviceArray):
        return value.host
    if isinstance(value, np.ndarray):
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    return type(value)(map(_unwrap, value)) if isinstance(value, tuple | list) else value


def _wrap(value):
    """CuPy has no scalars: a reduction or an index gives an array of no axes."""
    if isinstance(value, list):
        return [_wrap(item) for item in value]
    return DeviceArray(np.asarray(value)) if isinstance(value, np.ndarray | np.generic) else value


def _on_device(function):
    def call(*args, **kwargs):
        state.outside_capture("an array operation")
        return _wrap(function(*_unwrap(args), **{name: _unwrap(value) for name, value in kwargs.items()}))

    return call


class DeviceArray:
    __array_ufunc__ = None
    __hash__ = None

    def __init__(self, host):
        self.host = host

    def __getattr__(self, name):
        if name in ("shape", "size", "ndim", "dtype", "strides", "nbytes", "T"):
            return _wrap(getattr(self.host, name))
        if name in METHODS.split():
            return _on_device(getattr(self.host, name))
        raise AttributeError(name)

    def __array__(self, *args, **kwargs):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`.")

    def __len__(self):
        return len(self.host)

    def __setitem__(self, index, value):
        _on_device(np.ndarray.__setitem__)(self, index, value)

    def set(self, array):
        state.outside_capture("a copy to the device")
        if not isinstance(array, np.ndarray) or (array.dtype, array.shape) != (self.dtype, self.shape):
            raise TypeError(f"cannot set {self.dtype}{self.shape} from {array!r}")
        if not self.host.flags.c_contiguous:
            raise RuntimeError("Cannot set to non-contiguous array")
        self.host[...] = array


for _name in OPERATORS.split():
    setattr(DeviceArray, f"__{_name}__", _on_device(getattr(np.ndarray, f"__{_name}__")))


class _State:
    def __init__(self):
        self.counts, self.capture, self.free, self.cards = Counter(), None, 2**34, 1

    def outside_capture(self, what):
        if self.capture is not None:
            raise RuntimeError(f"{what} is not permitted while a stream is capturing")


state = _State()


class _Stream:
    def __init__(self, non_blocking):
        self.current = False

    def __enter__(self):
        self.current = True
        return self

    def __exit__(self, *_):
        self.current = False

    def begin_capture(self):
        assert self.current, "kernels go to the current stream"
        state.capture = []

    def end_capture(self):
        calls, state.capture = state.capture, None

        def launch():
            state.counts["graphs"] += 1
            for function, arguments in calls:
                function(*arguments)

        return types.SimpleNamespace(launch=launch)


class _RawModule:
    def __init__(self, library, code):
        self._library, self._code = library, code

    def get_function(self, name):
        state.outside_capture("loading a kernel")
        parameters = re.search(rf"KERNEL {name}\((.*?)\)", self._code, re.DOTALL)[1].split(",")

        def kernel(grid, block, args):
            assert 0 < grid[0] < 2**31 and 0 < block[0] <= 1024
            # As in a real graph, only addresses are kept.
            arguments = [_argument(parameter, value) for parameter, value in zip(parameters, args, strict=True)]
            if state.capture is None:
                state.counts["launches"] += 1
                getattr(self._library, name)(*arguments)
            else:
                state.capture.append((getattr(self._library, name), arguments))

        return kernel


def _argument(parameter, value):
    if "*" not in parameter:
        scalar, passed = (np.int64, ctypes.c_longlong) if "Index" in parameter else (np.float32, ctypes.c_float)
        assert type(value) is scalar, f"{parameter} got {value!r}"
        return passed(value)
    if type(value) is np.uintp and value == 0:
        return None
    assert isinstance(value, DeviceArray), f"{parameter} got {type(value)}"
    assert value.dtype == (np.int32 if "int*" in parameter else np.float32), f"{parameter} got {value.dtype}"
    assert value.host.flags.forc, f"{parameter} is strided"
    return ctypes.c_void_p(value.host.ctypes.data)


def build_for_host(code, folder):
    (folder / "kernels.cpp").write_text(code, "utf-8")
    subprocess.run(
        ["c++", "-O2", "-Wall", "-Werror", "-shared", "-fPIC", "kernels.cpp", "-o", "kernels.so"],
        cwd=folder,
        check=True,
    )
    return ctypes.CDLL(str(folder / "kernels.so"))


def install(monkeypatch, library):
    def empty(shape, dtype):
        state.outside_capture("an allocation")
        return DeviceArray(np.full(shape, np.nan if np.dtype(dtype).kind == "f" else -1, dtype))

    def asnumpy(array):
        state.outside_capture("a copy to the host")
        state.counts["downloads"] += 1
        return _unwrap(array).copy()

    def dot(a, b, out):
        state.counts["cublas"] += 1
        assert out.host.flags.c_contiguous
        _on_device(np.dot)(a, b, out=out)

    def count_cards():
        if not state.cards:
            raise RuntimeError("cudaErrorNoDevice: no CUDA-capable device is detected")
        return state.cards

    state.__init__()
    cupy = types.ModuleType("cupy")
    vars(cupy).update({name: _on_device(getattr(np, name)) for name in FUNCTIONS.split()})
    cupy.add.at = _on_device(np.add.at)
    cupy.empty, cupy.asnumpy, cupy.dot = empty, asnumpy, dot
    cupy.asarray = lambda a, dtype=None, order=None: DeviceArray(
        np.asarray(a.host if isinstance(a, DeviceArray) else np.array(a), dtype, order)
    )
    cupy.RawModule = lambda code: _RawModule(library, code)
    runtime = types.SimpleNamespace(
        getDeviceCount=count_cards, memGetInfo=lambda: (state.free, 2**34), deviceSynchronize=lambda: None
    )
    cupy.cuda = types.SimpleNamespace(
        Stream=_Stream, Device=lambda number: types.SimpleNamespace(use=lambda: None), runtime=runtime
    )
    monkeypatch.setitem(sys.modules, "cupy", cupy)
    return state
