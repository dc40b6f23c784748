"""The kernels for NVIDIA GPUs, in Triton. They have run in its interpreter, and never on a GPU."""

from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from deployments.model.engine.blocks import BLOCK_SIZE
from deployments.model.engine.kernels.reference import Kernels
from deployments.model.engine.layout import Layout

_DECODE_ROWS, _PREFILL_ROWS = 16, 64  # 16 is the fewest that `tl.dot` takes


class CudaKernels(Kernels):
    can_capture = True
    _pool: Any = None

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        super().capture(step)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
            result = step()
        # A pool lives only as long as a graph that uses it.
        self._pool, self._pool_holder = graph.pool(), graph

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    def rotate(self, heads: Tensor, num_rotated: int, cos: Tensor, sin: Tensor) -> None:
        tokens, num_heads, dim = heads.shape
        sizes = triton.next_power_of_2(num_rotated), triton.next_power_of_2(dim // 2)
        _rotate[(tokens,)](heads, cos.contiguous(), sin.contiguous(), num_heads, num_rotated, dim, *sizes)

    def attend(self, heads: Tensor, num_heads: int, cache: Tensor, layout: Layout, scale: float) -> Tensor:
        (tokens, all_heads, dim), kv_heads, bias = heads.shape, cache.shape[3], layout.distance_bias
        rows = _DECODE_ROWS if layout.num_decodes == len(layout.spans) else _PREFILL_ROWS
        tiles = layout.on_device(layout.tiles(num_heads // kv_heads, rows))
        table = layout.on_device(layout.block_table)
        out = heads.new_empty((tokens, num_heads, dim))
        padded_dim = max(triton.next_power_of_2(dim), 16)
        _attend[(len(tiles), kv_heads)](
            heads,
            cache,
            tiles,
            table,
            table.stride(0),
            heads if bias is None else bias,
            scale,
            out,
            reach=0 if bias is None else bias.shape[1] // 2,
            causal=layout.causal,
            all_heads=all_heads,
            num_heads=num_heads,
            kv_heads=kv_heads,
            dim=dim,
            padded_dim=padded_dim,
            tile_rows=rows,
            # As many as shared memory holds with room to spare.
            tile_keys=64 if padded_dim * heads.element_size() <= 256 else 32,
            block_size=BLOCK_SIZE,
        )
        return out


@triton.jit
def _rotate(
    heads: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    num_heads: tl.constexpr,
    num_rotated: tl.constexpr,
    dim: tl.constexpr,
    padded_heads: tl.constexpr,
    padded_half: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head, d = tl.arange(0, padded_heads)[:, None], tl.arange(0, padded_half)[None, :]
    inside = (head < num_rotated) & (d < dim // 2)
    low = heads + (token * num_heads + head) * dim + d
    first, second = tl.load(low, inside).to(tl.float32), tl.load(low + dim // 2, inside).to(tl.float32)
    c = tl.load(cos + token * dim + d, d < dim // 2).to(tl.float32)
    s = tl.load(sin + token * dim + d, d < dim // 2).to(tl.float32)
    tl.store(low, (first * c - second * s).to(heads.dtype.element_ty), inside)
    tl.store(low + dim // 2, (second * c + first * s).to(heads.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["table_stride"])
def _attend(
    heads: tl.tensor,  # [tokens, all_heads, dim]
    cache: tl.tensor,  # [slots, 2, kv_heads, dim]
    tiles: tl.tensor,  # Layout.tiles
    table: tl.tensor,
    table_stride: tl.tensor,
    bias: tl.tensor,  # [heads, 2 * reach + 1]
    scale: tl.tensor,
    out: tl.tensor,
    reach: tl.constexpr,
    causal: tl.constexpr,
    all_heads: tl.constexpr,
    num_heads: tl.constexpr,
    kv_heads: tl.constexpr,
    dim: tl.constexpr,
    padded_dim: tl.constexpr,
    tile_rows: tl.constexpr,
    tile_keys: tl.constexpr,
    block_size: tl.constexpr,
) -> None:
    """One tile of queries that share a key head, with a running softmax over its keys."""
    tile, kv_head = tiles + 6 * tl.program_id(0), tl.program_id(1)
    span, token, first, count = tl.load(tile), tl.load(tile + 1), tl.load(tile + 2), tl.load(tile + 3)
    position, seen = tl.load(tile + 4), tl.load(tile + 5)
    group = num_heads // kv_heads
    if causal:
        seen = position + (first + count - 1) // group + 1
    row, d = tl.arange(0, tile_rows)[:, None], tl.arange(0, padded_dim)[None, :]
    query, head = (first + row) // group, kv_head * group + (first + row) % group
    is_own = (row < count) & (d < dim)
    queries = tl.load(heads + ((token + query) * all_heads + head) * dim + d, is_own, 0.0)

    peak = tl.full((tile_rows, 1), float("-inf"), tl.float32)
    total = tl.zeros((tile_rows, 1), tl.float32)
    sums = tl.zeros((tile_rows, padded_dim), tl.float32)
    for start in tl.range(0, seen.to(tl.int32), tile_keys):
        at = start + tl.arange(0, tile_keys)
        slot = (
            tl.load(table + span * table_stride + at // block_size, at < seen, 0) * block_size
            + at % block_size
        )
        # Only the sequence's own positions are read: a stranger's NaN would survive a weight of 0.
        keys, is_key = (
            cache + (slot[:, None] * 2 * kv_heads + kv_head) * dim + d,
            (at[:, None] < seen) & (d < dim),
        )
        scores = tl.dot(queries, tl.trans(tl.load(keys, is_key, 0.0)), input_precision="ieee") * scale
        distance = at[None, :] - (position + query)
        if reach > 0:
            scores += tl.load(
                bias + head * (2 * reach + 1) + tl.minimum(tl.maximum(distance, -reach), reach) + reach
            )
        scores = tl.where(at[None, :] < seen, scores, float("-inf"))
        if causal:
            scores = tl.where(distance <= 0, scores, float("-inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1, keep_dims=True))
        weights, decay = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        values = tl.load(keys + kv_heads * dim, is_key, 0.0)
        sums = sums * decay + tl.dot(weights.to(values.dtype), values, input_precision="ieee")
        total, peak = total * decay + tl.sum(weights, 1, keep_dims=True), new_peak
    tl.store(
        out + ((token + query) * num_heads + head) * dim + d, (sums / total).to(out.dtype.element_ty), is_own
    )
