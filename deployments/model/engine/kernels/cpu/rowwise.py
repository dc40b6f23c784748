"""The small operations between the products, on contiguous float32."""

import numba
import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from deployments.model.engine.kernels.cpu import simd, team, tile
from deployments.model.engine.kernels.cpu.simd import LANES, if_below, load_first, store_first
from deployments.model.engine.kernels.cpu.stream import Stream
from deployments.model.engine.kernels.reference import Norm


class CpuNorm(Norm):
    def __init__(self, gain: Tensor, bias: Tensor | None, eps: float, stream: Stream) -> None:
        super().__init__(gain.float(), None if bias is None else bias.float(), eps)
        self._stream = stream

    def __call__(self, x: Tensor) -> Tensor:
        out = self._stream.empty(*x.shape)
        self._launch(x, 1, out)
        return out

    def in_place(self, heads: Tensor) -> None:
        self._launch(heads, heads.shape[1], heads)

    def _launch(self, x: Tensor, count: int, out: Tensor) -> None:
        affine = (
            self.gain.data_ptr(),
            0 if self.bias is None else self.bias.data_ptr(),
            simd.bits_of(self.eps),
        )
        self._stream.launch(
            len(x), _normalize(x.data_ptr(), x.stride(0), count, x.shape[-1], *affine, out.data_ptr())
        )


@team.Operation
def _normalize(
    worker: int,
    rows: int,
    x: int,
    stride: int,
    count: int,
    width: int,
    gain: int,
    bias: int,
    eps: int,
    out: int,
) -> None:
    """A row has `count` vectors of `width`."""
    for t in team.items(worker, tile.count(rows)):
        first, last = tile.rows_of(t, rows)
        for row in range(first, last):
            for start in range(4 * row * stride, 4 * (row * stride + count * width), 4 * width):
                _normalize_one(x + start, width, gain, bias, simd.from_bits(eps), out + start)


@simd.kernel(forceinline=True)
def _normalize_one(source: int, width: int, gain: int, bias: int, eps: float, target: int) -> None:
    sums = squares = simd.vector(0.0)
    for d in range(0, width if bias else 0, LANES):
        sums = sums + load_first(source + 4 * d, width - d)
    mean = simd.total(sums) / width
    for d in range(0, width, LANES):
        centred = simd.keep_first(load_first(source + 4 * d, width - d) - mean, width - d, 0.0)
        squares = squares + centred * centred
    scale = 1 / np.sqrt(simd.total(squares) / width + eps)
    for d in range(0, width, LANES):
        y = (load_first(source + 4 * d, width - d) - mean) * scale * load_first(gain + 4 * d, width - d)
        store_first(target + 4 * d, y + load_first(bias + 4 * d, width - d) if bias else y, width - d)


@team.Operation
def rotate(
    worker: int, rows: int, heads: int, num_heads: int, dim: int, num_rotated: int, cos: int, sin: int
) -> None:
    half = dim // 2
    for t in team.items(worker, tile.count(rows)):
        first, last = tile.rows_of(t, rows)
        for token in range(first, last):
            for d in range(0, half, LANES):
                count, angle = half - d, 4 * (token * dim + d)
                c, s = load_first(cos + angle, count), load_first(sin + angle, count)
                for head in range(num_rotated):
                    low = heads + 4 * ((token * num_heads + head) * dim + d)
                    x, y = load_first(low, count), load_first(low + 4 * half, count)
                    store_first(low, x * c - y * s, count)
                    store_first(low + 4 * half, y * c + x * s, count)


@simd.kernel(parallel=True)
def keep_likeliest(probabilities: int, width: int, top_k: NDArray, top_p: NDArray) -> None:
    for index in numba.prange(len(top_k)):
        row = probabilities + 4 * np.int64(index) * width
        floor = np.float32(0)
        if top_k[index] < width:
            floor = _highest_floor(row, width, floor, top_k[index], True)
        if top_p[index] < 1:
            wanted = max(top_p[index] * _from(row, width, floor, False), 1e-30)
            floor = _highest_floor(row, width, floor, wanted, False)
        for d in range(0, width, LANES):
            p = load_first(row + 4 * d, width - d)
            store_first(row + 4 * d, if_below(p, floor, 0.0, p), width - d)


@simd.kernel()
def _highest_floor(row: int, width: int, least: float, wanted: float, counting: bool) -> float:
    """The highest floor that leaves `wanted` tokens, or mass. Positive floats are ordered as their bits."""
    low, high = np.int64(np.float32(least).view(np.int32)), np.int64(np.float32(2).view(np.int32))
    while high - low > 1:
        middle = (low + high) // 2
        if _from(row, width, np.int32(middle).view(np.float32), counting) >= wanted:
            low = middle
        else:
            high = middle
    return np.int32(low).view(np.float32)


@simd.kernel()
def _from(row: int, width: int, floor: float, counting: bool) -> float:
    sums = simd.vector(0.0)
    for d in range(0, width, LANES):
        p = load_first(row + 4 * d, width - d)
        sums = sums + if_below(p, floor, 0.0, simd.vector(1.0) if counting else p)
    return simd.total(sums)
