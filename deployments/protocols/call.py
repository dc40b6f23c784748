"""What every protocol makes of one incoming message."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Generic, TypeVar

from deployments.shared.messages import Generated, Request

Json = dict[str, Any]
Reply = TypeVar("Reply")


class Call(ABC, Generic[Reply]):
    """A parsed request, which knows how to render its result."""

    request: Request

    @abstractmethod
    def reply(self, result: Any) -> Reply: ...

    def events(self, result: Any) -> Iterable[Reply]:
        """A stream's messages for the parts that are new. The stream's first result has none."""
        return [] if isinstance(result, Generated) and not result.completions else [self.reply(result)]

    def closing_events(self) -> Iterable[Reply]:
        return []
