"""Decode attention that reads each row's cache in place."""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np

from deployments.model.engine.blocks import BLOCK_SIZE
from deployments.model.engine.kernels.jit import Array, exp_nonpositive, kernel, narrow, widen


@cache
def decode_kernel(group: int, dim: int) -> Callable[..., None]:
    """The kernel for `group` query heads to a key head. As constants, the sizes unroll its inner loops."""

    @kernel(parallel=True)
    def decode(
        heads: Array,  # [tokens, heads and more, dim]
        kv: Array,  # [slots, 2, kv heads, dim]
        table: Array,
        lengths: Array,
        scale: np.float32,
        bias: Array,  # [heads, distances], or empty
        out: Array,
        num_threads: int,
    ) -> None:
        num_kv_heads = kv.shape[2]
        total = lengths.sum() * num_kv_heads
        for thread in numba.prange(num_threads):
            # Each thread takes the (row, key head) pairs whose middle lies in its share of the keys.
            low, high = total * thread // num_threads, total * (thread + 1) // num_threads
            query = np.empty((num_kv_heads * group, dim), np.float32)
            sums = np.empty((num_kv_heads * group, dim), np.float32)
            scores = np.empty((num_kv_heads * group, lengths.max()), np.float32)
            done = 0
            for row in range(len(lengths)):
                length = np.int64(lengths[row])
                first = min(max(-((done + length // 2 - np.int64(low)) // length), 0), num_kv_heads)
                last = min(max(-((done + length // 2 - np.int64(high)) // length), 0), num_kv_heads)
                done += length * num_kv_heads
                if first == last:
                    continue
                for head in range(first * group, last * group):
                    for d in range(dim):
                        query[head, d] = widen(heads[row, head, d]) * scale
                        sums[head, d] = 0
                for position in range(length):
                    slot = np.uint64(table[row, position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE)
                    for kv_head in range(first, last):
                        for member in range(group):
                            head = np.uint64(kv_head * group + member)
                            score = np.float32(0)
                            for d in range(dim):
                                score += query[head, d] * widen(kv[slot, 0, np.uint64(kv_head), d])
                            scores[head, position] = score
                for head in range(first * group, last * group):
                    _softmax(scores[head, :length], bias, head)
                for position in range(length):
                    slot = np.uint64(table[row, position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE)
                    for kv_head in range(first, last):
                        for member in range(group):
                            head = np.uint64(kv_head * group + member)
                            weight = scores[head, position]
                            for d in range(dim):
                                sums[head, d] += weight * widen(kv[slot, 1, np.uint64(kv_head), d])
                for head in range(first * group, last * group):
                    for d in range(dim):
                        out[row, head, d] = narrow(sums[head, d], out)

    return decode


@kernel()
def _softmax(scores: Array, bias: Array, head: int) -> None:
    length = len(scores)
    if bias.size:
        reach = bias.shape[1] // 2
        for position in range(length):
            scores[position] += bias[head, max(position - length + 1, -reach) + reach]
    peak = scores[0]
    for position in range(length):
        peak = max(peak, scores[position])
    total = np.float32(0)
    for position in range(length):
        scores[position] = exp_nonpositive(scores[position] - peak)
        total += scores[position]
    for position in range(length):
        scores[position] /= total
