"""Health and reflection."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from grpc_reflection.v1alpha import reflection, reflection_pb2

from deployments.ingress.rpc.dispatch import Handler
from deployments.ingress.rpc.services import SERVICES
from deployments.protocols.call import Json
from deployments.protocols.protobuf import POOL
from deployments.shared.errors import ModelNotFound, quoted
from deployments.shared.pipeline import Pipeline

_WATCH_EVERY_S = 2


def handlers(pipeline: Pipeline) -> dict[str, Handler]:
    async def status(service: str) -> str:
        if service and service not in SERVICES:
            return "SERVICE_UNKNOWN"
        return "SERVING" if await pipeline.is_ready(pipeline.catalog.default.name) else "NOT_SERVING"

    async def check(request: Any, _: object) -> Json:
        if (current := await status(request.service)) == "SERVICE_UNKNOWN":
            raise ModelNotFound(f"There is no service {quoted(request.service)}")
        return {"status": current}

    async def watch(request: Any, _: object) -> AsyncIterator[Json]:
        last = None
        while True:
            if (current := await status(request.service)) != last:
                yield {"status": (last := current)}
            await asyncio.sleep(_WATCH_EVERY_S)

    async def list_all(*_: object) -> Json:
        return {"statuses": {service: {"status": await status(service)} for service in SERVICES}}

    # Served here and not by Serve's proxy, so that it sees our pool and needs the API key.
    servicer = reflection.aio.ReflectionServicer(SERVICES, POOL)

    async def reflect(requests: AsyncIterator[Any], _: object) -> AsyncIterator[Any]:
        kind = reflection_pb2.ServerReflectionRequest
        async for reply in servicer.ServerReflectionInfo(
            (kind.FromString(one.SerializeToString()) async for one in requests), None
        ):
            yield reply

    return {"Check": check, "Watch": watch, "List": list_all, "ServerReflectionInfo": reflect}
