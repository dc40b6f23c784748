"""What all gRPC methods share: access, parsing within limits, counting, and errors as statuses."""

from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import aclosing, nullcontext
from typing import Any

import grpc
from google.protobuf import empty_pb2

from deployments.ingress.access import Access
from deployments.ingress.rpc.services import HEALTH, METHODS, PROTOCOLS
from deployments.protocols import protobuf
from deployments.protocols.statuses import status_of
from deployments.shared import metrics
from deployments.shared.errors import TooLarge

# From the request and its metadata to a message or the fields of one. Either may be a stream.
Handler = Callable[[Any, Mapping[str, str]], Any]
_PROBES = ("ServerLive", "ServerReady", "ModelReady")


class Dispatcher:
    def __init__(self, handlers: Mapping[str, Handler], access: Access, max_bytes: int) -> None:
        self._handlers, self._access, self._max_bytes = handlers, access, max_bytes

    async def unary(self, name: str, request: bytes, context: Any) -> Any:
        with self._counted(name):
            try:
                return self._reply(name, await self._start(name, request, context))
            except Exception as error:
                _fail(context, error)
                return empty_pb2.Empty()

    async def stream(self, name: str, request: Any, context: Any) -> AsyncIterator[Any]:
        with self._counted(name):
            try:
                async with aclosing(self._start(name, request, context)) as replies:
                    async for reply in replies:
                        yield self._reply(name, reply)
            except Exception as error:
                _fail(context, error)

    def _start(self, name: str, request: Any, context: Any) -> Any:
        method, metadata = METHODS[name], dict(context.invocation_metadata())
        if method.containing_service.full_name != HEALTH and name not in _PROBES:
            self._access.check_peer(context.peer())
            self._access.check_key([metadata.get("authorization", "")])
        kind = protobuf.message_class(method.input_type.full_name)

        def parse(data: bytes) -> Any:
            if len(data) > self._max_bytes:
                raise TooLarge(f"The message is larger than the limit of {self._max_bytes} bytes")
            return protobuf.parse(kind, data)

        return self._handlers[name](
            (parse(data) async for data in request) if method.client_streaming else parse(request), metadata
        )

    @staticmethod
    def _reply(name: str, reply: Any) -> Any:
        return (
            protobuf.message_class(METHODS[name].output_type.full_name)(**reply)
            if isinstance(reply, dict)
            else reply
        )

    @staticmethod
    def _counted(name: str) -> Any:
        protocol = PROTOCOLS.get(METHODS[name].containing_service.full_name)
        return metrics.counted(protocol) if protocol and name not in _PROBES else nullcontext()


def with_rpc_methods(ingress: type) -> type:
    """Gives the class a method for each RPC. They call its `dispatcher`."""

    def method(name: str) -> Callable[..., Any]:
        async def unary(self: Any, request: bytes, grpc_context: Any) -> Any:
            return await self.dispatcher.unary(name, request, grpc_context)

        async def stream(self: Any, request: Any, grpc_context: Any) -> AsyncIterator[Any]:
            async with aclosing(self.dispatcher.stream(name, request, grpc_context)) as replies:
                async for reply in replies:
                    yield reply

        return stream if METHODS[name].server_streaming else unary

    for name in METHODS:
        setattr(ingress, name, method(name))
    return ingress


def _fail(context: Any, error: Exception) -> None:
    """Raising would have Serve log a traceback, and send the caller the exception's own text."""
    shown = metrics.failed(error)
    context.set_code(grpc.StatusCode[status_of(shown).grpc])
    context.set_details(str(shown)[:1000])
