"""The Ingress deployment: every live protocol, over one pipeline."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from deployments.ingress.http import json_response
from deployments.ingress.routes import open_inference, openai
from deployments.shared.messages import Priority
from deployments.shared.pipeline import Pipeline, Wiring
from deployments.shared.settings import IngressSettings


class Ingress:
    def __init__(self, wiring: Wiring, settings: IngressSettings, *background: object) -> None:
        """`background` holds deployments that take no calls. Serve starts only what the ingress names."""
        self._pipeline = Pipeline(wiring, Priority.LIVE)
        self._settings = settings

    def __serve_build_asgi_app__(self) -> FastAPI:
        """Built in the replica, because a FastAPI application does not pickle reliably."""
        app = FastAPI(title="Headrace", version=version("headrace"), redoc_url=None)
        app.state.max_body_bytes = self._settings.max_body_bytes
        app.exception_handler(HTTPException)(_no_route)
        for protocol in (open_inference, openai):
            app.include_router(protocol.routes(self._pipeline))
        return app


async def _no_route(_: Request, error: HTTPException) -> Response:
    return json_response(
        {"error": f"{error.detail}; the routes are listed at /docs"}, error.status_code, error.headers
    )
