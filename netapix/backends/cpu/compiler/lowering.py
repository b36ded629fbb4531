"""Implements the `simd` intrinsics as numba extensions, and compiles a kernel to LLVM IR with numba.

The functions in `simd` are only stubs, and each `_overload` here gives one of them its LLVM instructions. A vector has
`LANES` floats, a *word* is an int64, and to *splat* a number is to repeat it in every lane.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numba
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.extending import lower_builtin, models, register_jitable, register_model

from netapix.backends.cpu.compiler import emit, simd
from netapix.backends.cpu.compiler.arithmetic import Arithmetic
from netapix.backends.cpu.compiler.emit import F32, I32, I64, INT_VECTOR, SUFFIX, VECTOR, Builder, Value, int_constant
from netapix.backends.cpu.compiler.target import IS_ARM, IS_X86, LANES


class _RegisterType(types.Type):  # type: ignore[misc]
    """A numba type whose values live in one vector register."""

    def __init__(self, name: str, llvm_type: Value) -> None:
        self.llvm_type = llvm_type
        super().__init__(f"netapix.{name}")


register_model(_RegisterType)(lambda manager, register: models.PrimitiveModel(manager, register, register.llvm_type))
vector = _RegisterType("vector", VECTOR)
mask = _RegisterType("mask", ir.VectorType(ir.IntType(1), LANES))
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


_EXPONENT_BIAS = 127  # of a float32
_MANTISSA_BITS = 23
_X86_FLUSH_DENORMALS = 0x8040  # MXCSR's "flush to zero" and "denormals are zero"
_ARM_FLUSH_DENORMALS = 1 << 24  # FPCR's FZ
_ARM_FULL_SYSTEM = 15  # the option SY of the barrier `isb`

Codegen: TypeAlias = Callable[..., Value]  # takes an IR builder and the arguments' values


def _is_number(numba_type: Any) -> bool:
    return isinstance(numba_type, types.Number)


def _is_convertible(actual: Any, expected: Any) -> bool:
    """True if the types are equal, or if a number is passed for another number or for a vector."""
    return actual == expected or (_is_number(actual) and (expected == vector or _is_number(expected)))


def _overload(function: Any, return_type: Any, *parameter_types: Any) -> Callable[[Codegen], Codegen]:
    """Decorate the code generator of `function` for these types. A number that is passed for a vector is splatted."""

    def is_handled(argument_types: Sequence[Any]) -> bool:
        """False for Python's arithmetic on plain numbers, which stays numba's own."""
        return function.__module__ == simd.__name__ or not all(map(_is_number, argument_types))

    def register(codegen: Codegen) -> Codegen:
        class Typing(AbstractTemplate):  # type: ignore[misc]
            key = function

            def generic(self, argument_types: Sequence[Any], _: Any) -> Any:
                """The signature for a call with these types, or None if this overload does not apply."""
                if not is_handled(argument_types) or len(argument_types) != len(parameter_types):
                    return None
                if not all(map(_is_convertible, argument_types, parameter_types)):
                    return None
                converted_types = [
                    types.float32 if expected == vector and actual != vector else expected
                    for actual, expected in zip(argument_types, parameter_types, strict=True)
                ]
                return return_type(*converted_types)

        def lower(context: Any, builder: Builder, signature: Any, values: Sequence[Value]) -> Value:
            arguments = [
                value if actual == expected else emit.splat(builder, value)
                for value, actual, expected in zip(values, signature.args, parameter_types, strict=True)
            ]
            result = codegen(builder, *arguments)
            return context.get_dummy_value() if return_type == void else result

        infer_global(function, types.Function(Typing))
        # numba looks code up by the signature, so register each mix of vectors and numbers.
        alternatives = [(vector, types.float32) if expected == vector else (expected,) for expected in parameter_types]
        for argument_types in itertools.product(*alternatives):
            if is_handled(argument_types):
                lower_builtin(function, *argument_types)(lower)
        return codegen

    return register


def _arithmetic(instruction: str) -> Codegen:
    # `contract` lets a product and a sum fuse. No other fast-math flag is set, so NaN and infinity survive.
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=["contract"])


def _comparison(predicate: str) -> Codegen:
    return lambda builder, a, b: builder.fcmp_ordered(predicate, a, b)


for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _operator in (getattr(operator, _name), getattr(operator, f"i{_name}")):
        _overload(_operator, vector, vector, vector)(_arithmetic(_instruction))
for _compare, _predicate in ((operator.lt, "<"), (operator.gt, ">"), (simd.equal, "==")):
    _overload(_compare, mask, vector, vector)(_comparison(_predicate))
for _pointer in (floats, words, ARGUMENT_TYPES["Ints"], ARGUMENT_TYPES["Bytes"]):
    for _operator in (operator.add, operator.iadd):
        _overload(_operator, _pointer, _pointer, word)(lambda builder, pointer, count: builder.gep(pointer, [count]))

_overload(operator.neg, vector, vector)(lambda builder, x: builder.fneg(x))
_overload(abs, vector, vector)(lambda builder, x: emit.intrinsic(builder, f"llvm.fabs.{SUFFIX}", VECTOR, x))
_overload(simd.sqrt, vector, vector)(lambda builder, x: emit.intrinsic(builder, f"llvm.sqrt.{SUFFIX}", VECTOR, x))
_overload(simd.power, vector, vector, vector)(
    lambda builder, *operands: emit.intrinsic(builder, f"llvm.pow.{SUFFIX}", VECTOR, *operands)
)
_overload(simd.load, vector, floats)(emit.load)
_overload(simd.load, vector, floats, word)(emit.load)
_overload(simd.store, void, floats, vector)(emit.store)
_overload(simd.store, void, floats, vector, word)(emit.store)
_overload(simd.prefetch, void, floats)(emit.prefetch)
_overload(simd.splat, vector, types.float32)(emit.splat)
_overload(simd.first_lanes, mask, word)(emit.first_lanes)
_overload(simd.where, vector, mask, vector, vector)(lambda builder, *operands: builder.select(*operands))
_overload(simd.words_at, words, word)(lambda builder, address: builder.inttoptr(address, I64.as_pointer()))
_overload(simd.atomic_load, word, words)(lambda builder, pointer: builder.load_atomic(pointer, "acquire", 8))
_overload(simd.atomic_exchange, word, words, word)(
    lambda builder, *operands: builder.atomic_rmw("xchg", *operands, "acq_rel")
)
_overload(simd.atomic_add, word, words, word)(
    lambda builder, *operands: builder.atomic_rmw("add", *operands, "monotonic")
)


@_overload(simd.maximum, vector, vector, vector)
def _maximum(builder: Builder, a: Value, b: Value) -> Value:
    larger = builder.select(builder.fcmp_ordered(">", a, b), a, b)  # or `b`, if either is NaN
    return builder.select(builder.fcmp_unordered("uno", a, a), a, larger)


def _round_into_low_bits(builder: Builder, x: Value, offset: int = 0) -> Value:
    """Integers whose low 22 bits are those of round(x) + offset. Unlike a conversion, it is defined for NaN too."""
    biased = builder.fadd(x, ir.Constant(VECTOR, [simd.ROUNDING_BIAS + offset] * LANES), flags=["contract"])
    return builder.bitcast(biased, INT_VECTOR)


@_overload(simd.power_of_two, vector, vector)
def _power_of_two(builder: Builder, exponent: Value) -> Value:
    biased_exponent = _round_into_low_bits(builder, exponent, offset=_EXPONENT_BIAS)
    return builder.bitcast(builder.shl(biased_exponent, int_constant(_MANTISSA_BITS)), VECTOR)


@_overload(simd.pack_bfloat16, vector, vector, vector)
def _pack_bfloat16(builder: Builder, low: Value, high: Value) -> Value:
    half_width = int_constant(16)

    def to_bfloat16(x: Value) -> Value:
        """The upper 16 bits, rounded to the nearest, and a tie to the even one."""
        bits = builder.bitcast(x, INT_VECTOR)
        is_odd = builder.and_(builder.lshr(bits, half_width), int_constant(1))
        rounding_bias = builder.add(int_constant(0x7FFF), is_odd)
        return builder.lshr(builder.add(bits, rounding_bias), half_width)

    low_bits = to_bfloat16(low)
    high_bits = builder.shl(to_bfloat16(high), half_width)
    return builder.bitcast(builder.or_(low_bits, high_bits), VECTOR)


def _store_integers(bits: int, builder: Builder, target: Value, x: Value) -> None:
    integers = builder.trunc(_round_into_low_bits(builder, x), ir.VectorType(ir.IntType(bits), LANES))
    builder.store(integers, builder.bitcast(target, integers.type.as_pointer()), align=emit.ALIGNMENT)


_overload(simd.store_int8, void, floats, vector)(functools.partial(_store_integers, 8))
_overload(simd.store_int16, void, floats, vector)(functools.partial(_store_integers, 16))


@_overload(simd.load_int32, vector, floats)
def _load_int32(builder: Builder, source: Value) -> Value:
    return builder.sitofp(builder.bitcast(emit.load(builder, source), INT_VECTOR), VECTOR)


@_overload(simd.hadamard_transform, vector, vector)
def _hadamard_transform(builder: Builder, x: Value) -> Value:
    for stage in range(LANES.bit_length() - 1):
        distance = 1 << stage
        partners = emit.shuffle(builder, x, x, (lane ^ distance for lane in range(LANES)))
        signs = ir.Constant(VECTOR, [-1.0 if lane & distance else 1.0 for lane in range(LANES)])
        x = emit.multiply_add(builder, x, signs, partners, Arithmetic.FLOAT32)
    return x


@_overload(simd.exponent_of, vector, vector)
def _exponent_of(builder: Builder, x: Value) -> Value:
    biased_exponent = builder.lshr(builder.bitcast(x, INT_VECTOR), int_constant(_MANTISSA_BITS))
    return builder.sitofp(builder.sub(biased_exponent, int_constant(_EXPONENT_BIAS)), VECTOR)


@_overload(simd.lane_sum, types.float32, vector)
def _lane_sum(builder: Builder, x: Value) -> Value:
    return emit.intrinsic(builder, f"llvm.vector.reduce.fadd.{SUFFIX}", F32, F32(0), x, fastmath=["reassoc"])


@_overload(simd.lane_max, types.float32, vector)
def _lane_max(builder: Builder, x: Value) -> Value:
    # LLVM's own reduction takes the lanes one by one, unless it is promised that none is NaN.
    lowest = ir.Constant(VECTOR, [-math.inf] * LANES)
    numbers = builder.select(builder.fcmp_ordered(">", x, lowest), x, lowest)
    return emit.intrinsic(builder, f"llvm.vector.reduce.fmax.{SUFFIX}", F32, numbers, fastmath=["nnan"])


@_overload(simd.transpose_square, void, floats, word, word, word, floats, word)
def _transpose_square(
    builder: Builder, source: Value, stride: Value, rows: Value, columns: Value, target: Value, out_stride: Value
) -> None:
    """Transpose up to `LANES` by `LANES` values: load a vector for each row, shuffle them, and store the columns."""

    def row_pointer(base: Value, row_stride: Value, index: int, row_count: Value) -> Value:
        """A row's address. Rows past the end alias the first: even a masked access is slow on unmapped memory."""
        exists = builder.icmp_signed("<", I64(index), row_count)
        return builder.gep(base, [builder.select(exists, builder.mul(row_stride, I64(index)), I64(0))])

    def interleave(a: Value, b: Value, first_lane: int) -> Value:
        return emit.shuffle(builder, a, b, (first_lane + lane // 2 + lane % 2 * LANES for lane in range(LANES)))

    vectors = [emit.load(builder, row_pointer(source, stride, row, rows), columns) for row in range(LANES)]
    half = LANES // 2
    # Interleaving the upper rows with the lower ones, log2(LANES) times over, is a transposition.
    for _ in range(LANES.bit_length() - 1):
        interleaved = []
        for upper, lower in zip(vectors[:half], vectors[half:], strict=True):
            interleaved += [interleave(upper, lower, 0), interleave(upper, lower, half)]
        vectors = interleaved
    for column in reversed(range(LANES)):  # the first row last, so that it overwrites any that alias it
        emit.store(builder, row_pointer(target, out_stride, column, columns), vectors[column], rows)


@_overload(simd.call_address, void, word, word)
def _call_address(builder: Builder, function: Value, arguments: Value) -> None:
    signature = ir.FunctionType(ir.VoidType(), [I64.as_pointer()])
    builder.call(builder.inttoptr(function, signature.as_pointer()), [builder.inttoptr(arguments, I64.as_pointer())])


@_overload(simd.pause, void)
def _pause(builder: Builder) -> None:
    if IS_X86:
        emit.intrinsic(builder, "llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        # `yield` does nothing on most Arm cores, while `isb` takes about as long as x86's pause.
        emit.intrinsic(builder, "llvm.aarch64.isb", ir.VoidType(), I32(_ARM_FULL_SYSTEM))


@_overload(simd.restore_float_mode, void, word)
def _set_float_mode(builder: Builder, mode: Value) -> None:
    if IS_X86:
        slot = builder.alloca(I32)
        builder.store(builder.trunc(mode, I32), slot)
        emit.intrinsic(builder, "llvm.x86.sse.ldmxcsr", ir.VoidType(), slot)
    elif IS_ARM:
        emit.intrinsic(builder, "llvm.aarch64.set.fpcr", ir.VoidType(), mode)


@_overload(simd.flush_denormals, word)
def _flush_denormals(builder: Builder) -> Value:
    """Make this thread treat denormal floats as zero, and return its previous floating-point mode."""
    if IS_X86:
        slot = builder.alloca(I32)
        emit.intrinsic(builder, "llvm.x86.sse.stmxcsr", ir.VoidType(), slot)
        mode = builder.zext(builder.load(slot), I64)
        flags = _X86_FLUSH_DENORMALS
    else:
        mode = emit.intrinsic(builder, "llvm.aarch64.get.fpcr", I64) if IS_ARM else I64(0)
        flags = _ARM_FLUSH_DENORMALS
    _set_float_mode(builder, builder.or_(mode, I64(flags)))
    return mode


@functools.cache
def _compile(function: Callable[..., None], annotations: tuple[str, ...]) -> Any:
    """Compile a kernel as a C function. `annotations` has each parameter's key in `ARGUMENT_TYPES`."""
    while simd.PENDING_INLINE_FUNCTIONS:  # the `@inline` helpers that numba has not been told of yet
        register_jitable(error_model="numpy", _nrt=False, no_cfunc_wrapper=True)(simd.PENDING_INLINE_FUNCTIONS.pop())
    signature = void(*(ARGUMENT_TYPES[name] for name in annotations))
    # Kernels have no meaning in plain Python, so NUMBA_DISABLE_JIT must not reach them.
    was_disabled = numba.config.DISABLE_JIT
    numba.config.DISABLE_JIT = False
    try:
        return numba.cfunc(signature, error_model="numpy", _nrt=False, boundscheck=False)(function)
    finally:
        numba.config.DISABLE_JIT = was_disabled


def kernel_ir(
    symbol: str, function: Callable[..., None], annotations: tuple[str, ...], constants: Sequence[int]
) -> list[str]:
    """Two LLVM modules: an entry point named `symbol`, and the kernel that it calls.

    The entry point takes one array of words, with a word for each parameter that is no `Constant`: an integer, an
    address, or a float's bits. The values of the `Constant` parameters are compiled in, from `constants`.
    """
    compiled = _compile(function, annotations)
    builder, argument_block = emit.entry_point(symbol)
    remaining_constants = iter(constants)
    positions = itertools.count()
    arguments = []
    for annotation in annotations:
        if annotation == "Constant":
            arguments.append(I64(next(remaining_constants)))
            continue
        argument = emit.load_element(builder, argument_block, next(positions))
        if annotation == "float":
            argument = builder.bitcast(builder.trunc(argument, I32), F32)
        elif annotation != "int":
            argument = builder.inttoptr(argument, F32.as_pointer())
        arguments.append(argument)
    emit.intrinsic(builder, compiled.native_name, ir.IntType(8).as_pointer(), *arguments)
    builder.ret_void()
    return [str(builder.module), compiled.inspect_llvm()]
