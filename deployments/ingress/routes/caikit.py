"""caikit's HTTP routes."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response

from deployments.ingress.http import HEALTH, documented, json_errors, json_response, read_body, router
from deployments.ingress.streaming import server_sent_events, stream_response
from deployments.protocols.caikit import methods
from deployments.protocols.statuses import status_of
from deployments.shared import metrics
from deployments.shared.errors import HeadraceError, Unavailable
from deployments.shared.pipeline import Pipeline
from deployments.shared.serialization import loads_object

# caikit's client reads every line that is not blank as data, so a comment would break it.
_EVENTS = replace(server_sent_events(methods.render_error), keep_alive=b"\n")


def routes(pipeline: Pipeline) -> APIRouter:
    api = router("caikit", json_errors(methods.render_error))

    @api.get("/health", tags=[HEALTH])
    async def health() -> Response:
        is_ready = await pipeline.is_ready(pipeline.catalog.default.name)
        return Response("OK" if is_ready else "Not ready", 200 if is_ready else 503, media_type="text/plain")

    def add(method: methods.HttpMethod) -> None:
        @api.post(method.path, name=method.name, openapi_extra=documented({}, method.schema))
        async def predict(request: Request) -> Response:
            body = loads_object(await read_body(request))
            fields = method.fields(body)
            if not method.name.startswith("ServerStreaming"):
                call = method.call(fields, body, pipeline.catalog)
                return json_response(call.reply(await pipeline.run(call.request)))
            try:
                return await stream_response(pipeline, method.call(fields, body, pipeline.catalog), _EVENTS)
            except HeadraceError as error:
                # As an event, where the client looks for it. Only a reason to retry shows in the status.
                passing = (
                    (status_of(error).http, {"Retry-After": "1"})
                    if isinstance(error, Unavailable)
                    else (200, {})
                )
                return Response(_EVENTS.error(metrics.failed(error)), *passing, _EVENTS.media_type)

    for name in methods.METHODS:
        add(methods.HttpMethod(name))
    return api
