"""A front end's way to the Tokenizer. A call costs more than a short text, so it tokenizes those itself."""

import asyncio
import pickle
from contextlib import suppress
from contextvars import Context
from typing import Any

from deployments.shared.coalescing import Coalescer
from deployments.shared.errors import ReplicaDied, Unavailable
from deployments.shared.links import MAX_DEATHS, Link
from deployments.shared.messages import Chat, GenerationRequest, Priority, Request
from deployments.shared.planning import has_schema
from deployments.shared.preparing import Preparer

_SHARED_BYTES = 2**15
_SHORT_BYTES = 2**11
# A larger one takes a front end too much memory, and comes with a model beside which a call is nothing.
_SMALL_VOCABULARY = 2**16


class TokenizerClient:
    def __init__(self, link: Link, priority: Priority) -> None:
        self._link, self._priority = link, priority
        self._shared = Coalescer(lambda requests: link.call("prepare", requests, priority), _SHARED_BYTES, 1)
        self._borrowed: dict[str, Preparer | None] = {}
        self._borrowing: dict[str, asyncio.Task[None]] = {}

    async def prepare(self, request: Request) -> Any:
        size = len(pickle.dumps((request.inputs, request.options)))
        if size <= _SHORT_BYTES and _is_light(request) and (preparer := self._own(request.card.name)):
            return preparer.prepare(request, self._priority)
        for _ in range(MAX_DEATHS - 1):
            with suppress(ReplicaDied):
                return await self._shared((request, size), size)
        return await self._shared((request, size), size)

    def _own(self, model: str) -> Preparer | None:
        """No request waits for it to arrive."""
        if model not in self._borrowed and model not in self._borrowing:
            self._borrowing[model] = asyncio.create_task(self._borrow(model), context=Context())
        return self._borrowed.get(model)

    async def _borrow(self, model: str) -> None:
        with suppress(Unavailable):
            self._borrowed[model] = await self._link.call("lend", model)
        del self._borrowing[model]


def _is_light(request: Request) -> bool:
    """Templates, schemas, and tasks that make many texts of one input are work for the Tokenizer."""
    if request.card.vocab_size > _SMALL_VOCABULARY:
        return False
    if isinstance(request, GenerationRequest):
        return not has_schema(request) and not any(isinstance(prompt, Chat) for prompt in request.inputs)
    return request.task in ("embedding", "text-classification")
