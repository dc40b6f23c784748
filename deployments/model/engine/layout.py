"""Where a step's packed tokens lie, and which keys each of them attends to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.model.engine.blocks import BLOCK_SIZE, blocks_for
from deployments.model.engine.transfer import to_device


class Span(NamedTuple):
    """One sequence's queries in a step. They stand at the last positions of its `num_keys` keys."""

    num_queries: int
    num_keys: int
    blocks: Sequence[int]

    def slots(self) -> NDArray[np.int64]:
        """The cache slot of each key."""
        starts = np.asarray(self.blocks[: blocks_for(self.num_keys)], np.int64) * BLOCK_SIZE
        return (starts[:, None] + np.arange(BLOCK_SIZE)).ravel()[: self.num_keys]


class Prefill(NamedTuple):
    """The arguments of attention for a span with several queries."""

    queries: slice
    slots: Tensor
    mask: Tensor | None  # added to the scores: [1, heads or 1, queries, keys]
    is_causal: bool


@dataclass
class Layout:
    """Serves every layer of a step. Spans of one query must come first."""

    spans: Sequence[Span]
    causal: bool
    device: torch.device
    dtype: torch.dtype
    # The bias for each distance from query to key: [heads, 2 * reach + 1]. It is level over its outer
    # BLOCK_SIZE entries on each side, and from there on.
    distance_bias: Tensor | None = None
    min_table_width: int = 0
    # What a device's kernels have made of it, kept for the other layers.
    described: dict[object, Any] = field(default_factory=dict)
    _tiles: dict[tuple[int, int], NDArray[np.int64]] = field(default_factory=dict)
    _copies: dict[int, Tensor] = field(default_factory=dict)

    def on_device(self, array: NDArray[np.int64]) -> Tensor:
        """One of this layout's arrays, copied once for all layers."""
        if id(array) not in self._copies:
            self._copies[id(array)] = to_device(array, self.device)
        return self._copies[id(array)]

    def refill(self, other: "Layout") -> None:
        """Writes the arrays of another layout of as many decodes over this one's copies on the device."""
        pairs = [(self.block_table, other.block_table), (self.new_slots, other.new_slots)]
        for own, new in pairs + [(tiles, other.tiles(*key)) for key, tiles in self._tiles.items()]:
            if id(own) in self._copies:
                self._copies[id(own)][..., : new.shape[-1]].copy_(torch.from_numpy(new), non_blocking=True)

    def tiles(self, group: int, size: int) -> NDArray[np.int64]:
        """The attention's work, in pieces of at most `size` rows. Each query has `group` rows.

        [tiles, 6]: the span, its first token, the tile's first row in it, the tile's rows, the position
        of the span's first query, and its number of keys.
        """
        if (group, size) not in self._tiles:
            tiles, token = [], 0
            for index, (queries, keys, _) in enumerate(self.spans):
                for first in range(0, queries * group, size):
                    tiles.append(
                        (index, token, first, min(size, queries * group - first), keys - queries, keys)
                    )
                token += queries
            self._tiles[group, size] = np.array(tiles, np.int64)
        return self._tiles[group, size]

    @cached_property
    def num_decodes(self) -> int:
        return sum(span.num_queries == 1 for span in self.spans)

    @cached_property
    def block_table(self) -> NDArray[np.int64]:
        """[spans, blocks]. What lies past a span's keys belongs to others and must not be read."""
        width = max(blocks_for(max(span.num_keys for span in self.spans)), self.min_table_width)
        table = np.zeros((len(self.spans), width), np.int64)
        for row, span in zip(table, self.spans, strict=True):
            used = blocks_for(span.num_keys)
            row[:used] = span.blocks[:used]
        return table

    @cached_property
    def new_slots(self) -> NDArray[np.int64]:
        """The cache slot of each packed token."""
        slots = [
            span.blocks[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
            for span in self.spans
            for position in range(span.num_keys - span.num_queries, span.num_keys)
        ]
        return np.array(slots, np.int64)

    @cached_property
    def padded_decodes(self) -> tuple[Tensor, Tensor]:
        """Slots [decodes, keys] and their additive mask [decodes, heads or 1, 1, keys]."""
        lengths = [span.num_keys for span in self.spans[: self.num_decodes]]
        last = torch.tensor(lengths, device=self.device)[:, None] - 1
        positions = torch.arange(max(lengths), device=self.device)
        # Padding repeats the row's own last key: a mask would not hide a stranger's NaN.
        own = torch.minimum(positions, last)
        slots = self.on_device(self.block_table).gather(1, own // BLOCK_SIZE) * BLOCK_SIZE + own % BLOCK_SIZE
        return slots, self._mask(positions - last, causal=True).transpose(0, 1)[:, :, None]

    @cached_property
    def prefills(self) -> list[Prefill]:
        prefills = []
        start = self.num_decodes
        for span in self.spans[start:]:
            mask = None
            # SDPA's own causal mask is right only for a square.
            if self.distance_bias is not None or (self.causal and span.num_queries < span.num_keys):
                keys = torch.arange(span.num_keys, device=self.device)
                mask = self._mask(keys - keys[-span.num_queries :, None], self.causal)[None]
            slots = to_device(span.slots(), self.device)
            prefills.append(
                Prefill(slice(start, start + span.num_queries), slots, mask, self.causal and mask is None)
            )
            start += span.num_queries
        return prefills

    def _mask(self, distances: Tensor, causal: bool) -> Tensor:
        """[heads or 1, *distances.shape], from key position minus query position."""
        if self.distance_bias is None:
            mask = torch.zeros((1, *distances.shape), dtype=self.dtype, device=self.device)
        else:
            reach = self.distance_bias.shape[1] // 2
            mask = self.distance_bias[:, distances.clamp(-reach, reach) + reach].to(self.dtype)
        return mask.masked_fill_(distances > 0, -torch.inf) if causal else mask
