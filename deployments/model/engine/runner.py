"""Runs a network over a step's packed tokens."""

from collections.abc import Sequence
from itertools import accumulate, chain
from typing import Any

import numpy as np
from torch import Tensor

from deployments.model.engine.blocks import BLOCK_SIZE, blocks_for
from deployments.model.engine.graphs import DecodeGraphs
from deployments.model.engine.kernels.reference import Kernels
from deployments.model.engine.layout import Layout, Span
from deployments.model.engine.scheduler import Chunk, Row
from deployments.model.engine.stack import Forward, Network, Stack
from deployments.model.engine.transfer import to_device


def bytes_per_block(network: Network) -> int:
    heads, size = network.decoder.heads, network.kernels.cache_dtype.itemsize
    return len(network.decoder.layers) * BLOCK_SIZE * 2 * heads.kv_count * heads.dim * size


def _pack(kernels: Kernels, *rows: Sequence[Sequence[int]]) -> Tensor:
    """[rows, tokens], from each row's run for each sequence."""
    flat = [list(chain.from_iterable(runs)) for runs in rows]
    packed = np.zeros((len(flat), kernels.padded(len(flat[0]))), np.int64)
    packed[:, : len(flat[0])] = flat
    return to_device(packed, kernels.device)


class EncoderRunner:
    def __init__(self, stack: Stack, kernels: Kernels) -> None:
        self._stack, self._kernels = stack, kernels
        self._num_blocks = 0

    def run(self, token_ids: list[list[int]], *more: list[list[int]]) -> Tensor:
        """The sequences' final states, end to end. Sequences of one token must come first."""
        stack, kernels = self._stack, self._kernels
        bounds = list(accumulate((blocks_for(len(tokens)) for tokens in token_ids), initial=0))
        if bounds[-1] > self._num_blocks:
            # A layer's keys are not needed after it, so all layers use one cache.
            cache = kernels.new_cache(2 * bounds[-1], stack.heads.kv_count, stack.heads.dim)
            self._forward, self._num_blocks = Forward(stack, kernels, [cache] * len(stack.layers)), len(cache)
        spans = [
            Span(len(tokens), len(tokens), range(*bounds[i : i + 2])) for i, tokens in enumerate(token_ids)
        ]
        inputs = _pack(kernels, token_ids, [range(len(tokens)) for tokens in token_ids], *more)
        layout = Layout(spans, False, kernels.device, kernels.dtype, stack.distance_bias)
        return self._forward(inputs, layout)


class Runner:
    """For generation, on the paged KV cache."""

    def __init__(self, network: Network, num_blocks: int, max_rows: int) -> None:
        self.network = network
        kernels, heads = network.kernels, network.decoder.heads
        # Cross-attention keys have the decoder's shape, and share its cache. The graphs use one more block.
        self._caches = [
            kernels.new_cache(num_blocks + 1, heads.kv_count, heads.dim) for _ in network.decoder.layers
        ]
        self._forward = Forward(network.decoder, kernels, self._caches)
        self._encoder = network.encoder and EncoderRunner(network.encoder, kernels)
        self._graphs = (
            DecodeGraphs(network, self._forward, self._caches, max_rows) if kernels.can_capture else None
        )

    def run(self, chunks: Sequence[Chunk[Any]]) -> tuple[Tensor, list[slice]]:
        """Final hidden states, and each chunk's rows in them: of its last tokens and any draft, or all."""
        network, kernels = self.network, self.network.kernels
        self._copy_blocks(chunks)
        if self._encoder and (admitted := [row for row, start, _ in chunks if start == 0]):
            self._encode(self._encoder, admitted)
        spans, cross, tokens, positions, wanted = [], [], [], [], list[int]()
        places, num_packed = [slice(0)] * len(chunks), 0
        for index in sorted(range(len(chunks)), key=lambda i: chunks[i].end - chunks[i].start > 1):
            (row, start, end), first = chunks[index], len(wanted)
            for beam in row.beams:
                spans.append(Span(end - start, end, beam.blocks))
                cross.append(Span(end - start, len(row.source), row.source_blocks))
                tokens.append(beam.tokens[start:end] + row.draft)
                positions.append(range(start, end))
                num_packed += end - start
                wanted += range(
                    num_packed - (end - start if row.needs_every_state else 1 + len(row.draft)), num_packed
                )
            places[index] = slice(first, len(wanted))
        inputs = _pack(kernels, tokens, positions)
        if self._graphs and num_packed == len(spans) <= self._graphs.max_rows:
            return self._graphs.run(inputs, spans, cross), places
        selection = None if len(wanted) == num_packed else _pack(kernels, [wanted])[0]
        return self._forward(inputs, *network.layouts(spans, cross), selection), places

    def _copy_blocks(self, chunks: Sequence[Chunk[Any]]) -> None:
        if copies := [pair for chunk in chunks for pair in chunk.row.copies]:
            sources, targets = to_device(copies, self.network.kernels.device).T
            for cache in self._caches:
                cache.index_copy_(0, targets, cache.index_select(0, sources))
            for chunk in chunks:
                chunk.row.copies = []

    def _encode(self, encoder: EncoderRunner, rows: list[Row]) -> None:
        kernels = self.network.kernels
        rows = sorted(rows, key=lambda row: len(row.source) > 1)
        spans = [Span(len(row.source), len(row.source), row.source_blocks) for row in rows]
        encoded = encoder.run([row.source for row in rows])
        self._forward.store_source(encoded, Layout(spans, False, kernels.device, kernels.dtype))
