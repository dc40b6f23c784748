"""SageMaker's container routes, and the runtime's that boto3 calls."""

from collections.abc import Callable, Mapping
from typing import Any

from fastapi import APIRouter, Request, Response

from deployments.ingress.fanout import in_order
from deployments.ingress.http import HEALTH, documented, json_response, path_parameters, read_body, router
from deployments.ingress.streaming import Framing, stream_response
from deployments.protocols.call import Call
from deployments.protocols.sagemaker import bodies, runtime
from deployments.protocols.sagemaker.payloads import PayloadCall
from deployments.protocols.sagemaker.recordio import Vocabularies
from deployments.shared.errors import HeadraceError, InvalidRequest
from deployments.shared.pipeline import Pipeline

_RECORDS_AT_ONCE = 64
_EXAMPLE = documented({"inputs": "Rain is", "parameters": {"max_new_tokens": 8}, "stream": False})
_EVENT_STREAM = "application/vnd.amazon.eventstream"
_REPLY_TYPE = "X-Amzn-SageMaker-Content-Type"


def routes(pipeline: Pipeline, style: str, vocabularies: Mapping[str, Vocabularies]) -> APIRouter:
    def container_error(error: HeadraceError) -> Response:
        status, body = runtime.container_error(error, style)
        return json_response(body, status)

    def endpoint_error(error: HeadraceError) -> Response:
        status, kind, body = runtime.endpoint_error(error, style)
        return json_response(body, status, {"x-amzn-ErrorType": kind})

    container, endpoints = router("sagemaker", container_error), router("sagemaker", endpoint_error)
    # A blank line would be an empty record to a reader of JSON Lines. A space only leads the next one.
    lines = Framing(
        bodies.JSON_LINES,
        bodies.json_line,
        lambda error: bodies.json_line(runtime.container_error(error, style)[1]),
        b" ",
    )
    events = Framing(
        _EVENT_STREAM,
        lambda event: runtime.payload_part(bodies.json_line(event)),
        runtime.stream_error,
        runtime.KEEP_ALIVE,
        headers={_REPLY_TYPE: bodies.JSON_LINES},
    )

    async def invoke(request: Request, framing: Framing = lines, accept: str = "accept") -> Response:
        name = request.headers.get("x-amzn-sagemaker-target-model") or request.path_params.get("name")
        card = pipeline.catalog.find(name) if name else pipeline.catalog.default
        content_type = request.headers.get("content-type", "")
        body = bodies.read_body(
            await read_body(request), content_type, card, style, vocabularies.get(card.name)
        )
        bodies.check_accept(request.headers.get(accept, ""), body.media_type)

        async def answer(record: tuple[str, Callable[[], Call[Any]]]) -> bytes:
            position, parse = record
            try:
                if isinstance(call := parse(), PayloadCall) and call.stream:
                    raise InvalidRequest("Only a JSON body can ask for a stream")
                return body.write(call.reply(await pipeline.run(call.request)))
            except InvalidRequest as error:
                raise InvalidRequest(f"{position}{error}") from None

        if body.media_type != bodies.JSON:
            content = b"".join(await in_order(answer, body.records, _RECORDS_AT_ONCE))
        elif isinstance(call := next(body.records)[1](), PayloadCall) and call.stream:
            return await stream_response(pipeline, call, framing)
        else:
            content = body.write(call.reply(await pipeline.run(call.request)))
        if framing is events:
            return Response(runtime.payload_part(content), 200, {_REPLY_TYPE: body.media_type}, _EVENT_STREAM)
        return Response(content, media_type=body.media_type)

    @container.get("/ping", tags=[HEALTH])
    @container.post("/ping", tags=[HEALTH])
    async def ping() -> Response:
        """200 once the default model can answer."""
        return Response(status_code=200 if await pipeline.is_ready(pipeline.catalog.default.name) else 503)

    @container.get("/execution-parameters")
    async def execution_parameters() -> Response:
        return json_response(
            {"MaxConcurrentTransforms": 2, "BatchStrategy": "MULTI_RECORD", "MaxPayloadInMB": 6}
        )

    @container.post("/invocations", openapi_extra=_EXAMPLE)
    async def invocations(request: Request) -> Response:
        return await invoke(request)

    @endpoints.post("/endpoints/{name}/invocations", openapi_extra=_EXAMPLE | path_parameters("name"))
    async def invoke_endpoint(request: Request) -> Response:
        return await invoke(request)

    @endpoints.post(
        "/endpoints/{name}/invocations-response-stream", openapi_extra=_EXAMPLE | path_parameters("name")
    )
    async def invoke_endpoint_with_response_stream(request: Request) -> Response:
        return await invoke(request, events, "x-amzn-sagemaker-accept")

    api = APIRouter()
    api.include_router(container)
    api.include_router(endpoints)
    return api
