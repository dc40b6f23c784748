"""The JSON form of the messages, for HTTP and Kafka alike."""

import uuid
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

from deployments.protocols.call import Json
from deployments.protocols.open_inference.messages import InferRequest, InferResponse
from deployments.shared.errors import HeadraceError, InvalidRequest
from deployments.shared.serialization import as_object, as_text, decode_tensor, encode_tensor

MAX_ID_LENGTH = 1024
MAX_TENSORS = 256


def parse_request(body: Json, buffers: Sequence[bytes | None] = ()) -> InferRequest:
    """`buffers` holds the raw data of each input that has it."""
    parameters = as_object(body.get("parameters") or {}, "'parameters'")
    inputs = [
        decode_tensor(tensor, parameters.get("content_type"), raw)
        for tensor, raw in zip_longest(listed(body.get("inputs"), "inputs"), buffers)
    ]
    outputs = {}
    for output in listed(body.get("outputs") or [], "outputs"):
        name = as_text(as_object(output, "Each output").get("name"), "An output's 'name'")
        outputs[name] = as_object(output.get("parameters") or {}, "An output's 'parameters'")
    return InferRequest(request_id(body.get("id")), inputs, parameters, outputs)


def request_id(given: object) -> str:
    if given is None or given == "":
        return str(uuid.uuid4())
    if len(text := as_text(given, "'id'")) > MAX_ID_LENGTH:
        raise InvalidRequest(f"'id' is longer than {MAX_ID_LENGTH} characters")
    return text


def render_response(response: InferResponse, request: InferRequest) -> Json:
    version = {"model_version": response.model_version} if response.model_version else {}
    outputs = [
        encode_tensor(tensor, as_base64=request.wants_base64(tensor.name)) for tensor in response.outputs
    ]
    return {
        "model_name": response.model_name,
        **version,
        "id": response.id,
        "parameters": {},
        "outputs": outputs,
    }


def render_error(error: HeadraceError) -> Json:
    return {"error": str(error)}


def listed(value: object, name: str) -> list[Any]:
    if not isinstance(value, list) or len(value) > MAX_TENSORS:
        raise InvalidRequest(f"'{name}' must be a list of at most {MAX_TENSORS} tensors")
    return value
