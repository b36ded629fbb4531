"""Teaches numba the words of `simd`, and compiles a kernel to LLVM IR with it."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model

from netapix.backends.cpu.compiler import emit, simd
from netapix.backends.cpu.compiler.emit import F32, I32, I64, INDICES, SUFFIX, VECTOR, Builder, Value
from netapix.backends.cpu.compiler.target import IS_ARM, IS_X86, LANES


class _Register(types.Type):  # type: ignore[misc]
    def __init__(self, name: str, layout: Value) -> None:
        self.layout = layout
        super().__init__(f"netapix.{name}")


register_model(_Register)(lambda manager, register: models.PrimitiveModel(manager, register, register.layout))
vector = _Register("vector", VECTOR)
mask = _Register("mask", ir.VectorType(ir.IntType(1), LANES))
floats = types.CPointer(types.float32)
words = types.CPointer(types.int64)
word = types.int64
void = types.void
ARGUMENT_TYPES = {
    "Floats": floats,
    "Ints": types.CPointer(types.int32),
    "Words": words,
    "Bytes": types.CPointer(types.uint8),
    "int": word,
    "Constant": word,
    "float": types.float32,
}


def _define(function: Any, result: Any, *parameters: Any) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Give `function` a meaning for these types. The decorated function takes an IR builder and the values."""

    def fits(given: Any, wanted: Any) -> bool:
        numeric = isinstance(given, types.Number)
        return given == wanted or (numeric and (wanted == vector or isinstance(wanted, types.Number)))

    def register(generate: Callable[..., Value]) -> Callable[..., Value]:
        class Typing(AbstractTemplate):  # type: ignore[misc]
            key = function

            def generic(self, given: Sequence[Any], _: Any) -> Any:
                plain = all(isinstance(kind, types.Number) for kind in given)
                if plain and function.__module__ != simd.__name__:
                    return None  # arithmetic on numbers stays numba's own
                if len(given) != len(parameters) or not all(map(fits, given, parameters)):
                    return None
                pairs = zip(given, parameters, strict=True)
                return result(*(types.float32 if want == vector and got != vector else want for got, want in pairs))

        def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
            triples = zip(values, signature.args, parameters, strict=True)
            value = generate(builder, *(v if got == want else emit.splat(builder, v) for v, got, want in triples))
            return context.get_dummy_value() if result == void else value

        infer_global(function, types.Function(Typing))
        forms: list[tuple[Any, ...]] = [()]
        for kind in parameters:
            forms = [
                (*form, option) for form in forms for option in ((kind, types.float32) if kind == vector else (kind,))
            ]
        for form in forms:
            if function.__module__ == simd.__name__ or any(not isinstance(kind, types.Number) for kind in form):
                lower_builtin(function, *form)(lower)

        return generate

    return register


def _arithmetic(instruction: str) -> Callable[..., Value]:
    # `contract` lets a product and a sum fuse. No other fast-math flag is set, so NaN and infinity survive.
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def _comparison(sign: str) -> Callable[..., Value]:
    return lambda builder, a, b: builder.fcmp_ordered(sign, a, b)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _define(_operator, vector, vector, vector)(_arithmetic(_instruction))
for _compare, _sign in ((operator.lt, "<"), (operator.gt, ">"), (simd.equal, "==")):
    _define(_compare, mask, vector, vector)(_comparison(_sign))
for _pointer in (floats, words, ARGUMENT_TYPES["Ints"], ARGUMENT_TYPES["Bytes"]):
    for _operator in (operator.add, operator.iadd):
        _define(_operator, _pointer, _pointer, word)(lambda builder, pointer, count: builder.gep(pointer, [count]))

_define(operator.neg, vector, vector)(lambda builder, x: builder.fneg(x))
_define(abs, vector, vector)(lambda builder, x: emit.intrinsic(builder, f"llvm.fabs.{SUFFIX}", VECTOR, x))
_define(simd.sqrt, vector, vector)(lambda builder, x: emit.intrinsic(builder, f"llvm.sqrt.{SUFFIX}", VECTOR, x))
_define(simd.power, vector, vector, vector)(
    lambda builder, *ab: emit.intrinsic(builder, f"llvm.pow.{SUFFIX}", VECTOR, *ab)
)
_define(simd.load, vector, floats)(emit.load)
_define(simd.load, vector, floats, word)(emit.load)
_define(simd.store, void, floats, vector)(emit.store)
_define(simd.store, void, floats, vector, word)(emit.store)
_define(simd.prefetch, void, floats)(emit.prefetch)
_define(simd.splat, vector, types.float32)(emit.splat)
_define(simd.first, mask, word)(emit.first_lanes)
_define(simd.where, vector, mask, vector, vector)(lambda builder, *operands: builder.select(*operands))
_define(simd.words_at, words, word)(lambda builder, address: builder.inttoptr(address, I64.as_pointer()))
_define(simd.peek, word, words)(lambda builder, pointer: builder.load_atomic(pointer, "acquire", 8))
_define(simd.swap, word, words, word)(lambda builder, *operands: builder.atomic_rmw("xchg", *operands, "acq_rel"))
_define(simd.add_to, word, words, word)(lambda builder, *operands: builder.atomic_rmw("add", *operands, "monotonic"))


@_define(simd.maximum, vector, vector, vector)
def _maximum(builder: Builder, a: Value, b: Value) -> Value:
    keep = builder.or_(builder.fcmp_ordered(">", a, b), builder.fcmp_unordered("uno", a, a))
    return builder.select(keep, a, b)


@_define(simd.power_of_two, vector, vector)
def _power_of_two(builder: Builder, exponent: Value) -> Value:
    biased = builder.add(builder.fptosi(exponent, INDICES), ir.Constant(INDICES, [127] * LANES))
    return builder.bitcast(builder.shl(biased, ir.Constant(INDICES, [23] * LANES)), VECTOR)


@_define(simd.paired, vector, vector, vector)
def _paired(builder: Builder, low: Value, high: Value) -> Value:
    one, sixteen, nearly_half = (ir.Constant(INDICES, [number] * LANES) for number in (1, 16, 0x7FFF))

    def rounded(x: Value) -> Value:  # to the nearest, and a tie to the even one
        bits = builder.bitcast(x, INDICES)
        is_odd = builder.and_(builder.lshr(bits, sixteen), one)
        return builder.lshr(builder.add(bits, builder.add(nearly_half, is_odd)), sixteen)

    return builder.bitcast(builder.or_(rounded(low), builder.shl(rounded(high), sixteen)), VECTOR)


@_define(simd.exponent_of, vector, vector)
def _exponent_of(builder: Builder, x: Value) -> Value:
    biased = builder.lshr(builder.bitcast(x, INDICES), ir.Constant(INDICES, [23] * LANES))
    return builder.sitofp(builder.sub(biased, ir.Constant(INDICES, [127] * LANES)), VECTOR)


@_define(simd.lane_sum, types.float32, vector)
def _lane_sum(builder: Builder, x: Value) -> Value:
    return emit.intrinsic(builder, f"llvm.vector.reduce.fadd.{SUFFIX}", F32, F32(0), x, fastmath=["reassoc"])


@_define(simd.lane_max, types.float32, vector)
def _lane_max(builder: Builder, x: Value) -> Value:
    return emit.intrinsic(builder, f"llvm.vector.reduce.fmax.{SUFFIX}", F32, x)


@_define(simd.transpose_square, void, floats, word, word, word, floats, word)
def _transpose_square(
    builder: Builder, source: Value, stride: Value, rows: Value, columns: Value, target: Value, out_stride: Value
) -> None:
    def line(base: Value, step: Value, index: int, lines: Value) -> Value:
        """Lines past the end stand on the first: even a masked access is slow where no memory is mapped."""
        exists = builder.icmp_signed("<", I64(index), lines)
        return builder.gep(base, [builder.select(exists, builder.mul(step, I64(index)), I64(0))])

    lines = [emit.load(builder, line(source, stride, row, rows), columns) for row in range(LANES)]
    half = LANES // 2
    # Interleaving the upper lines with the lower ones, log2(LANES) times over, is a transposition.
    for _ in range(LANES.bit_length() - 1):
        lines = [
            emit.shuffle(builder, lines[row], lines[row + half], (at + i // 2 + i % 2 * LANES for i in range(LANES)))
            for row in range(half)
            for at in (0, half)
        ]
    for column in reversed(range(LANES)):  # the first line last, over any that stood on it
        emit.store(builder, line(target, out_stride, column, columns), lines[column], rows)


@_define(simd.call, void, word, word)
def _call(builder: Builder, function: Value, arguments: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64.as_pointer()])
    builder.call(builder.inttoptr(function, signature.as_pointer()), [builder.inttoptr(arguments, I64.as_pointer())])


@_define(simd.pause, void)
def _pause(builder: Builder) -> None:
    if IS_X86:
        emit.intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        # `yield` does nothing on most Arm cores, while `isb` takes about as long as x86's pause.
        emit.intrinsic(builder, "llvm.aarch64.isb", ir.VoidType(), I32(15))


@_define(simd.restore_float_mode, void, word)
def _set_float_mode(builder: Builder, mode: Value) -> None:
    if IS_X86:
        slot = builder.alloca(I32)
        builder.store(builder.trunc(mode, I32), slot)
        emit.intrinsic(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    elif IS_ARM:
        emit.intrinsic(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)


@_define(simd.flush_denormals, word)
def _flush_denormals(builder: Builder) -> Value:
    if IS_X86:
        slot = builder.alloca(I32)
        emit.intrinsic(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        mode, flags = builder.zext(builder.load(slot), I64), 0x8040  # flush to zero, and denormals are zero
    else:
        mode = emit.intrinsic(builder, "llvm.aarch64.get.fpcr", I64) if IS_ARM else I64(0)
        flags = 1 << 24
    _set_float_mode(builder, builder.or_(mode, I64(flags)))
    return mode


@functools.cache
def _compile(function: Callable[..., None], annotations: tuple[str, ...]) -> Any:
    while simd.INLINED:
        register_jitable(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)(simd.INLINED.pop())
    signature = void(*(ARGUMENT_TYPES[name] for name in annotations))
    # Kernels have no meaning in plain Python, so NUMBA_DISABLE_JIT must not reach them.
    disabled = numba.config.DISABLE_JIT
    numba.config.DISABLE_JIT = False
    try:
        return numba.cfunc(signature, error_model="numpy", _nrt=False, boundscheck=False)(function)
    finally:
        numba.config.DISABLE_JIT = disabled


def modules(
    name: str, function: Callable[..., None], annotations: tuple[str, ...], constants: Sequence[int]
) -> list[str]:
    """A kernel's IR, and that of an entry point which unpacks its arguments and fills in the constants."""
    compiled = _compile(function, annotations)
    builder, block = emit.entry_point(name)
    fixed = iter(constants)
    values = []
    position = 0
    for annotation in annotations:
        if annotation == "Constant":
            values.append(I64(next(fixed)))
            continue
        value = emit.element(builder, block, position)
        position += 1
        if annotation == "float":
            value = builder.bitcast(builder.trunc(value, I32), F32)
        values.append(value if annotation in ("int", "float") else builder.inttoptr(value, F32.as_pointer()))
    emit.intrinsic(builder, compiled.native_name, ir.IntType(8).as_pointer(), *values)
    builder.ret_void()
    return [str(builder.module), compiled.inspect_llvm()]
