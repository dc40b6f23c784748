"""Puts a linear's weights, once, and its inputs, at each step, into the form that the tile reads."""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from deployments.model.engine.kernels.cpu import simd, team, tile
from deployments.model.engine.kernels.cpu.simd import LANES, VECTOR_BYTES, load_first
from deployments.model.engine.kernels.cpu.tile import (
    BFLOAT16,
    CHUNK_BYTES,
    COLUMNS,
    FLOAT32,
    INT8,
    PAIRED,
    PAIRED_WIDENED,
    WIDENED,
)

# Inputs get a scale for each group of this many, so that an outlier coarsens only its neighbours.
INT8_GROUP, _PAIRED_GROUP = 128, 384
_TRIPLE = 3 * LANES  # the inputs in the chunks of a paired step


def group_of(kind: int) -> int:
    """The inputs that one call of the tile takes."""
    return INT8_GROUP if kind == INT8 else _PAIRED_GROUP * (2 if kind == BFLOAT16 else 1)


class Weights(NamedTuple):
    kind: int
    panels: Tensor  # [panels, steps, ...]: a view that is yet to be copied
    scales: Tensor  # [columns]
    offsets: Tensor  # [groups, columns], for the paired kinds


def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers from -127 to 127, and each row's scale."""
    scales = weight.abs().amax(1).float().clamp(min=1e-30) / 127
    return (weight / scales[:, None]).round_(), scales


def pack_weights(weight: Tensor, kind: int) -> Weights:
    width, depth = weight.shape
    terms, scales, offsets = tile.SHAPES[kind].terms, torch.ones(width), torch.empty(0, width)
    if kind == INT8:
        levels, scales = quantize(weight)
        weight = levels.add_(128).to(torch.uint8)
    elif kind == BFLOAT16:
        weight = weight.bfloat16()
    else:
        if kind == PAIRED:
            typical = torch.linalg.vector_norm(weight, 1, 1, dtype=torch.float32) / depth + 1e-30
            scales = torch.ones(width).ldexp(typical.frexp().exponent - 1)
            weight = F.pad(weight, (0, -depth % _TRIPLE)).float().div_(scales[:, None])
            groups = (group.unflatten(1, (-1, 3, LANES)) for group in weight.split(_PAIRED_GROUP, 1))
            offsets = torch.stack([-(w[:, :, 0] * w[:, :, 1]).sum((1, 2)) for w in groups])
        if torch.equal(halved := weight.bfloat16(), weight):
            # A checkpoint saved in bfloat16 loses nothing by it, and is read in half the time.
            weight, kind = halved, WIDENED if kind == FLOAT32 else PAIRED_WIDENED
    weight = F.pad(weight, (0, -weight.shape[1] % terms, 0, -width % COLUMNS))
    if terms == 3:
        # From [panels, halves, columns, triples, chunks, lanes]. A step is a triple's lane.
        split = weight.view(len(weight) // COLUMNS, 2, LANES, -1, 3, LANES)
        panels = split.permute(0, 3, 5, 4, *((1, 2) if kind == PAIRED else (2, 1)))
    else:
        panels = weight.view(len(weight) // COLUMNS, COLUMNS, -1, terms).transpose(1, 2)
    return Weights(kind, panels, scales, offsets)


@cache
def input_packer(kind: int) -> team.Operation:
    height, group = tile.SHAPES[kind].rows, group_of(kind)

    def pack(
        worker: int, rows: int, packed: int, chunks_bytes: int, tile_bytes: int, depth: int, x: int
    ) -> None:
        """A packed tile is its chunks, then for each group a vector of scales and one of offsets."""
        for t in team.items(worker, tile.count(rows, height)):
            (first, last), chunks = tile.rows_of(t, rows, height), packed + t * tile_bytes
            for row in range(last - first):
                source, target = x + 4 * (first + row) * depth, chunks + row * VECTOR_BYTES
                for start in range(0, depth, group):
                    end = min(start + group, depth)
                    scaling = chunks + chunks_bytes + start // group * 2 * VECTOR_BYTES + 4 * row
                    if kind == INT8:
                        _as_int8(source, start, end, target, scaling)
                    elif kind >= PAIRED:
                        _as_paired(source, start, end, target, scaling)
                    else:
                        _as_plain(source, start, end, target, kind == BFLOAT16)

    return team.Operation(pack)


@simd.kernel(forceinline=True)
def _as_plain(source: int, start: int, end: int, target: int, is_bfloat16: bool) -> None:
    for d in range(start, end, LANES):
        values = load_first(source + 4 * d, end - d)
        if is_bfloat16:
            simd.store_bfloat16(target + (d >> 5) * CHUNK_BYTES + 2 * (d & 31), values)
        else:
            simd.store(target + (d >> 4) * CHUNK_BYTES, values)


@simd.kernel(forceinline=True)
def _as_paired(source: int, start: int, end: int, target: int, scaling: int) -> None:
    sizes = products = simd.vector(0.0)
    for d in range(start, end, LANES):
        sizes = sizes + simd.magnitude(load_first(source + 4 * d, end - d))
    typical = np.float32(simd.total(sizes) / (end - start) + 1e-30)
    scale = simd.from_bits(typical.view(np.int32) & 0x7F800000)  # the exponent alone
    for d in range(start, end, _TRIPLE):
        at, where, inverse = source + 4 * d, target + (d >> 4) * CHUNK_BYTES, 1 / scale
        first, second = (
            load_first(at, end - d) * inverse,
            load_first(at + VECTOR_BYTES, end - d - LANES) * inverse,
        )
        simd.store(where, first)
        simd.store(where + CHUNK_BYTES, second)
        simd.store(where + 2 * CHUNK_BYTES, load_first(at + 2 * VECTOR_BYTES, end - d - 2 * LANES) * inverse)
        products = products + first * second
    _store_scaling(scaling, scale, -simd.total(products))


@simd.kernel(forceinline=True)
def _as_int8(source: int, start: int, end: int, target: int, scaling: int) -> None:
    scale, sums = int8_scale(source, start, end), simd.vector(0.0)
    for d in range(start, end, LANES):
        levels = simd.rounded(load_first(source + 4 * d, end - d) * (1 / scale))
        simd.store_int8(target + (d >> 6) * CHUNK_BYTES + (d & 63), levels)
        sums = sums + levels
    _store_scaling(scaling, scale, -128 * simd.total(sums))  # the weights are stored with 128 added


@simd.kernel(forceinline=True)
def _store_scaling(where: int, scale: float, offset: float) -> None:
    # A NaN in the offset is made to reach the scale: an integer could not carry it.
    simd.store_first(where, simd.vector(scale) + simd.vector(offset) * 0.0, 1)
    simd.store_first(where + VECTOR_BYTES, offset, 1)


@simd.kernel(forceinline=True)
def int8_scale(row: int, start: int, end: int) -> float:
    peak = simd.vector(1e-30)
    for d in range(start, end, LANES):
        peak = simd.larger(peak, simd.magnitude(load_first(row + 4 * d, end - d)))
    return simd.highest(peak) / np.float32(127)
