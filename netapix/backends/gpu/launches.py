"""Loading the CUDA kernels, launching them, and replaying launches as CUDA graphs."""

import itertools
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from netapix.backends import replay, types
from netapix.errors import UnavailableError

BLOCK, MOST_BLOCKS = 256, 2**16
_INSTALL = "install an NVIDIA driver and `pip install cupy-cuda12x` (cupy-cuda13x for CUDA 13), or use --device cpu"
_LOCAL_RANKS = ("OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")


def source() -> str:
    """`kernels.cu`, after the constants that it shares with the other backends."""
    enums = (
        f"enum {{ {', '.join(map(str.upper, names))} }};" for names in (types.POINTWISE, types.LOSSES, types.RULES)
    )
    numbers = (f"#define {name} {getattr(types, name)!r}f" for name in ("LEAK", "NORM_EPSILON", "NORM_MOMENTUM"))
    return "\n".join([*enums, *numbers, Path(__file__).with_name("kernels.cu").read_text("utf-8")])


def signatures() -> dict[str, list[str]]:
    """Each kernel's parameter types. CUDA takes arguments as bare bytes, so each must be given exactly its type."""
    found = re.findall(r"^KERNEL (\w+)\(([^)]*)\)", source(), re.MULTILINE)
    return {name: [parameter.split()[-2] for parameter in parameters.split(",")] for name, parameters in found}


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
        self.cupy, self._signatures = cupy, signatures()
        try:
            rank = next((int(os.environ[name]) for name in _LOCAL_RANKS if name in os.environ), 0)
            cupy.cuda.Device(rank % cupy.cuda.runtime.getDeviceCount()).use()
            module = cupy.RawModule(code=source())
            self._kernels = {name: module.get_function(name) for name in self._signatures}
        except Exception as error:  # the driver, the runtime and the compiler each have their own kinds
            cause = (str(error).strip() or type(error).__name__).splitlines()[0]
            raise UnavailableError(f"CuPy cannot use a GPU ({cause}): {_INSTALL}") from None

    def launch(self, name: str, count: int, *arguments: Any) -> None:
        typed = tuple(
            np.int64(value)
            if kind == "Index"
            else np.float32(value)
            if kind == "float"
            else np.uintp(0)
            if value is None
            else value
            for kind, value in zip(self._signatures[name], (count, *arguments), strict=True)
        )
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
