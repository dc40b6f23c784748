"""Attention that reads the paged cache in place, for prompts and single tokens alike.

A layer's cache is [blocks, key heads, 2, 16 * dim]. A block's keys are stored [dim, 16 positions] and its
values [16 positions, dim], so that both products are the one tile. A tile's rows are queries that share a
key head, and it reads each key once for all of them.
"""

import numba
import numpy as np
from numpy.typing import NDArray

from deployments.model.engine.blocks import BLOCK_SIZE
from deployments.model.engine.kernels.cpu import simd, tile
from deployments.model.engine.kernels.cpu.simd import LANES, load, load_first, store
from deployments.model.engine.kernels.cpu.tile import (
    CHUNK_BYTES,
    COLUMNS,
    FLOAT32,
    VECTOR_BYTES,
    WIDENED,
    aligned,
)

assert BLOCK_SIZE == LANES


@simd.kernel(parallel=True)
def store_keys(
    heads: int, num_heads: int, slots: NDArray, cache: int, kv_heads: int, dim: int, is_bfloat16: bool
) -> None:
    # Head by head, so that a prompt's tokens fill a block while it is in the cache.
    for index in numba.prange(-(-len(slots) // BLOCK_SIZE) * kv_heads):
        first, head = np.int64(index) // kv_heads * BLOCK_SIZE, np.int64(index) % kv_heads
        for token in range(first, min(first + BLOCK_SIZE, len(slots))):
            block, position = slots[token] // BLOCK_SIZE, slots[token] % BLOCK_SIZE
            key = heads + 4 * dim * ((token + 1) * num_heads - 2 * kv_heads + head)
            start = (block * kv_heads + head) * 2 * BLOCK_SIZE * dim
            for d in range(dim):
                simd.copy_element(key + 4 * d, cache, start + d * BLOCK_SIZE + position, is_bfloat16)
            value, start = key + 4 * dim * kv_heads, start + (BLOCK_SIZE + position) * dim
            whole = dim - dim % LANES
            for d in range(0, whole, LANES):
                if is_bfloat16:
                    simd.store_bfloat16(cache + 2 * (start + d), load(value + 4 * d))
                else:
                    store(cache + 4 * (start + d), load(value + 4 * d))
            for d in range(whole, dim):
                simd.copy_element(value + 4 * d, cache, start + d, is_bfloat16)


@simd.kernel(parallel=True)
def attend(
    heads: int,  # [tokens, all_heads, dim], queries first
    cache: int,
    out: int,  # [tokens, num_heads, dim]
    shape: tuple[int, int, int, int, int],  # all_heads, num_heads, kv_heads, dim, bytes of a cached number
    tiles: NDArray,  # Layout.tiles
    table: NDArray,
    causal: bool,
    scale: float,
    bias: tuple[int, int],  # the address of [heads, width], and that width
    num_threads: int,
) -> None:
    kv_heads, dim = shape[2], shape[3]
    scratch_bytes = (-(-dim // LANES) + table.shape[1] + 4) * CHUNK_BYTES
    buffer = np.empty(num_threads * scratch_bytes + 2 * VECTOR_BYTES, np.uint8)
    counter = aligned(buffer)
    store(counter, 0.0)
    for thread in numba.prange(num_threads):
        scratch = counter + VECTOR_BYTES + np.int64(thread) * scratch_bytes
        item = simd.take_number(counter)
        while item < len(tiles) * kv_heads:
            own = tiles[item // kv_heads]
            _attend_tile(
                heads, cache, out, shape, own, table[own[0]], item % kv_heads, causal, scale, bias, scratch
            )
            item = simd.take_number(counter)
    simd.keep_alive(buffer)


@simd.kernel()
def _attend_tile(
    heads: int,
    cache: int,
    out: int,
    shape: tuple[int, int, int, int, int],
    fields: NDArray,
    blocks: NDArray,
    kv_head: int,
    causal: bool,
    scale: float,
    bias: tuple[int, int],
    scratch: int,
) -> None:
    (all_heads, num_heads, kv_heads, dim, size), (_, token, first, rows, position, length) = shape, fields
    group, half_bytes = num_heads // kv_heads, BLOCK_SIZE * dim * size
    sums, totals, queries = scratch, scratch + 2 * CHUNK_BYTES, scratch + 3 * CHUNK_BYTES
    scores = queries + -(-dim // LANES) * CHUNK_BYTES
    seen = position + (first + rows - 1) // group + 1 if causal else length
    last = (seen - 1) // BLOCK_SIZE
    base, stride = cache + kv_head * 2 * half_bytes, kv_heads * 2 * half_bytes

    for row in range(rows):
        query, member = divmod(first + row, group)
        source = heads + 4 * dim * ((token + query) * all_heads + kv_head * group + member)
        for d in range(0, dim, LANES):
            store(
                queries + d // LANES * CHUNK_BYTES + row * VECTOR_BYTES,
                load_first(source + 4 * d, dim - d) * scale,
            )
    for block in range(0, last + 1, 2):
        keys, second = base + blocks[block] * stride, base + blocks[min(block + 1, last)] * stride
        into = scores + block * CHUNK_BYTES
        _multiply(
            size, rows, queries, keys, BLOCK_SIZE * size, second - keys, dim, into, 0, keys + half_bytes
        )
    for row in range(rows):
        query, member = divmod(first + row, group)
        own_bias, visible = (
            bias[0] + 4 * bias[1] * (kv_head * group + member),
            position + query + 1 if causal else length,
        )
        total = _softmax(scores + row * VECTOR_BYTES, last + 1, visible, own_bias, bias[1], position + query)
        store(totals + row * VECTOR_BYTES, 1 / total)
    for d in range(0, dim, COLUMNS):
        values = base + half_bytes + d * size
        for block in range(last + 1):
            own, ahead = values + blocks[block] * stride, values + blocks[min(block + 1, last)] * stride
            # Only the sequence's own positions: a stranger's NaN would survive a weight of 0.
            count = min(BLOCK_SIZE, seen - block * BLOCK_SIZE)
            _multiply(
                size,
                rows,
                scores + block * CHUNK_BYTES,
                own,
                dim * size,
                LANES * size,
                count,
                sums,
                block,
                ahead,
            )
        for row in range(rows):
            query, member = divmod(first + row, group)
            target = out + 4 * (((token + query) * num_heads + kv_head * group + member) * dim + d)
            for half in range(2):
                mean = load(sums + half * CHUNK_BYTES + row * VECTOR_BYTES) * load(
                    totals + row * VECTOR_BYTES
                )
                simd.store_first(target + half * VECTOR_BYTES, mean, dim - d - half * LANES)


@simd.kernel()
def _multiply(
    size: int,
    rows: int,
    left: int,
    right: int,
    step: int,
    gap: int,
    steps: int,
    out: int,
    adds: int,
    ahead: int,
) -> None:
    if size == 2:
        tile.multiply(WIDENED, rows, left, right, step, gap, steps, out, adds, 0, ahead, step)
    else:
        tile.multiply(FLOAT32, rows, left, right, step, gap, steps, out, adds, 0, ahead, step)


@simd.kernel(forceinline=True)
def _softmax(scores: int, num_blocks: int, visible: int, bias: int, bias_width: int, position: int) -> float:
    """Leaves one row's weights in place, not yet divided by the sum that it returns."""
    peaks = simd.vector(-np.inf)
    for block in range(num_blocks):
        x = load(scores + block * CHUNK_BYTES)
        if bias_width:
            x = x + load(
                bias + 4 * min(max(block * LANES - position + bias_width // 2, 0), bias_width - LANES)
            )
        x = simd.keep_first(x, visible - block * LANES, -np.inf)
        store(scores + block * CHUNK_BYTES, x)
        peaks = simd.larger(peaks, x)
    peak, sums = simd.highest(peaks), simd.vector(0.0)
    for block in range(num_blocks):
        weights = simd.exp(load(scores + block * CHUNK_BYTES) - peak)
        store(scores + block * CHUNK_BYTES, weights)
        sums = sums + weights
    return simd.total(sums)
