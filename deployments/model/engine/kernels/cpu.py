"""The kernels for x86 processors: oneDNN for products, numba for the small operations between them."""

import numba
import numpy as np
import torch
from torch import Tensor

from deployments.model.engine.kernels.cpu_attention import decode_kernel
from deployments.model.engine.kernels.cpu_head import ShortlistHead
from deployments.model.engine.kernels.jit import Array, array, kernel, narrow, widen
from deployments.model.engine.kernels.onednn import Int8Product, PackedLinear
from deployments.model.engine.kernels.reference import Head, Kernels, Linear
from deployments.model.engine.layout import Layout

_NO_BIAS = np.empty((0, 0), np.float32)


class CpuKernels(Kernels):
    def __init__(self) -> None:
        self._num_threads = min(torch.get_num_threads(), numba.config.NUMBA_NUM_THREADS)
        numba.set_num_threads(self._num_threads)

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return PackedLinear(weight, bias)

    def head(self, weight: Tensor, bias: Tensor | None) -> Head:
        return ShortlistHead(weight, bias) if Int8Product.is_exact() else super().head(weight, bias)

    def padded(self, num_tokens: int) -> int:
        # oneDNN compiles code for each row count and keeps only so much of it: use 16 counts an octave.
        step = 1 << max(0, num_tokens.bit_length() - 5)
        return -(-num_tokens // step) * step

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = torch.empty_like(x)
        _rms_norm(array(x), array(weight), np.float32(eps), array(out))
        return out

    def rotate(self, heads: Tensor, num_rotated: int, cos: Tensor, sin: Tensor) -> None:
        _rotate(array(heads), num_rotated, array(cos), array(sin))

    def store(self, heads: Tensor, cache: Tensor, slots: Tensor) -> None:
        _store(array(heads), array(cache), slots.numpy())

    def decode(self, heads: Tensor, cache: Tensor, layout: Layout, scale: float, out: Tensor) -> None:
        _, num_heads, dim = out.shape
        decode_kernel(num_heads // cache.shape[2], dim)(
            array(heads),
            array(cache),
            layout.block_table,
            layout.lengths,
            np.float32(scale),
            _NO_BIAS if layout.distance_bias is None else layout.distance_bias.numpy(),
            array(out),
            self._num_threads,
        )


@kernel()
def _rms_norm(x: Array, weight: Array, eps: np.float32, out: Array) -> None:
    for row in range(len(x)):
        squares = np.float32(0)
        for d in range(len(weight)):
            squares += widen(x[row, d]) * widen(x[row, d])
        scale = np.float32(1) / np.sqrt(squares / np.float32(len(weight)) + eps)
        for d in range(len(weight)):
            out[row, d] = narrow(widen(x[row, d]) * scale * widen(weight[d]), out)


@kernel()
def _rotate(heads: Array, num_rotated: int, cos: Array, sin: Array) -> None:
    half = heads.shape[2] // 2
    for token in range(len(heads)):
        for head in range(num_rotated):
            low, high = heads[token, head, :half], heads[token, head, half:]
            for d in range(half):
                first, second, c, s = (
                    widen(low[d]),
                    widen(high[d]),
                    widen(cos[token, d]),
                    widen(sin[token, d]),
                )
                low[d] = narrow(first * c - second * s, heads)
                high[d] = narrow(second * c + first * s, heads)


@kernel()
def _store(heads: Array, cache: Array, slots: Array) -> None:
    width = cache[0].size
    for token in range(len(slots)):
        source, target = heads[token].ravel()[-width:], cache[slots[token]].ravel()
        for i in range(width):
            target[i] = source[i]
