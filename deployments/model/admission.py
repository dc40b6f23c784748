"""Bounds what a replica holds, in requests and in tokens."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from deployments.shared.errors import Overloaded
from deployments.shared.messages import Priority, Work
from deployments.shared.settings import EngineSettings


class Admission:
    """Each priority has its own bounds, so a backlog never gets a live request refused."""

    def __init__(self, name: str, settings: EngineSettings) -> None:
        self._name, self._settings = name, settings
        self._requests, self._tokens = Counter[Priority](), Counter[Priority]()
        self.num_sequences = 0

    @contextmanager
    def hold(self, work: Work) -> Iterator[None]:
        priority, tokens, sequences = work.priority, work.num_tokens, work.num_sequences
        held = self._requests[priority]
        if held >= self._settings.max_requests or (
            held and self._tokens[priority] + tokens > self._settings.max_queued_tokens
        ):
            raise Overloaded(f"Model '{self._name}' has too many requests waiting; try again shortly")
        self._count(priority, 1, tokens, sequences)
        try:
            yield
        finally:
            self._count(priority, -1, -tokens, -sequences)

    def _count(self, priority: Priority, requests: int, tokens: int, sequences: int) -> None:
        self._requests[priority] += requests
        self._tokens[priority] += tokens
        self.num_sequences += sequences
