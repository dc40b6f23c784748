"""The Tokenizer deployment. It holds every model's tokenizer, and no weights."""

import asyncio
import logging
import sys
from typing import Any

from deployments.shared.catalog import Catalog
from deployments.shared.errors import Unavailable, public
from deployments.shared.messages import Priority, Request
from deployments.shared.planning import has_schema
from deployments.shared.preparing import Preparer

logger = logging.getLogger("ray.serve")

# Below this, handing the work to a thread costs more than the work.
_INLINE_BYTES = 2**14


class Tokenizer:
    def __init__(self, catalog: Catalog) -> None:
        # transformers imports torch if it can, which would cost this process seconds and 300 MB.
        sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
        self._preparers = {}
        for card in catalog:
            try:
                self._preparers[card.name] = Preparer(card)
            except Exception:
                logger.exception(f"The tokenizer of model '{card.name}' cannot be loaded")

    async def prepare(self, requests: list[tuple[Request, int]], priority: Priority) -> list[Any]:
        """The work, or the error, of each request. Each comes with its size in bytes."""

        def prepare_all() -> list[Any]:
            return [self._prepare(request, priority) for request, _ in requests]

        is_large = sum(size for _, size in requests) > _INLINE_BYTES
        is_slow = is_large or any(has_schema(request) for request, _ in requests)
        return await asyncio.to_thread(prepare_all) if is_slow else prepare_all()

    async def lend(self, model: str) -> Preparer | None:
        preparer = self._preparers.get(model)
        return preparer and await asyncio.to_thread(preparer.portable)

    def _prepare(self, request: Request, priority: Priority) -> Any:
        if not (preparer := self._preparers.get(request.card.name)):
            return Unavailable(
                f"Model '{request.card.name}' has no tokenizer; the server's log has the cause"
            )
        try:
            return preparer.prepare(request, priority)
        except Exception as error:
            return public(error)
