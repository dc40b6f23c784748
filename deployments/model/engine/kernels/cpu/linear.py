"""Linear layers on prepacked weights, for AVX-512.

At a few dozen rows a layer's arithmetic and its reading from memory take about as long as each other.
These kernels overlap the two, by prefetching the next weights while they work on these.
"""

from functools import cache

import torch
from torch import Tensor
from torch.nn import functional as F

from deployments.model.engine.kernels.cpu import packing, simd, team, tile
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
from deployments.model.engine.kernels.cpu.tile import CHUNK_BYTES, COLUMNS
from deployments.model.engine.kernels.reference import Linear

_ACTIVATIONS = {None: 0, "relu": 1, "silu": 2, "gelu_tanh": 3, "gelu": 4}
_ALONE, _PLUS, _TIMES = range(3)
# An item of work is a block of tiles by a panel of weights, which it reads a slab at a time.
_BLOCK_BYTES, _SLAB_BYTES = 512 * 1024, 48 * 1024
_FEWEST_TILES, _MOST_TILES = 7, 16  # with fewer, a block would wait for the weights
_LONE_LEAD_BYTES = 8192
_SUMS_BYTES = 2 * CHUNK_BYTES
assert _MOST_TILES * _SUMS_BYTES <= team.SCRATCH_BYTES


class PackedLinear(Linear):
    """Takes and returns float32, whatever `kind` of product lies between."""

    def __init__(self, weight: Tensor, bias: Tensor | None, kind: int, arena: Arena, stream: Stream) -> None:
        (self._width, self._depth), self._stream = weight.shape, stream
        self._kind, panels, scales, offsets = packing.pack_weights(weight, kind)
        self._panels = arena.empty(panels.shape, panels.dtype).copy_(panels)
        biases = torch.zeros(self._width) if bias is None else bias.float()
        self._affine = F.pad(torch.vstack((scales, biases, offsets)), (0, -self._width % COLUMNS))
        shape = self._shape = tile.SHAPES[self._kind]
        self._steps = self._panels[0].nbytes // shape.step_bytes
        self._chunks_bytes = -(-self._steps // LANES) * shape.chunks * CHUNK_BYTES
        num_groups = -(-self._depth // packing.group_of(self._kind))
        self._tile_bytes = self._chunks_bytes + shape.is_scaled * num_groups * 2 * VECTOR_BYTES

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
        packed = stream.empty(-(-rows // self._shape.rows), self._tile_bytes // 4)
        out = stream.empty(rows, self._width)
        left = packed.data_ptr(), self._chunks_bytes, self._tile_bytes
        right = self._panels.data_ptr(), self._steps, self._affine.data_ptr(), self._width
        stream.launch(
            rows,
            packing.input_packer(self._kind)(*left, depth, x.data_ptr()),
            _product(self._kind)(*left, *right, activation, combine, other, out.data_ptr()),
        )
        return out


@cache
def _product(kind: int) -> team.Operation:
    terms, step_bytes, num_chunks, height, _ = tile.SHAPES[kind]
    run, prefetches = packing.group_of(kind) // terms, tile.prefetches(kind)
    slab_steps = _SLAB_BYTES // step_bytes // run * run

    def product(
        worker: int,
        rows: int,
        packed: int,
        chunks_bytes: int,
        tile_bytes: int,
        weights: int,
        steps: int,
        affine: int,  # [scales, biases and each group's offsets, columns]
        width: int,
        activation: int,
        combine: int,
        other: int,
        out: int,  # [rows, width], as is `other`
    ) -> None:
        num_tiles, num_panels = tile.count(rows, height), -(-width // COLUMNS)
        block_tiles = min(max(_BLOCK_BYTES // tile_bytes, _FEWEST_TILES), _MOST_TILES)
        num_blocks, pitch = -(-num_tiles // block_tiles), 4 * num_panels * COLUMNS
        for item in team.items(worker, num_blocks * num_panels):
            block, panel = divmod(item, num_panels)
            low, high = block * num_tiles // num_blocks, (block + 1) * num_tiles // num_blocks
            right, own_affine = weights + panel * steps * step_bytes, affine + 4 * panel * COLUMNS
            # Each tile fetches its share of the next slab. A lone tile keeps just ahead of itself.
            lead = min(slab_steps, steps) * step_bytes if high - low > 1 else _LONE_LEAD_BYTES
            ahead_step = -(-step_bytes // (high - low))
            for slab in range(0, steps, slab_steps):
                end, ahead = min(slab + slab_steps, steps), right + slab * step_bytes + lead
                for t in range(low, high):
                    first, last = tile.rows_of(t, rows, height)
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
                            left + start // LANES * num_chunks * CHUNK_BYTES,
                            right + start * step_bytes,
                            step_bytes,
                            step_bytes // 2,
                            0,
                            count,
                            sums,
                            start,
                            left + chunks_bytes + start // run * 2 * VECTOR_BYTES,
                            own_affine + (2 + start // run) * pitch,
                            ahead,
                            ahead_step,
                            ahead_step // prefetches,
                        )
                        ahead += count * ahead_step
                    if end == steps:
                        _finish(
                            sums,
                            first,
                            last,
                            panel,
                            own_affine,
                            pitch,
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


@simd.kernel()
def _finish(
    sums: int,
    first: int,
    last: int,
    panel: int,
    affine: int,
    pitch: int,
    width: int,
    activation: int,
    combine: int,
    other: int,
    out: int,
) -> None:
    for half in range(2):
        column = panel * COLUMNS + half * LANES
        scale, bias = load(affine + half * VECTOR_BYTES), load(affine + pitch + half * VECTOR_BYTES)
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
