"""MLServer's Kafka records: Open Inference JSON, with the model in a header and the id in the key."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

from deployments.protocols.call import Json
from deployments.protocols.open_inference import rest
from deployments.protocols.open_inference.infer import InferCall, infer_call
from deployments.protocols.open_inference.messages import InferResponse, cloud_event_headers
from deployments.protocols.statuses import status_of
from deployments.shared.catalog import Catalog
from deployments.shared.errors import HeadraceError, InvalidRequest, quoted
from deployments.shared.serialization import as_text, dumps, loads_object
from deployments.shared.settings import KafkaRoute

Headers = list[tuple[str, bytes]]
_KEPT_HEADERS = {"traceparent", "tracestate", "baggage", "b3", "uber-trace-id", "x-request-id", "request-id"}


class Record(Protocol):
    topic: str
    partition: int
    offset: int
    timestamp: int
    key: bytes | None
    value: bytes | None
    headers: Sequence[tuple[str, bytes | None]]


class Outgoing(NamedTuple):
    topic: str
    key: bytes
    value: bytes
    headers: Headers

    @property
    def size(self) -> int:
        """At least what the record takes in a batch of its own, whose framing needs under 128 bytes."""
        headers = sum(len(name.encode()) + len(value) + 10 for name, value in self.headers)
        return 128 + len(self.key) + len(self.value) + headers


class Exchange:
    """One input record, and the forms of its answer."""

    def __init__(self, record: Record, route: KafkaRoute) -> None:
        self._record, self._route = record, route
        # The same at each delivery, so that a reader can tell a repeated reply.
        self._position = f"{record.topic}-{record.partition}-{record.offset}"
        self._id = self._position
        self._has_key_id = False
        # A binary key, such as Avro, is kept on the reply but cannot be its id.
        with suppress(InvalidRequest):
            if record.key:
                self._id, self._has_key_id = rest.request_id(record.key), True

    def parse(self, catalog: Catalog) -> InferCall:
        if self._record.value is None:
            raise InvalidRequest("The record has no value")
        body = loads_object(self._record.value, "The record's value")
        if body.get("id") and not self._has_key_id:
            self._id = rest.request_id(body["id"])
        if (method := self._header("mlserver-method")) not in (None, "infer"):
            raise InvalidRequest(f"Header 'mlserver-method' is {quoted(method)}; only 'infer' exists")
        fixed = self._route.model
        if not (name := self._header("mlserver-model") or fixed):
            raise InvalidRequest("The record has no 'mlserver-model' header")
        card = catalog.find(name, self._header("mlserver-version"))
        if fixed and card is not catalog.find(fixed):
            raise InvalidRequest(f"Topic '{self._record.topic}' serves only model '{fixed}', not '{name}'")
        return infer_call(rest.parse_request(body | {"id": self._id}), card, name)

    def reply(self, call: InferCall, response: InferResponse) -> Outgoing:
        headers = [(name, value.encode()) for name, value in cloud_event_headers(response).items()]
        value = dumps(rest.render_response(response, call.source))
        return Outgoing(self._route.output_topic, self._key, value, headers + self._kept_headers())

    def error_records(self, error: HeadraceError) -> Iterator[Outgoing]:
        """The fullest form first. The smaller ones are for a topic that cannot take it."""
        record, topic = self._record, self._route.error_topic
        source = {name: getattr(record, name) for name in ("topic", "partition", "offset", "timestamp")}
        report: Json = {
            "error": str(error),
            "status": status_of(error).http,
            "id": self._id,
            "source": source,
        }
        original = {"key": record.key, "value": record.value, "headers": list(record.headers)}
        yield Outgoing(topic, self._key, dumps(report | {"record": original}), self._kept_headers())
        yield Outgoing(topic, self._key, dumps(report), self._kept_headers())
        yield Outgoing(topic, self._position.encode(), dumps(report | {"id": self._position}), [])

    def trace_headers(self) -> dict[str, str]:
        return {name.lower(): value.decode("latin-1") for name, value in self._kept_headers()}

    @property
    def _key(self) -> bytes:
        return self._record.key or self._id.encode()

    def _header(self, name: str) -> str | None:
        value = dict(self._record.headers).get(name)
        return None if value is None else as_text(value, f"Header '{name}'")

    def _kept_headers(self) -> Headers:
        return [
            (name, value)
            for name, value in self._record.headers
            if value is not None
            and (
                (lower := name.lower()) in _KEPT_HEADERS
                or lower.startswith("x-b3-")
                or "correlation" in lower
            )
        ]
