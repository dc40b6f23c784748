"""Vectors of 16 float32 for numba, which has none. Memory is reached by address, in bytes.

numba's disk cache notices a change only in the file of the kernel itself: after editing this one,
`tile.py` or `team.py`, delete `__pycache__`.
"""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

LANES = 16
VECTOR_BYTES = 4 * LANES
I8, I16, I32, I64, F32 = ir.IntType(8), ir.IntType(16), ir.IntType(32), ir.IntType(64), ir.FloatType()
FLOATS, INTS, HALVES, BYTES = (ir.VectorType(element, LANES) for element in (F32, I32, I16, I8))

# Products and sums may fuse. NaN and infinity keep their meaning.
OPTIONS: dict[str, Any] = {"cache": True, "fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}
kernel: Callable[..., Any] = partial(numba.njit, nogil=True, **OPTIONS)


class _VectorType(numba.types.Type):
    def __init__(self) -> None:
        super().__init__("Vector")


@register_model(_VectorType)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, FLOATS)


Vector = Any
_VECTOR, _INT, _FLOAT, _VOID = _VectorType(), numba.int64, numba.float32, numba.void


def instruction(result: Any, *parameters: Any) -> Callable[[Callable[..., Any]], Any]:
    """Makes `emit(builder, *values)` callable from a kernel. A number stands for a vector of it."""

    def decorate(emit: Callable[..., Any]) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            values = []
            for value, given, wanted in zip(
                cgutils.unpack_tuple(builder, args[0]), signature.args[0], parameters, strict=True
            ):
                if wanted == _VECTOR != given:
                    values.append(broadcast(builder, context.cast(builder, value, given, _FLOAT)))
                else:
                    values.append(context.cast(builder, value, given, wanted))
            value = emit(builder, *values)
            return context.get_dummy_value() if result == _VOID else value

        @intrinsic
        def typed(_: Any, *args: Any) -> Any:
            return result(numba.types.StarArgTuple.from_types(args)), generate

        return typed

    return decorate


def broadcast(builder: Any, scalar: Any) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, LANES), ir.Undefined)
    return builder.shuffle_vector(builder.insert_element(empty, scalar, I32(0)), empty, INTS([0] * LANES))


def call(builder: Any, name: str, result: Any, *args: Any, **flags: Any) -> Any:
    signature = ir.FunctionType(result, [argument.type for argument in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **flags)


def pointer(builder: Any, address: Any, element: Any) -> Any:
    return builder.inttoptr(address, element.as_pointer())


def pinned(builder: Any, sums: Any, *factors: Any) -> Any:
    """No instruction. It keeps the factors alive up to here, so that the sums stay in their own register."""
    signature, constraints = ir.FunctionType(FLOATS, [FLOATS] * 3), "=v,0,v,v,~{memory}"
    return builder.asm(signature, "", constraints, [sums, *factors], side_effect=True)


def widen(builder: Any, halves: Any) -> Any:
    """bfloat16 is the upper half of float32."""
    return builder.bitcast(builder.shl(builder.zext(halves, INTS), INTS([16] * LANES)), FLOATS)


def _narrow(builder: Any, floats: Any) -> Any:
    """To the nearest bfloat16, ties to even."""
    bits, sixteen = builder.bitcast(floats, INTS), INTS([16] * LANES)
    odd = builder.and_(builder.lshr(bits, sixteen), INTS([1] * LANES))
    rounded = builder.add(bits, builder.add(odd, INTS([0x7FFF] * LANES)))
    return builder.trunc(builder.lshr(rounded, sixteen), HALVES)


def _first(builder: Any, count: Any) -> Any:
    return builder.icmp_signed("<", INTS(list(range(LANES))), broadcast(builder, builder.trunc(count, I32)))


@instruction(_VECTOR, _VECTOR)
def vector(_: Any, value: Any) -> Any:
    return value


@instruction(_VECTOR, _INT)
def load(builder: Any, address: Any) -> Any:
    return builder.load(pointer(builder, address, FLOATS), align=4)


@instruction(_VECTOR, _INT, _INT)
def load_first(builder: Any, address: Any, count: Any) -> Any:
    """Touches only `count` lanes. The rest are zero."""
    where, mask = pointer(builder, address, FLOATS), _first(builder, count)
    return call(builder, "llvm.masked.load.v16f32.p0", FLOATS, where, I32(4), mask, FLOATS(None))


@instruction(_VOID, _INT, _VECTOR)
def store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, pointer(builder, address, FLOATS), align=4)


@instruction(_VOID, _INT, _VECTOR, _INT)
def store_first(builder: Any, address: Any, value: Any, count: Any) -> None:
    where, mask = pointer(builder, address, FLOATS), _first(builder, count)
    call(builder, "llvm.masked.store.v16f32.p0", ir.VoidType(), value, where, I32(4), mask)


@instruction(_VOID, _INT, _VECTOR)
def store_bfloat16(builder: Any, address: Any, value: Any) -> None:
    builder.store(_narrow(builder, value), pointer(builder, address, HALVES), align=2)


@instruction(_VOID, _INT, _VECTOR)
def store_int8(builder: Any, address: Any, value: Any) -> None:
    builder.store(
        builder.trunc(builder.fptosi(value, INTS), BYTES), pointer(builder, address, BYTES), align=1
    )


@instruction(_VOID, _INT, _INT, _INT)
def copy_element(builder: Any, source: Any, target: Any, size: Any) -> None:
    """Of two bytes or four."""
    with builder.if_else(builder.icmp_signed("==", size, I64(2))) as branches:
        for branch, element in zip(branches, (I16, I32), strict=True):
            with branch:
                builder.store(
                    builder.load(pointer(builder, source, element)), pointer(builder, target, element)
                )


@instruction(_VECTOR, _VECTOR, _INT, _VECTOR)
def keep_first(builder: Any, value: Any, count: Any, rest: Any) -> Any:
    return builder.select(_first(builder, count), value, rest)


@instruction(_VECTOR, _VECTOR, _VECTOR, _VECTOR, _VECTOR)
def if_below(builder: Any, value: Any, bound: Any, then: Any, otherwise: Any) -> Any:
    """NaN is not below anything."""
    return builder.select(builder.fcmp_ordered("<", value, bound), then, otherwise)


@instruction(_VECTOR, _VECTOR)
def rounded(builder: Any, value: Any) -> Any:
    return call(builder, "llvm.rint.v16f32", FLOATS, value)


@instruction(_FLOAT, _VECTOR)
def total(builder: Any, value: Any) -> Any:
    return call(builder, "llvm.vector.reduce.fadd.v16f32", F32, F32(0), value, fastmath=["reassoc"])


@instruction(_FLOAT, _VECTOR)
def highest(builder: Any, value: Any) -> Any:
    return call(builder, "llvm.vector.reduce.fmax.v16f32", F32, value, fastmath=["nnan"])


@instruction(_VECTOR, _VECTOR)
def _power_of_two(builder: Any, exponent: Any) -> Any:
    # Adding 2 ** 23 leaves a whole number in the low bits.
    bits = builder.bitcast(builder.fadd(exponent, FLOATS([2.0**23 + 127] * LANES)), INTS)
    return builder.bitcast(builder.shl(bits, INTS([23] * LANES)), FLOATS)


def emit_prefetch(builder: Any, where: Any) -> None:
    """For reading, into the second-level cache."""
    call(builder, "llvm.prefetch.p0", ir.VoidType(), where, I32(0), I32(2), I32(1))


@instruction(_VOID, _INT)
def _prefetch_line(builder: Any, address: Any) -> None:
    emit_prefetch(builder, pointer(builder, address, I8))


@kernel(forceinline=True)
def prefetch(address: int, num_bytes: int) -> None:
    for offset in range(0, num_bytes, VECTOR_BYTES):
        _prefetch_line(address + offset)


def bits_of(value: float) -> int:
    """An operation takes only whole numbers. `from_bits` is the inverse."""
    return int(np.float32(value).view(np.int32))


@instruction(_FLOAT, _INT)
def from_bits(builder: Any, bits: Any) -> Any:
    return builder.bitcast(builder.trunc(bits, I32), F32)


@instruction(numba.types.CPointer(_INT), _INT)
def _as_pointer(builder: Any, address: Any) -> Any:
    return pointer(builder, address, I64)


@kernel(forceinline=True)
def integers(address: int, shape: Any) -> Any:
    """The array of int64 that lies there."""
    return numba.carray(_as_pointer(address), shape)


@kernel(forceinline=True)
def aligned(buffer: Any) -> int:
    """The first address in the buffer at which a vector does not straddle two cache lines."""
    return (numba.int64(buffer.ctypes.data) + VECTOR_BYTES - 1) & -VECTOR_BYTES


@intrinsic
def keep_alive(_: Any, array: Any) -> Any:
    """numba frees an array after its last use, and does not count a use of its address."""
    return numba.void(array), lambda context, *_: context.get_dummy_value()


def _define(python_operator: Any, name: str) -> None:
    apply = instruction(_VECTOR, _VECTOR, _VECTOR)(
        lambda builder, left, right: getattr(builder, name)(left, right, flags=["contract"])
    )
    overload(python_operator, strict=False)(
        lambda left, right: (lambda left, right: apply(left, right)) if _VECTOR in (left, right) else None
    )


for _operator, _name in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _operator), _name)

# In these, the order of the sums matters.
exact: Callable[..., Any] = partial(kernel, fastmath=False, forceinline=True)


@exact()
def larger(kept: Vector, other: Vector) -> Vector:
    """A NaN in `other` is passed over."""
    return if_below(kept, other, other, kept)


@exact()
def magnitude(x: Vector) -> Vector:
    return larger(x, 0.0 - x)


@exact()
def exp(x: Vector) -> Vector:
    """Within 2e-7 of its value. Zero below -87, and level above 87."""
    bounded = if_below(x, -87.0, -87.0, if_below(87.0, x, 87.0, x))
    exponent = rounded(bounded * 1.4426950408889634)
    r = bounded - exponent * 0.693359375 + exponent * 2.12194440e-4  # ln 2, in two parts
    series = ((r * (1 / 720) + 1 / 120) * r + 1 / 24) * r + 1 / 6
    return if_below(x, -87.0, 0.0, (((series * r + 0.5) * r + 1.0) * r + 1.0) * _power_of_two(exponent))
