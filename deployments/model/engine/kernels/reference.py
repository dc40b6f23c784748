"""The kernels in plain torch, for any device."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from deployments.model.engine.layout import Layout

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class Linear:
    """x @ weight.T + bias, with the operation that follows it, which a device may fuse."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, x: Tensor, activation: str | None = None) -> Tensor:
        # The cast serves T5 in float16, which keeps one projection in float32.
        y = F.linear(x.to(self.weight.dtype), self.weight, self.bias)
        return ACTIVATIONS[activation](y) if activation else y

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return self(x) + other

    def times(self, x: Tensor, other: Tensor) -> Tensor:
        return self(x) * other

    def columns(self, x: Tensor, part: slice) -> Tensor:
        return F.linear(x, self.weight[part], None if self.bias is None else self.bias[part])


class Head:
    """Turns final hidden states [rows, hidden] into tokens."""

    def __init__(self, linear: Linear) -> None:
        self.linear = linear

    def logits(self, hidden: Tensor) -> Tensor:
        return self.linear(hidden).float()

    def argmax(self, hidden: Tensor) -> list[int | None]:
        """Each row's likeliest token; None where its scores are not finite."""
        best, tokens = self.linear(hidden).max(dim=-1)
        return [token if token >= 0 else None for token in tokens.where(best.isfinite(), -1).tolist()]

    def calibrate(self, hidden: Tensor) -> None:
        """Learns what typical hidden states look like. It may change speed, never a result."""


class Kernels:
    """Tokens are packed: queries are [tokens, heads, dim], a layer's cache is [slots, 2, kv heads, dim]."""

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return Linear(weight, bias)

    def head(self, weight: Tensor, bias: Tensor | None) -> Head:
        return Head(self.linear(weight, bias))

    def padded(self, num_tokens: int) -> int:
        """The number of rows that the linears would like to see."""
        return num_tokens

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return weight * F.rms_norm(x.float(), weight.shape, None, eps).to(weight.dtype)

    def rotate(self, heads: Tensor, num_rotated: int, cos: Tensor, sin: Tensor) -> None:
        """Applies rotary positions in place to the first heads. `cos` and `sin` are [tokens, dim]."""
        x = heads[:, :num_rotated]
        first, second = x.chunk(2, dim=-1)
        x.copy_(x * cos[:, None] + torch.cat((-second, first), dim=-1) * sin[:, None])

    def store(self, heads: Tensor, cache: Tensor, slots: Tensor) -> None:
        """Writes the last heads of each token, its keys and then its values, to the cache."""
        flat = cache.flatten(1, 2)
        flat[slots] = heads[: len(slots), -flat.shape[1] :]

    def attend(self, heads: Tensor, num_heads: int, cache: Tensor, layout: Layout, scale: float) -> Tensor:
        """Attention of each token's first `num_heads` heads over its sequence's keys in the cache."""
        out = heads.new_zeros((len(heads), num_heads, heads.shape[2]))
        if layout.num_decodes:
            self.decode(heads, cache, layout, scale, out)
        for queries, slots, mask, is_causal in layout.prefills:
            keys, values = cache.index_select(0, slots).permute(1, 2, 0, 3)[:, None]
            query = heads[queries, :num_heads].transpose(0, 1)[None]
            out[queries] = F.scaled_dot_product_attention(
                query, keys, values, mask, is_causal=is_causal, scale=scale, enable_gqa=True
            )[0].transpose(0, 1)
        return out

    def decode(self, heads: Tensor, cache: Tensor, layout: Layout, scale: float, out: Tensor) -> None:
        """Fills the rows of `out` that belong to spans of one query."""
        slots, mask = layout.padded_decodes
        keys, values = cache[slots].permute(2, 0, 3, 1, 4)
        query = heads[: len(slots), : out.shape[1], None]
        out[: len(slots)] = F.scaled_dot_product_attention(
            query, keys, values, mask, scale=scale, enable_gqa=True
        )[:, :, 0]
