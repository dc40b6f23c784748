"""Errors as the containers and the runtime API give them, and the runtime's event stream."""

import struct
import zlib

from deployments.protocols.call import Json
from deployments.protocols.statuses import status_of
from deployments.shared.errors import HeadraceError
from deployments.shared.serialization import dumps

# The failures that are the endpoint's, by our status. All others are the model's.
_OWN_ERRORS = {
    401: (403, "AccessDeniedException"),
    404: (400, "ValidationError"),
    429: (503, "ServiceUnavailable"),
    503: (503, "ServiceUnavailable"),
}


def container_error(error: HeadraceError, style: str) -> tuple[int, Json]:
    status = status_of(error).http if style == "jumpstart" else status_of(error).djl
    return status, {"code": status, "message": "prediction failure", "error": str(error)}


def endpoint_error(error: HeadraceError, style: str) -> tuple[int, str, Json]:
    """The status, the class that boto3 raises, and the body."""
    if own := _OWN_ERRORS.get(status_of(error).http):
        return *own, {"Message": str(error)}
    status, body = container_error(error, style)
    original = dumps(body).decode()
    side = "client" if status < 500 else "server"
    message = f'Received {side} error ({status}) from primary with message "{original}"'
    return 424, "ModelError", {"Message": message, "OriginalStatusCode": status, "OriginalMessage": original}


def payload_part(payload: bytes) -> bytes:
    return _event({":message-type": "event", ":event-type": "PayloadPart"}, payload)


def stream_error(error: HeadraceError) -> bytes:
    body = dumps({"Message": str(error), "ErrorCode": "StreamBroken"})
    return _event({":message-type": "exception", ":exception-type": "ModelStreamError"}, body)


def _event(headers: dict[str, str], payload: bytes) -> bytes:
    block = b"".join(
        struct.pack(
            f">B{len(name)}sBH{len(value)}s", len(name), name.encode(), 7, len(value), value.encode()
        )  # 7: string
        for name, value in headers.items()
    )
    lengths = struct.pack(">II", 16 + len(block) + len(payload), len(block))
    return _checked(_checked(lengths) + block + payload)


def _checked(data: bytes) -> bytes:
    return data + struct.pack(">I", zlib.crc32(data))


# An event of a type that the API does not define, which the SDKs skip.
KEEP_ALIVE = _event({":message-type": "event", ":event-type": "KeepAlive"}, b"")
