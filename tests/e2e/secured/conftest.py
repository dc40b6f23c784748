import json
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from devtools.processes import wait_until
from devtools.server import Server, load_config
from tests.checkpoints import GPT2, T5
from tests.e2e.support import CAIKIT, KEY, PROMPT, reflected
from tests.kafka.support import Topics


@pytest.fixture(scope="package")
def collector():
    """An OTLP endpoint that keeps each span's name under its trace."""
    traces = {}

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            export = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["content-length"]))
            )
            for span in (
                span for own in export.resource_spans for scope in own.scope_spans for span in scope.spans
            ):
                traces.setdefault(span.trace_id.hex(), []).append(span.name)
            self.send_response(200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=receiver.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{receiver.server_port}", traces
        receiver.shutdown()


@pytest.fixture(scope="package")
def topics(broker):
    with closing(Topics(broker)) as opened:
        yield opened


@pytest.fixture(scope="package")
def server(tmp_path_factory, tiny, broker, topics, collector):
    folder = tmp_path_factory.mktemp("secured")
    (folder / "vocab.src.json").write_text(json.dumps({"<unk>": 1, "{q}": 4}))
    (folder / "vocab.trg.json").write_text(json.dumps({"<unk>": 1, "DEGREES": 7, "F": 5}))
    shutil.copytree(tiny("gpt2"), folder / "broken")
    (folder / "broken" / "model.safetensors").write_bytes(b"damaged")
    asleep = {"autoscaling": {"min_replicas": 0}}
    config = load_config(
        models=[
            {"name": "transformer", "model": GPT2, "max_requests": 4},
            {
                "name": "polite",
                "model": T5,
                "handler": "tests.e2e.secured.handlers:Polite",
                "vocabularies": str(folder),
            },
            {"name": "sst", "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english"},
            {"name": "ner", "model": "dslim/bert-base-NER"},
            {"model": str(folder / "broken"), **asleep},
        ],
        protocols={"stream_infer": "mlserver", "sagemaker_replies": "lmi"},
        model_start_timeout_s=4,
        kafka={
            "bootstrap_servers": broker.address,
            "api_version": broker.api_version and list(broker.api_version),
            "routes": [topics.route],
            "group": topics.group,
        },
    )
    config["tracing_config"] = {
        "enabled": True,
        "exporter_import_path": "graph.tracing:otlp",
        "sampling_ratio": 0.0,
    }
    environment = {
        "HEADRACE_API_KEY": KEY,
        "OTEL_EXPORTER_OTLP_ENDPOINT": collector[0],
        "OTEL_BSP_SCHEDULE_DELAY": "500",
    }
    with Server(config, environment, "headrace") as running:
        running.wait_ready()
        wait_until(lambda: "Try:" in running.log, "the command to say that it serves")
        yield running
        check_that_sigterm_drains(running)


def check_that_sigterm_drains(server):
    body = {"prompt": PROMPT, "max_tokens": 700, "ignore_eos": True, "stream": True}
    headers = {"authorization": f"Bearer {KEY}"}
    with (
        httpx.stream(
            "POST", f"{server.url}/v1/completions", json=body, headers=headers, timeout=60
        ) as response,
        ThreadPoolExecutor() as pool,
    ):
        exit_code = pool.submit(server.stop, signal.SIGTERM)
        assert response.read().endswith(b"data: [DONE]\n\n")
    assert exit_code.result() == 0, server.log[-3000:]
    assert KEY not in server.log


@pytest.fixture(scope="package")
def http(server):
    with httpx.Client(base_url=server.url, timeout=120, headers={"authorization": f"Bearer {KEY}"}) as client:
        yield client


@pytest.fixture(scope="package")
def caikit(server):
    return reflected(server.grpc_address, CAIKIT, metadata=[("authorization", f"Bearer {KEY}")])
