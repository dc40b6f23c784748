"""BentoML's service, as OpenLLM's client uses it."""

from typing import Any

from google.protobuf import json_format

from deployments.ingress.rpc.dispatch import Handler
from deployments.protocols import protobuf
from deployments.protocols.call import Json
from deployments.protocols.openllm import GenerateCall, Service
from deployments.shared.errors import InvalidRequest, quoted
from deployments.shared.pipeline import Pipeline


def handlers(pipeline: Pipeline, service: Service) -> dict[str, Handler]:
    async def call(request: Any, _: object) -> Any:
        if request.api_name == "metadata_v1":
            reply = service.metadata()
        elif request.api_name == "generate_v1":
            generate = GenerateCall(request, service)
            reply = generate.reply(await pipeline.run(generate.request))
        else:
            raise InvalidRequest(
                f"There is no API {quoted(request.api_name)}; use generate_v1 or metadata_v1"
            )
        return json_format.ParseDict({"json": reply}, protobuf.message_class("bentoml.grpc.v1.Response")())

    async def describe(*_: object) -> Json:
        return service.description()

    return {"Call": call, "ServiceMetadata": describe}
