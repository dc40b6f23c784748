"""OpenAI's routes."""

from dataclasses import replace

from fastapi import APIRouter, Request, Response

from deployments.ingress.http import documented, json_errors, json_response, read_body, router
from deployments.ingress.streaming import server_sent_events, stream_response
from deployments.protocols.openai import common
from deployments.protocols.openai.chat import ChatCall
from deployments.protocols.openai.completions import CompletionCall
from deployments.protocols.openai.embeddings import EmbeddingsCall
from deployments.shared.pipeline import Pipeline
from deployments.shared.serialization import loads_object

_EVENTS = replace(server_sent_events(common.render_error), end=b"data: [DONE]\n\n")
_CHAT = {
    "model": "smollm2",
    "messages": [{"role": "user", "content": "Hello"}],
    "max_tokens": 8,
    "stream": False,
}


def routes(pipeline: Pipeline) -> APIRouter:
    api = router("openai", json_errors(common.render_error))

    async def generate(request: Request, kind: type[common.ChoicesCall]) -> Response:
        call = kind(loads_object(await read_body(request)), pipeline.catalog)
        if call.stream:
            return await stream_response(pipeline, call, _EVENTS)
        return json_response(call.reply(await pipeline.run(call.request)))

    @api.get("/v1/models")
    async def models() -> Response:
        return json_response(common.model_list(pipeline.catalog))

    @api.get("/v1/models/{name}")
    async def model(name: str) -> Response:
        pipeline.catalog.find(name)
        return json_response(common.model_object(name))

    @api.post("/v1/completions", openapi_extra=documented({"prompt": "Rain is", "max_tokens": 8}))
    async def completions(request: Request) -> Response:
        return await generate(request, CompletionCall)

    @api.post("/v1/chat/completions", openapi_extra=documented(_CHAT))
    async def chat(request: Request) -> Response:
        return await generate(request, ChatCall)

    @api.post(
        "/v1/embeddings",
        openapi_extra=documented({"model": "minilm", "input": ["Rain is wet"], "dimensions": 64}),
    )
    async def embeddings(request: Request) -> Response:
        call = EmbeddingsCall(loads_object(await read_body(request)), pipeline.catalog)
        return json_response(call.reply(await pipeline.run(call.request)))

    return api
