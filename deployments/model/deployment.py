"""The Model deployment: one engine, behind Serve's calls. Each returns a caller's error as its result."""

import asyncio
import tempfile
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import ray

from deployments.model.admission import Admission
from deployments.model.engine.job import Job
from deployments.model.engine.pacing import Pacer
from deployments.model.engine.turns import Turns
from deployments.model.metrics import ModelMetrics
from deployments.shared.cards import ModelCard, Resources
from deployments.shared.errors import HeadraceError, OtherRevision, public
from deployments.shared.messages import Analysis, Completion, Generation, Priority, Request, Work, join
from deployments.shared.preparing import Preparer
from deployments.shared.settings import EngineSettings


class Model:
    async def __init__(self, card: ModelCard, settings: EngineSettings, resources: Resources) -> None:  # type: ignore[misc]
        # Imported here, so that only a replica pays for torch.
        from deployments.model.engine.loading import load_engine
        from deployments.model.engine.thread import EngineThread

        self._card, self._settings = card, settings
        self._admission, self._metrics = Admission(card.name, settings), ModelMetrics(card.name)
        node = Path(tempfile.gettempdir(), f"headrace-{ray.get_runtime_context().get_node_id()}")
        self._engine = EngineThread(
            partial(load_engine, card, settings, resources),
            Pacer() if resources.device == "cpu" else None,
            Turns(node) if resources.shares_cores else None,
        )
        await self._engine.loaded

    async def generate(self, generation: Generation) -> list[Completion] | HeadraceError:
        parts = await self._collect(generation)
        return parts if isinstance(parts, HeadraceError) else join(parts)

    async def analyse(self, analyses: list[Analysis]) -> list[list[Any] | HeadraceError]:
        return await asyncio.gather(*map(self._collect, analyses))

    async def stream(self, generation: Generation) -> AsyncIterator[list[Completion] | HeadraceError]:
        try:
            async with aclosing(self._run(generation, stream=True)) as chunks:
                async for parts in chunks:
                    yield parts
        except HeadraceError as error:
            yield error

    async def prepare(self, request: Request, priority: Priority) -> Any:
        """The tokenizer's job, for the moments of a rolling change when it has another revision."""
        try:
            return await asyncio.to_thread(lambda: self._preparer.prepare(request, priority))
        except Exception as error:
            return public(error)

    async def check_health(self) -> None:
        self._engine.check(self._settings.stuck_after_s)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        self._metrics.sample(self._engine.load, self._admission.num_sequences)
        return {"sequences": self._admission.num_sequences}

    @cached_property
    def _preparer(self) -> Preparer:
        return Preparer(self._card)

    async def _collect(self, work: Work) -> list[Any] | HeadraceError:
        try:
            return [part async for parts in self._run(work, stream=False) for part in parts]
        except HeadraceError as error:
            return error

    async def _run(self, work: Any, stream: bool) -> AsyncGenerator[list[Any]]:
        if work.fingerprint != self._card.fingerprint:
            raise OtherRevision(f"Model '{self._card.name}' was replaced by another revision")
        with self._admission.hold(work):
            job = Job(work, stream)
            try:
                async with aclosing(self._engine.run(job)) as chunks:
                    async for parts in chunks:
                        yield parts
            finally:
                self._metrics.job_ended(job)
