"""Decode steps recorded once for each batch size, so that Python is not what a GPU waits for."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from deployments.model.engine.blocks import blocks_for
from deployments.model.engine.layout import Layout, Span
from deployments.model.engine.stack import Forward, Network

_LARGEST_GAP = 16


class _Recording(NamedTuple):
    """`replay` reads the inputs and the layouts' arrays from where they were when it was recorded."""

    inputs: Tensor
    layouts: tuple[Layout, Layout | None]
    replay: Callable[[], Tensor]


class DecodeGraphs:
    def __init__(self, network: Network, forward: Forward, caches: list[Tensor], max_rows: int) -> None:
        self._network, self._forward, self.max_rows = network, forward, max_rows
        # Rows that only fill up a size read and write the last block, which is nobody's.
        self._filler = Span(1, 1, [len(caches[0]) - 1])
        for cache in caches:
            cache[-1] = 0
        # Largest first, so that the others fit in its memory.
        sizes = sorted({_size_for(rows) for rows in range(1, max_rows + 1)}, reverse=True)
        self._recordings = {size: self._record(size) for size in sizes}

    def run(self, inputs: Tensor, spans: list[Span], cross: list[Span]) -> Tensor:
        """The result is valid until the next call."""
        size = _size_for(len(spans))
        recording, fillers = self._recordings[size], [self._filler] * (size - len(spans))
        recording.inputs[:, : len(spans)] = inputs
        for recorded, new in zip(
            recording.layouts, self._network.layouts(spans + fillers, cross + fillers), strict=True
        ):
            if recorded and new:
                recorded.refill(new)
        return recording.replay()[: len(spans)]

    def _record(self, size: int) -> _Recording:
        network, fillers = self._network, [self._filler] * size
        inputs = torch.zeros(2, size, dtype=torch.long, device=network.kernels.device)
        layouts = network.layouts(fillers, fillers, blocks_for(network.context_length))
        replay = network.kernels.capture(lambda: self._forward(inputs, *layouts))
        return _Recording(inputs, layouts, replay)


def _size_for(rows: int) -> int:
    return min(1 << (rows - 1).bit_length(), -(-rows // _LARGEST_GAP) * _LARGEST_GAP)
