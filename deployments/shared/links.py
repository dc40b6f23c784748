"""Calls on one deployment, with Ray's failures turned into ours."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ray.exceptions import RayActorError
from ray.serve.exceptions import BackPressureError, DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from deployments.shared.errors import Overloaded, ReplicaDied, Unavailable, unwrap
from deployments.shared.readiness import Readiness

T = TypeVar("T")
MAX_DEATHS = 3  # of replicas, under one call


class Link:
    def __init__(self, handle: DeploymentHandle, readiness: Readiness, start_timeout_s: float) -> None:
        self.handle, self._readiness, self._start_timeout_s = handle, readiness, start_timeout_s
        self._methods: dict[str, DeploymentHandle] = {}

    async def call(self, method: str, *arguments: object) -> Any:
        response: Any = self._method(method, stream=False).remote(*arguments)
        with self._translated(response):
            return unwrap(await self._while_served(response))

    async def stream(self, method: str, *arguments: object) -> AsyncGenerator[Any]:
        response: Any = self._method(method, stream=True).remote(*arguments)
        with self._translated(response):
            yield unwrap(await self._while_served(anext(response)))
            async for item in response:
                yield unwrap(item)

    def _method(self, name: str, stream: bool) -> DeploymentHandle:
        if name not in self._methods:
            # cloudpickle, the default, looks at each object from Python. Only it can send back any exception.
            self._methods[name] = self.handle.options(
                method_name=name,
                stream=stream,
                request_serialization="pickle",
            )
        return self._methods[name]

    async def _while_served(self, answer: Awaitable[T]) -> T:
        """Serve would wait without end for a deployment that never gets a replica."""
        task = asyncio.ensure_future(answer)
        served_at = time.monotonic()
        try:
            while not (await asyncio.wait([task], timeout=self._start_timeout_s / 4))[0]:
                if await self._readiness.num_replicas(self.handle):
                    served_at = time.monotonic()
                elif time.monotonic() - served_at > self._start_timeout_s:
                    raise Unavailable(
                        f"{self.handle.deployment_name} has had no replica for {self._start_timeout_s:g} s"
                    )
            return task.result()
        finally:
            if task.cancel():  # Serve makes an error of that, which asyncio would log if nobody looked at it
                task.add_done_callback(lambda ended: ended.cancelled() or ended.exception())

    @contextmanager
    def _translated(self, response: Any) -> Iterator[None]:
        """Also cancels a call whose caller has gone."""
        name = self.handle.deployment_name
        try:
            yield
        except RayActorError:
            raise ReplicaDied(f"A replica of {name} died while it held the request") from None
        except DeploymentUnavailableError:
            raise Unavailable(f"{name} failed to start; the server's log has the cause") from None
        except BackPressureError:
            raise Overloaded(f"Too many requests are waiting for {name}") from None
        except BaseException:
            response.cancel()
            raise
