"""A closed-loop load generator: each client sends its next task when its last one is answered."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np

T = TypeVar("T")


@dataclass
class Timing:
    """One request. A sender calls `mark` for each chunk of a stream that holds tokens."""

    started: float = field(default_factory=time.perf_counter)
    chunks: list[float] = field(default_factory=list)
    units: int = 0  # tokens or texts

    def mark(self) -> None:
        self.chunks.append(time.perf_counter())


Sender = Callable[[T, Timing], Awaitable[int]]


@dataclass(frozen=True)
class Measurement:
    seconds: float
    timings: list[Timing]

    @property
    def rate(self) -> float:
        return sum(timing.units for timing in self.timings) / self.seconds

    def first_token_ms(self) -> list[float]:
        return _percentiles([timing.chunks[0] - timing.started for timing in self.timings])

    def between_tokens_ms(self) -> list[float]:
        """Each request's mean, because one chunk may carry several tokens."""
        return _percentiles(
            [(t.chunks[-1] - t.chunks[0]) / (t.units - 1) for t in self.timings if t.units > 1]
        )


def _percentiles(seconds: list[float]) -> list[float]:
    """p50 and p95."""
    return (1000 * np.percentile(seconds, [50, 95])).tolist()


async def closed_loop(send: Sender[T], tasks: Sequence[T], clients: int) -> Measurement:
    remaining, timings = iter(tasks), []

    async def client() -> None:
        for task in remaining:
            timings.append(timing := Timing())
            timing.units = await send(task, timing)

    started = time.perf_counter()
    await asyncio.gather(*(client() for _ in range(clients)))
    return Measurement(time.perf_counter() - started, timings)
