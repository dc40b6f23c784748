"""Refuses at the door what a model has just refused, so that an overload costs the model nothing."""

import asyncio
import time
from collections.abc import Iterator
from contextlib import contextmanager

from deployments.shared.errors import Overloaded, Unavailable

_TRUSTED_FOR_S = 1.0


class Shedder:
    def __init__(self) -> None:
        self._num_open = 0
        self.is_closed = False
        # The last refusal, how many other requests were open then, and when it was.
        self._refusal, self._full_at, self._refused_at = "", 0, -_TRUSTED_FOR_S

    async def close(self) -> None:
        """Admits no more, and waits for the requests that are open."""
        self.is_closed = True
        while self._num_open:  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    @contextmanager
    def admit(self) -> Iterator[None]:
        if self.is_closed:
            raise Unavailable("The server is stopping")
        if self._num_open >= self._full_at and time.monotonic() - self._refused_at < _TRUSTED_FOR_S:
            raise Overloaded(self._refusal)
        self._num_open += 1
        try:
            yield
        except Overloaded as error:
            self._refusal, self._full_at, self._refused_at = (
                str(error),
                max(self._num_open - 1, 1),
                time.monotonic(),
            )
            raise
        finally:
            self._num_open -= 1
