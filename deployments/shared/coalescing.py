"""Lets small inputs that are waiting anyway share a call, because a call costs more than they do."""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from typing import Any

from deployments.shared.errors import unwrap

_Waiting = list[tuple[Any, asyncio.Future[Any]]]


class Coalescer:
    """Nothing waits on a timer: only for one of `max_calls` calls to return, or for a full load."""

    def __init__(
        self, send: Callable[[list[Any]], Awaitable[list[Any]]], capacity: int, max_calls: int
    ) -> None:
        """`send` returns a result or an error for each item."""
        self._send, self._capacity, self._max_calls = send, capacity, max_calls
        self._waiting: _Waiting = []
        self._size = self._num_calls = 0
        self._tasks: set[asyncio.Task[None]] = set()

    async def __call__(self, item: Any, size: int) -> Any:
        if size >= self._capacity:
            return unwrap((await self._send([item]))[0])
        if self._num_calls < self._max_calls:
            self._num_calls += 1
            try:
                return unwrap((await self._send([item]))[0])
            finally:
                self._call_ended()
        answer = asyncio.get_running_loop().create_future()
        self._waiting.append((item, answer))
        self._size += size
        if self._size >= self._capacity:
            self._flush()
        return unwrap(await answer)

    def _call_ended(self) -> None:
        self._num_calls -= 1
        if self._num_calls < self._max_calls:
            self._flush()

    def _flush(self) -> None:
        batch = [(item, answer) for item, answer in self._waiting if not answer.done()]
        self._waiting, self._size = [], 0
        if not batch:
            return
        self._num_calls += 1
        # In no caller's context, or Serve would cancel the call for all of them when that one hangs up.
        task = asyncio.create_task(self._share(batch), context=Context())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        task.add_done_callback(lambda _: self._call_ended())
        for _, answer in batch:
            answer.add_done_callback(lambda _: all(other.cancelled() for _, other in batch) and task.cancel())

    async def _share(self, batch: _Waiting) -> None:
        try:
            results = await self._send([item for item, _ in batch])
        except Exception as error:
            for _, answer in batch:
                if not answer.done():
                    answer.set_exception(error)
            return
        for (_, answer), result in zip(batch, results, strict=True):
            if not answer.done():
                answer.set_result(result)
