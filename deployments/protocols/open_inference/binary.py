"""The binary tensor extension: a JSON header, and then raw tensors in the order that it lists them."""

from deployments.protocols.call import Json
from deployments.protocols.open_inference import rest
from deployments.protocols.open_inference.messages import InferRequest, InferResponse
from deployments.shared.errors import InvalidRequest
from deployments.shared.serialization import as_object, dumps, loads_object, tensor_bytes

HEADER = "Inference-Header-Content-Length"


def split_body(body: bytes, header_length: str | None) -> tuple[Json, list[bytes | None]]:
    """The JSON, and each input's raw data."""
    if header_length is None:
        return loads_object(body), []
    if not (header_length.isascii() and header_length.isdigit() and len(header_length) < 20) or int(
        header_length
    ) > len(body):
        raise InvalidRequest(f"{HEADER} must be a number of bytes, at most the body's {len(body)}")
    start = int(header_length)
    header, buffers = loads_object(body[:start], "The JSON header"), list[bytes | None]()
    for index, tensor in enumerate(rest.listed(header.get("inputs"), "inputs")):
        size = as_object(as_object(tensor, "Each tensor").get("parameters") or {}, "'parameters'").get(
            "binary_data_size"
        )
        if size is not None and (type(size) is not int or not 0 <= size <= len(body) - start):
            raise InvalidRequest(
                f"Input {index}: binary_data_size must be at most the {len(body) - start} bytes left"
            )
        buffers.append(None if size is None else body[start : start + size])
        start += size or 0
    if start != len(body):
        raise InvalidRequest(f"The body has {len(body) - start} bytes that belong to no input")
    return header, buffers


def render_response(response: InferResponse, request: InferRequest) -> tuple[bytes, int | None]:
    """The body, and the length of its JSON if raw data follows it."""
    header, buffers = rest.render_response(response, request), []
    for tensor, fields in zip(response.outputs, header["outputs"], strict=True):
        own = request.output_parameter(tensor.name, "binary_data")
        if (request.parameters.get("binary_data_output") if own is None else own) is True:
            buffers.append(tensor_bytes(tensor, as_base64=request.wants_base64(tensor.name)))
            kept = fields.get("parameters", {}) if tensor.datatype == "BYTES" else {}
            fields["parameters"] = kept | {"binary_data_size": len(buffers[-1])}
            del fields["data"]
    text = dumps(header)
    return text + b"".join(buffers), len(text) if buffers else None
