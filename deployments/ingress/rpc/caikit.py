"""caikit's NlpService."""

from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any

from deployments.ingress.rpc.dispatch import Handler
from deployments.protocols import protobuf
from deployments.protocols.caikit.methods import METHODS, find_model
from deployments.protocols.call import Call, Json
from deployments.shared.pipeline import Pipeline


def handlers(pipeline: Pipeline) -> dict[str, Handler]:
    def parse(name: str, request: Any, metadata: Mapping[str, str]) -> Call[Json]:
        card = find_model(pipeline.catalog, metadata.get("mm-model-id"), "the metadata key 'mm-model-id'")
        return METHODS[name](protobuf.plain(request), card)

    async def unary(*arguments: Any) -> Json:
        call = parse(*arguments)
        return call.reply(await pipeline.run(call.request))

    async def stream(*arguments: Any) -> AsyncIterator[Json]:
        call = parse(*arguments)
        async with aclosing(pipeline.stream(call.request)) as results:
            async for result in results:
                for event in call.events(result):
                    yield event

    return {
        f"{name}Predict": partial(stream if name.startswith("ServerStreaming") else unary, name)
        for name in METHODS
    }
