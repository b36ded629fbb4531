"""Loading the CUDA kernels, launching them, and replaying launches as CUDA graphs."""

import itertools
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

BLOCK = 256
MOST_BLOCKS = 2**16
_INSTALL = "install an NVIDIA driver and `pip install 'cupy-cuda12x[ctk]'` (13x for CUDA 13), or use --device cpu"
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def source() -> str:
    """`kernels.cu`, after the constants that it shares with the other backends."""
    whole = {name.upper(): code for name, code in CODE.items()}
    whole |= {"AUGMENTATION_SIZE": types.AUGMENTATION_SIZE, "COLOUR": types.COLOUR.start, "ERASED": types.ERASED.start}
    lines = [f"enum {{ {', '.join(f'{name} = {value}' for name, value in whole.items())} }};"]
    lines += [f"#define LEAK {LEAK}f", f"#define NORM_MOMENTUM {types.NORM_MOMENTUM}f"]
    return "\n".join([*lines, Path(__file__).with_name("kernels.cu").read_text("utf-8")])


def signatures() -> dict[str, list[str]]:
    """Each kernel's parameter types. CUDA takes arguments as bare bytes, so each must be given exactly its type."""
    found = re.findall(r"^KERNEL (\w+)\(([^)]*)\)", source(), re.MULTILINE)
    return {name: [parameter.split()[-2] for parameter in parameters.split(",")] for name, parameters in found}


class DevicePool(Pool):
    def __init__(self, cupy: Any) -> None:
        super().__init__()
        self._cupy = cupy

    def _allocate(self, size: int) -> Array:
        return self._cupy.empty((size,), np.uint8)

    def _lease(self, block: Array, count: int) -> Array:
        return self._cupy.ndarray((count,), np.float32, block.data)


def held(buffer: Array) -> Array:
    """For a recorded call to keep: the buffer's memory, without the lease that stops a later one from reusing it."""
    if replay.state.tape is None:
        return buffer
    return type(buffer)(buffer.shape, buffer.dtype, buffer.data, buffer.strides)  # type: ignore[arg-type]


def _argument(kind: str, value: Any) -> Any:
    if kind == "Index":
        return np.int64(value)
    if kind == "float":
        return np.float32(value)
    return np.uintp(0) if value is None else held(value)


@dataclass
class Launch:
    kernel: Any
    blocks: int
    arguments: tuple[Any, ...]

    def __call__(self) -> None:
        self.kernel((self.blocks,), (BLOCK,), self.arguments)


class Card:
    def __init__(self) -> None:
        try:
            import cupy
        except ImportError:
            raise UnavailableError(f"the GPU needs CuPy: {_INSTALL}") from None
        self.cupy = cupy
        self._signatures = signatures()
        try:
            rank = next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), 0)
            cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
            module = cupy.RawModule(code=source())
            self._kernels = {name: module.get_function(name) for name in self._signatures}
        except Exception as error:  # the driver, the runtime and the compiler each have their own kinds
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise UnavailableError(f"CuPy cannot use a GPU ({cause}): {_INSTALL}") from None

    def launch(self, name: str, count: int, *arguments: Any) -> None:
        typed = tuple(_argument(*pair) for pair in zip(self._signatures[name], (count, *arguments), strict=True))
        replay.submit(Launch(self._kernels[name], max(1, min(-(-count // BLOCK), MOST_BLOCKS)), typed))

    def compile(self, tape: replay.Tape) -> replay.Replay:
        """Each run of our own kernels becomes a graph. CuPy refuses to capture cuBLAS, so its calls stay between."""
        calls: list[replay.Call] = []
        for ours, group in itertools.groupby(tape.calls, lambda call: isinstance(call, Launch)):
            run = list(group)
            calls += [_Graph(self.cupy, run)] if ours and len(run) > 1 else run
        return replay.in_sequence(calls)


class _Graph:
    def __init__(self, cupy: Any, launches: list[replay.Call]) -> None:
        self._launches = launches  # a graph holds only the addresses of their buffers
        with cupy.cuda.Stream(non_blocking=True) as stream:  # the default stream cannot be captured
            stream.begin_capture()
            for launch in launches:
                launch()
            self._graph = stream.end_capture()

    def __call__(self) -> None:
        self._graph.launch()
