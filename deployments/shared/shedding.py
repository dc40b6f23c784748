"""Refuses at the door what a model has just refused, so that an overload costs the model nothing."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from deployments.shared.errors import Overloaded

_TRUSTED_FOR_S = 1.0


class Shedder:
    def __init__(self) -> None:
        self._num_open = 0
        # The last refusal, how many other requests were open then, and when it was.
        self._refusal, self._full_at, self._refused_at = "", 0, -_TRUSTED_FOR_S

    @contextmanager
    def admit(self) -> Iterator[None]:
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
