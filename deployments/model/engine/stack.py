"""The one transformer stack that every supported architecture is expressed in.

Tokens of all sequences are packed into [tokens, hidden], without padding between them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from deployments.model.engine.kernels.reference import Head, Kernels, Linear, Norm, Step
from deployments.model.engine.layout import Layout, Span


@dataclass(frozen=True)
class Heads:
    count: int
    kv_count: int
    dim: int


@dataclass(frozen=True)
class SelfAttention:
    norm: Norm
    qkv: Linear
    out: Linear
    heads: Heads
    scale: float
    query_key_norms: tuple[Norm, Norm] | None = None

    def __call__(self, x: Tensor, residual: Tensor, cache: Tensor, step: Step) -> Tensor:
        count, kv_count = self.heads.count, self.heads.kv_count
        heads = self.qkv(x).view(len(x), -1, self.heads.dim)
        if self.query_key_norms:
            parts = heads[:, :count], heads[:, count : count + kv_count]
            for norm, part in zip(self.query_key_norms, parts, strict=True):
                norm.in_place(part)
        if step.rotation:
            step.kernels.rotate(heads, count + kv_count, *step.rotation)
        step.kernels.store(heads, cache, step.layout)
        attended = step.kernels.attend(heads, count, cache, step.layout, self.scale)
        return self.out.plus(attended.flatten(1), residual)


@dataclass(frozen=True)
class CrossAttention:
    norm: Norm
    query: Linear
    kv: Linear
    out: Linear
    heads: Heads
    scale: float

    def __call__(self, x: Tensor, residual: Tensor, cache: Tensor, step: Step) -> Tensor:
        assert step.cross_layout is not None
        heads = self.query(x).view(len(x), -1, self.heads.dim)
        attended = step.kernels.attend(heads, self.heads.count, cache, step.cross_layout, self.scale)
        return self.out.plus(attended.flatten(1), residual)


@dataclass(frozen=True)
class FeedForward:
    norm: Norm
    up: Linear
    down: Linear
    activation: str
    gated: Linear | None = None  # multiplies the activated `up`

    def __call__(self, x: Tensor, residual: Tensor, cache: Tensor, step: Step) -> Tensor:
        inner = self.up(x, self.activation)
        return self.down.plus(self.gated.times(x, inner) if self.gated else inner, residual)


Sublayer = SelfAttention | CrossAttention | FeedForward
Layer = tuple[Sublayer, ...]


@dataclass(frozen=True)
class Stack:
    embed: Callable[..., Tensor]  # of the rows of `inputs`
    layers: list[Layer]
    heads: Heads
    # With a final norm, each sublayer's norm comes before it; without, after it.
    final_norm: Callable[[Tensor], Tensor] | None = None
    rotary: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    distance_bias: Tensor | None = None


class Forward:
    """A stack's forward pass, with a cache for each of its layers."""

    def __init__(self, stack: Stack, kernels: Kernels, caches: list[Tensor]) -> None:
        self._stack, self._kernels = stack, kernels
        self._sublayers = [
            (sublayer, cache) for layer, cache in zip(stack.layers, caches, strict=True) for sublayer in layer
        ]
        self._all_but_last = kernels.recorded(partial(_apply, stack, self._sublayers[:-1]))

    def __call__(
        self, inputs: Tensor, layout: Layout, cross_layout: Layout | None = None, wanted: Tensor | None = None
    ) -> Tensor:
        """The final states of the `wanted` tokens, or of all. `inputs` holds ids, positions and any more."""
        stack = self._stack
        x = stack.embed(*inputs).to(self._kernels.dtype)
        step = Step(self._kernels, layout, cross_layout, stack.rotary(x, inputs[1]) if stack.rotary else None)
        x = self._all_but_last(x, step)
        # No other token reads what the last feed-forward gives.
        x = _apply(stack, self._sublayers[-1:], x if wanted is None else x[wanted], step)
        return stack.final_norm(x) if stack.final_norm else x

    def store_source(self, encoded: Tensor, layout: Layout) -> None:
        """Projects the encoder's output to cross-attention keys and values, once for all later steps."""
        for sublayer, cache in self._sublayers:
            if isinstance(sublayer, CrossAttention):
                heads = sublayer.kv(encoded).view(len(encoded), -1, sublayer.heads.dim)
                self._kernels.store(heads, cache, layout)


def _apply(stack: Stack, sublayers: list[tuple[Sublayer, Tensor]], x: Tensor, step: Step) -> Tensor:
    for sublayer, cache in sublayers:
        if stack.final_norm:
            x = sublayer(sublayer.norm(x), x, cache, step)
        else:
            x = sublayer.norm(sublayer(x, x, cache, step))
    return x


@dataclass(frozen=True)
class Network:
    kernels: Kernels
    decoder: Stack
    head: Head
    encoder: Stack | None
    context_length: int

    def layouts(self, spans: list[Span], cross: list[Span], width: int = 0) -> tuple[Layout, Layout | None]:
        """Of the decoder's attention to itself and, if there is an encoder, to the source."""
        device, dtype = self.kernels.device, self.kernels.dtype
        own = Layout(spans, True, device, dtype, self.decoder.distance_bias, width)
        return own, Layout(cross, False, device, dtype, None, width) if self.encoder else None
