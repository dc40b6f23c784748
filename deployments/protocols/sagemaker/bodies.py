"""A request's body as its records, by content type."""

import codecs
import io
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from deployments.protocols.call import Call
from deployments.protocols.sagemaker import recordio
from deployments.protocols.sagemaker.payloads import payload_call
from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest, UnsupportedMediaType, quoted
from deployments.shared.serialization import as_text, dumps, loads

JSON, JSON_LINES = "application/json", "application/jsonlines"
_TEXT = ("application/x-text", "text/plain")
_LINES = (JSON_LINES, "application/x-jsonlines", "application/jsonl", "application/x-ndjson")
MEDIA_TYPES = (JSON, *_LINES, *_TEXT, recordio.MEDIA_TYPE)


@dataclass(frozen=True)
class Body:
    """Each record is parsed only when its turn comes, and may fail by itself."""

    media_type: str  # of the reply
    records: Iterator[tuple[str, Callable[[], Call[Any]]]]  # each with its position, for an error
    write: Callable[[Any], bytes]  # one record's reply


def read_body(
    data: bytes, content_type: str, card: ModelCard, style: str, vocabularies: recordio.Vocabularies | None
) -> Body:
    kind = _media_type(content_type) or JSON
    if kind not in MEDIA_TYPES:
        raise UnsupportedMediaType(f"Content type {quoted(kind)} is not one of {', '.join(MEDIA_TYPES)}")
    if not data.strip():
        raise InvalidRequest("The body is empty")

    def from_json(text: bytes, what: str) -> Call[Any]:
        return payload_call(loads(text, what), card, style)

    if kind == recordio.MEDIA_TYPE:
        # Batch Transform's SingleRecord strategy strips the frame. A bare record opens with its features.
        is_bare = data[:1] == b"\n" and b"\n\x06source" in data and recordio.MAGIC[1:] not in data
        payloads = [data] if is_bare else recordio.read_frames(io.BytesIO(data))
        calls = (
            (f"Record {n}: ", partial(recordio.RecordCall, one, card, vocabularies))
            for n, one in enumerate(payloads, 1)
        )
        return Body(kind, calls, recordio.frame)
    if kind in _LINES:
        lines = enumerate(data.removeprefix(codecs.BOM_UTF8).splitlines(), 1)
        return Body(
            kind,
            ((f"Line {n}: ", partial(from_json, line, "It")) for n, line in lines if line.strip()),
            json_line,
        )
    if kind in _TEXT:
        return Body(
            JSON, iter([("", partial(payload_call, as_text(data, "The body"), card, style, True))]), dumps
        )
    return Body(JSON, iter([("", partial(from_json, data, "The body"))]), dumps)


def check_accept(accept: str, media_type: str) -> None:
    """Clients use the names of JSON and JSON Lines loosely, so either stands for both."""
    possible = [media_type] if media_type == recordio.MEDIA_TYPE else [JSON, *_LINES]
    if not {"", "*/*", "application/*", *possible}.intersection(map(_media_type, accept.split(","))):
        raise UnsupportedMediaType(f"Accept is {quoted(accept)}, and this request's reply is {media_type}")


def json_line(value: object) -> bytes:
    return dumps(value) + b"\n"


def _media_type(header: str) -> str:
    return header.partition(";")[0].strip().lower()
