"""Streamed HTTP replies."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from deployments.protocols.call import Call
from deployments.shared import metrics
from deployments.shared.errors import HeadraceError
from deployments.shared.pipeline import Pipeline
from deployments.shared.serialization import dumps

KEEP_ALIVE_S = 1.0


@dataclass(frozen=True)
class Framing:
    """How a protocol writes a stream."""

    media_type: str
    event: Callable[[Any], bytes]
    error: Callable[[HeadraceError], bytes]
    # Sent while there is nothing to say, so that no proxy takes the stream for dead.
    keep_alive: bytes
    end: bytes = b""
    headers: Mapping[str, str] = field(default_factory=dict)


def server_sent_events(
    render_error: Callable[[HeadraceError], object], render: Callable[[Any], object] = lambda event: event
) -> Framing:
    def frame(value: object) -> bytes:
        return b"data: " + dumps(value) + b"\n\n"

    return Framing(
        "text/event-stream; charset=utf-8",
        lambda event: frame(render(event)),
        lambda error: frame(render_error(error)),
        keep_alive=b": keep-alive\n\n",
    )


async def stream_response(pipeline: Pipeline, call: Call[Any], framing: Framing) -> Response:
    """Holds the status back for the first token, or a moment, so that a refusal still gets its own."""
    results = pipeline.stream(call.request)
    first = await anext(results)
    second = asyncio.ensure_future(anext(results, None))
    try:
        await asyncio.wait([second], timeout=KEEP_ALIVE_S)
    except asyncio.CancelledError:
        second.cancel()
        raise
    if second.done():
        second.result()
    return _Stream(first, second, results, call, framing)


class _Stream(Response):
    """Serve cancels it when the client hangs up. A slow reader holds up only its own stream."""

    def __init__(
        self,
        first: Any,
        second: asyncio.Future[Any],
        rest: AsyncGenerator[Any],
        call: Call[Any],
        framing: Framing,
    ) -> None:
        self._first, self._second, self._rest, self._call, self._framing = first, second, rest, call, framing
        self._is_idle = True
        self.background = None
        headers = {"content-type": framing.media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
        self.init_headers({**headers, **framing.headers})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        keep_alive = asyncio.create_task(self._keep_alive(send))
        try:
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            await self._write(send, self._frames(self._call.events(self._first)))
            result = await self._second
            while result is not None:
                await self._write(send, self._frames(self._call.events(result)))
                result = await anext(self._rest, None)
            last = self._frames(self._call.closing_events()) + self._framing.end
        except Exception as error:
            last = self._framing.error(metrics.failed(error))
        finally:
            keep_alive.cancel()
            if not self._second.cancel():  # else cancelling it has ended the generator
                await self._rest.aclose()
        await send({"type": "http.response.body", "body": last})

    def _frames(self, events: Iterable[Any]) -> bytes:
        return b"".join(map(self._framing.event, events))

    async def _write(self, send: Send, body: bytes) -> None:
        if body:
            self._is_idle = False
            await send({"type": "http.response.body", "body": body, "more_body": True})

    async def _keep_alive(self, send: Send) -> None:
        while True:
            self._is_idle = True
            await asyncio.sleep(KEEP_ALIVE_S)
            if self._is_idle:
                await self._write(send, self._framing.keep_alive)
