"""Retries for work that has no caller waiting, and must not be lost to a passing failure."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from deployments.shared.errors import InferenceFailed, Overloaded, ReplicaDied, Unavailable
from deployments.shared.messages import Request

MAX_KILLS = 3
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 5.0


class Persistent:
    def __init__(self, run: Callable[[Request], Awaitable[Any]], retry_for_s: float) -> None:
        self._run, self._retry_for_s = run, retry_for_s
        self._gates: dict[str, _Gate] = defaultdict(_Gate)
        # Kept by model, so that once one is given up on, its backlog fails fast and holds up no other's.
        self._failing_since: dict[str, float] = {}

    async def run(self, request: Request) -> Any:
        model = request.card.name
        deaths, pause = 0, _FIRST_PAUSE_S
        while True:
            try:
                # Any request on a dead replica may have killed it. Run alone, the guilty one shows itself.
                async with self._gates[model].enter(alone=deaths > 0):
                    started = time.monotonic()
                    result = await self._run(request)
            except ReplicaDied:
                deaths += 1
                if deaths > MAX_KILLS:
                    raise InferenceFailed(
                        f"Run alone, this request killed a replica {MAX_KILLS} times"
                    ) from None
            except Overloaded:
                pass  # the model works, however long its queue
            except Unavailable:
                if time.monotonic() - self._failing_since.setdefault(model, started) > self._retry_for_s:
                    raise
            else:
                self._failing_since.pop(model, None)
                return result
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)


class _Gate:
    """Lets in many together or one alone, in order of arrival."""

    def __init__(self) -> None:
        self._door = asyncio.Lock()
        self._num_inside = 0
        self._emptied = asyncio.Event()

    @asynccontextmanager
    async def enter(self, alone: bool) -> AsyncIterator[None]:
        async with self._door:
            if alone:
                while self._num_inside:
                    self._emptied.clear()
                    await self._emptied.wait()
                yield
                return
            self._num_inside += 1
        try:
            yield
        finally:
            self._num_inside -= 1
            self._emptied.set()
