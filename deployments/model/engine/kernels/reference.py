"""The kernels in plain torch, for any device."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from deployments.model.engine.blocks import BLOCK_SIZE
from deployments.model.engine.layout import Layout
from deployments.model.engine.transfer import to_device

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
}


class Step(NamedTuple):
    """What all layers of one forward pass share."""

    kernels: "Kernels"
    layout: Layout
    cross_layout: Layout | None
    rotation: tuple[Tensor, Tensor] | None


Body = Callable[[Tensor, Step], Tensor]


class Norm:
    """Layer norm or, with no bias, RMS norm."""

    def __init__(self, gain: Tensor, bias: Tensor | None, eps: float) -> None:
        self.gain, self.bias, self.eps = gain, bias, eps

    def __call__(self, x: Tensor) -> Tensor:
        if self.bias is not None:
            return F.layer_norm(x, self.gain.shape, self.gain, self.bias, self.eps)
        # T5's residual is float32 in a float16 model.
        return F.rms_norm(x, self.gain.shape, self.gain.to(x.dtype), self.eps).to(self.gain.dtype)

    def in_place(self, heads: Tensor) -> None:
        """On some of each token's heads: a slice of [tokens, heads, dim]."""
        heads.copy_(self(heads))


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
        bias = None if self.bias is None else self.bias[part]
        return F.linear(x.to(self.weight.dtype), self.weight[part], bias)


class Head:
    """Turns final hidden states [rows, hidden] into tokens."""

    def __init__(self, linear: Linear) -> None:
        self.linear = linear

    def logits(self, hidden: Tensor) -> Tensor:
        return self.linear(hidden).float()

    def argmax(self, hidden: Tensor) -> Tensor:
        """Each row's likeliest token; -1 where its scores are not finite."""
        best, tokens = self.linear(hidden).max(dim=-1)
        return tokens.where(best.isfinite(), -1)

    def calibrate(self, hidden: Tensor) -> None:
        """Learns what typical hidden states look like. It may change speed, never a result."""


class Kernels:
    """Tokens are packed, and contiguous: [tokens, hidden], or [tokens, heads, dim] with the queries first."""

    can_capture = False  # whether a decode step may be recorded as a CUDA graph

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype, self.cache_dtype = device, dtype, dtype

    def linear(self, weight: Tensor, bias: Tensor | None) -> Linear:
        return Linear(weight, bias)

    def head(self, weight: Tensor, bias: Tensor | None) -> Head:
        return Head(self.linear(weight, bias))

    def capture(self, step: Callable[[], Tensor]) -> Callable[[], Tensor]:
        """Something that does what `step` does, from the same buffers."""
        step()  # compiles the kernels and copies the layouts, neither of which can be recorded
        return step

    def recorded(self, body: Body) -> Body:
        """The same as `body`, which calls only these kernels. A result is valid until the next call."""
        return body

    def padded(self, num_tokens: int) -> int:
        """The number of rows that the linears would like to see."""
        return num_tokens

    def norm(self, gain: Tensor, bias: Tensor | None, eps: float) -> Norm:
        return Norm(gain, bias, eps)

    def rotate(self, heads: Tensor, num_rotated: int, cos: Tensor, sin: Tensor) -> None:
        """Applies rotary positions in place to the first heads. `cos` and `sin` are [tokens, dim]."""
        x = heads[:, :num_rotated]
        first, second = x.chunk(2, dim=-1)
        x.copy_(x * cos[:, None] + torch.cat((-second, first), dim=-1) * sin[:, None])

    def new_cache(self, num_blocks: int, kv_heads: int, dim: int) -> Tensor:
        """One layer's. Blocks come first; the rest of the shape is the kernels' own affair."""
        return torch.empty(
            num_blocks, BLOCK_SIZE, 2, kv_heads, dim, dtype=self.cache_dtype, device=self.device
        )

    def store(self, heads: Tensor, cache: Tensor, layout: Layout) -> None:
        """Writes the last heads of each token, its keys and then its values, to the cache."""
        flat, slots = cache.flatten(0, 1).flatten(1, 2), layout.on_device(layout.new_slots)
        flat.index_copy_(0, slots, heads[: len(slots), -flat.shape[1] :])

    def attend(self, heads: Tensor, num_heads: int, cache: Tensor, layout: Layout, scale: float) -> Tensor:
        """Attention of each token's first `num_heads` heads over its sequence's keys in the cache."""
        out, flat = heads.new_zeros((len(heads), num_heads, heads.shape[2])), cache.flatten(0, 1)
        attention = partial(F.scaled_dot_product_attention, scale=scale, enable_gqa=True)
        if count := layout.num_decodes:
            slots, padding = layout.padded_decodes
            keys, values = flat[slots].permute(2, 0, 3, 1, 4)
            out[:count] = attention(heads[:count, :num_heads, None], keys, values, padding)[:, :, 0]
        for queries, slots, mask, is_causal in layout.prefills:
            keys, values = flat.index_select(0, slots).permute(1, 2, 0, 3)[:, None]
            query = heads[queries, :num_heads].transpose(0, 1)[None]
            out[queries] = attention(query, keys, values, mask, is_causal=is_causal)[0].transpose(0, 1)
        return out

    def keep_likeliest(self, probabilities: Tensor, top_k: list[int], top_p: list[float]) -> None:
        """Zeroes all but each row's `top_k` tokens, and of those all but the first to hold `top_p`."""
        count, share = (to_device(values, self.device)[:, None] for values in (top_k, top_p))
        ordered = probabilities.sort(descending=True).values
        ordered *= ordered >= ordered.gather(1, count - 1)
        mass = ordered.cumsum(1)
        last = (mass < share * mass[:, -1:]).sum(1, keepdim=True).where(share < 1, count - 1)
        probabilities *= probabilities >= ordered.gather(1, last)
