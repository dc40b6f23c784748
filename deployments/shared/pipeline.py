"""Runs a typed request through the tokenizer and its model. Every front end calls this, and only this."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterator, Mapping
from contextlib import aclosing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from deployments.shared import planning
from deployments.shared.catalog import Catalog
from deployments.shared.errors import HeadraceError, ReplicaDied, Unavailable
from deployments.shared.messages import Completion, Generated, Generation, GenerationRequest, Priority
from deployments.shared.readiness import Readiness

T = TypeVar("T")
MAX_ATTEMPTS = 3


@dataclass(frozen=True)
class Wiring:
    """What a front end needs to reach the rest of the graph."""

    catalog: Catalog
    tokenizer: DeploymentHandle
    models: Mapping[str, DeploymentHandle]
    resting_replicas: Mapping[str, int]  # by deployment name
    start_timeout_s: float


class Pipeline:
    def __init__(self, wiring: Wiring, priority: Priority) -> None:
        self.catalog = wiring.catalog
        self.resting_models = [
            name for name, handle in wiring.models.items() if wiring.resting_replicas[handle.deployment_name]
        ]
        self._priority = priority
        self._tokenizer = wiring.tokenizer
        self._models = wiring.models
        self._streams = {name: handle.options(stream=True) for name, handle in wiring.models.items()}
        self._readiness = Readiness(wiring.resting_replicas)
        self._start_timeout_s = wiring.start_timeout_s
        # Background work has time to find out which request kills a replica, so it does its own retries.
        self._model_attempts = MAX_ATTEMPTS if priority is Priority.LIVE else 1

    async def is_ready(self, *models: str) -> bool:
        handles = [self._tokenizer, *(self._models[model] for model in models)]
        return all([await self._readiness.is_ready(handle) for handle in handles])

    async def run(self, request: GenerationRequest) -> Generated:
        generation = await self._plan(request)
        call = partial(self._call, self._models[generation.model], "generate", generation)
        return Generated(generation, await _retried(call, self._model_attempts))

    async def stream(self, request: GenerationRequest) -> AsyncGenerator[Generated]:
        """The first item is empty: it says that the request is valid. Closing the stream cancels it."""
        generation = await self._plan(request)
        yield Generated(generation, [])
        for attempts_left in reversed(range(self._model_attempts)):
            has_sent = False
            try:
                async with aclosing(self._parts(generation)) as chunks:
                    async for parts in chunks:
                        has_sent = True
                        yield Generated(generation, parts)
                return
            except ReplicaDied:
                if has_sent or not attempts_left:
                    raise

    async def _plan(self, request: GenerationRequest) -> Generation:
        options = planning.resolve_options(request)
        call = partial(self._call, self._tokenizer, "encode", planning.encoding(request, options))
        return planning.plan(request, options, await _retried(call, MAX_ATTEMPTS), self._priority)

    async def _call(self, handle: DeploymentHandle, method: str, argument: object) -> Any:
        response = getattr(handle, method).remote(argument)
        with _translated(handle, response):
            return _unwrap(await self._while_served(handle, response))

    async def _parts(self, generation: Generation) -> AsyncGenerator[list[Completion]]:
        handle = self._streams[generation.model]
        response: Any = handle.stream.remote(generation)
        with _translated(handle, response):
            yield _unwrap(await self._while_served(handle, anext(response)))
            async for parts in response:
                yield _unwrap(parts)

    async def _while_served(self, handle: DeploymentHandle, answer: Awaitable[T]) -> T:
        """Serve would wait without end for a deployment that never gets a replica."""
        task = asyncio.ensure_future(answer)
        served_at = time.monotonic()
        try:
            while not (await asyncio.wait([task], timeout=self._start_timeout_s / 4))[0]:
                if await self._readiness.has_replica(handle):
                    served_at = time.monotonic()
                elif time.monotonic() - served_at > self._start_timeout_s:
                    raise Unavailable(
                        f"{handle.deployment_name} has had no replica for {self._start_timeout_s:g} s"
                    )
            return task.result()
        finally:
            task.cancel()


async def _retried(call: Callable[[], Awaitable[T]], attempts: int) -> T:
    for _ in range(attempts - 1):
        try:
            return await call()
        except ReplicaDied:
            continue
    return await call()


def _unwrap(answer: T | HeadraceError) -> T:
    """Deployments return a caller's errors, because Serve logs a traceback for each one that is raised."""
    if isinstance(answer, HeadraceError):
        raise answer
    return answer


@contextmanager
def _translated(handle: DeploymentHandle, response: Any) -> Iterator[None]:
    """Turns Ray's failures into ours, and cancels a call whose caller has gone."""
    name = handle.deployment_name
    try:
        yield
    except RayActorError:
        raise ReplicaDied(f"A replica of {name} died while it held the request") from None
    except DeploymentUnavailableError:
        raise Unavailable(f"{name} failed to start; the server's log has the cause") from None
    except BackPressureError:
        raise Unavailable(f"{name} is overloaded") from None
    except BaseException:
        response.cancel()
        raise
