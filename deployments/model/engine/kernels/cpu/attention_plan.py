"""Cuts a step's attention into items of work, once for all layers and heads.

An item is up to one tile of rows: queries that share a key head. Sequences that begin with the same blocks
(a system prompt, a search's beams) share an item, which then reads those blocks once for all of them.
"""

import numpy as np
from numpy.typing import NDArray

from deployments.model.engine.blocks import BLOCK_SIZE
from deployments.model.engine.kernels.cpu import simd, tile

PAIR = 2 * BLOCK_SIZE  # the keys that one product takes


@simd.kernel()
def plan(tiles: NDArray, table: NDArray, group: int, causal: bool) -> tuple[NDArray, NDArray, NDArray]:
    """From a Layout's tiles and block table:

    - [items + 1, 2]: where each item's rows and pieces begin;
    - [rows, 5]: the token, the member of the group, the position, the keys that it sees, those it is given;
    - [pieces, 6]: two blocks, their place among the sequence's, the keys in them that count, and which of
      the item's rows take them: the first, and how many.
    """
    given = tiles[:, 4] + (tiles[:, 2] + tiles[:, 3] - 1) // group + 1 if causal else tiles[:, 5].copy()
    items, rows = np.zeros((len(tiles) + 1, 2), np.int64), np.empty((tiles[:, 3].sum(), 5), np.int64)
    pieces = np.empty(((given // PAIR + 1).sum(), 6), np.int64)
    num_items = num_rows = num_pieces = start = 0
    while start < len(tiles):
        end, shared = _sharing(tiles, table, given, start)
        blocks, first_row = table[tiles[start, 0]], num_rows
        num_pieces = _cut(pieces, num_pieces, blocks, 0, shared, 0, tiles[start:end, 3].sum())
        for index in range(start, end):
            span, token, first, count, position, length = tiles[index]
            num_pieces = _cut(
                pieces, num_pieces, table[span], shared, given[index], num_rows - first_row, count
            )
            for row in range(first, first + count):
                query, member = divmod(row, group)
                seen = position + query + 1 if causal else length
                rows[num_rows] = token + query, member, position + query, seen, given[index]
                num_rows += 1
        num_items, start = num_items + 1, end
        items[num_items] = num_rows, num_pieces
    return items[: num_items + 1], rows, pieces[:num_pieces]


@simd.kernel()
def _sharing(tiles: NDArray, table: NDArray, given: NDArray, start: int) -> tuple[int, int]:
    """The end of the run of tiles that make one item, and the keys that they have in common."""
    end, num_rows, shared = start + 1, tiles[start, 3], given[start] // PAIR * PAIR
    while end < len(tiles) and num_rows + tiles[end, 3] <= tile.ROWS:
        own, other, common = table[tiles[start, 0]], table[tiles[end, 0]], 0
        while common < min(shared, given[end]) // BLOCK_SIZE and own[common] == other[common]:
            common += 1
        if not common // 2:
            break
        end, num_rows, shared = end + 1, num_rows + tiles[end, 3], common // 2 * PAIR
    return end, shared


@simd.kernel()
def _cut(pieces: NDArray, count: int, blocks: NDArray, start: int, end: int, row: int, num_rows: int) -> int:
    """Adds the pieces of the keys from `start` to `end`, and returns the new count."""
    for key in range(start, end, PAIR):
        place, num_keys = key // BLOCK_SIZE, min(PAIR, end - key)
        pieces[count] = blocks[place], blocks[place + (num_keys > BLOCK_SIZE)], place, num_keys, row, num_rows
        count += 1
    return count
