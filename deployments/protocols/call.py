"""What every protocol makes of one incoming message."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from deployments.shared.messages import Generated, GenerationRequest

Json = dict[str, Any]
Reply = TypeVar("Reply")


class Call(ABC, Generic[Reply]):
    """A parsed request, which knows how to render its result."""

    request: GenerationRequest

    @abstractmethod
    def reply(self, result: Generated) -> Reply: ...

    def events(self, result: Generated) -> Iterable[Reply]:
        """A stream's messages for the parts that are new. The stream's first result has none."""
        return [self.reply(result)] if result.completions else []

    def closing_events(self) -> Iterable[Reply]:
        return []
