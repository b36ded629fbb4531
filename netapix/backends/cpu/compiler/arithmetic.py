"""The kinds of number that a matrix product can multiply, and this processor's instructions for the integer ones.

Every operand is an array of 32-bit *words*. A word is one float32, two bfloat16, two int16 or four int8, and one
multiply-add sums the products of all its values into a 32-bit accumulator.
"""

from enum import IntEnum
from typing import NamedTuple

from netapix.backends.cpu.compiler import target


class Arithmetic(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    INT16 = 2
    INT8 = 3

    @property
    def values_per_word(self) -> int:
        return {Arithmetic.FLOAT32: 1, Arithmetic.BFLOAT16: 2, Arithmetic.INT16: 2, Arithmetic.INT8: 4}[self]

    @property
    def is_integer(self) -> bool:
        return self in (Arithmetic.INT16, Arithmetic.INT8)


class DotProduct(NamedTuple):
    """How a processor multiplies words of integers."""

    instruction: str
    cost: float  # its time, in float32 multiply-adds


_VNNI = {Arithmetic.INT16: DotProduct("vpdpwssd", 1), Arithmetic.INT8: DotProduct("vpdpbusd", 1)}
_WITHOUT_VNNI = {Arithmetic.INT16: DotProduct("vpmaddwd", 1.4), Arithmetic.INT8: DotProduct("vpmaddubsw", 2.2)}
_ARM = {Arithmetic.INT8: DotProduct("sdot", 1)}  # its 16-bit multiply-adds are no wider than the float32 ones


def _find_dot_products() -> dict[Arithmetic, DotProduct]:
    if target.NAME == "avx512" and target.has("avx512bw"):
        return _VNNI if target.has("avx512vnni") else _WITHOUT_VNNI
    if target.NAME == "avx2" and target.has("avx2"):
        return _VNNI if target.has("avxvnni") or target.has("avx512vnni", "avx512vl") else _WITHOUT_VNNI
    if target.NAME == "neon" and (target.has("dotprod") or target.CPU.startswith("apple")):
        return _ARM
    return {}


DOT_PRODUCTS = _find_dot_products()  # only those that are faster than float32
# x86 multiplies unsigned bytes of A by signed bytes of B. Arm's are both signed.
MIN_ACTIVATION_BYTE = -128 if DOT_PRODUCTS is _ARM else 0
# `vpmaddubsw` first adds each two products in 16 bits, where they saturate unless the two weights are small enough.
SATURATES_BYTE_PAIRS = DOT_PRODUCTS is _WITHOUT_VNNI
