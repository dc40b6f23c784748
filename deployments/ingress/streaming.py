"""Streamed HTTP replies."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Any

from fastapi import Response
from starlette.types import Receive, Scope, Send

from deployments.protocols.call import Call
from deployments.shared.errors import HeadraceError, public
from deployments.shared.messages import Generated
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
    """Waits until the request is known to be valid, so that a bad one still gets its status."""
    results = pipeline.stream(call.request)
    return _Stream(await anext(results), results, call, framing)


class _Stream(Response):
    """Serve cancels it when the client hangs up. A slow reader holds up only its own stream."""

    def __init__(
        self, first: Generated, rest: AsyncGenerator[Generated], call: Call[Any], framing: Framing
    ) -> None:
        self._first, self._rest, self._call, self._framing = first, rest, call, framing
        self._is_idle = True
        self.background = None
        headers = {"content-type": framing.media_type, "cache-control": "no-cache", "x-accel-buffering": "no"}
        self.init_headers({**headers, **framing.headers})

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        keep_alive = asyncio.create_task(self._keep_alive(send))
        try:
            async with aclosing(self._rest) as results:
                await self._write(send, self._frames(self._call.events(self._first)))
                async for result in results:
                    await self._write(send, self._frames(self._call.events(result)))
            last = self._frames(self._call.closing_events()) + self._framing.end
        except Exception as error:
            last = self._framing.error(public(error))
        finally:
            keep_alive.cancel()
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
