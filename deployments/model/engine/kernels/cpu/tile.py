"""The inner loop of every matrix product here: up to 12 rows by 32 columns, held in 24 registers.

The left operand is packed in chunks of [12 rows][16 lanes of 4 bytes], so one pointer reaches all its
rows. A lane holds one float32, two bfloat16 or four int8. Each step broadcasts one lane of each row, and
multiplies it by two vectors of the right operand. The result is two more such chunks.

The paired kinds are float32 for processors whose adders work beside their multipliers, as AMD's do. A step
takes a lane of three chunks, and gets two of its three terms from one product (Winograd, 1968):

    x0 w0 + x1 w1  =  (x0 + w1) (x1 + w0) - x0 x1 - w0 w1

The sums of x0 x1 and of w0 w1 are offsets of a row and of a column. Rounding stays near the plain
product's only if x and w are of one size, so both come scaled by powers of two.
"""

from functools import partial
from typing import Any, NamedTuple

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

# What is multiplied. The widened kinds are float32 arithmetic on a right operand stored as bfloat16.
FLOAT32, WIDENED, BFLOAT16, INT8, PAIRED, PAIRED_WIDENED = range(6)


class Shape(NamedTuple):
    terms: int  # of a sum, in one step
    step_bytes: int  # of the right operand, where it is packed
    chunks: int = 1  # that 16 steps read
    rows: int = ROWS
    is_scaled: bool = False  # each row comes with a scale and an offset


SHAPES = {
    FLOAT32: Shape(1, 2 * VECTOR_BYTES),
    WIDENED: Shape(1, VECTOR_BYTES),
    BFLOAT16: Shape(2, 2 * VECTOR_BYTES),
    INT8: Shape(4, 2 * VECTOR_BYTES, is_scaled=True),
    PAIRED: Shape(3, 6 * VECTOR_BYTES, chunks=3, rows=10, is_scaled=True),
    PAIRED_WIDENED: Shape(3, 3 * VECTOR_BYTES, chunks=3, rows=10, is_scaled=True),
}


class _Operands(NamedTuple):
    """What `multiply` takes after the kind and the number of rows."""

    left: Any
    right: Any
    right_step: Any
    gap: Any  # from one of a step's vectors to the next
    leap: Any  # what the right operand skips after 16 steps
    steps: Any
    out: Any
    adds: Any  # whether to add to `out`
    scaling: Any  # a vector of the rows' scales, and one of their offsets
    column_offsets: Any
    ahead: Any  # what to prefetch
    ahead_step: Any
    ahead_gap: Any  # from one of a step's prefetches to the next


def _generate(kind: int) -> Any:
    @simd.instruction(numba.void, *[numba.int64] * (1 + len(_Operands._fields)))
    def multiply(builder: Any, rows: Any, *operands: Any) -> None:
        done = builder.append_basic_block()
        switch = builder.switch(rows, done)
        for size in range(1, SHAPES[kind].rows + 1):
            switch.add_case(I64(size), block := builder.append_basic_block())
            builder.position_at_end(block)
            _Emitter(builder, kind, _Operands(*operands)).emit(size)
            builder.branch(done)
        builder.position_at_end(done)

    return multiply


class _Emitter:
    def __init__(self, builder: Any, kind: int, operands: _Operands) -> None:
        self._builder, self._kind, self._shape, self._given = builder, kind, SHAPES[kind], operands

    def emit(self, rows: int) -> None:
        builder, given, shape = self._builder, self._given, self._shape
        sums = {
            (row, half): cgutils.alloca_once_value(builder, self._start(row, half))
            for row in range(rows)
            for half in range(2)
        }
        with cgutils.for_range(builder, given.steps) as loop:
            chunk, place = builder.lshr(loop.index, I64(4)), builder.and_(loop.index, I64(LANES - 1))
            lanes = self._plus(self._plus(given.left, chunk, shape.chunks * CHUNK_BYTES), place, 4)
            columns = self._columns(
                self._plus(self._plus(given.right, loop.index, given.right_step), chunk, given.leap)
            )
            wanted = self._plus(given.ahead, loop.index, given.ahead_step)
            for index in range(prefetches(self._kind)):
                simd.emit_prefetch(builder, self._at(self._plus(wanted, given.ahead_gap, index), 0, I8))
            element = I32 if self._kind in (BFLOAT16, INT8) else F32
            for row in range(rows):
                values = [
                    self._lane(lanes, index * CHUNK_BYTES + row * VECTOR_BYTES, element)
                    for index in range(shape.chunks)
                ]
                for half in range(2):
                    slot = sums[row, half]
                    builder.store(self._dot(builder.load(slot), values, columns[half::2]), slot)
        self._store(
            {
                half * CHUNK_BYTES + row * VECTOR_BYTES: self._scaled(builder.load(slot), row)
                for (row, half), slot in sums.items()
            }
        )

    def _start(self, row: int, half: int) -> Any:
        if not self._shape.is_scaled:
            return FLOATS(None)
        offset = self._lane(self._given.scaling, 4 * (LANES + row), F32)
        if self._kind == INT8:
            return self._builder.fptosi(offset, INTS)
        return self._builder.fadd(offset, self._load(self._given.column_offsets, half * VECTOR_BYTES, FLOATS))

    def _columns(self, first: Any) -> list[Any]:
        """Two vectors for each of the step's chunks."""
        builder, kind = self._builder, self._kind
        if kind == PAIRED:
            return [self._load(first, index * VECTOR_BYTES, FLOATS) for index in range(6)]
        if kind == PAIRED_WIDENED:  # a lane holds a number of each vector
            return [
                builder.bitcast(bits, FLOATS)
                for both in (self._load(first, index * VECTOR_BYTES, INTS) for index in range(3))
                for bits in (
                    builder.shl(both, INTS([16] * LANES)),
                    builder.and_(both, INTS([-65536] * LANES)),
                )
            ]
        stored = {FLOAT32: FLOATS, WIDENED: HALVES}.get(kind, INTS)
        columns = [self._load(first, offset, stored) for offset in (0, self._given.gap)]
        return [simd.widen(builder, column) for column in columns] if kind == WIDENED else columns

    def _dot(self, sums: Any, x: list[Any], w: list[Any]) -> Any:
        builder = self._builder
        if self._kind == INT8:  # w is unsigned
            return simd.call(builder, "llvm.x86.avx512.vpdpbusd.512", INTS, sums, *w, *x)
        if self._kind == BFLOAT16:
            return simd.call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", FLOATS, sums, *w, *x)
        fused = partial(simd.call, builder, "llvm.fmuladd.v16f32", FLOATS)
        if len(x) == 3:
            pair = builder.fadd(x[0], w[1]), builder.fadd(x[1], w[0])
            sums = simd.pinned(builder, fused(*pair, sums), *pair)
            return simd.pinned(builder, fused(w[2], x[2], sums), w[2], x[2])
        return fused(*w, *x, sums)

    def _scaled(self, sums: Any, row: int) -> Any:
        if not self._shape.is_scaled:
            return sums
        sums = self._builder.sitofp(sums, FLOATS) if self._kind == INT8 else sums
        return self._builder.fmul(sums, self._lane(self._given.scaling, 4 * row, F32), flags=["contract"])

    def _store(self, results: dict[int, Any]) -> None:
        builder, out = self._builder, self._given.out
        with builder.if_else(cgutils.is_true(builder, self._given.adds)) as branches:
            for branch, is_adding in zip(branches, (True, False), strict=True):
                with branch:
                    for offset, value in results.items():
                        if is_adding:
                            value = builder.fadd(self._load(out, offset, FLOATS), value, flags=["contract"])
                        builder.store(value, self._at(out, offset, FLOATS), align=4)

    def _plus(self, base: Any, count: Any, size: Any) -> Any:
        return self._builder.add(base, self._builder.mul(count, I64(size) if isinstance(size, int) else size))

    def _at(self, base: Any, offset: Any, element: Any) -> Any:
        builder, offset = self._builder, I64(offset) if isinstance(offset, int) else offset
        return builder.bitcast(builder.gep(simd.pointer(builder, base, I8), [offset]), element.as_pointer())

    def _load(self, base: Any, offset: Any, element: Any) -> Any:
        return self._builder.load(self._at(base, offset, element), align=2)

    def _lane(self, base: Any, offset: int, element: Any) -> Any:
        return simd.broadcast(self._builder, self._load(base, offset, element))


def prefetches(kind: int) -> int:
    """In each step."""
    return max(SHAPES[kind].step_bytes // VECTOR_BYTES, 2)


_BY_KIND = {kind: _generate(kind) for kind in SHAPES}


def multiply(kind: int, *operands: int) -> None:
    """For kernels only, with `kind` a constant: a processor may lack the instructions of the others."""
    raise TypeError("multiply runs only inside a kernel")


@numba.extending.overload(multiply, prefer_literal=True, strict=False, jit_options={"forceinline": True})
def _select(kind: Any, *operands: Any) -> Any:
    chosen = _BY_KIND[kind.literal_value]
    return lambda kind, *operands: chosen(*operands)


@simd.kernel(forceinline=True)
def count(rows: int, height: int = ROWS) -> int:
    return -(-rows // height)


@simd.kernel(forceinline=True)
def rows_of(index: int, rows: int, height: int = ROWS) -> tuple[int, int]:
    """A tile's first row and the one after its last. All tiles are of nearly one size."""
    return index * rows // count(rows, height), (index + 1) * rows // count(rows, height)
