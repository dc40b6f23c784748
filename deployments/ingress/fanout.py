"""Runs the records of one body side by side."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


async def in_order(work: Callable[[T], Awaitable[R]], items: Iterator[T], at_once: int) -> list[R]:
    """The first failure cancels the rest."""
    numbered, results = enumerate(items), dict[int, R]()

    async def take_items() -> None:
        for index, item in numbered:
            results[index] = await work(item)

    workers = [asyncio.create_task(take_items()) for _ in range(at_once)]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
    return [results[index] for index in range(len(results))]
