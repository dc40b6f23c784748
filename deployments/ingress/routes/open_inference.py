"""Open Inference REST."""

from functools import partial

from fastapi import APIRouter, Request, Response

from deployments.ingress.http import (
    HEALTH,
    documented,
    json_errors,
    json_response,
    path_parameters,
    read_body,
    router,
    safe_headers,
)
from deployments.ingress.streaming import server_sent_events, stream_response
from deployments.protocols.open_inference import binary, metadata, rest
from deployments.protocols.open_inference.generate import GenerateCall
from deployments.protocols.open_inference.infer import infer_call
from deployments.protocols.open_inference.messages import cloud_event_headers
from deployments.shared.cards import ModelCard
from deployments.shared.pipeline import Pipeline

_INFER = {"inputs": [{"name": "args", "shape": [1], "datatype": "BYTES", "data": ["Rain is"]}]}
_GENERATE = {"text_input": "Rain is", "parameters": {"max_tokens": 8}}


def routes(pipeline: Pipeline) -> APIRouter:
    api = router("open-inference", json_errors(rest.render_error))

    def find(request: Request) -> tuple[ModelCard, str]:
        name = request.path_params["name"]
        return pipeline.catalog.find(name, request.path_params.get("version")), name

    def probe(ready: bool, **fields: str) -> Response:
        # The protocol says "no" with a 4xx.
        return json_response({**fields, "ready": ready}, 200 if ready else 400)

    @api.get("/v2/health/live", tags=[HEALTH])
    async def live() -> Response:
        return json_response({"live": True})

    @api.get("/v2/health/ready", tags=[HEALTH])
    async def ready() -> Response:
        """200 once each model with resting replicas has warmed up."""
        return probe(await pipeline.is_ready())

    @api.get("/v2")
    async def server_metadata() -> Response:
        return json_response(metadata.server_metadata())

    @api.post("/v2/repository/index")
    async def index() -> Response:
        ready = [await pipeline.is_ready(card.name) for card in pipeline.catalog]
        return json_response(metadata.model_index(pipeline.catalog, ready))

    async def model_metadata(request: Request) -> Response:
        return json_response(metadata.model_metadata(*find(request)))

    async def model_ready(request: Request) -> Response:
        card, name = find(request)
        return probe(await pipeline.is_ready(card.name), name=name)

    async def infer(request: Request) -> Response:
        """Takes tensors or, on the `generate` routes, Triton's `text_input`."""
        card, name = find(request)
        action = request.url.path.rpartition("/")[2]
        stream = action.endswith("_stream")
        body, buffers = binary.split_body(await read_body(request), request.headers.get(binary.HEADER))
        if action.startswith("generate") and "text_input" in body:
            generate = GenerateCall(body, card, name)
            if stream:
                return await stream_response(pipeline, generate, server_sent_events(rest.render_error))
            return json_response(generate.reply(await pipeline.run(generate.request)))

        call = infer_call(rest.parse_request(body, buffers), card, name)
        if stream:
            render = partial(rest.render_response, request=call.source)
            return await stream_response(pipeline, call, server_sent_events(rest.render_error, render))
        response = call.reply(await pipeline.run(call.request))
        content, json_length = binary.render_response(response, call.source)
        headers = safe_headers(cloud_event_headers(response))
        if json_length is None:
            return Response(content, 200, headers, "application/json")
        return Response(content, 200, headers | {binary.HEADER: str(json_length)}, "application/octet-stream")

    for model, path in (
        ("/v2/models/{name}", path_parameters("name")),
        ("/v2/models/{name}/versions/{version}", path_parameters("name", "version")),
    ):
        api.get(model, openapi_extra=path)(model_metadata)
        api.get(f"{model}/ready", tags=[HEALTH], openapi_extra=path)(model_ready)
        for action in ("infer", "infer_stream", "generate", "generate_stream"):
            example = _INFER if action.startswith("infer") else _GENERATE
            api.post(f"{model}/{action}", name=action, openapi_extra=path | documented(example))(infer)
    return api
