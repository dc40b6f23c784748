"""Runs the network over a step's chunks, on the paged KV cache."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from deployments.model.engine.blocks import BLOCK_SIZE, blocks_for
from deployments.model.engine.layout import Layout, Span
from deployments.model.engine.scheduler import Chunk, Row
from deployments.model.engine.stack import Network, Stack


def bytes_per_block(network: Network) -> int:
    heads = network.decoder.heads
    return len(network.decoder.layers) * BLOCK_SIZE * 2 * heads.kv_count * heads.dim * network.dtype.itemsize


class Runner:
    def __init__(self, network: Network, num_blocks: int) -> None:
        self.network = network
        # Cross-attention keys have the decoder's shape, so they share its cache.
        self._caches = [self._new_cache(network.decoder, num_blocks) for _ in network.decoder.layers]

    def run(self, chunks: Sequence[Chunk[Any]]) -> tuple[Tensor, list[int]]:
        """The final hidden states of the chunks' tokens, and where in them each chunk starts."""
        network = self.network
        if network.encoder and (admitted := [row for row, start, _ in chunks if start == 0]):
            self._encode(network.encoder, admitted)
        order = sorted(range(len(chunks)), key=lambda i: chunks[i].end - chunks[i].start > 1)
        packed = [chunks[i] for i in order]
        spans = [Span(end - start, end, row.blocks) for row, start, end in packed]
        cross_layout = None
        if network.encoder:
            cross = [Span(end - start, len(row.source), row.source_blocks) for row, start, end in packed]
            cross_layout = Layout(cross, False, network.device, network.dtype)
        hidden = network.decoder(
            network.kernels,
            *self._pack([(row.tokens[start:end], start) for row, start, end in packed]),
            self._caches,
            Layout(spans, True, network.device, network.dtype, network.decoder.distance_bias),
            cross_layout,
        )
        starts = dict(zip(order, accumulate((span.num_queries for span in spans), initial=0), strict=False))
        return hidden, [starts[i] for i in range(len(chunks))]

    def _encode(self, encoder: Stack, rows: list[Row]) -> None:
        network = self.network
        rows = sorted(rows, key=lambda row: len(row.source) > 1)
        # An encoder layer's keys are not needed after it, so all of them use one scratch cache.
        ends = list(accumulate(blocks_for(len(row.source)) for row in rows))
        spans = [
            Span(len(row.source), len(row.source), range(end - blocks_for(len(row.source)), end))
            for row, end in zip(rows, ends, strict=True)
        ]
        encoded = encoder(
            network.kernels,
            *self._pack([(row.source, 0) for row in rows]),
            [self._new_cache(encoder, ends[-1])] * len(encoder.layers),
            Layout(spans, False, network.device, network.dtype, encoder.distance_bias),
        )
        kept = [span._replace(blocks=row.source_blocks) for row, span in zip(rows, spans, strict=True)]
        slots = Layout(kept, False, network.device, network.dtype).new_slots
        network.decoder.store_source(network.kernels, encoded, self._caches, slots)

    def _pack(self, runs: list[tuple[list[int], int]]) -> tuple[Tensor, Tensor]:
        """Token ids and positions, from each run's tokens and first position."""
        token_ids = [token for tokens, _ in runs for token in tokens]
        positions = [position for tokens, start in runs for position in range(start, start + len(tokens))]
        packed = np.zeros((2, self.network.kernels.padded(len(token_ids))), np.int64)
        packed[:, : len(token_ids)] = token_ids, positions
        on_device = torch.from_numpy(packed).to(self.network.device)
        return on_device[0], on_device[1]

    def _new_cache(self, stack: Stack, num_blocks: int) -> Tensor:
        shape = (num_blocks * BLOCK_SIZE, 2, stack.heads.kv_count, stack.heads.dim)
        return torch.empty(shape, dtype=self.network.dtype, device=self.network.device)
