"""The processor that kernels are compiled for, and the vector registers that it has."""

import os
from typing import NamedTuple

import llvmlite.binding as llvm

from netapix.errors import ConfigError, suggestion


class InstructionSet(NamedTuple):
    lanes: int  # float32 values in a vector register
    # The rows of a GEMM tile that is 1, 2, ... vectors wide. Its accumulators, a row of B and one value of A must fit
    # the vector registers, and a pointer per row the general ones.
    tile_rows: tuple[int, ...]


INSTRUCTION_SETS = {
    "avx512": InstructionSet(16, (10, 10, 8, 6)),
    "avx2": InstructionSet(8, (10, 6)),
    "neon": InstructionSet(4, (12, 12, 8)),
    "sse": InstructionSet(4, (8, 4)),
}


def _host_features() -> str:
    try:
        return llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot read them on every system
        return ""


TRIPLE: str = llvm.get_process_triple()
CPU: str = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
FEATURES: str = os.environ.get("NUMBA_CPU_FEATURES", "" if "NUMBA_CPU_NAME" in os.environ else _host_features())
IS_X86 = TRIPLE.startswith("x86_64")
IS_ARM = TRIPLE.startswith(("aarch64", "arm64"))


def has(*features: str) -> bool:
    """True if the processor has all these features, by LLVM's names for them."""
    return {f"+{feature}" for feature in features} <= set(FEATURES.split(","))


def _choose_instruction_set() -> str:
    # LLVM runs any vector width on any processor, which lets one machine test them all.
    forced = os.environ.get("NETAPIX_SIMD")
    if forced:
        if forced not in INSTRUCTION_SETS:
            raise ConfigError(f"NETAPIX_SIMD is '{forced}'; {suggestion(forced, INSTRUCTION_SETS)}")
        return forced
    if has("avx512f"):
        return "avx512"
    if has("avx"):  # AVX alone has the same 8 lanes
        return "avx2"
    return "neon" if IS_ARM else "sse"


NAME = _choose_instruction_set()
LANES, TILE_ROWS = INSTRUCTION_SETS[NAME]
HAS_BF16 = NAME == "avx512" and has("avx512bf16")
