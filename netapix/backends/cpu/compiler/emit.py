"""Helpers that emit LLVM IR, shared by the GEMM microkernel and the `simd` intrinsics."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from llvmlite import ir

from netapix.backends.cpu.compiler.target import HAS_MASKS, LANES

Value: TypeAlias = Any  # llvmlite has no types
Builder: TypeAlias = Any

ALIGNMENT = 4  # bytes: a vector may start at any float
I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
VECTOR = ir.VectorType(F32, LANES)
INT_VECTOR = ir.VectorType(I32, LANES)
ZERO = ir.Constant(VECTOR, [0.0] * LANES)
SUFFIX = f"v{LANES}f32"


def intrinsic(builder: Builder, name: str, return_type: Value, *arguments: Value, **options: Any) -> Value:
    """Call the function `name`, and declare it first if the module has not yet."""
    function = builder.module.globals.get(name)
    if function is None:
        signature = ir.FunctionType(return_type, [argument.type for argument in arguments])
        function = ir.Function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def int_constant(value: int) -> Value:
    """A vector with this int32 in every lane."""
    return ir.Constant(INT_VECTOR, [value] * LANES)


def shuffle(builder: Builder, a: Value, b: Value, lanes: Iterable[int]) -> Value:
    return builder.shuffle_vector(a, b, ir.Constant(INT_VECTOR, list(lanes)))


def splat(builder: Builder, scalar: Value) -> Value:
    undefined = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return shuffle(builder, builder.insert_element(undefined, scalar, I32(0)), undefined, [0] * LANES)


class _Bfloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_BFLOAT_VECTOR = ir.VectorType(_Bfloat(), 2 * LANES)


def multiply_add(builder: Builder, a: Value, b: Value, accumulator: Value, is_bf16: bool) -> Value:
    """accumulator + a·b. If `is_bf16`, each lane of `a` and `b` is two bfloat16, and both products are added."""
    if not is_bf16:
        return intrinsic(builder, f"llvm.fmuladd.{SUFFIX}", VECTOR, a, b, accumulator)
    halves = (builder.bitcast(operand, _BFLOAT_VECTOR) for operand in (a, b))
    return intrinsic(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, accumulator, *halves)


def first_lanes(builder: Builder, count: Value) -> Value:
    """A mask that is true in the first `count` lanes."""
    lanes = ir.Constant(INT_VECTOR, list(range(LANES)))
    return builder.icmp_signed("<", lanes, splat(builder, builder.trunc(count, I32)))


def load(builder: Builder, address: Value, count: Value = None) -> Value:
    """Load a vector, or only its first `count` lanes."""
    pointer = builder.bitcast(address, VECTOR.as_pointer())
    if count is None:
        return builder.load(pointer, align=ALIGNMENT)

    def masked_load() -> Value:
        mask = first_lanes(builder, count)
        return intrinsic(builder, f"llvm.masked.load.{SUFFIX}.p0", VECTOR, pointer, I32(ALIGNMENT), mask, ZERO)

    if HAS_MASKS:
        return masked_load()
    # Without mask registers a partial access is slow, so full vectors branch around it.
    merge_block = builder.append_basic_block()
    incoming = []
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (full_branch, partial_branch):
        with full_branch:
            incoming.append((builder.load(pointer, align=ALIGNMENT), builder.block))
            builder.branch(merge_block)
        with partial_branch:
            incoming.append((masked_load(), builder.block))
            builder.branch(merge_block)
    builder.unreachable()
    builder.position_at_end(merge_block)
    merged = builder.phi(VECTOR)
    for value, block in incoming:
        merged.add_incoming(value, block)
    return merged


def store(builder: Builder, address: Value, value: Value, count: Value = None) -> None:
    """Store a vector, or only its first `count` lanes."""
    pointer = builder.bitcast(address, VECTOR.as_pointer())
    if count is None:
        builder.store(value, pointer, align=ALIGNMENT)
        return

    def masked_store() -> None:
        mask = first_lanes(builder, count)
        intrinsic(builder, f"llvm.masked.store.{SUFFIX}.p0", ir.VoidType(), value, pointer, I32(ALIGNMENT), mask)

    if HAS_MASKS:
        masked_store()
        return
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (full_branch, partial_branch):
        with full_branch:
            builder.store(value, pointer, align=ALIGNMENT)
        with partial_branch:
            masked_store()


def prefetch(builder: Builder, address: Value, level: int = 2) -> None:
    """Prefetch data for reading, into the cache of this level."""
    pointer = builder.bitcast(address, ir.IntType(8).as_pointer())
    for_reading = I32(0)
    locality = I32(4 - level)  # for LLVM, 3 is the first level and 2 the second
    data_cache = I32(1)
    intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, for_reading, locality, data_cache)


def entry_point(name: str) -> tuple[Builder, Value]:
    """Start a function with the signature that all kernels share: a pointer to their arguments, a word each."""
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), name)
    return ir.IRBuilder(function.append_basic_block()), function.args[0]


def load_element(builder: Builder, pointer: Value, index: int) -> Value:
    return builder.load(builder.gep(pointer, [I64(index)]))
