"""Attention that reads the paged cache in place, for prompts and single tokens alike.

A layer's cache is [blocks, key heads, 2, 16 * dim]. A block's keys are stored [dim, 16 positions] and its
values [16 positions, dim], so that both products are the one tile.
"""

import numpy as np
import torch
from numpy.typing import NDArray

from deployments.model.engine.blocks import BLOCK_SIZE
from deployments.model.engine.kernels.cpu import simd, team, tile
from deployments.model.engine.kernels.cpu.attention_plan import plan
from deployments.model.engine.kernels.cpu.simd import LANES, VECTOR_BYTES, load, load_first, store
from deployments.model.engine.kernels.cpu.stream import Description
from deployments.model.engine.kernels.cpu.tile import CHUNK_BYTES, COLUMNS, FLOAT32, WIDENED
from deployments.model.engine.layout import Layout

assert BLOCK_SIZE == LANES
_PIECES_AHEAD = 2


def describe_slots(layout: Layout) -> Description:
    return layout.new_slots, len(layout.new_slots)


def describe_items(layout: Layout, group: int, dim: int, num_threads: int) -> Description:
    table, bias = layout.block_table, layout.distance_bias
    items, rows, pieces = plan(layout.tiles(group, tile.ROWS), table, group, layout.causal)
    # For each thread: the queries, their sums and totals, and the scores of the longest sequence.
    num_chunks = 4 * -(-dim // COLUMNS) + table.shape[1] + 2
    scratch = torch.empty(num_threads, num_chunks * CHUNK_BYTES, dtype=torch.uint8)
    return (
        *(items, len(items) - 1, rows, pieces, len(pieces)),
        *((0, 0) if bias is None else (bias, bias.shape[1])),
        *(scratch, scratch.shape[1]),
    )


@team.Operation
def store_keys(
    worker: int,
    _: int,
    layout: int,
    heads: int,
    num_heads: int,
    cache: int,
    kv_heads: int,
    dim: int,
    size: int,
) -> None:
    address, num_slots = simd.integers(layout, 2)
    slots, num_runs = simd.integers(address, num_slots), -(-num_slots // BLOCK_SIZE)
    half_bytes, narrowed = BLOCK_SIZE * dim * size, team.scratch(worker)
    # Head by head, so that a prompt's tokens fill a block while it is in the cache.
    for item in team.items(worker, kv_heads * num_runs):
        head, run = divmod(item, num_runs)
        base, stride = cache + head * 2 * half_bytes, kv_heads * 2 * half_bytes
        for token in range(run * BLOCK_SIZE, min((run + 1) * BLOCK_SIZE, num_slots)):
            (block, position), following = (
                divmod(slots[token], BLOCK_SIZE),
                slots[min(token + 1, num_slots - 1)],
            )
            # A key touches every line of its block's keys.
            ahead = base + following // BLOCK_SIZE * stride
            simd.prefetch(ahead, half_bytes if following // BLOCK_SIZE != block else 0)
            simd.prefetch(ahead + half_bytes + following % BLOCK_SIZE * dim * size, dim * size)
            key, keys = (
                heads + 4 * dim * ((token + 1) * num_heads - 2 * kv_heads + head),
                base + block * stride,
            )
            _copy(key, dim, keys + position * size, BLOCK_SIZE * size, size, narrowed)
            value = key + 4 * dim * kv_heads
            _copy(value, dim, keys + half_bytes + position * dim * size, size, size, narrowed)


@simd.kernel(forceinline=True)
def _copy(source: int, count: int, target: int, step: int, size: int, scratch: int) -> None:
    """float32, to cached numbers that lie `step` bytes apart."""
    for d in range(0, count, LANES):
        is_whole = step == size and count - d >= LANES
        where, values = target + d * step if is_whole else scratch, load_first(source + 4 * d, count - d)
        if size == 2:
            simd.store_bfloat16(where, values)
        else:
            store(where, values)
        for lane in range(0 if is_whole else min(LANES, count - d)):
            simd.copy_element(scratch + lane * size, target + (d + lane) * step, size)


@team.Operation
def attend(
    worker: int,
    _: int,
    layout: int,
    heads: int,  # [tokens, all_heads, dim], queries first
    all_heads: int,
    cache: int,
    kv_heads: int,
    dim: int,
    size: int,  # the bytes of a cached number
    num_heads: int,
    scale: int,
    out: int,  # [tokens, num_heads, dim]
) -> None:
    starts, num_items, rows, all_pieces, num_pieces, bias, bias_width, scratch, own = simd.integers(layout, 9)
    items, pieces = simd.integers(starts, (num_items + 1, 2)), simd.integers(all_pieces, (num_pieces, 6))
    rows_of = simd.integers(rows, (items[-1, 0], 5))
    half_bytes, dim_bytes = BLOCK_SIZE * dim * size, 2 * -(-dim // COLUMNS) * CHUNK_BYTES
    queries = scratch + team.thread_of(worker) * own
    sums, totals = queries + dim_bytes, queries + 2 * dim_bytes
    scores, stride, step = totals + CHUNK_BYTES, kv_heads * 2 * half_bytes, BLOCK_SIZE * size
    # Head by head, so that a prefix which many items share is read from the core's own cache.
    for item in team.items(worker, kv_heads * num_items):
        kv_head, index = divmod(item, num_items)
        first_row, num_rows = items[index, 0], items[index + 1, 0] - items[index, 0]
        first, end = items[index, 1], items[index + 1, 1]
        base, first_head = cache + kv_head * 2 * half_bytes, kv_head * (num_heads // kv_heads)

        for row in range(num_rows):
            token, head = rows_of[first_row + row, 0], first_head + rows_of[first_row + row, 1]
            for d in range(0, dim, LANES):
                query = load_first(heads + 4 * (dim * (token * all_heads + head) + d), dim - d)
                store(queries + _at(d, row), query * simd.from_bits(scale))
        for piece in range(first, end):
            block, second, place, num_keys, row, count = _piece(pieces, piece)
            keys, gap = base + block * stride, (second - block) * stride
            ahead, ahead_gap = _ahead(pieces, first, end, piece, stride, half_bytes)
            left, into = queries + _at(0, row), scores + _at(place * LANES, row)
            _multiply(size, count, left, keys, step, gap, 0, dim, into, 0, base + ahead, step, ahead_gap)

        for row in range(num_rows):
            own_row = first_row + row
            position, seen, given = rows_of[own_row, 2], rows_of[own_row, 3], rows_of[own_row, 4]
            own_bias = bias + 4 * bias_width * (first_head + rows_of[own_row, 1])
            total = _softmax(scores + _at(0, row), -(-given // LANES), seen, own_bias, bias_width, position)
            store(totals + _at(0, row), 1 / total)

        for piece in range(first, end):
            block, second, place, num_keys, row, count = _piece(pieces, piece)
            values, leap = base + block * stride + half_bytes, (second - block) * stride - half_bytes
            ahead, ahead_gap = _ahead(pieces, first, end, piece + end - first, stride, half_bytes)
            weights = scores + _at(place * LANES, row)
            # Only the sequence's own positions: a stranger's NaN would survive a weight of 0.
            for d in range(0, dim, COLUMNS):
                _multiply(
                    size,
                    count,
                    weights,
                    values + d * size,
                    dim * size,
                    LANES * size,
                    leap,
                    num_keys,
                    sums + _at(d, row),
                    place,
                    base + ahead + d * step,
                    step,
                    ahead_gap,
                )
        for row in range(num_rows):
            token, head = rows_of[first_row + row, 0], first_head + rows_of[first_row + row, 1]
            for d in range(0, dim, LANES):
                mean = load(sums + _at(d, row)) * load(totals + _at(0, row))
                simd.store_first(out + 4 * (dim * (token * num_heads + head) + d), mean, dim - d)


@simd.kernel(forceinline=True)
def _at(column: int, row: int) -> int:
    """Where a vector lies in a tile's chunks."""
    return column // LANES * CHUNK_BYTES + row * VECTOR_BYTES


@simd.kernel(forceinline=True)
def _piece(pieces: NDArray, i: int) -> tuple[int, int, int, int, int, int]:
    return pieces[i, 0], pieces[i, 1], pieces[i, 2], pieces[i, 3], pieces[i, 4], pieces[i, 5]


@simd.kernel(forceinline=True)
def _ahead(pieces: NDArray, first: int, end: int, now: int, stride: int, half_bytes: int) -> tuple[int, int]:
    """What to prefetch. An item reads its pieces' keys, then their values, and then the next item begins."""
    piece, offset = now + _PIECES_AHEAD, 0
    if piece >= end:
        piece -= end - first
        offset = half_bytes if piece < end else 0
    piece = min(piece, len(pieces) - 1)
    return pieces[piece, 0] * stride + offset, (pieces[piece, 1] - pieces[piece, 0]) * stride


@simd.kernel()
def _multiply(
    size: int,
    rows: int,
    left: int,
    right: int,
    step: int,
    gap: int,
    leap: int,
    steps: int,
    out: int,
    adds: int,
    ahead: int,
    ahead_step: int,
    ahead_gap: int,
) -> None:
    if size == 2:
        tile.multiply(
            WIDENED, rows, left, right, step, gap, leap, steps, out, adds, 0, 0, ahead, ahead_step, ahead_gap
        )
    else:
        tile.multiply(
            FLOAT32, rows, left, right, step, gap, leap, steps, out, adds, 0, 0, ahead, ahead_step, ahead_gap
        )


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
