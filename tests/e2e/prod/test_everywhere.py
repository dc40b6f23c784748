"""What holds on every protocol."""

import json
import re
import socket
import subprocess

import grpc
import httpx
import pytest
import tritonclient.grpc

from devtools.paths import BIN, ROOT
from devtools.processes import wait_until
from tests.e2e.support import PROMPT, events, headrace, reflected, run_client, triton_input
from tests.kafka.support import generated_text, infer_body


def test_one_greedy_prompt_gives_one_text(server, http, caikit, ask_kafka, expected):
    greedy = {"do_sample": False, "max_new_tokens": 12, "return_full_text": False}
    sampling = {"temperature": 0, "max_tokens": 12}
    triton = tritonclient.grpc.InferenceServerClient(server.grpc_address)
    inputs = [triton_input(tritonclient.grpc, "text_input", [PROMPT])]
    bento = reflected(server.grpc_address, "bentoml.grpc.v1.BentoService")
    caikit_body = {"model_id": "transformer", "inputs": PROMPT, "parameters": {"max_new_tokens": 12}}
    openllm_body = json.dumps({"prompt": PROMPT, "llm_config": greedy}).encode()
    texts = [
        generated_text(json.loads(ask_kafka(infer_body(PROMPT, **greedy), "everywhere").value)),
        generated_text(http.post("/v2/models/transformer/infer", json=infer_body(PROMPT, **greedy)).json()),
        http.post("/v2/models/transformer/generate", json={"text_input": PROMPT, **sampling}).json()[
            "text_output"
        ],
        triton.infer("transformer", inputs, parameters=sampling).as_numpy("text_output")[0].decode(),
        http.post("/v1/completions", json={"prompt": PROMPT, **sampling}).json()["choices"][0]["text"],
        caikit.TextGenerationTaskPredict("transformer", text=PROMPT, max_new_tokens=12).generated_text,
        http.post("/api/v1/task/text-generation", json=caikit_body).json()["generated_text"],
        bento.Call(api_name="generate_v1", serialized_bytes=openllm_body).json.struct_value["responses"][0],
        http.post("/invocations", json={"inputs": PROMPT, "parameters": greedy}).json()[0]["generated_text"],
    ]
    assert texts == [expected] * 9


def test_openllms_client(server, expected):
    report = run_client("openllm", server.grpc_address, PROMPT)
    assert [report[key] for key in ("model_name", "framework", "timeout", "model_id", "health")] == [
        "opt",
        "pt",
        3600,
        "distilbert/distilgpt2",
        1,
    ]
    assert report["configuration"]["generation_config"]["top_k"] == 15
    assert report["greedy"] == [PROMPT + expected]
    for text in (report["query"], *report["long"]):
        assert text.startswith(PROMPT)


def test_a_long_text_is_refused_on_each_route_unless_the_caller_asks(http):
    long = "word " * 1000
    routes = {
        "/v1/embeddings": lambda cut: {"input": long, "truncation": cut},
        "/v1/rerank": lambda cut: {"query": "a", "documents": [long], "truncation": cut},
        "/v2/models/minilm/infer": lambda cut: infer_body(long, truncation=cut),
        "/endpoints/minilm/invocations": lambda cut: {"inputs": long, "parameters": {"truncation": cut}},
        "/api/v1/task/embedding": lambda cut: {
            "model_id": "minilm",
            "inputs": long,
            "parameters": {"truncate_input_tokens": -cut},
        },
    }
    for path, body in routes.items():
        assert (
            "has 1002 tokens, and model 'minilm' has a limit of 256" in http.post(path, json=body(False)).text
        )
        assert http.post(path, json=body(True)).status_code == 200


def test_a_caller_that_hangs_up_frees_its_place(server, http, caikit):
    """Each asks for 128,000 tokens. Left to run, they would keep the last request waiting for minutes."""
    body = {"prompt": PROMPT, "n": 128, "max_tokens": 1000, "ignore_eos": True}
    with http.stream("POST", "/v1/completions", json=body | {"stream": True}) as response:
        next(response.iter_lines())
    with pytest.raises(httpx.ReadTimeout):
        http.post("/v1/completions", json=body, timeout=0.5)
    long = {"text": PROMPT, "min_new_tokens": 1000, "max_new_tokens": 1000}
    streams = [caikit.ServerStreamingTextGenerationTaskPredict("transformer", **long) for _ in range(130)]
    for stream in streams:
        next(stream)
    for stream in streams:
        stream.cancel()
    triton = tritonclient.grpc.InferenceServerClient(server.grpc_address)
    parameters = {key: body[key] for key in ("n", "max_tokens", "ignore_eos")}
    with pytest.raises(Exception, match="Deadline"):
        triton.infer(
            "transformer",
            [triton_input(tritonclient.grpc, "text_input", [PROMPT])],
            parameters=parameters,
            client_timeout=0.5,
        )
    assert http.post("/v1/completions", json=body | {"max_tokens": 1}, timeout=30).status_code == 200


def test_a_reader_that_never_reads_stalls_nobody(server, http):
    body = json.dumps({"prompt": "a", "n": 16, "max_tokens": 60, "logprobs": 20, "stream": True}).encode()
    with socket.socket() as stalled:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        stalled.connect(("127.0.0.1", server.port))
        stalled.sendall(
            b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body)
        )
        ask = {"prompt": PROMPT, "max_tokens": 80, "ignore_eos": True, "stream": True}
        assert events(http.post("/v1/completions", json=ask))[-1]["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": json.loads("[" * 64 + "]" * 64)}, "nested more than 64"),
        ({"prompt": ["a"] * 10**6}, "the limit is 4096"),
        ({"prompt": ["a"] * 33, "n": 128}, "the limit is 4096"),
        ({"n": 129}, "Option 'n'"),
        ({"num_beams": 33}, "Option 'num_beams'"),
        ({"stop": ["a"] * 65}, "Option 'stop'"),
        ({"stop": "a" * 1025}, "Option 'stop'"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"title": "a" * 2**17}}}},
            "at most 131072",
        ),
    ],
)
def test_limits_are_refused_within_a_cap_on_time_and_memory(server, http, changes, message):
    processes = server.replicas("Ingress") + server.replicas("Tokenizer")
    before = [process.memory_info().rss for process in processes]
    response = http.post("/v1/completions", json={"prompt": "a"} | changes, timeout=20)
    assert (response.status_code, message in response.text) == (400, True), response.text
    assert (
        max(process.memory_info().rss - rss for process, rss in zip(processes, before, strict=True)) < 200e6
    )


def test_a_grpc_message_too_large_or_malformed(server, caikit):
    with pytest.raises(grpc.RpcError, match="larger than the limit"):
        caikit.TextGenerationTaskPredict("transformer", text="a" * 17 * 2**20)
    with pytest.raises(grpc.RpcError, match="not a valid ModelInferRequest"):
        grpc.insecure_channel(server.grpc_address).unary_unary("/inference.GRPCInferenceService/ModelInfer")(
            b"\xff"
        )


def test_schemathesis_finds_no_server_error(server, http, tmp_path):
    assert "swagger" in http.get("/docs").text
    (tmp_path / "schemathesis.toml").write_text(
        '[parameters]\n"path.name" = "transformer"\n"path.version" = "1"\n'
    )
    options = [
        "--checks=not_a_server_error",
        "--phases=examples,fuzzing",
        "--max-examples=8",
        "--seed=1",
        "--request-timeout=120",
    ]
    result = subprocess.run(
        [BIN / "schemathesis", "run", f"{server.url}/openapi.json", *options],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-5000:]


def test_the_dashboard_asks_for_metrics_that_exist(server, http):
    http.post("/v1/completions", json={"prompt": PROMPT, "ignore_eos": True})
    response = http.post("/v1/completions", json={"prompt": PROMPT, "n": 0}, headers={"x-request-id": "mine"})
    assert response.headers["x-request-id"] == "mine"
    dashboard = json.loads((ROOT / "deploy" / "grafana.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    names = {name for query in queries for name in re.findall(r"ray_\w+", query)}

    def exported():
        samples = server.metrics()
        outcomes = {
            (s.labels["protocol"], s.labels["model"], s.labels["outcome"])
            for s in samples
            if s.name == "ray_headrace_requests_total"
        }
        is_all = (
            names <= {s.name for s in samples}
            and {("openai", "transformer", "ok"), ("openai", "none", "InvalidRequest")} <= outcomes
        )
        return is_all and {sample.name: sample.labels for sample in samples}

    labels = wait_until(exported, "the metrics")
    for query in queries:
        grouped = {label for group in re.findall(r"by \((.*?)\)", query) for label in group.split(", ")}
        assert grouped <= labels[re.findall(r"ray_\w+", query)[0]].keys()


def test_status(server):
    output = headrace("status", "--url", server.url).stdout
    assert re.search(r"transformer +text-generation +cpu +1 +HEALTHY", output), output
    assert re.search(r"Kafka: 1 replica\(s\), \d+ partition\(s\), lag \d+", output), output


def test_no_prompt_and_no_failure_of_ours_reached_the_log(server):
    assert PROMPT not in server.log
    assert not re.findall(r'File ".*/deployments/.*', server.log)
