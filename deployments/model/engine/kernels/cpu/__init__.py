"""The kernels for x86. Activations stay in float32: a precision is that of the products and the cache."""

import logging

import numba
import numpy as np
import torch
from torch import Tensor

from deployments.model.engine.blocks import BLOCK_SIZE
from deployments.model.engine.kernels.cpu import attention, rowwise, tile
from deployments.model.engine.kernels.cpu.head import ShortlistHead
from deployments.model.engine.kernels.cpu.linear import Arena, PackedLinear
from deployments.model.engine.kernels.cpu.onednn import OneDnnLinear
from deployments.model.engine.kernels.reference import Head, Kernels, Linear, Norm
from deployments.model.engine.layout import Layout

_KINDS = {"float32": tile.FLOAT32, "bfloat16": tile.BFLOAT16, "int8": tile.INT8}


class CpuKernels(Kernels):
    def __init__(self, precision: str) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.cache_dtype = torch.float32 if precision == "float32" else torch.bfloat16
        self._num_threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._num_threads)
        if numba.threading_layer() == "workqueue":
            logging.getLogger("ray.serve").warning(
                "numba finds no OpenMP, which makes the model slow: install libgomp1"
            )
        self._kind, self._arena = _KINDS[precision], Arena()
        self._has = torch.cpu.get_capabilities()
        self._uses_onednn = not self._has.get("avx512_f") or (
            precision == "bfloat16" and bool(self._has.get("amx_bf16"))
        )

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return (
            OneDnnLinear(weight, bias)
            if self._uses_onednn
            else PackedLinear(weight, bias, self._kind, self._arena)
        )

    def head(self, weight: Tensor, bias: Tensor | None) -> Head:
        if self._kind != tile.INT8:
            linear = self.linear(weight, bias)
        elif self._has.get("avx512_bf16"):
            # An error here falls straight on the choice of token, and the shortlist is int8 already.
            linear = PackedLinear(weight := weight.bfloat16(), bias, tile.BFLOAT16, self._arena)
        else:
            linear = PackedLinear(weight, bias, tile.FLOAT32, self._arena)
        if self._uses_onednn or not self._has.get("avx512_vnni"):
            return Head(linear)
        return ShortlistHead(linear, weight, bias, self._arena)

    def padded(self, num_tokens: int) -> int:
        # oneDNN compiles code for each row count and keeps only so much of it: use 16 counts an octave.
        step = 1 << max(0, num_tokens.bit_length() - 5) if self._uses_onednn else 1
        return -(-num_tokens // step) * step

    def norm(self, gain: Tensor, bias: Tensor | None, eps: float) -> Norm:
        gain, bias = gain.float(), None if bias is None else bias.float()

        def normalize(x: Tensor) -> Tensor:
            out = torch.empty_like(x)
            offset = 0 if bias is None else bias.data_ptr()
            rowwise.normalize(x.data_ptr(), *x.shape, gain.data_ptr(), offset, eps, out.data_ptr())
            return out

        return normalize

    def rotate(self, heads: Tensor, num_rotated: int, cos: Tensor, sin: Tensor) -> None:
        rowwise.rotate(heads.data_ptr(), *heads.shape, num_rotated, cos.data_ptr(), sin.data_ptr())

    def new_cache(self, num_blocks: int, kv_heads: int, dim: int) -> Tensor:
        return self._arena.empty((num_blocks, kv_heads, 2, BLOCK_SIZE * dim), self.cache_dtype)

    def store(self, heads: Tensor, cache: Tensor, layout: Layout) -> None:
        _, num_heads, dim = heads.shape
        is_bfloat16 = self.cache_dtype == torch.bfloat16
        attention.store_keys(
            heads.data_ptr(), num_heads, layout.new_slots, cache.data_ptr(), cache.shape[1], dim, is_bfloat16
        )

    def attend(self, heads: Tensor, num_heads: int, cache: Tensor, layout: Layout, scale: float) -> Tensor:
        (tokens, all_heads, dim), kv_heads, bias = heads.shape, cache.shape[1], layout.distance_bias
        out = (torch.zeros if self._uses_onednn else torch.empty)(tokens, num_heads, dim)
        attention.attend(
            heads.data_ptr(),
            cache.data_ptr(),
            out.data_ptr(),
            (all_heads, num_heads, kv_heads, dim, cache.element_size()),
            layout.tiles(num_heads // kv_heads, tile.ROWS),
            layout.block_table,
            layout.causal,
            scale,
            (0, 0) if bias is None else (bias.data_ptr(), bias.shape[1]),
            self._num_threads,
        )
        return out

    def keep_likeliest(self, probabilities: Tensor, top_k: list[int], top_p: list[float]) -> None:
        rowwise.keep_likeliest(
            probabilities.data_ptr(), probabilities.shape[1], np.array(top_k), np.array(top_p)
        )
