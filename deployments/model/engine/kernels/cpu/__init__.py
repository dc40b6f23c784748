"""The kernels for x86. Activations stay in float32: a precision is that of the products and the cache."""

import logging
from functools import partial

import numba
import numpy as np
import torch
from llvmlite.binding import get_host_cpu_name
from torch import Tensor

from deployments.model.engine.blocks import BLOCK_SIZE
from deployments.model.engine.kernels.cpu import attention, rowwise, simd, tile
from deployments.model.engine.kernels.cpu.arena import Arena
from deployments.model.engine.kernels.cpu.head import ShortlistHead
from deployments.model.engine.kernels.cpu.linear import PackedLinear
from deployments.model.engine.kernels.cpu.onednn import OneDnnLinear
from deployments.model.engine.kernels.cpu.stream import Stream
from deployments.model.engine.kernels.reference import Body, Head, Kernels, Linear, Norm
from deployments.model.engine.layout import Layout

_HAS_SPARE_ADDERS = get_host_cpu_name().startswith("znver")
_KINDS = {
    "float32": tile.PAIRED if _HAS_SPARE_ADDERS else tile.FLOAT32,
    "bfloat16": tile.BFLOAT16,
    "int8": tile.INT8,
}


class CpuKernels(Kernels):
    def __init__(self, precision: str) -> None:
        super().__init__(torch.device("cpu"), torch.float32)
        self.cache_dtype = torch.float32 if precision == "float32" else torch.bfloat16
        num_threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(num_threads)
        if numba.threading_layer() == "workqueue":
            logging.getLogger("ray.serve").warning(
                "numba finds no OpenMP, which makes the model slow: install libgomp1"
            )
        self._kind, self._arena, self._stream = _KINDS[precision], Arena(), Stream(num_threads)
        self._packed = partial(PackedLinear, arena=self._arena, stream=self._stream)
        self._has = torch.cpu.get_capabilities()
        self._uses_onednn = not self._has.get("avx512_f") or (
            precision == "bfloat16" and bool(self._has.get("amx_bf16"))
        )

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return OneDnnLinear(weight, bias) if self._uses_onednn else self._packed(weight, bias, self._kind)

    def head(self, weight: Tensor, bias: Tensor | None) -> Head:
        if self._kind != tile.INT8:
            linear = self.linear(weight, bias)
        elif self._has.get("avx512_bf16"):
            # An error here falls straight on the choice of token, and the shortlist is int8 already.
            linear = self._packed(weight := weight.bfloat16(), bias, tile.BFLOAT16)
        else:
            linear = self._packed(weight, bias, _KINDS["float32"])
        if self._uses_onednn or not self._has.get("avx512_vnni"):
            return Head(linear)
        return ShortlistHead(linear, weight, bias, partial(self._packed, kind=tile.INT8))

    def recorded(self, body: Body) -> Body:
        return body if self._uses_onednn else self._stream.recorded(body)

    def padded(self, num_tokens: int) -> int:
        # oneDNN compiles code for each row count and keeps only so much of it: use 16 counts an octave.
        step = 1 << max(0, num_tokens.bit_length() - 5) if self._uses_onednn else 1
        return -(-num_tokens // step) * step

    def norm(self, gain: Tensor, bias: Tensor | None, eps: float) -> Norm:
        return rowwise.CpuNorm(gain, bias, eps, self._stream)

    def rotate(self, heads: Tensor, num_rotated: int, cos: Tensor, sin: Tensor) -> None:
        call = rowwise.rotate(heads.data_ptr(), *heads.shape[1:], num_rotated, cos.data_ptr(), sin.data_ptr())
        self._stream.launch(len(heads), call)

    def new_cache(self, num_blocks: int, kv_heads: int, dim: int) -> Tensor:
        return self._arena.empty((num_blocks, kv_heads, 2, BLOCK_SIZE * dim), self.cache_dtype)

    def store(self, heads: Tensor, cache: Tensor, layout: Layout) -> None:
        slots = self._stream.address_of(attention.describe_slots, layout)
        self._stream.launch(len(heads), attention.store_keys(slots, *_operands(heads, cache)))

    def attend(self, heads: Tensor, num_heads: int, cache: Tensor, layout: Layout, scale: float) -> Tensor:
        (tokens, _, dim), stream = heads.shape, self._stream
        out = stream.empty(tokens, num_heads * dim)
        if self._uses_onednn:
            out.zero_()  # the rows of padding belong to no span
        group = num_heads // cache.shape[1]
        items = stream.address_of(attention.describe_items, layout, group, dim, stream.num_threads)
        stream.launch(
            tokens,
            attention.attend(items, *_operands(heads, cache), num_heads, simd.bits_of(scale), out.data_ptr()),
        )
        return out.view(tokens, num_heads, dim)

    def keep_likeliest(self, probabilities: Tensor, top_k: list[int], top_p: list[float]) -> None:
        rowwise.keep_likeliest(
            probabilities.data_ptr(), probabilities.shape[1], np.array(top_k), np.array(top_p)
        )


def _operands(heads: Tensor, cache: Tensor) -> tuple[int, ...]:
    _, num_heads, dim = heads.shape
    return heads.data_ptr(), num_heads, cache.data_ptr(), cache.shape[1], dim, cache.element_size()
