"""The intrinsics that kernels are written in: vectors, pointers, and a few instructions that numba does not offer.

These are declarations only. `lowering` implements them when a kernel is compiled, so that a process with a warm cache
never imports numba.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, Self, TypeAlias, TypeVar

from netapix.backends.cpu.compiler.target import LANES

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

ROUNDING_BIAS = 1.5 * 2**23  # adding this to a float32 pushes its fraction out, so subtracting it again rounds
Constant: TypeAlias = int  # a kernel argument that is compiled in: each value gets its own machine code
PENDING_INLINE_FUNCTIONS: list[Callable[..., Any]] = []  # not yet registered with numba


def inline(function: F) -> F:
    """Decorate a helper that kernels call. It is compiled into each of them."""
    PENDING_INLINE_FUNCTIONS.append(function)
    return function


class LaneMask(Protocol):
    """One truth value per lane."""


class Vector(Protocol):
    """`LANES` float32 values in one register. A scalar operand is broadcast to every lane."""

    def __add__(self, other: Vector | float) -> Vector: ...
    def __sub__(self, other: Vector | float) -> Vector: ...
    def __mul__(self, other: Vector | float) -> Vector: ...
    def __truediv__(self, other: Vector | float) -> Vector: ...
    def __radd__(self, other: float) -> Vector: ...
    def __rsub__(self, other: float) -> Vector: ...
    def __rmul__(self, other: float) -> Vector: ...
    def __rtruediv__(self, other: float) -> Vector: ...
    def __lt__(self, other: Vector | float) -> LaneMask: ...
    def __gt__(self, other: Vector | float) -> LaneMask: ...
    def __neg__(self) -> Vector: ...
    def __abs__(self) -> Vector: ...


class Pointer(Protocol[T]):
    def __add__(self, elements: int) -> Self: ...
    def __getitem__(self, index: int) -> T: ...
    def __setitem__(self, index: int, value: T) -> None: ...


Floats: TypeAlias = Pointer[float]  # float32
Bytes: TypeAlias = Pointer[int]  # uint8
Ints: TypeAlias = Pointer[int]  # int32
Words: TypeAlias = Pointer[int]  # int64


def _compiled_only() -> Any:
    raise TypeError("this instruction exists only inside a compiled kernel")


def load(source: Floats, count: int = LANES) -> Vector:
    """Load a vector. If `count` is below `LANES`, only that many lanes are read, and the rest are zero."""
    return _compiled_only()


def store(target: Floats, value: Vector, count: int = LANES) -> None:
    """Store a vector. If `count` is below `LANES`, only that many lanes are written."""
    _compiled_only()


def prefetch(source: Floats) -> None:
    """Start to bring a cache line in. Any address will do."""
    _compiled_only()


def splat(value: float) -> Vector:
    """A vector with `value` in every lane."""
    return _compiled_only()


def first_lanes(count: int) -> LaneMask:
    """True in the first `count` lanes."""
    return _compiled_only()


def equal(a: Vector, b: Vector | float) -> LaneMask:
    return _compiled_only()


def where(mask: LaneMask, if_true: Vector | float, if_false: Vector | float) -> Vector:
    return _compiled_only()


def maximum(a: Vector, b: Vector) -> Vector:
    """The larger in each lane, or NaN if either is."""
    return _compiled_only()


def sqrt(x: Vector) -> Vector:
    return _compiled_only()


def power(a: Vector, b: Vector) -> Vector:
    """a ** b by the C library, a lane at a time."""
    return _compiled_only()


def power_of_two(exponent: Vector) -> Vector:
    """2 ** exponent for whole numbers from -127, which gives 0, to 128, which gives infinity."""
    return _compiled_only()


def exponent_of(x: Vector) -> Vector:
    """The whole number n for which a positive x lies in [2ⁿ, 2ⁿ⁺¹)."""
    return _compiled_only()


def pack_bfloat16(low: Vector, high: Vector) -> Vector:
    """Round both to bfloat16, into the halves of each lane. The result can only be stored, for a bfloat16 tile."""
    return _compiled_only()


def store_int8(target: Floats, value: Vector) -> None:
    """Round to the nearest integers, and store their lowest bytes: a quarter of a vector."""
    _compiled_only()


def store_int16(target: Floats, value: Vector) -> None:
    """Round to the nearest integers, and store their lowest 16 bits: half of a vector."""
    _compiled_only()


def load_int32(source: Floats) -> Vector:
    """Load a vector of int32, and convert them to floats."""
    return _compiled_only()


def hadamard_transform(x: Vector) -> Vector:
    """The Walsh-Hadamard transform of the lanes, in Sylvester's order and not normalised."""
    return _compiled_only()


def lane_sum(x: Vector) -> float:
    return _compiled_only()


def lane_max(x: Vector) -> float:
    """The largest lane that is not NaN."""
    return _compiled_only()


def transpose_square(source: Floats, stride: int, rows: int, columns: int, target: Floats, out_stride: int) -> None:
    """Transpose the first `rows` by `columns` values, at most `LANES` of each, in registers."""
    _compiled_only()


def words_at(address: int) -> Words:
    """An integer address as a pointer to int64."""
    return _compiled_only()


def call_address(function: int, arguments: int) -> None:
    """Call the kernel at the address `function`, with the argument block at the address `arguments`."""
    _compiled_only()


def atomic_load(word: Words) -> int:
    """Read a word that another thread writes, with acquire ordering: all its earlier writes become visible."""
    return _compiled_only()


def atomic_exchange(word: Words, value: int) -> int:
    """Replace a word atomically and return what it held. Other threads then see all that this one wrote before."""
    return _compiled_only()


def atomic_add(word: Words, value: int) -> int:
    """Add to a word atomically and return what it held."""
    return _compiled_only()


def pause() -> None:
    """Tell the processor that this thread is waiting in a loop."""
    _compiled_only()


def flush_denormals() -> int:
    """Make this thread treat denormal numbers, which can be 100 times slower, as zero. Returns the previous mode."""
    return _compiled_only()


def restore_float_mode(mode: int) -> None:
    _compiled_only()
