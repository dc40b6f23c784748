"""Open Inference over gRPC."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from deployments.ingress.rpc.dispatch import Handler
from deployments.protocols.call import Json
from deployments.protocols.open_inference import grpc, metadata
from deployments.protocols.open_inference.infer import InferCall, infer_call
from deployments.protocols.open_inference.messages import InferResponse
from deployments.shared import metrics
from deployments.shared.messages import Generated
from deployments.shared.pipeline import Pipeline

_REQUESTS_AT_ONCE = 256  # of one stream


def handlers(pipeline: Pipeline, stream_form: str) -> dict[str, Handler]:
    catalog = pipeline.catalog

    async def server_live(*_: object) -> Json:
        return {"live": True}

    async def server_ready(*_: object) -> Json:
        return {"ready": await pipeline.is_ready()}

    async def model_ready(request: Any, _: object) -> Json:
        return {"ready": await pipeline.is_ready(catalog.find(request.name, request.version).name)}

    async def server_metadata(*_: object) -> Json:
        return metadata.server_metadata()

    async def model_metadata(request: Any, _: object) -> Json:
        described = metadata.model_metadata(catalog.find(request.name, request.version), request.name)
        for tensor in described["inputs"] + described["outputs"]:
            tensor["parameters"] = grpc.string_parameters(tensor["parameters"])
        return described

    async def index(request: Any, _: object) -> Json:
        models = metadata.model_index(catalog, [await pipeline.is_ready(card.name) for card in catalog])
        return {"models": [model for model in models if model["state"] == "READY" or not request.ready]}

    async def infer(request: Any, _: object) -> Any:
        call = _parse(pipeline, request)
        return _render(call.reply(await pipeline.run(call.request)), call, request)

    streams = {"triton": _triton_stream, "mlserver": _mlserver_stream}
    return {
        "ServerLive": server_live,
        "ServerReady": server_ready,
        "ModelReady": model_ready,
        "ServerMetadata": server_metadata,
        "ModelMetadata": model_metadata,
        "RepositoryIndex": index,
        "ModelInfer": infer,
        "ModelStreamInfer": lambda requests, _: streams[stream_form](pipeline, requests),
    }


def _parse(pipeline: Pipeline, request: Any) -> InferCall:
    card = pipeline.catalog.find(request.model_name, request.model_version)
    return infer_call(grpc.parse_request(request), card, request.model_name)


def _render(response: InferResponse, call: InferCall, request: Any) -> Any:
    return grpc.render_response(response, call.source, raw=bool(request.raw_input_contents))


async def _responses(pipeline: Pipeline, request: Any) -> AsyncGenerator[tuple[Any, bool]]:
    """Each with whether it is the last."""
    call = _parse(pipeline, request)
    if not call.streams:
        yield _render(call.reply(await pipeline.run(call.request)), call, request), True
        return
    num_ended = 0
    async with aclosing(pipeline.stream(call.request)) as results:
        async for result in results:
            is_last = True
            if isinstance(result, Generated):
                num_ended += sum(bool(part.finish_reason) for part in result.completions)
                is_last = num_ended == result.generation.num_sequences
            for response in call.events(result):
                yield _render(response, call, request), is_last


async def _mlserver_stream(pipeline: Pipeline, requests: AsyncIterator[Any]) -> AsyncIterator[Any]:
    """One request after another. The first names the model, and an error ends the call."""
    first = None
    async for request in requests:
        first = first or request
        request.model_name, request.model_version = first.model_name, first.model_version
        async with aclosing(_responses(pipeline, request)) as responses:
            async for response, _ in responses:
                yield response


async def _triton_stream(pipeline: Pipeline, requests: AsyncIterator[Any]) -> AsyncIterator[Json]:
    """Requests run side by side, and an error is one more message."""
    outbox: asyncio.Queue[Json | Exception | None] = asyncio.Queue(1)
    seats = asyncio.Semaphore(_REQUESTS_AT_ONCE)

    async def answer(request: Any) -> None:
        try:
            async with aclosing(_responses(pipeline, request)) as responses:
                async for response, is_last in responses:
                    response.parameters["triton_final_response"].bool_param = is_last
                    await outbox.put({"infer_response": response})
        except Exception as error:
            failed = {"id": request.id, "parameters": {"triton_final_response": {"bool_param": True}}}
            await outbox.put({"error_message": str(metrics.failed(error)), "infer_response": failed})
        finally:
            seats.release()

    async def read() -> None:
        try:
            async with asyncio.TaskGroup() as answers:
                async for request in requests:
                    await seats.acquire()
                    answers.create_task(answer(request))
        except* Exception as errors:
            await outbox.put(errors.exceptions[0])
        await outbox.put(None)

    reader = asyncio.create_task(read())
    try:
        while (message := await outbox.get()) is not None:
            if isinstance(message, Exception):
                raise message
            yield message
    finally:
        reader.cancel()
