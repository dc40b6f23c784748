"""What all HTTP routes share: reading a body within limits, JSON replies, and errors in a protocol's form."""

import asyncio
import zlib
from collections.abc import Callable, Coroutine, Mapping
from contextlib import nullcontext
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from deployments.protocols.statuses import status_of
from deployments.shared import metrics
from deployments.shared.errors import (
    HeadraceError,
    InvalidRequest,
    TooLarge,
    Unavailable,
    UnsupportedMediaType,
    quoted,
)
from deployments.shared.serialization import dumps

# The tag of the routes that need no key.
HEALTH = "Health"
_KEY_HEADERS = ("authorization", "x-amzn-sagemaker-custom-attributes")
_ENCODINGS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_PRINTABLE = "".join(map(chr, range(0x21, 0x7F)))


def router(protocol: str, on_error: Callable[[HeadraceError], Response]) -> APIRouter:
    """A router whose routes check the API key, are counted, and answer every failure through `on_error`."""

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                try:
                    if HEALTH not in self.tags:
                        request.app.state.access.check_key(
                            request.headers.get(name, "") for name in _KEY_HEADERS
                        )
                    return await handle(request)
                except ClientDisconnect:
                    raise asyncio.CancelledError from None
                except Exception as error:
                    response = on_error(failure := metrics.failed(error))
                    if isinstance(failure, Unavailable):
                        response.headers["Retry-After"] = "1"
                    return response

            return guarded

        async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
            with (
                metrics.counted(protocol)
                if scope["method"] == "POST" and HEALTH not in self.tags
                else nullcontext()
            ):
                await super().handle(scope, receive, send)

    return APIRouter(route_class=Route, tags=[protocol])


def json_errors(render: Callable[[HeadraceError], object]) -> Callable[[HeadraceError], Response]:
    return lambda error: json_response(render(error), status_of(error).http)


def json_response(value: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(dumps(value), status, safe_headers(headers or {}), "application/json")


def safe_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """A caller's text may hold line breaks, or characters that a header cannot carry."""
    return {name: quote(value, safe=_PRINTABLE) for name, value in headers.items()}


async def read_body(request: Request) -> bytes:
    limit = request.app.state.max_body_bytes
    too_large = TooLarge(f"The body is larger than the limit of {limit} bytes")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            raise too_large
    encoding = request.headers.get("content-encoding", "identity").lower()
    if encoding == "identity":
        return bytes(body)
    if encoding not in _ENCODINGS:
        raise UnsupportedMediaType(
            f"Content-Encoding {quoted(encoding)} is not one of {', '.join(_ENCODINGS)}"
        )
    decompressor = zlib.decompressobj(_ENCODINGS[encoding])
    try:
        plain = decompressor.decompress(body, limit + 1)
    except zlib.error as error:
        raise InvalidRequest(f"The body is not valid {encoding}: {error}") from None
    if len(plain) > limit:
        raise too_large
    if not decompressor.eof or decompressor.unused_data:
        raise InvalidRequest(f"The body is not exactly one whole {encoding} stream")
    return plain


def documented(example: Mapping[str, Any], schema: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A route's `openapi_extra`. Routes read their own bodies, so FastAPI cannot describe them."""
    content = {"schema": schema or _schema_like(example)} | ({"example": example} if example else {})
    return {"requestBody": {"required": True, "content": {"application/json": content}}}


def path_parameters(*names: str) -> dict[str, Any]:
    """More `openapi_extra`, for a route that reads them from the request."""
    return {
        "parameters": [
            {"name": name, "in": "path", "required": True, "schema": {"type": "string"}} for name in names
        ]
    }


def _schema_like(example: object) -> dict[str, Any]:
    if isinstance(example, Mapping):
        return {
            "type": "object",
            "properties": {name: _schema_like(value) for name, value in example.items()},
        }
    if isinstance(example, list):
        return {"type": "array", "items": _schema_like(example[0])}
    return {"type": {str: "string", bool: "boolean", int: "integer", float: "number"}[type(example)]}
