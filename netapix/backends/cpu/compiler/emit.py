"""Helpers that emit LLVM IR, shared by the GEMM microkernel and the `simd` intrinsics."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from llvmlite import ir

from netapix.backends.cpu.compiler import target
from netapix.backends.cpu.compiler.arithmetic import DOT_PRODUCTS, Arithmetic
from netapix.backends.cpu.compiler.target import LANES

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
_SHORT_VECTOR = ir.VectorType(ir.IntType(16), 2 * LANES)
_BYTE_VECTOR = ir.VectorType(ir.IntType(8), 4 * LANES)


def add(builder: Builder, a: Value, b: Value, arithmetic: Arithmetic) -> Value:
    """The sum of two vectors of accumulators. Like all words, those of integer products are typed as floats."""
    if not arithmetic.is_integer:
        return builder.fadd(a, b)
    total = builder.add(builder.bitcast(a, INT_VECTOR), builder.bitcast(b, INT_VECTOR))
    return builder.bitcast(total, VECTOR)


def multiply_add(builder: Builder, a: Value, b: Value, accumulator: Value, arithmetic: Arithmetic) -> Value:
    """accumulator + a·b, where a·b is the dot product of the values in each lane's two words."""
    if arithmetic is Arithmetic.FLOAT32:
        return intrinsic(builder, f"llvm.fmuladd.{SUFFIX}", VECTOR, a, b, accumulator)
    if arithmetic is Arithmetic.BFLOAT16:
        halves = (builder.bitcast(operand, _BFLOAT_VECTOR) for operand in (a, b))
        return intrinsic(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, accumulator, *halves)

    instruction = DOT_PRODUCTS[arithmetic].instruction
    if instruction == "sdot":
        return _accumulate(builder, "sdot $0.4s, $2.16b, $3.16b", accumulator, a, b)
    if instruction in ("vpdpwssd", "vpdpbusd"):
        encoding = "" if target.has("avx512vnni") else "{vex} "
        return _accumulate(builder, f"{encoding}{instruction} $3, $2, $0", accumulator, a, b)
    if instruction == "vpmaddubsw":
        a = _x86_multiply_pairs(builder, a, b, _BYTE_VECTOR)
        b = ir.Constant(_SHORT_VECTOR, [1] * 2 * LANES)  # multiplying by ones widens the sums
    products = _x86_multiply_pairs(builder, a, b, _SHORT_VECTOR)
    return _accumulate(builder, "vpaddd $2, $0, $0", accumulator, products)


def _accumulate(builder: Builder, assembly: str, accumulator: Value, *operands: Value) -> Value:
    """One instruction that updates the accumulator `$0`, from operands `$2` on.

    It is assembly because LLVM would split or reorder integer sums to shorten their latency, which a tile has hidden
    already, and would then run out of registers.
    """
    register = "w" if target.IS_ARM else "v"
    constraints = ",".join([f"={register}", "0", *[register] * len(operands)])
    arguments = [accumulator, *operands]
    signature = ir.FunctionType(VECTOR, [argument.type for argument in arguments])
    return builder.asm(signature, assembly, constraints, arguments, side_effect=False)


def _x86_multiply_pairs(builder: Builder, a: Value, b: Value, operand_type: Value) -> Value:
    """Multiply bytes or 16-bit integers, and add each two neighbouring products, in integers of twice the width."""
    if operand_type is _BYTE_VECTOR:
        name = "avx512.pmaddubs.w.512" if target.NAME == "avx512" else "avx2.pmadd.ub.sw"
        return_type = _SHORT_VECTOR
    else:
        name = "avx512.pmaddw.d.512" if target.NAME == "avx512" else "avx2.pmadd.wd"
        return_type = INT_VECTOR
    operands = (builder.bitcast(operand, operand_type) for operand in (a, b))
    return intrinsic(builder, f"llvm.x86.{name}", return_type, *operands)


def first_lanes(builder: Builder, count: Value) -> Value:
    """A mask that is true in the first `count` lanes."""
    lanes = ir.Constant(INT_VECTOR, list(range(LANES)))
    return builder.icmp_signed("<", lanes, splat(builder, builder.trunc(count, I32)))


def load(builder: Builder, address: Value, count: Value = None) -> Value:
    """Load a vector, or only its first `count` lanes."""
    pointer = builder.bitcast(address, VECTOR.as_pointer())
    if count is None:
        return builder.load(pointer, align=ALIGNMENT)

    # A partial access is slow, even with mask registers, so full vectors branch around it.
    merge_block = builder.append_basic_block()
    incoming = []
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (full_branch, partial_branch):
        with full_branch:
            incoming.append((builder.load(pointer, align=ALIGNMENT), builder.block))
            builder.branch(merge_block)
        with partial_branch:
            mask = first_lanes(builder, count)
            partial = intrinsic(builder, f"llvm.masked.load.{SUFFIX}.p0", VECTOR, pointer, I32(ALIGNMENT), mask, ZERO)
            incoming.append((partial, builder.block))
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
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (full_branch, partial_branch):
        with full_branch:
            builder.store(value, pointer, align=ALIGNMENT)
        with partial_branch:
            mask = first_lanes(builder, count)
            intrinsic(builder, f"llvm.masked.store.{SUFFIX}.p0", ir.VoidType(), value, pointer, I32(ALIGNMENT), mask)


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
