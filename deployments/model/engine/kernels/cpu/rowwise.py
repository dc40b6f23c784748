"""The small operations between the products, on contiguous float32."""

import numba
import numpy as np
from numpy.typing import NDArray

from deployments.model.engine.kernels.cpu import simd
from deployments.model.engine.kernels.cpu.simd import LANES, if_below, load_first, store_first


@simd.kernel()
def normalize(x: int, rows: int, width: int, gain: int, bias: int, eps: float, out: int) -> None:
    """Layer norm or, with no bias, RMS norm."""
    for row in range(rows):
        source, target = x + 4 * row * width, out + 4 * row * width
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


@simd.kernel()
def rotate(heads: int, tokens: int, num_heads: int, dim: int, num_rotated: int, cos: int, sin: int) -> None:
    half = dim // 2
    for token in range(tokens):
        for d in range(0, half, LANES):
            count, angle = half - d, 4 * (token * dim + d)
            c, s = load_first(cos + angle, count), load_first(sin + angle, count)
            for head in range(num_rotated):
                low = heads + 4 * ((token * num_heads + head) * dim + d)
                first, second = load_first(low, count), load_first(low + 4 * half, count)
                store_first(low, first * c - second * s, count)
                store_first(low + 4 * half, second * c + first * s, count)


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
