"""Turns each record into exactly one reply or error record."""

from opentelemetry import propagate, trace

from deployments.protocols.mlserver_kafka import Exchange, Outgoing, Record
from deployments.shared import metrics
from deployments.shared.background import Persistent
from deployments.shared.errors import TooLarge
from deployments.shared.pipeline import Pipeline
from deployments.shared.settings import KafkaSettings

_tracer = trace.get_tracer("headrace")


class Answerer:
    def __init__(self, pipeline: Pipeline, settings: KafkaSettings) -> None:
        self._catalog = pipeline.catalog
        self._persistent = Persistent(pipeline.run, settings.retry_for_s)
        self._routes = {route.input_topic: route for route in settings.routes}

    async def answer(self, record: Record, limits: dict[str, int]) -> Outgoing:
        """`limits` holds the largest record that each topic takes."""
        exchange = Exchange(record, self._routes[record.topic])
        parent = propagate.extract(exchange.trace_headers())
        with (
            metrics.counted("kafka"),
            _tracer.start_as_current_span(f"process {record.topic}", parent, trace.SpanKind.CONSUMER),
        ):
            try:
                call = exchange.parse(self._catalog)
                reply = exchange.reply(call, call.reply(await self._persistent.run(call.request)))
                if reply.size > (limit := limits[reply.topic]):
                    raise TooLarge(
                        f"The reply has {reply.size} bytes, and topic '{reply.topic}' takes {limit}"
                    )
            except Exception as error:
                for report in exchange.error_records(metrics.failed(error)):
                    if report.size <= limits[report.topic]:
                        break
                return report
            return reply
