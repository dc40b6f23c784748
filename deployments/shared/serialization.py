"""JSON for every transport. A value's type decides its form, never its content."""

import base64
import codecs
import math
from dataclasses import dataclass
from itertools import chain
from typing import Any

import ml_dtypes
import numpy as np
import orjson
from numpy.typing import NDArray

from deployments.shared.errors import InferenceFailed, InvalidRequest, quoted

# Stands in for minus infinity, which JSON cannot carry. OpenAI's API uses the same value.
LOGPROB_FLOOR = -9999.0
MAX_RANK = 8
MAX_NESTING = 64

DTYPES: dict[str, np.dtype[Any]] = {
    "BOOL": np.dtype("?"),
    **{f"INT{8 * size}": np.dtype(f"<i{size}") for size in (1, 2, 4, 8)},
    **{f"UINT{8 * size}": np.dtype(f"<u{size}") for size in (1, 2, 4, 8)},
    **{f"FP{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BF16": np.dtype(ml_dtypes.bfloat16),
}
_NOT_FINITE = "The result holds NaN or infinity, which JSON cannot carry"


@dataclass(frozen=True)
class Tensor:
    """An Open Inference tensor.

    `data` is flat: an array for a numeric datatype, `str` or `bytes` elements for BYTES, and any JSON
    values under MLServer's content type `raw`.
    """

    name: str
    datatype: str
    shape: tuple[int, ...]
    data: NDArray[Any] | list[Any]
    content_type: str | None = None


def dumps(value: object) -> bytes:
    try:
        text = orjson.dumps(value, default=_to_json)
    except orjson.JSONEncodeError as error:
        if isinstance(error.__cause__, InferenceFailed):
            raise error.__cause__ from None
        raise
    # orjson writes a float that is not finite as null, so only a text with a null needs the walk.
    if b"null" in text and not _is_finite(value):
        raise InferenceFailed(_NOT_FINITE)
    return text


def loads(text: bytes | str, what: str = "The body") -> Any:
    try:
        value = orjson.loads(text.removeprefix(codecs.BOM_UTF8) if isinstance(text, bytes) else text)
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"{what} is not valid JSON: {error}") from None
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [
            item.values() if type(item) is dict else item for item in level if type(item) in (dict, list)
        ]
        if not containers:
            return value
        level = list(chain.from_iterable(containers))
    raise InvalidRequest(f"{what} is nested more than {MAX_NESTING} deep")


def loads_object(text: bytes | str, what: str = "The body") -> dict[str, Any]:
    return as_object(loads(text, what), what)


def as_object(value: object, what: str) -> dict[str, Any]:
    if not isinstance(value, dict):
        raise InvalidRequest(f"{what} must be a JSON object")
    return value


def as_list(value: object, what: str) -> list[Any]:
    if not isinstance(value, list):
        raise InvalidRequest(f"{what} must be a list")
    return value


def as_text(value: object, what: str) -> str:
    """A string, or bytes read as UTF-8."""
    if isinstance(value, str):
        return value
    if not isinstance(value, bytes):
        raise InvalidRequest(f"{what} must be a string")
    try:
        return value.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InvalidRequest(f"{what} is not UTF-8 text (at byte {error.start})") from None


def encode_tensor(tensor: Tensor, *, as_base64: bool = False) -> dict[str, Any]:
    """The tensor's JSON object, ready for `dumps`."""
    data, content_type = tensor.data, tensor.content_type
    if isinstance(data, np.ndarray):
        if as_base64:
            data, content_type = [data.astype(DTYPES[tensor.datatype]).tobytes()], "base64"
    elif as_base64 or any(isinstance(element, bytes) for element in data):
        data = [element.encode() if isinstance(element, str) else element for element in data]
        content_type = "base64"
    parameters = {"parameters": {"content_type": content_type}} if content_type else {}
    return {
        "name": tensor.name,
        "shape": tensor.shape,
        "datatype": tensor.datatype,
        **parameters,
        "data": data,
    }


def tensor_bytes(tensor: Tensor, *, as_base64: bool = False) -> bytes:
    """The raw layout: little-endian, and each BYTES element after its length."""
    if isinstance(tensor.data, np.ndarray):
        return tensor.data.astype(DTYPES[tensor.datatype]).tobytes()
    return b"".join(
        len(element).to_bytes(4, "little") + element for element in byte_elements(tensor, as_base64)
    )


def byte_elements(tensor: Tensor, as_base64: bool) -> list[bytes]:
    elements = [element.encode() if isinstance(element, str) else element for element in tensor.data]
    return list(map(base64.b64encode, elements)) if as_base64 else elements


def decode_tensor(value: object, default_content_type: str | None = None, raw: bytes | None = None) -> Tensor:
    """The inverse of `encode_tensor` or, given `raw`, of `tensor_bytes`.

    The default content type applies to a BYTES tensor without one.
    """
    fields = as_object(value, "Each tensor")
    name = as_text(fields.get("name"), "A tensor's 'name'")
    what = f"Tensor {quoted(name)}"
    datatype = fields.get("datatype")
    if datatype not in (*DTYPES, "BYTES"):
        raise InvalidRequest(f"{what} has datatype {quoted(datatype)}; use one of {', '.join(DTYPES)}, BYTES")
    if ("data" in fields) == (raw is not None):
        raise InvalidRequest(f"{what} must have either 'data' or binary data")
    parameters = as_object(fields.get("parameters") or {}, f"{what}: 'parameters'")
    content_type = parameters.get("content_type") or (default_content_type if datatype == "BYTES" else None)
    if content_type is not None:
        content_type = as_text(content_type, f"{what}: 'content_type'")

    data: NDArray[Any] | list[Any]
    if raw is None:
        data = fields["data"] if isinstance(fields["data"], list) else [fields["data"]]
    else:
        data = _split_elements(raw, what) if datatype == "BYTES" else _from_buffer(raw, datatype, what)
    if isinstance(data, list) and content_type != "raw":
        data = _decode_data(_flatten(data), datatype, content_type, what)
    return Tensor(name, datatype, _checked_shape(fields.get("shape"), len(data), what), data, content_type)


def _to_json(value: object) -> object:
    if isinstance(value, bytes | bytearray | memoryview):
        return base64.b64encode(value).decode()
    if not isinstance(value, np.ndarray | np.generic):
        raise TypeError
    array = np.asarray(value, order="C")
    if array.dtype in (DTYPES["FP16"], DTYPES["BF16"]):
        array = array.astype(np.float32)
    if array.dtype.kind not in "biuf":
        return array.tolist()
    if not np.isfinite(array).all():
        raise InferenceFailed(_NOT_FINITE)
    return orjson.Fragment(
        orjson.dumps(array if array.ndim else array[()], option=orjson.OPT_SERIALIZE_NUMPY)
    )


def _is_finite(value: object) -> bool:
    if isinstance(value, float):
        return math.isfinite(value)
    if isinstance(value, dict):
        return all(map(_is_finite, value.values()))
    return not isinstance(value, list | tuple) or all(map(_is_finite, value))


def _flatten(elements: list[Any]) -> list[Any]:
    while elements and all(isinstance(element, list) for element in elements):
        elements = list(chain.from_iterable(elements))
    return elements


def _decode_data(
    elements: list[Any], datatype: str, content_type: str | None, what: str
) -> NDArray[Any] | list[Any]:
    if datatype == "BYTES" or content_type == "base64":
        _require_types(elements, {str, bytes}, datatype, what)
    if content_type != "base64":
        return elements if datatype == "BYTES" else _decode_numbers(elements, datatype, what)
    try:
        # Line breaks are dropped because the `base64` command wraps its output.
        buffers = [base64.b64decode(element[:0].join(element.split()), validate=True) for element in elements]
    except ValueError:
        raise InvalidRequest(f"{what} is marked base64, but its data is not valid base64") from None
    return buffers if datatype == "BYTES" else _from_buffer(b"".join(buffers), datatype, what)


def _split_elements(buffer: bytes, what: str) -> list[bytes]:
    elements, start = [], 0
    while start < len(buffer):
        end = start + 4 + int.from_bytes(buffer[start : start + 4], "little")
        if end > len(buffer):
            raise InvalidRequest(f"{what}: the element at byte {start} runs past the end of its binary data")
        elements.append(buffer[start + 4 : end])
        start = end
    return elements


def _from_buffer(buffer: bytes, datatype: str, what: str) -> NDArray[Any]:
    if len(buffer) % DTYPES[datatype].itemsize:
        raise InvalidRequest(f"{what} has {len(buffer)} bytes, which is no whole number of {datatype} values")
    return np.frombuffer(buffer, DTYPES[datatype])


def _decode_numbers(elements: list[Any], datatype: str, what: str) -> NDArray[Any]:
    dtype = DTYPES[datatype]
    allowed: set[type] = {bool} if datatype == "BOOL" else {int} if "INT" in datatype else {int, float}
    _require_types(elements, allowed, datatype, what)
    out_of_range = InvalidRequest(f"{what} holds a number outside the range of {datatype}")
    try:
        with np.errstate(over="ignore"):
            array = np.array(elements, np.float64 if float in allowed else dtype).astype(dtype, copy=False)
    except OverflowError:
        raise out_of_range from None
    if not np.isfinite(array).all():
        raise out_of_range
    return array


def _require_types(elements: list[Any], allowed: set[type], datatype: str, what: str) -> None:
    if not set(map(type, elements)) <= allowed:
        position = next(i for i, element in enumerate(elements) if type(element) not in allowed)
        kind = type(elements[position]).__name__
        raise InvalidRequest(f"{what} is {datatype}, but element {position} of its data is of type {kind}")


def _checked_shape(shape: object, count: int, what: str) -> tuple[int, ...]:
    """One dimension may be -1, as in model metadata, which clients often copy."""
    if (
        not isinstance(shape, list)
        or len(shape) > MAX_RANK
        or not all(type(size) is int and size >= -1 for size in shape)
        or shape.count(-1) > 1
    ):
        raise InvalidRequest(f"{what} needs a 'shape': a list of at most {MAX_RANK} sizes")
    known = abs(math.prod(shape))
    sizes = tuple(count // max(known, 1) if size == -1 else size for size in shape)
    if math.prod(sizes) != count:
        raise InvalidRequest(f"{what} has shape {shape}, which does not match its {count} element(s) of data")
    return sizes
