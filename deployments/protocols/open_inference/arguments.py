"""Reads a request's tensors as keyword arguments, as mlserver-huggingface does."""

from typing import Any

import numpy as np

from deployments.protocols.open_inference.messages import InferRequest
from deployments.shared.errors import InvalidRequest, quoted
from deployments.shared.serialization import Tensor, as_text, loads

_UNSUPPORTED = ("pillow_image", "hg_conversation", "datetime", "pd")


def arguments(request: InferRequest) -> dict[str, Any]:
    """Each input's value by its name: the value itself if it has one element, else a list."""
    values = {tensor.name: _value(tensor) for tensor in request.inputs}
    if len(values) < len(request.inputs):
        raise InvalidRequest("Two inputs have the same name")
    return values


def texts(value: object, name: str) -> list[str]:
    return [
        as_text(element, f"Each element of '{name}'")
        for element in (value if isinstance(value, list) else [value])
    ]


def _value(tensor: Tensor) -> Any:
    what = f"Input {quoted(tensor.name)}"
    if tensor.content_type in _UNSUPPORTED:
        raise InvalidRequest(f"{what} has content type '{tensor.content_type}', which is not supported")
    if isinstance(tensor.data, np.ndarray):
        values = tensor.data.tolist()
    elif tensor.content_type in ("hg_json", "hg_jsonlist"):
        values = [loads(element, what) for element in tensor.data]
    else:
        values = [
            as_text(element, what) if isinstance(element, bytes) else element for element in tensor.data
        ]
    return values[0] if len(values) == 1 and tensor.content_type != "hg_jsonlist" else values
