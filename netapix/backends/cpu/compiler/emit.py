"""Small pieces of LLVM IR, shared by the register tile and the kernels' vector instructions."""

from collections.abc import Iterable
from typing import Any, TypeAlias

from llvmlite import ir

from netapix.backends.cpu.compiler.target import HAS_MASKS, LANES

Value: TypeAlias = Any  # llvmlite has no types
Builder: TypeAlias = Any

I32 = ir.IntType(32)
I64 = ir.IntType(64)
F32 = ir.FloatType()
VECTOR = ir.VectorType(F32, LANES)
INDICES = ir.VectorType(I32, LANES)
ZERO = ir.Constant(VECTOR, [0.0] * LANES)
SUFFIX = f"v{LANES}f32"


def intrinsic(builder: Builder, name: str, result: Value, *arguments: Value, **options: Any) -> Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    function = builder.module.globals.get(name) or ir.Function(builder.module, signature, name)
    return builder.call(function, arguments, **options)


def shuffle(builder: Builder, a: Value, b: Value, lanes: Iterable[int]) -> Value:
    return builder.shuffle_vector(a, b, ir.Constant(INDICES, list(lanes)))


def splat(builder: Builder, scalar: Value) -> Value:
    blank = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return shuffle(builder, builder.insert_element(blank, scalar, I32(0)), blank, [0] * LANES)


class _Bfloat(ir.Type):  # type: ignore[misc]
    def _to_string(self) -> str:
        return "bfloat"


_PAIRS = ir.VectorType(_Bfloat(), 2 * LANES)


def multiply_add(builder: Builder, a: Value, b: Value, total: Value, paired: bool) -> Value:
    if not paired:
        return intrinsic(builder, f"llvm.fmuladd.{SUFFIX}", VECTOR, a, b, total)
    halves = (builder.bitcast(operand, _PAIRS) for operand in (a, b))
    return intrinsic(builder, "llvm.x86.avx512bf16.dpbf16ps.512", VECTOR, total, *halves)


def first_lanes(builder: Builder, count: Value) -> Value:
    lanes = ir.Constant(INDICES, list(range(LANES)))
    return builder.icmp_signed("<", lanes, splat(builder, builder.trunc(count, I32)))


def load(builder: Builder, address: Value, count: Value = None) -> Value:
    pointer = builder.bitcast(address, VECTOR.as_pointer())
    if count is None:
        return builder.load(pointer, align=4)

    def some() -> Value:
        mask = first_lanes(builder, count)
        return intrinsic(builder, f"llvm.masked.load.{SUFFIX}.p0", VECTOR, pointer, I32(4), mask, ZERO)

    if HAS_MASKS:
        return some()
    # Without mask registers a partial access is slow, so whole vectors go round it.
    result = builder.append_basic_block()
    incoming = []
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            incoming.append((builder.load(pointer, align=4), builder.block))
            builder.branch(result)
        with part:
            incoming.append((some(), builder.block))
            builder.branch(result)
    builder.unreachable()
    builder.position_at_end(result)
    merged = builder.phi(VECTOR)
    for value, block in incoming:
        merged.add_incoming(value, block)
    return merged


def store(builder: Builder, address: Value, value: Value, count: Value = None) -> None:
    pointer = builder.bitcast(address, VECTOR.as_pointer())
    if count is None:
        builder.store(value, pointer, align=4)
        return

    def some() -> None:
        mask = first_lanes(builder, count)
        intrinsic(builder, f"llvm.masked.store.{SUFFIX}.p0", ir.VoidType(), value, pointer, I32(4), mask)

    if HAS_MASKS:
        some()
        return
    with builder.if_else(builder.icmp_signed(">=", count, I64(LANES)), likely=True) as (whole, part):
        with whole:
            builder.store(value, pointer, align=4)
        with part:
            some()


def prefetch(builder: Builder, address: Value, level: int = 2) -> None:
    pointer = builder.bitcast(address, ir.IntType(8).as_pointer())
    intrinsic(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, I32(0), I32(4 - level), I32(1))  # data, to read


def entry_point(name: str) -> tuple[Builder, Value]:
    """Start a function with the signature that all kernels share: a pointer to their arguments, a word each."""
    function = ir.Function(ir.Module(), ir.FunctionType(ir.VoidType(), [I64.as_pointer()]), name)
    return ir.IRBuilder(function.append_basic_block()), function.args[0]


def element(builder: Builder, pointer: Value, index: int) -> Value:
    return builder.load(builder.gep(pointer, [I64(index)]))
