"""Linear layers on prepacked weights, for AVX-512.

At a few dozen rows a layer's arithmetic and its reading from memory take about as long as each other.
These kernels overlap the two, by prefetching the next weights while they work on these.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from deployments.model.engine.kernels.cpu import simd, team, tile
from deployments.model.engine.kernels.cpu.arena import Arena
from deployments.model.engine.kernels.cpu.simd import (
    LANES,
    VECTOR_BYTES,
    Vector,
    exp,
    if_below,
    load,
    load_first,
)
from deployments.model.engine.kernels.cpu.stream import Stream
from deployments.model.engine.kernels.cpu.tile import (
    BFLOAT16,
    CHUNK_BYTES,
    COLUMNS,
    FLOAT32,
    INT8,
    ROWS,
    WIDENED,
)
from deployments.model.engine.kernels.reference import Linear

# int8 inputs get a scale for each group of this many, so that an outlier coarsens only its neighbours.
GROUP = 128
_ACTIVATIONS = {None: 0, "relu": 1, "silu": 2, "gelu_tanh": 3, "gelu": 4}
_ALONE, _PLUS, _TIMES = range(3)
_PER_LANE = {FLOAT32: 1, WIDENED: 1, BFLOAT16: 2, INT8: 4}
# An item of work is a block of tiles by a panel of weights, which it reads a slab of steps at a time.
_BLOCK_TILES, _SLAB_STEPS = 20, 384
_LONE_LEAD_BYTES = 8192
_SUMS_BYTES = 2 * CHUNK_BYTES
assert _BLOCK_TILES * _SUMS_BYTES <= team.SCRATCH_BYTES


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers from -127 to 127, and each row's scale."""
    scales = weight.abs().amax(1).float().clamp(min=1e-30) / 127
    return (weight / scales[:, None]).round_(), scales


class PackedLinear(Linear):
    """Takes and returns float32, whatever `kind` of product lies between."""

    def __init__(self, weight: Tensor, bias: Tensor | None, kind: int, arena: Arena, stream: Stream) -> None:
        self._width, depth = weight.shape
        spare = -self._width % COLUMNS
        scales = torch.ones(self._width)
        if kind == INT8:
            levels, scales = quantize(weight)
            weight = levels.add_(128).to(torch.uint8)
        elif kind == BFLOAT16:
            weight = weight.bfloat16()
        elif torch.equal(halved := weight.bfloat16(), weight):
            # A checkpoint saved in bfloat16 loses nothing by it, and is read in half the time.
            weight, kind = halved, WIDENED
        # [panels, steps, columns, values in a lane]
        panels = F.pad(weight, (0, -depth % _PER_LANE[kind], 0, spare))
        panels = panels.view(len(panels) // COLUMNS, COLUMNS, -1, _PER_LANE[kind]).transpose(1, 2)
        self._panels = arena.empty(panels.shape, weight.dtype).copy_(panels)
        offsets = torch.zeros(self._width) if bias is None else bias.float()
        self._affine = F.pad(torch.stack((scales, offsets)), (0, spare))
        self._depth, self._kind, self._stream = depth, kind, stream
        # A packed tile is its chunks, then for each group a vector of scales and one of offsets.
        self._chunks_bytes = -(-panels.shape[1] // LANES) * CHUNK_BYTES
        self._tile_bytes = self._chunks_bytes + (kind == INT8) * -(-depth // GROUP) * 2 * VECTOR_BYTES

    def __call__(self, x: Tensor, activation: str | None = None) -> Tensor:
        return self._run(x, _ACTIVATIONS[activation], _ALONE, 0)

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return self._run(x, 0, _PLUS, other.data_ptr())

    def times(self, x: Tensor, other: Tensor) -> Tensor:
        return self._run(x, 0, _TIMES, other.data_ptr())

    def columns(self, x: Tensor, part: slice) -> Tensor:
        return self(x.flatten(0, -2).float().contiguous()).unflatten(0, x.shape[:-1])[..., part].to(x.dtype)

    def _run(self, x: Tensor, activation: int, combine: int, other: int) -> Tensor:
        (rows, depth), stream = x.shape, self._stream
        assert depth == self._depth and x.dtype == torch.float32 and x.is_contiguous()
        packed, out = stream.empty(-(-rows // ROWS), self._tile_bytes // 4), stream.empty(rows, self._width)
        left = packed.data_ptr(), self._chunks_bytes, self._tile_bytes, depth
        right = self._panels.data_ptr(), self._affine.data_ptr(), self._width
        stream.launch(
            rows,
            _pack(*left, x.data_ptr(), _PER_LANE[self._kind]),
            _product(self._kind)(*left, *right, activation, combine, other, out.data_ptr()),
        )
        return out


@cache
def _product(kind: int) -> team.Operation:
    per_lane, step_bytes = _PER_LANE[kind], VECTOR_BYTES if kind == WIDENED else 2 * VECTOR_BYTES
    run = GROUP // per_lane if kind == INT8 else _SLAB_STEPS

    def product(
        worker: int,
        rows: int,
        packed: int,
        chunks_bytes: int,
        tile_bytes: int,
        depth: int,
        weights: int,
        affine: int,  # [2, columns]: scales and biases
        width: int,
        activation: int,
        combine: int,
        other: int,
        out: int,  # [rows, width], as is `other`
    ) -> None:
        num_tiles, num_panels, steps = tile.count(rows), -(-width // COLUMNS), -(-depth // per_lane)
        num_blocks = -(-num_tiles // _BLOCK_TILES)
        for item in team.items(worker, num_blocks * num_panels):
            block, panel = divmod(item, num_panels)
            low, high = block * num_tiles // num_blocks, (block + 1) * num_tiles // num_blocks
            right = weights + panel * steps * step_bytes
            # Each tile fetches its share of the next slab. A lone tile keeps just ahead of itself.
            lead = min(_SLAB_STEPS, steps) * step_bytes if high - low > 1 else _LONE_LEAD_BYTES
            ahead_step = -(-step_bytes // (high - low))
            for slab in range(0, steps, _SLAB_STEPS):
                end, ahead = min(slab + _SLAB_STEPS, steps), right + slab * step_bytes + lead
                for t in range(low, high):
                    first, last = tile.rows_of(t, rows)
                    left, sums = packed + t * tile_bytes, team.scratch(worker) + (t - low) * _SUMS_BYTES
                    if end == steps:
                        _prefetch_rows(out, first, last, panel, width)
                        if other:
                            _prefetch_rows(other, first, last, panel, width)
                    for start in range(slab, end, run):
                        count = min(run, end - start)
                        tile.multiply(
                            kind,
                            last - first,
                            left + start // LANES * CHUNK_BYTES,
                            right + start * step_bytes,
                            step_bytes,
                            step_bytes // 2,
                            0,
                            count,
                            sums,
                            start,
                            left + chunks_bytes + start // run * 2 * VECTOR_BYTES,
                            ahead,
                            ahead_step,
                            ahead_step // 2,
                        )
                        ahead += count * ahead_step
                    if end == steps:
                        _finish(
                            sums,
                            first,
                            last,
                            panel,
                            affine,
                            num_panels,
                            width,
                            activation,
                            combine,
                            other,
                            out,
                        )

    return team.Operation(product)


@simd.kernel(forceinline=True)
def _prefetch_rows(matrix: int, first: int, last: int, panel: int, width: int) -> None:
    """The processor would not foresee these: each row's part of a panel lies in another page."""
    for row in range(first, last):
        simd.prefetch(matrix + 4 * (row * width + panel * COLUMNS), 4 * COLUMNS)


@team.Operation
def _pack(
    worker: int, rows: int, packed: int, chunks_bytes: int, tile_bytes: int, depth: int, x: int, per_lane: int
) -> None:
    for t in team.items(worker, tile.count(rows)):
        (first, last), chunks = tile.rows_of(t, rows), packed + t * tile_bytes
        for row in range(last - first):
            source, target = x + 4 * (first + row) * depth, chunks + row * VECTOR_BYTES
            if per_lane == 1:
                for d in range(0, depth, LANES):
                    simd.store(target + (d >> 4) * CHUNK_BYTES, load_first(source + 4 * d, depth - d))
            elif per_lane == 2:
                for d in range(0, depth, LANES):
                    where = target + (d >> 5) * CHUNK_BYTES + 2 * (d & 31)
                    simd.store_bfloat16(where, load_first(source + 4 * d, depth - d))
            else:
                _quantize_row(source, depth, target, chunks + chunks_bytes + 4 * row)


@simd.kernel(forceinline=True)
def _quantize_row(source: int, depth: int, target: int, scaling: int) -> None:
    for start in range(0, depth, GROUP):
        scale, sums = group_scale(source, start, depth), simd.vector(0.0)
        for d in range(start, min(start + GROUP, depth), LANES):
            levels = simd.rounded(load_first(source + 4 * d, depth - d) * (1 / scale))
            simd.store_int8(target + (d >> 6) * CHUNK_BYTES + (d & 63), levels)
            sums = sums + levels
        # The weights are stored with 128 added. A NaN in the sum is made to reach the scale.
        where, offset = scaling + start // GROUP * 2 * VECTOR_BYTES, -128 * simd.total(sums)
        simd.store_first(where, simd.vector(scale) + simd.vector(offset) * 0.0, 1)
        simd.store_first(where + VECTOR_BYTES, offset, 1)


@simd.kernel(forceinline=True)
def group_scale(row: int, start: int, depth: int) -> float:
    peak = simd.vector(1e-30)
    for d in range(start, min(start + GROUP, depth), LANES):
        peak = simd.larger(peak, simd.magnitude(load_first(row + 4 * d, depth - d)))
    return simd.highest(peak) / np.float32(127)


@simd.kernel()
def _finish(
    sums: int,
    first: int,
    last: int,
    panel: int,
    affine: int,
    num_panels: int,
    width: int,
    activation: int,
    combine: int,
    other: int,
    out: int,
) -> None:
    for half in range(2):
        column = panel * COLUMNS + half * LANES
        scale, bias = load(affine + 4 * column), load(affine + 4 * (num_panels * COLUMNS + column))
        for row in range(first, last):
            y = _activate(
                load(sums + half * CHUNK_BYTES + (row - first) * VECTOR_BYTES) * scale + bias, activation
            )
            offset = 4 * (row * width + column)
            if combine == _PLUS:
                y = y + load_first(other + offset, width - column)
            elif combine == _TIMES:
                y = y * load_first(other + offset, width - column)
            simd.store_first(out + offset, y, width - column)


@simd.exact()
def _activate(x: Vector, activation: int) -> Vector:
    """`activation` is a value of `_ACTIVATIONS`."""
    if activation == 0:
        return x
    if activation == 1:
        return if_below(x, 0.0, 0.0, x)
    if activation == 2:
        return x / (1.0 + exp(0.0 - x))
    if activation == 3:
        return x / (1.0 + exp(x * (-1.5957691216057308 - 0.07135481627260025 * x * x)))
    # The normal distribution's tail, by Abramowitz and Stegun's formula 26.2.17: within 8e-8.
    t = 1.0 / (1.0 + 0.2316419 * simd.magnitude(x))
    series = ((((1.330274429 * t - 1.821255978) * t + 1.781477937) * t - 0.356563782) * t + 0.319381530) * t
    tail = 0.3989422804014327 * exp(-0.5 * x * x) * series
    return x * if_below(x, 0.0, tail, 1.0 - tail)
