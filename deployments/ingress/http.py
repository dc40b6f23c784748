"""What all HTTP routes share: reading a body within limits, JSON replies, and errors in a protocol's form."""

import zlib
from collections.abc import Callable, Coroutine, Mapping
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute

from deployments.protocols.statuses import status_of
from deployments.shared.errors import (
    HeadraceError,
    InvalidRequest,
    TooLarge,
    UnsupportedMediaType,
    public,
    quoted,
)
from deployments.shared.serialization import dumps

_ENCODINGS = {"gzip": 16 + zlib.MAX_WBITS, "deflate": zlib.MAX_WBITS}
_PRINTABLE = "".join(map(chr, range(0x21, 0x7F)))


def router(tag: str, on_error: Callable[[HeadraceError], Response]) -> APIRouter:
    """A router whose routes answer every failure through `on_error`."""

    class Route(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle = super().get_route_handler()

            async def guarded(request: Request) -> Response:
                try:
                    return await handle(request)
                except Exception as error:
                    return on_error(public(error))

            return guarded

    return APIRouter(route_class=Route, tags=[tag])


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


def documented(example: object, schema: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """A route's `openapi_extra`. Routes read their own bodies, so FastAPI cannot describe them."""
    content = {"schema": schema or {"type": "object"}, "example": example}
    return {"requestBody": {"required": True, "content": {"application/json": content}}}
