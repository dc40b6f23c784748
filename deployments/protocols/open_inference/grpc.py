"""The gRPC form of the messages."""

from typing import Any

from deployments.protocols.call import Json
from deployments.protocols.open_inference import rest
from deployments.protocols.open_inference.messages import InferRequest, InferResponse
from deployments.protocols.protobuf import message_class
from deployments.shared.errors import InvalidRequest
from deployments.shared.serialization import Tensor, byte_elements, tensor_bytes

ModelInferResponse = message_class("inference.ModelInferResponse")


def parse_request(message: Any) -> InferRequest:
    buffers = list(message.raw_input_contents)
    if buffers and len(buffers) != len(message.inputs):
        raise InvalidRequest(f"There are {len(message.inputs)} inputs, but {len(buffers)} raw contents")
    inputs = []
    for tensor in message.inputs:
        fields = {"name": tensor.name, "datatype": tensor.datatype, "shape": list(tensor.shape)}
        contents = [value for _, values in tensor.contents.ListFields() for value in values]
        data = {"data": contents} if contents or not buffers else {}
        inputs.append(fields | data | {"parameters": _parameters(tensor)})
    outputs = [{"name": output.name, "parameters": _parameters(output)} for output in message.outputs]
    body = {"id": message.id, "parameters": _parameters(message), "inputs": inputs, "outputs": outputs}
    return rest.parse_request(body, buffers)


def render_response(response: InferResponse, request: InferRequest, raw: bool) -> Any:
    """As MLServer does, it answers raw contents with raw contents."""
    message = ModelInferResponse(
        model_name=response.model_name, model_version=response.model_version, id=response.id
    )
    for tensor in response.outputs:
        as_base64 = tensor.datatype == "BYTES" and request.wants_base64(tensor.name)
        content_type = "base64" if as_base64 else tensor.content_type
        message.outputs.add(
            name=tensor.name,
            datatype=tensor.datatype,
            shape=tensor.shape,
            parameters=string_parameters({"content_type": content_type} if content_type else {}),
            contents=None if raw else _contents(tensor, as_base64),
        )
        if raw:
            message.raw_output_contents.append(tensor_bytes(tensor, as_base64=as_base64))
    return message


def string_parameters(values: Json) -> Json:
    return {name: {"string_param": value} for name, value in values.items()}


def _contents(tensor: Tensor, as_base64: bool) -> Json:
    if tensor.datatype == "BYTES":
        return {"bytes_contents": byte_elements(tensor, as_base64)}
    return {f"{tensor.datatype.lower()}_contents": tensor.data}


def _parameters(message: Any) -> Json:
    return {name: value for name, choice in message.parameters.items() for _, value in choice.ListFields()}
