"""Compiles the CUDA kernels, launches them, and captures runs of launches as CUDA graphs."""

import itertools
import math
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from netapix.backends import replay, types
from netapix.backends.functions import CODE, LEAK
from netapix.backends.memory import Pool
from netapix.backends.types import Array
from netapix.errors import UnavailableError

THREADS_PER_BLOCK = 256
MAX_BLOCKS = 2**16  # the kernels use grid-stride loops, so these blocks cover any count
_INSTALL_HINT = "install an NVIDIA driver and `pip install 'cupy-cuda12x[ctk]'` (13x for CUDA 13), or use --device cpu"
_LOCAL_RANK_VARIABLES = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def source() -> str:
    """The text of `kernels.cu`, preceded by the constants that it shares with the other backends."""
    integers = {name.upper(): code for name, code in CODE.items()}
    integers["AUGMENTATION_SIZE"] = types.AUGMENTATION_SIZE
    integers["COLOUR"] = types.COLOUR.start
    integers["ERASED"] = types.ERASED.start
    floats = {
        "LEAK": LEAK,
        "NORM_MOMENTUM": types.NORM_MOMENTUM,
        "CLIP_EPSILON": types.CLIP_EPSILON,
        "ERASED_GREY": types.ERASED_GREY,
    }

    enumerators = ", ".join(f"{name} = {value}" for name, value in integers.items())
    defines = [f"#define {name} {value}f" for name, value in floats.items()]
    kernels = Path(__file__).with_name("kernels.cu").read_text("utf-8")
    return "\n".join([f"enum {{ {enumerators} }};", *defines, kernels])


def signatures() -> dict[str, list[str]]:
    """Each kernel's parameter types. CUDA takes arguments as bare bytes, so each must be given exactly its type."""
    declarations = re.findall(r"^KERNEL (\w+)\(([^)]*)\)", source(), re.MULTILINE)
    return {name: [_type_of(parameter) for parameter in parameters.split(",")] for name, parameters in declarations}


def _type_of(parameter: str) -> str:
    """The word before a C parameter's name, such as `float*` in `const float* x`."""
    return parameter.split()[-2]


class DevicePool(Pool):
    """A caching allocator of GPU memory. `Pool` reuses the blocks, and this class only creates and wraps them."""

    def __init__(self, cupy: Any) -> None:
        super().__init__()
        self._cupy = cupy

    def _new_block(self, size: int) -> Array:
        return self._cupy.empty((size,), np.uint8)

    def _wrap_block(self, block: Array, count: int) -> Array:
        return self._cupy.ndarray((count,), np.float32, block.data)


def untracked_view(buffer: Array) -> Array:
    """The buffer or, while launches are recorded for replay, an alias of it that does not stop the pool's reuse."""
    if not replay.is_recording():
        return buffer
    return type(buffer)(buffer.shape, buffer.dtype, buffer.data, buffer.strides)  # type: ignore[arg-type]


def _to_c_argument(c_type: str, value: Any) -> Any:
    """`value` as the kernel's type: `Index` (an int64), `float`, or else a pointer."""
    if c_type == "Index":
        return np.int64(value)
    if c_type == "float":
        return np.float32(value)
    return np.uintp(0) if value is None else untracked_view(value)


@dataclass
class KernelLaunch:
    kernel: Any
    block_count: int
    arguments: tuple[Any, ...]

    def __call__(self) -> None:
        self.kernel((self.block_count,), (THREADS_PER_BLOCK,), self.arguments)


class CudaDevice:
    """This process's GPU, with the compiled kernels. Under MPI, a node's processes take its GPUs in rotation."""

    def __init__(self) -> None:
        try:
            import cupy
        except ImportError:
            raise UnavailableError(f"the GPU needs CuPy: {_INSTALL_HINT}") from None
        self.cupy = cupy
        self._signatures = signatures()
        try:
            rank = next((int(os.environ[name]) for name in _LOCAL_RANK_VARIABLES if name in os.environ), 0)
            cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
            module = cupy.RawModule(code=source())
            self._kernels = {name: module.get_function(name) for name in self._signatures}
        except Exception as error:  # the driver, the runtime and the compiler each have their own kinds
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise UnavailableError(f"CuPy cannot use a GPU ({cause}): {_INSTALL_HINT}") from None

    def launch(self, name: str, count: int, *arguments: Array | float | None) -> None:
        """Run or record a kernel that makes `count` results. None is passed as a null pointer."""
        typed_arguments = zip(self._signatures[name], (count, *arguments), strict=True)
        c_arguments = tuple(_to_c_argument(c_type, value) for c_type, value in typed_arguments)
        block_count = max(1, min(math.ceil(count / THREADS_PER_BLOCK), MAX_BLOCKS))
        replay.submit(KernelLaunch(self._kernels[name], block_count, c_arguments))

    def compile(self, tape: replay.Tape) -> replay.Replay:
        """A function that replays the recorded calls on `tape`, with a CUDA graph for each run of our kernels.

        CuPy cannot capture cuBLAS, so those calls are made between the graphs.
        """
        calls: list[replay.Call] = []
        for is_capturable, group in itertools.groupby(tape.calls, lambda call: isinstance(call, KernelLaunch)):
            run = list(group)
            if is_capturable and len(run) > 1:
                calls.append(_CudaGraph(self.cupy, run))
            else:
                calls.extend(run)
        return replay.in_sequence(calls)


class _CudaGraph:
    def __init__(self, cupy: Any, launches: list[replay.Call]) -> None:
        self._launches = launches  # a graph holds only the addresses of their buffers
        with cupy.cuda.Stream(non_blocking=True) as stream:  # the default stream cannot be captured
            stream.begin_capture()
            for launch in launches:
                launch()
            self._graph = stream.end_capture()

    def __call__(self) -> None:
        self._graph.launch()
