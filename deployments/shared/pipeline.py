"""Runs a typed request through the tokenizer and its model. Every front end calls this, and only this."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import dataclass, replace
from typing import Any

from ray.serve.handle import DeploymentHandle

from deployments.shared import metrics
from deployments.shared.catalog import Catalog
from deployments.shared.coalescing import Coalescer
from deployments.shared.errors import DeadlineExceeded, OtherRevision, ReplicaDied, Unavailable
from deployments.shared.handlers import Hooks
from deployments.shared.links import MAX_DEATHS, Link
from deployments.shared.messages import (
    Analysed,
    Analysis,
    Generated,
    Generation,
    GenerationRequest,
    Priority,
    Request,
    Result,
)
from deployments.shared.readiness import Readiness
from deployments.shared.shedding import Shedder
from deployments.shared.tokenizer_client import TokenizerClient

# While old and new replicas both serve, each try has an even chance of meeting the same revision twice.
_MAX_REVISION_TRIES = 30
_SHARED_TOKENS = 1024


@dataclass(frozen=True)
class ModelWiring:
    handle: DeploymentHandle
    resting_replicas: int
    device: str
    handler: str | None = None


@dataclass(frozen=True)
class Wiring:
    """What a front end needs to reach the rest of the graph."""

    catalog: Catalog
    tokenizer: DeploymentHandle
    models: Mapping[str, ModelWiring]
    start_timeout_s: float
    longest_request_s: float


class _Model:
    def __init__(self, wiring: ModelWiring, readiness: Readiness, start_timeout_s: float) -> None:
        self.link = Link(wiring.handle, readiness, start_timeout_s)
        # Two calls, so that the next is already there when the model ends one.
        self.analyse = Coalescer(lambda works: self.link.call("analyse", works), _SHARED_TOKENS, 2)
        self.hooks, self.shedder = Hooks(wiring.handler), Shedder()


class Pipeline:
    def __init__(self, wiring: Wiring, priority: Priority) -> None:
        self.catalog, self.readiness = wiring.catalog, Readiness()
        self._wiring, self._priority = wiring, priority
        tokenizer = Link(wiring.tokenizer, self.readiness, wiring.start_timeout_s)
        self._tokenizer = TokenizerClient(tokenizer, priority)
        self._models = {
            name: _Model(own, self.readiness, wiring.start_timeout_s) for name, own in wiring.models.items()
        }
        # Background work has time to find out which request kills a replica, so it does its own retries.
        self._max_deaths = MAX_DEATHS if priority is Priority.LIVE else 1

    async def is_ready(self, *models: str) -> bool:
        """Of these models, or of all that have resting replicas."""
        if any(model.shedder.is_closed for model in self._models.values()):
            return False
        wirings = self._wiring.models
        chosen = [wirings[name] for name in models] or [
            own for own in wirings.values() if own.resting_replicas
        ]
        checks = [
            (self._wiring.tokenizer, False),
            *((own.handle, not own.resting_replicas) for own in chosen),
        ]
        return all([await self.readiness.is_ready(handle, may_sleep) for handle, may_sleep in checks])

    async def drain(self) -> None:
        await asyncio.gather(*(model.shedder.close() for model in self._models.values()))

    async def num_replicas(self, model: str) -> int:
        return await self.readiness.num_replicas(self._wiring.models[model].handle)

    async def run(self, request: Request) -> Any:
        """`Generated` for a generation request, `Analysed` for a task."""
        model = self._model(request)
        with model.shedder.admit():
            async with self._until(self._deadline(request)):
                attempt = await self._begin(model, request)
                while True:
                    try:
                        return await model.hooks.after(await self._execute(model, attempt.work))
                    except (ReplicaDied, OtherRevision) as error:
                        await attempt.again(error)

    async def stream(self, request: Request) -> AsyncGenerator[Any]:
        """A generation's first item is empty: it says that the request is valid. Closing cancels it."""
        model = self._model(request)
        # A hook that reads results must see them whole.
        if model.hooks.reads_results or not isinstance(request, GenerationRequest):
            result = await self.run(request)
            if isinstance(result, Generated):
                yield replace(result, completions=[])
            yield result
            return
        deadline = self._deadline(request)
        with model.shedder.admit():
            async with self._until(deadline):
                attempt = await self._begin(model, request)
            yield Generated(attempt.work, [])
            while True:
                try:
                    async with aclosing(model.link.stream("stream", attempt.resumed())) as chunks:
                        while True:
                            async with self._until(deadline):
                                parts = await anext(chunks, None)
                            if parts is None:
                                return
                            attempt.note_sent(parts)
                            yield Generated(attempt.work, parts)
                except (ReplicaDied, OtherRevision) as error:
                    await attempt.again(error)

    def _model(self, request: Request) -> _Model:
        metrics.note_model(request.card.name)
        return self._models[request.card.name]

    async def _begin(self, model: _Model, request: Request) -> "_Attempt":
        request = await model.hooks.before(request)
        work = await self._tokenizer.prepare(request)
        return _Attempt(request, work, model.link, self._priority, self._max_deaths)

    async def _execute(self, model: _Model, work: Generation | Analysis | Analysed) -> Result:
        if isinstance(work, Generation):
            return Generated(work, await model.link.call("generate", work))
        if isinstance(work, Analysis):
            return Analysed(await model.analyse(work, work.num_tokens), work.num_tokens)
        return work

    def _deadline(self, request: Request) -> float:
        longest = self._wiring.longest_request_s
        return asyncio.get_running_loop().time() + min(request.timeout_s or longest, longest)

    @staticmethod
    @asynccontextmanager
    async def _until(deadline: float) -> AsyncIterator[None]:
        """The cancellation reaches the engine."""
        try:
            async with asyncio.timeout_at(deadline):
                yield
        except TimeoutError:
            raise DeadlineExceeded("The request ran past its deadline") from None


class _Attempt:
    """A request's work, and what it takes to do it again on another replica."""

    def __init__(self, request: Request, work: Any, link: Link, priority: Priority, max_deaths: int) -> None:
        self.work, self._request, self._link, self._priority = work, request, link, priority
        self._tries_left = {ReplicaDied: max_deaths, OtherRevision: _MAX_REVISION_TRIES}
        self._sent: dict[int, list[int] | None] = {}

    def note_sent(self, parts: list[Any]) -> None:
        for part in parts:
            if part.finish_reason:
                self._sent[part.index] = None
            elif (tokens := self._sent.setdefault(part.index, [])) is not None:
                tokens += part.token_ids

    def resumed(self) -> Generation:
        return replace(self.work, sent=self._sent) if self._sent else self.work

    async def again(self, error: Unavailable) -> None:
        kind = OtherRevision if isinstance(error, OtherRevision) else ReplicaDied
        self._tries_left[kind] -= 1
        if not self._tries_left[kind]:
            raise error
        # Only a replica of the same revision can go on with a stream that has begun.
        if kind is OtherRevision and not self._sent:
            with suppress(ReplicaDied):
                self.work = await self._link.call("prepare", self._request, self._priority)
