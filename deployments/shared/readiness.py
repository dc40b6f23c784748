"""Which deployments can answer now. It asks Serve's controller, so a probe wakes no sleeping model."""

import asyncio
import time

from ray import serve
from ray.serve.handle import DeploymentHandle
from ray.serve.schema import DeploymentStatusOverview

_FRESH_FOR_S = 0.5


class Readiness:
    def __init__(self) -> None:
        self._asked_at = -_FRESH_FOR_S
        self._answer: asyncio.Future[serve.schema.ServeStatus] | None = None

    async def num_replicas(self, handle: DeploymentHandle) -> int:
        status = await self.status(handle)
        return (
            sum(count for state, count in status.replica_states.items() if state == "RUNNING")
            if status
            else 0
        )

    async def is_ready(self, handle: DeploymentHandle, may_sleep: bool) -> bool:
        """A deployment that rests at zero replicas is ready while it sleeps, unless it failed to wake."""
        if await self.num_replicas(handle):
            return True
        status = await self.status(handle)
        return may_sleep and status is not None and status.status not in ("UNHEALTHY", "DEPLOY_FAILED")

    async def status(self, handle: DeploymentHandle) -> DeploymentStatusOverview | None:
        if self._answer is None or (self._answer.done() and time.monotonic() > self._asked_at + _FRESH_FOR_S):
            self._asked_at = time.monotonic()
            self._answer = asyncio.ensure_future(asyncio.to_thread(serve.status))
        application = (await asyncio.shield(self._answer)).applications.get(handle.app_name)
        return application.deployments.get(handle.deployment_name) if application else None
