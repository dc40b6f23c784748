"""Which deployments can answer now. It asks Serve's controller, so a probe wakes no sleeping model."""

import asyncio
import time
from collections.abc import Mapping

from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import DeploymentStatusOverview

_FRESH_FOR_S = 0.5


class Readiness:
    def __init__(self, resting_replicas: Mapping[str, int]) -> None:
        self._resting_replicas = resting_replicas
        self._asked_at = -_FRESH_FOR_S
        self._answer: asyncio.Future[serve.schema.ServeStatus] | None = None

    async def has_replica(self, handle: DeploymentHandle) -> bool:
        status = await self._status(handle)
        return bool(status and any(state == "RUNNING" for state in status.replica_states))

    async def is_ready(self, handle: DeploymentHandle) -> bool:
        """A deployment that rests at zero replicas is ready while it sleeps, unless it failed to wake."""
        if await self.has_replica(handle):
            return True
        status = await self._status(handle)
        failed = status is None or status.status in ("UNHEALTHY", "DEPLOY_FAILED")
        return not failed and not self._resting_replicas[handle.deployment_name]

    async def _status(self, handle: DeploymentHandle) -> DeploymentStatusOverview | None:
        if self._answer is None or (self._answer.done() and time.monotonic() > self._asked_at + _FRESH_FOR_S):
            self._asked_at = time.monotonic()
            self._answer = asyncio.ensure_future(asyncio.to_thread(serve.status))
        application = (await asyncio.shield(self._answer)).applications.get(handle.app_name)
        return application.deployments.get(handle.deployment_name) if application else None
