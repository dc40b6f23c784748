"""The inner loop of every matrix product here: up to 12 rows by 32 columns, held in 24 registers.

The left operand is packed in chunks of [12 rows][16 lanes of 4 bytes], so one pointer reaches all its
rows. A lane holds one float32, two bfloat16 or four int8. Each step broadcasts one lane of each row, and
multiplies it by two vectors of the right operand. The result is two more such chunks.
"""

from typing import Any

import numba
from numba.core import cgutils

from deployments.model.engine.kernels.cpu import simd
from deployments.model.engine.kernels.cpu.simd import (
    F32,
    FLOATS,
    HALVES,
    I8,
    I32,
    I64,
    INTS,
    LANES,
    VECTOR_BYTES,
)

ROWS, COLUMNS = 12, 2 * LANES
CHUNK_BYTES = ROWS * VECTOR_BYTES

# What is multiplied. WIDENED is float32 arithmetic on a right operand that is stored as bfloat16.
FLOAT32, WIDENED, BFLOAT16, INT8 = range(4)


def _generate(kind: int) -> Any:
    @simd.instruction(numba.void, *[numba.int64] * 13)
    def multiply(builder: Any, rows: Any, *operands: Any) -> None:
        """(rows, left, right, right's step, gap to its second vector, its leap after 16 steps, steps,
        out, add to out, int8's [scales, offsets], address to prefetch, its step, gap to a second one)"""
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for size in range(1, ROWS + 1):
            switch.add_case(I64(size), block := builder.append_basic_block())
            builder.position_at_end(block)
            _emit(builder, kind, size, *operands)
            builder.branch(done)
        builder.position_at_end(done)

    return multiply


def _emit(builder: Any, kind: int, rows: int, *operands: Any) -> None:
    left, right, right_step, gap, leap, steps, out, adds, scaling, ahead, ahead_step, ahead_gap = operands

    def at(base: Any, offset: Any, element: Any) -> Any:
        offset = I64(offset) if isinstance(offset, int) else offset
        return builder.bitcast(builder.gep(simd.pointer(builder, base, I8), [offset]), element.as_pointer())

    def lane(base: Any, offset: int, element: Any) -> Any:
        return simd.broadcast(builder, builder.load(at(base, offset, element)))

    element, vector = (I32, INTS) if kind in (BFLOAT16, INT8) else (F32, FLOATS)
    sums = {}
    for row in range(rows):
        for half in range(2):
            start = FLOATS(None)
            if kind == INT8:
                start = builder.fptosi(lane(scaling, 4 * (LANES + row), F32), INTS)
            sums[row, half] = cgutils.alloca_once_value(builder, start)

    with cgutils.for_range(builder, steps) as loop:
        chunk, place = builder.lshr(loop.index, I64(4)), builder.and_(loop.index, I64(LANES - 1))
        lanes = builder.add(
            left, builder.add(builder.mul(chunk, I64(CHUNK_BYTES)), builder.shl(place, I64(2)))
        )
        first = builder.add(right, builder.add(builder.mul(loop.index, right_step), builder.mul(chunk, leap)))
        stored = HALVES if kind == WIDENED else vector
        columns = [builder.load(at(first, offset, stored), align=2) for offset in (0, gap)]
        if kind == WIDENED:
            columns = [simd.widen(builder, column) for column in columns]
        wanted = builder.add(ahead, builder.mul(loop.index, ahead_step))
        for offset in (0, ahead_gap):
            simd.emit_prefetch(builder, at(wanted, offset, I8))
        for row in range(rows):
            value = lane(lanes, row * VECTOR_BYTES, element)
            for half, column in enumerate(columns):
                builder.store(
                    _dot(builder, kind, builder.load(sums[row, half]), value, column), sums[row, half]
                )

    results = {}
    for (row, half), slot in sums.items():
        value = builder.load(slot)
        if kind == INT8:
            value = builder.fmul(
                builder.sitofp(value, FLOATS), lane(scaling, 4 * row, F32), flags=["contract"]
            )
        results[half * CHUNK_BYTES + row * VECTOR_BYTES] = value
    with builder.if_else(cgutils.is_true(builder, adds)) as branches:
        for branch, is_adding in zip(branches, (True, False), strict=True):
            with branch:
                for offset, value in results.items():
                    where = at(out, offset, FLOATS)
                    if is_adding:
                        value = builder.fadd(builder.load(where, align=4), value, flags=["contract"])
                    builder.store(value, where, align=4)


def _dot(builder: Any, kind: int, sums: Any, value: Any, column: Any) -> Any:
    if kind == INT8:  # the column is unsigned
        return simd.call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, column, value)
    if kind == BFLOAT16:
        return simd.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, column, value)
    return simd.call(builder, "llvm.fmuladd.v16f32", FLOATS, column, value, sums)


_BY_KIND = [_generate(kind) for kind in (FLOAT32, WIDENED, BFLOAT16, INT8)]


def multiply(kind: int, *operands: int) -> None:
    """For kernels only, with `kind` a constant: a processor may lack the instructions of the others."""
    raise TypeError("multiply runs only inside a kernel")


@numba.extending.overload(multiply, prefer_literal=True, strict=False, jit_options={"forceinline": True})
def _select(kind: Any, *operands: Any) -> Any:
    chosen = _BY_KIND[kind.literal_value]
    return lambda kind, *operands: chosen(*operands)


@simd.kernel(forceinline=True)
def count(rows: int) -> int:
    return -(-rows // ROWS)


@simd.kernel(forceinline=True)
def rows_of(index: int, rows: int) -> tuple[int, int]:
    """A tile's first row and the one after its last. All tiles are of nearly one size."""
    return index * rows // count(rows), (index + 1) * rows // count(rows)
