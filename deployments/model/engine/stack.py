"""The one transformer stack that every supported architecture is expressed in.

Tokens of all sequences are packed into [tokens, hidden], without padding between them.
"""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from deployments.model.engine.kernels.reference import Head, Kernels, Linear
from deployments.model.engine.layout import Layout

Norm = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Step:
    """What all layers of one forward pass share."""

    kernels: Kernels
    layout: Layout
    cross_layout: Layout | None
    rotation: tuple[Tensor, Tensor] | None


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
                part.copy_(norm(part.reshape(-1, self.heads.dim).contiguous()).view_as(part))
        if step.rotation:
            step.kernels.rotate(heads, count + kv_count, *step.rotation)
        step.kernels.store(heads, cache, step.layout.new_slots)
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


Layer = tuple[SelfAttention | CrossAttention | FeedForward, ...]


@dataclass(frozen=True)
class Stack:
    embed: Callable[[Tensor, Tensor], Tensor]  # of token ids and positions
    layers: list[Layer]
    heads: Heads
    # With a final norm, each sublayer's norm comes before it; without, after it.
    final_norm: Norm | None = None
    rotary: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]] | None = None
    distance_bias: Tensor | None = None

    def __call__(
        self,
        kernels: Kernels,
        token_ids: Tensor,
        positions: Tensor,
        caches: list[Tensor],
        layout: Layout,
        cross_layout: Layout | None = None,
    ) -> Tensor:
        x = self.embed(token_ids, positions)
        step = Step(kernels, layout, cross_layout, self.rotary(x, positions) if self.rotary else None)
        for layer, cache in zip(self.layers, caches, strict=True):
            for sublayer in layer:
                if self.final_norm:
                    x = sublayer(sublayer.norm(x), x, cache, step)
                else:
                    x = sublayer.norm(sublayer(x, x, cache, step))
        return self.final_norm(x) if self.final_norm else x

    def store_source(self, kernels: Kernels, encoded: Tensor, caches: list[Tensor], slots: Tensor) -> None:
        """Projects the encoder's output to cross-attention keys and values, once for all later steps."""
        for layer, cache in zip(self.layers, caches, strict=True):
            for sublayer in layer:
                if isinstance(sublayer, CrossAttention):
                    kernels.store(sublayer.kv(encoded).view(len(encoded), -1, self.heads.dim), cache, slots)


@dataclass(frozen=True)
class Network:
    kernels: Kernels
    device: torch.device
    dtype: torch.dtype
    decoder: Stack
    head: Head
    encoder: Stack | None = None
