"""For Serve's `tracing_config`: `exporter_import_path: graph.tracing:otlp`."""

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.trace import SpanProcessor
from opentelemetry.sdk.trace.export import BatchSpanProcessor


def otlp() -> list[SpanProcessor]:
    """Sends spans to `OTEL_EXPORTER_OTLP_ENDPOINT`, over HTTP."""
    return [BatchSpanProcessor(OTLPSpanExporter())]
