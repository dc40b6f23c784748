"""What the `headrace` command calls: the status, and the batches of a bulk job."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response
from ray.serve.handle import DeploymentHandle

from deployments.ingress.fanout import in_order
from deployments.ingress.http import json_errors, json_response, path_parameters, read_body, router
from deployments.protocols.call import Call, Json
from deployments.protocols.open_inference.rest import render_error
from deployments.protocols.sagemaker import bodies
from deployments.protocols.sagemaker.recordio import Vocabularies
from deployments.shared.background import Persistent
from deployments.shared.errors import InvalidRequest, Unavailable, public
from deployments.shared.pipeline import Pipeline, Wiring
from deployments.shared.serialization import dumps

_RECORDS_AT_ONCE = 64
_LAG_TIMEOUT_S = 5


def routes(
    pipeline: Pipeline,
    wiring: Wiring,
    kafka: DeploymentHandle | None,
    style: str,
    vocabularies: Mapping[str, Vocabularies],
) -> APIRouter:
    api = router("bulk", json_errors(render_error))
    # The job itself waits out a model that stays away, and can be resumed.
    persistent = Persistent(pipeline.run, retry_for_s=30)

    async def describe(handle: DeploymentHandle) -> Json:
        status = await pipeline.readiness.status(handle)
        return {
            "replicas": await pipeline.readiness.num_replicas(handle),
            "state": status and status.status.value,
        }

    @api.get("/v1/status", tags=["operations"])
    async def status() -> Response:
        """The models, their replicas and devices, and Kafka's lag."""
        models = [
            {
                "name": card.name,
                "aliases": card.aliases,
                "task": card.task,
                "checkpoint": card.checkpoint.path,
            }
            | {
                "fingerprint": card.fingerprint,
                "generates": card.generates,
                "device": wiring.models[card.name].device,
            }
            | await describe(wiring.models[card.name].handle)
            for card in wiring.catalog
        ]
        ingest: Json | None = None
        if kafka:
            ingest = await describe(kafka) | {"members": []}
            if ingest["replicas"]:
                ingest["members"] = await asyncio.wait_for(
                    kafka.broadcast("status").results_async(), _LAG_TIMEOUT_S
                )
        return json_response({"models": models, "kafka": ingest, "sagemaker_replies": style})

    @api.post("/v1/transform/{name}", openapi_extra=path_parameters("name"))
    async def transform(request: Request) -> Response:
        """Runs records at the lowest priority. Each gets a line: R and its result, or E and its error."""
        card = pipeline.catalog.find(request.path_params["name"])
        content_type = request.headers.get("content-type", "")
        body = bodies.read_body(
            await read_body(request), content_type, card, style, vocabularies.get(card.name)
        )

        async def answer(record: tuple[str, Callable[[], Call[Any]]]) -> bytes:
            try:
                if getattr(call := record[1](), "stream", False):
                    raise InvalidRequest("A record of a bulk job cannot ask for a stream")
                return b"R" + dumps(call.reply(await persistent.run(call.request))) + b"\n"
            except Unavailable:
                raise
            except Exception as error:
                return b"E" + dumps(str(public(error))) + b"\n"

        content = b"".join(await in_order(answer, body.records, _RECORDS_AT_ONCE))
        return Response(
            content, 200, {"X-Headrace-Replicas": str(await pipeline.num_replicas(card.name))}, "text/plain"
        )

    return api
