"""The Ingress deployment: every live protocol, over one pipeline."""

import asyncio
from collections.abc import Mapping
from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from ray.serve.handle import DeploymentHandle
from starlette.exceptions import HTTPException

from deployments.ingress.access import Access
from deployments.ingress.http import json_errors, json_response, router
from deployments.ingress.routes import caikit, cohere, open_inference, openai, operations, sagemaker
from deployments.ingress.rpc import caikit as caikit_rpc
from deployments.ingress.rpc import open_inference as open_inference_rpc
from deployments.ingress.rpc import (
    openllm,
    standard,
)
from deployments.ingress.rpc.dispatch import Dispatcher, with_rpc_methods
from deployments.protocols.open_inference.rest import render_error
from deployments.protocols.openllm import Service
from deployments.protocols.sagemaker.recordio import Vocabularies
from deployments.shared.messages import Priority
from deployments.shared.pipeline import Pipeline, Wiring
from deployments.shared.settings import Settings


@with_rpc_methods
class Ingress:
    def __init__(
        self,
        wiring: Wiring,
        settings: Settings,
        access: Access,
        vocabularies: Mapping[str, Vocabularies],
        kafka: DeploymentHandle | None,
    ) -> None:
        pipeline, protocols = Pipeline(wiring, Priority.LIVE), settings.protocols
        bulk = Pipeline(wiring, Priority.BULK)
        self._pipelines = pipeline, bulk
        self._access, self._max_bytes = access, settings.ingress.max_body_bytes
        self._routers = [
            open_inference.routes(pipeline),
            openai.routes(pipeline),
            cohere.routes(pipeline),
            caikit.routes(pipeline),
            sagemaker.routes(pipeline, protocols.sagemaker_replies, vocabularies),
            operations.routes(bulk, wiring, kafka, protocols.sagemaker_replies, vocabularies),
        ]
        handlers = (
            standard.handlers(pipeline)
            | open_inference_rpc.handlers(pipeline, protocols.stream_infer)
            | caikit_rpc.handlers(pipeline)
            | openllm.handlers(pipeline, Service(wiring.catalog, protocols, settings.longest_request_s))
        )
        self.dispatcher = Dispatcher(handlers, access, self._max_bytes)

    async def drain(self) -> None:
        """For `headrace serve`. Serve's own shutdown ends its proxy first, and with it every open request."""
        await asyncio.gather(*(pipeline.drain() for pipeline in self._pipelines))
        await asyncio.sleep(1)  # for the last replies to leave the proxy

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Built in the replica, because a FastAPI application does not pickle reliably."""
        # FastAPI's own pages would not ask for the API key.
        app = FastAPI(title="Headrace", version=version("headrace"), openapi_url=None)
        app.state.access, app.state.max_body_bytes = self._access, self._max_bytes
        app.exception_handler(HTTPException)(_no_route)
        pages = router("docs", json_errors(render_error))
        pages.get("/openapi.json", include_in_schema=False)(lambda: json_response(app.openapi()))
        pages.get("/docs", include_in_schema=False)(
            lambda: get_swagger_ui_html(openapi_url="openapi.json", title="Headrace")
        )
        for own in (*self._routers, pages):
            app.include_router(own)
        return app


async def _no_route(_: Request, error: HTTPException) -> Response:
    return json_response(
        {"error": f"{error.detail}; the routes are listed at /docs"}, error.status_code, error.headers
    )
