"""The rerank route."""

from fastapi import APIRouter, Request, Response

from deployments.ingress.http import documented, json_errors, json_response, read_body, router
from deployments.protocols import cohere
from deployments.shared.pipeline import Pipeline
from deployments.shared.serialization import loads_object

_EXAMPLE = {"model": "minilm", "query": "What is wet?", "documents": ["Rain", "Sand"], "top_n": 1}


def routes(pipeline: Pipeline) -> APIRouter:
    api = router("rerank", json_errors(cohere.render_error))

    @api.post("/v1/rerank", openapi_extra=documented(_EXAMPLE))
    @api.post("/v2/rerank", openapi_extra=documented(_EXAMPLE))
    async def rerank(request: Request) -> Response:
        call = cohere.RerankCall(loads_object(await read_body(request)), pipeline.catalog)
        return json_response(call.reply(await pipeline.run(call.request)))

    return api
