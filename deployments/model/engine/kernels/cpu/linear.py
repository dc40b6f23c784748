"""Linear layers on prepacked weights, for AVX-512.

At a few dozen rows a layer's arithmetic and its reading from memory take about as long as each other.
These kernels overlap the two, by prefetching the next panel of weights while they work on this one.
"""

import mmap
from collections.abc import Callable
from contextlib import suppress
from functools import cache

import numba
import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from deployments.model.engine.kernels.cpu import simd, tile
from deployments.model.engine.kernels.cpu.simd import LANES, Vector, exp, if_below, load, load_first
from deployments.model.engine.kernels.cpu.tile import (
    BFLOAT16,
    CHUNK_BYTES,
    COLUMNS,
    FLOAT32,
    INT8,
    ROWS,
    VECTOR_BYTES,
    WIDENED,
    aligned,
)
from deployments.model.engine.kernels.reference import Linear

# int8 inputs get a scale for each group of this many, so that an outlier coarsens only its neighbours.
GROUP = 128
_ACTIVATIONS = {None: 0, "relu": 1, "silu": 2, "gelu_tanh": 3, "gelu": 4}
_ALONE, _PLUS, _TIMES = range(3)
_OWN_BYTES = 2 * CHUNK_BYTES + 2 * VECTOR_BYTES  # for each thread: a tile's sums, and a counter
_PER_LANE = {FLOAT32: 1, WIDENED: 1, BFLOAT16: 2, INT8: 4}


class Arena:
    """Memory on huge pages, where the system has them: a stream of weights outruns a TLB of small ones."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = int(np.prod(shape)) * dtype.itemsize
        # A vector load may run a little past the end of a tensor.
        padded = (size // VECTOR_BYTES + 3) * VECTOR_BYTES
        if padded > len(self._free):
            memory = mmap.mmap(-1, max(padded, 2**28), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[padded:]
        return taken.view(dtype).view(shape)


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers from -127 to 127, and each row's scale."""
    scales = weight.abs().amax(1).float().clamp(min=1e-30) / 127
    return (weight / scales[:, None]).round_(), scales


class PackedLinear(Linear):
    """Takes and returns float32, whatever `kind` of product lies between."""

    def __init__(self, weight: Tensor, bias: Tensor | None, kind: int, arena: Arena) -> None:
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
        self._fixed = (
            self._panels.data_ptr(),
            self._affine.data_ptr(),
            depth,
            self._width,
            numba.get_num_threads(),
        )
        self._kernel = _linear_kernel(kind, _PER_LANE[kind])

    def __call__(self, x: Tensor, activation: str | None = None) -> Tensor:
        return self._run(x, _ACTIVATIONS[activation], _ALONE, 0)

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return self._run(x, 0, _PLUS, other.data_ptr())

    def times(self, x: Tensor, other: Tensor) -> Tensor:
        return self._run(x, 0, _TIMES, other.data_ptr())

    def columns(self, x: Tensor, part: slice) -> Tensor:
        return self(x.flatten(0, -2).float().contiguous()).unflatten(0, x.shape[:-1])[..., part].to(x.dtype)

    def _run(self, x: Tensor, activation: int, combine: int, other: int) -> Tensor:
        rows, depth = x.shape
        assert depth == self._fixed[2] and x.dtype == torch.float32 and x.is_contiguous()
        out = torch.empty(rows, self._width)
        self._kernel(x.data_ptr(), rows, *self._fixed, activation, combine, other, out.data_ptr())
        return out


@cache
def _linear_kernel(kind: int, per_lane: int) -> Callable[..., None]:
    step_bytes = VECTOR_BYTES if kind == WIDENED else 2 * VECTOR_BYTES

    @simd.kernel(parallel=True)
    def linear(
        x: int,  # [rows, depth]
        rows: int,
        weights: int,
        affine: int,  # [2, columns]: scales and biases
        depth: int,
        width: int,
        num_threads: int,
        activation: int,
        combine: int,
        other: int,
        out: int,  # [rows, width], as is `other`
    ) -> None:
        num_tiles, num_panels = -(-rows // ROWS), -(-width // COLUMNS)
        steps = -(-depth // per_lane)
        run = GROUP // per_lane if kind == INT8 else steps
        # A tile's chunks, then for each group a vector of scales and one of offsets.
        chunks_bytes = -(-steps // LANES) * CHUNK_BYTES
        tile_bytes = chunks_bytes + -(-steps // run) * 2 * VECTOR_BYTES
        buffer = np.empty(num_tiles * tile_bytes + num_threads * _OWN_BYTES + VECTOR_BYTES, np.uint8)
        packed = aligned(buffer)
        if num_tiles == 1:
            _pack(x, 0, rows, depth, per_lane, packed, packed + chunks_bytes)
        else:
            for index in numba.prange(num_tiles):
                t = np.int64(index)
                left = packed + t * tile_bytes
                _pack(
                    x,
                    t * rows // num_tiles,
                    (t + 1) * rows // num_tiles,
                    depth,
                    per_lane,
                    left,
                    left + chunks_bytes,
                )

        panel_bytes = steps * step_bytes
        ahead_step = -(-step_bytes // num_tiles)
        owned = packed + num_tiles * tile_bytes
        for thread in range(num_threads):
            simd.store(owned + thread * _OWN_BYTES + 2 * CHUNK_BYTES, 0.0)
        for index in numba.prange(num_threads):
            thread = np.int64(index)
            sums = owned + thread * _OWN_BYTES
            panel, share = _next_panel(owned, thread, thread, num_threads, num_panels)
            while panel >= 0:
                right = weights + panel * panel_bytes
                for t in range(num_tiles):
                    first, last = t * rows // num_tiles, (t + 1) * rows // num_tiles
                    left = packed + t * tile_bytes
                    # Each tile fetches its share of the next panel. A lone tile keeps just ahead of itself.
                    ahead = right + (panel_bytes + t * steps * ahead_step if num_tiles > 1 else 2048)
                    for start in range(0, steps, run):
                        tile.multiply(
                            kind,
                            last - first,
                            left + start // LANES * CHUNK_BYTES,
                            right + start * step_bytes,
                            step_bytes,
                            step_bytes // 2,
                            min(run, steps - start),
                            sums,
                            start,
                            left + chunks_bytes + start // run * 2 * VECTOR_BYTES,
                            ahead + start * ahead_step,
                            ahead_step,
                        )
                    _finish(
                        sums, first, last, panel, affine, num_panels, width, activation, combine, other, out
                    )
                panel, share = _next_panel(owned, thread, share, num_threads, num_panels)
        simd.keep_alive(buffer)

    return linear


@simd.kernel()
def _next_panel(owned: int, thread: int, share: int, num_threads: int, num_panels: int) -> tuple[int, int]:
    """A thread works through its own share, then helps with the others': their threads may be held up."""
    while share < thread + num_threads:
        owner = share % num_threads
        panel = owner * num_panels // num_threads + simd.take_number(
            owned + owner * _OWN_BYTES + 2 * CHUNK_BYTES
        )
        if panel < (owner + 1) * num_panels // num_threads:
            return panel, share
        share += 1
    return -1, share


@simd.kernel()
def _pack(x: int, first: int, last: int, depth: int, per_lane: int, chunks: int, scaling: int) -> None:
    for row in range(last - first):
        source, target = x + 4 * (first + row) * depth, chunks + row * VECTOR_BYTES
        if per_lane == 1:
            for d in range(0, depth, LANES):
                simd.store(target + d // LANES * CHUNK_BYTES, load_first(source + 4 * d, depth - d))
        elif per_lane == 2:
            for d in range(0, depth, LANES):
                where = target + (d >> 5) * CHUNK_BYTES + 2 * (d & 31)
                simd.store_bfloat16(where, load_first(source + 4 * d, depth - d))
        else:
            for start in range(0, depth, GROUP):
                scale, sums = group_scale(source, start, depth), simd.vector(0.0)
                for d in range(start, min(start + GROUP, depth), LANES):
                    levels = simd.rounded(load_first(source + 4 * d, depth - d) * (1 / scale))
                    simd.store_int8(target + (d >> 6) * CHUNK_BYTES + (d & 63), levels)
                    sums = sums + levels
                # The weights are stored with 128 added. A NaN in the sum is made to reach the scale.
                where, offset = scaling + start // GROUP * 2 * VECTOR_BYTES + 4 * row, -128 * simd.total(sums)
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
