import base64
import gzip
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.checkpoints import GPT2, reference_text
from tests.e2e.support import PROMPT, QUESTION, events, run_client, triton_input
from tests.kafka.support import generated_text, infer_body

INFER = "/v2/models/transformer/infer"
BUG_REPORT = (
    b'{"inputs":[{"name":"args","shape":[1],"datatype":"BYTES","data":["ml server cant do bytes yet"]}]}'
)


def tensor(name, data, **fields):
    return {"name": name, "shape": [len(data)], "datatype": "BYTES", "data": data} | fields


def test_the_record_that_mlserver_dropped(http, ask_kafka):
    for reply in (
        json.loads(ask_kafka(BUG_REPORT, "bug").value),
        http.post(INFER, content=BUG_REPORT).json(),
    ):
        (output,) = reply["outputs"]
        assert (reply["model_name"], reply["parameters"]) == ("transformer", {})
        assert output | {"data": None} == tensor("output", [], shape=[1, 1]) | {
            "data": None,
            "parameters": {"content_type": "hg_jsonlist"},
        }
        assert generated_text(reply).startswith("ml server cant do bytes yet")
        assert len(generated_text(reply)) > len("ml server cant do bytes yet")


def test_a_kafka_reply_is_the_http_body_byte_for_byte(http, ask_kafka):
    body = infer_body("Grüße, 水獺 🦦:", seed=11) | {"id": "same"}
    record, response = ask_kafka(body, "same"), http.post(INFER, json=body)
    assert record.value == response.content
    assert {name.lower(): value.decode() for name, value in record.headers}.items() <= dict(
        response.headers
    ).items()


def test_base64_in_and_out(http, ask_kafka):
    plain = infer_body("Grüße from", do_sample=False, max_new_tokens=5)
    expected = http.post(INFER, json=plain).json()["outputs"][0]["data"][0].encode()
    marked = {"parameters": {"content_type": "base64"}}
    body = {
        "inputs": [
            tensor("args", [base64.b64encode("Grüße from".encode()).decode()], **marked),
            *plain["inputs"][1:],
        ],
        "outputs": [{"name": "output", **marked}],
    }
    for reply in (http.post(INFER, json=body).json(), json.loads(ask_kafka(body, "base64").value)):
        (output,) = reply["outputs"]
        assert output["parameters"] == {"content_type": "base64"}
        assert base64.b64decode(output["data"][0]) == expected


BAD = {
    "json": (b'{"inputs": [', "transformer", 400, "not valid JSON"),
    "shape": (
        {"inputs": [tensor("args", ["a"], shape=[2])]},
        "transformer",
        400,
        "does not match its 1 element",
    ),
    "model": (infer_body("a"), "nope", 404, "Model 'nope' not found"),
    "option": (infer_body("a", creativity=3), "transformer", 400, "Unknown option 'creativity'"),
    "misspelt": (infer_body("a") | {"parameters": {"max_new_token": 3}}, "transformer", 400, "did you mean"),
    "long": (
        infer_body(" a" * 1025),
        "transformer",
        400,
        "1025 tokens, and model 'transformer' has a limit of 1024",
    ),
    "two args": ({"inputs": [tensor("args", ["a", "b"])]}, "transformer", 400, "array_inputs"),
    "no text": ({"inputs": []}, "transformer", 400, "'args'"),
}


def test_bad_requests_get_their_cause_and_disturb_no_other(http, ask_kafka):
    good = infer_body(PROMPT, do_sample=False, max_new_tokens=40)
    with ThreadPoolExecutor(7) as pool:
        others = [pool.submit(http.post, INFER, json=good) for _ in range(7)]
        for name, (body, model, status, cause) in BAD.items():
            content = body if isinstance(body, bytes) else json.dumps(body)
            for route in ("infer", "infer_stream"):
                response = http.post(f"/v2/models/{model}/{route}", content=content)
                assert (response.status_code, cause in response.json()["error"]) == (status, True), (
                    response.text
                )
            report = json.loads(ask_kafka(body, name, model, fails=True).value)
            assert (report["status"], cause in report["error"]) == (status, True), report
    expected = PROMPT + reference_text(GPT2, PROMPT, max_new_tokens=40)
    assert [generated_text(other.result().json()) for other in others] == [expected] * 7


def test_batches_nest_as_the_pipelines_nest_them(http):
    def parsed(model, **parameters):
        body = {
            "inputs": [tensor("array_inputs", [QUESTION, PROMPT])],
            "parameters": parameters | {"trace": "mine"},
        }
        return list(
            map(json.loads, http.post(f"/v2/models/{model}/infer", json=body).json()["outputs"][0]["data"])
        )

    first, second = parsed("transformer", num_return_sequences=2, max_new_tokens=3)
    assert [item["generated_text"][: len(PROMPT)] for item in first + second] == [
        QUESTION[: len(PROMPT)]
    ] * 2 + [PROMPT] * 2
    assert parsed("flan-t5-small-caikit")[0] == {"generated_text": "74 degrees F"}


@pytest.mark.parametrize("route", ["infer_stream", "generate_stream"])
@pytest.mark.parametrize(
    ("model", "text"), [("transformer", "🦦🦦🦦🦦🦦"), ("flan-t5-small", "Write a story about rain.")]
)
def test_the_streamed_pieces_add_up_to_the_reply(http, route, model, text):
    body = infer_body(text, do_sample=False, max_new_tokens=30)
    pieces = list(map(generated_text, events(http.post(f"/v2/models/{model}/{route}", json=body))))
    assert len(pieces) > 1
    assert "".join(pieces) == generated_text(http.post(f"/v2/models/{model}/generate", json=body).json())


def test_tritons_generate(http):
    body = {"text_input": QUESTION, "id": "7", "parameters": {"temperature": 0}, "details": True}
    reply = http.post("/v2/models/flan-t5-small/versions/1/generate", json=body).json()
    details = reply.pop("details")
    assert reply == {
        "model_name": "flan-t5-small",
        "model_version": "1",
        "id": "7",
        "text_output": "74 degrees F",
    }
    assert details["finish_reason"] == "eos_token"
    assert [token["special"] for token in details["logprobs"]] == [False] * 4 + [True]
    streamed = events(http.post("/v2/models/flan-t5-small/generate_stream", json=body))
    assert [event["text_output"] for event in streamed] == ["", "74", " degrees", " F", ""]
    assert [event["details"]["token"]["id"] for event in streamed] == [
        token["id"] for token in details["logprobs"]
    ]


def test_tritons_tensors(http):
    inputs = [
        tensor("text_input", [QUESTION]),
        tensor("sampling_parameters", ['{"temperature": 0, "max_tokens": 3}']),
    ]
    reply = http.post("/v2/models/flan-t5-small/infer", json={"inputs": inputs}).json()
    assert reply["outputs"] == [tensor("text_output", ["74 degrees"])]


def test_health_and_metadata(http):
    assert http.get("/v2/health/live").json() == {"live": True}
    assert http.get("/v2").json()["name"] == "headrace"
    assert http.get("/v2/models/transformer").json()["inputs"][0]["name"] == "array_inputs"
    statuses = {
        "transformer/ready": 200,
        "smollm2/ready": 200,
        "nope/ready": 404,
        "transformer/versions/9": 404,
    }
    assert {path: http.get(f"/v2/models/{path}").status_code for path in statuses} == statuses


def test_an_id_cannot_write_a_header(http):
    response = http.post(INFER, json=infer_body("a", max_new_tokens=1) | {"id": "é\r\nSet-Cookie: a=b"})
    assert (response.json()["id"], response.headers["ce-id"]) == (
        "é\r\nSet-Cookie: a=b",
        "%C3%A9%0D%0ASet-Cookie:%20a=b",
    )


def test_body_sizes_and_compression(http):
    def post(size, compress):
        body = json.dumps(infer_body("a " * (size // 2), truncate_input_tokens=5, max_new_tokens=1)).encode()
        headers = {"content-encoding": "gzip"} if compress else {}
        return http.post(
            INFER, content=gzip.compress(body) if compress else body, headers=headers
        ).status_code

    assert [post(size, compress) for size in (6 * 2**20, 17 * 2**20) for compress in (False, True)] == [
        200,
        200,
        413,
        413,
    ]


@pytest.mark.parametrize("module", [tritonclient.http, tritonclient.grpc])
def test_tritonclient(server, expected, module):
    client = module.InferenceServerClient(
        server.grpc_address if module is tritonclient.grpc else server.url[7:]
    )
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("transformer")) == (
        True,
    ) * 3
    assert "binary_tensor_data" in str(client.get_server_metadata())
    assert "array_inputs" in str(client.get_model_metadata("transformer"))
    assert "minilm" in str(client.get_model_repository_index())
    inputs = [triton_input(module, "text_input", [PROMPT, PROMPT])]
    reply = client.infer("transformer", inputs, parameters={"temperature": 0, "max_tokens": 12})
    assert reply.as_numpy("text_output").tolist() == [expected.encode()] * 2
    vectors = client.infer("minilm", inputs).as_numpy("output")
    assert (vectors.shape, vectors.dtype, round(float(vectors[0] @ vectors[1]), 4)) == (
        (2, 384),
        "float32",
        1,
    )
    with pytest.raises(InferenceServerException, match="'nope' not found"):
        client.infer("nope", inputs)
    with pytest.raises(InferenceServerException, match="deadline"):
        client.infer("transformer", inputs, timeout=1000, parameters={"max_tokens": 900, "ignore_eos": True})


def test_tritons_stream_carries_several_requests_and_their_errors(server, expected):
    client, received = tritonclient.grpc.InferenceServerClient(server.grpc_address), []
    client.start_stream(lambda result, error: received.append(error or result))
    inputs = [triton_input(tritonclient.grpc, "text_input", [PROMPT])]
    for name, model, stream in [
        ("bad", "nope", True),
        ("pieces", "transformer", True),
        ("whole", "transformer", False),
    ]:
        client.async_stream_infer(
            model, inputs, request_id=name, parameters={"temperature": 0, "max_tokens": 12, "stream": stream}
        )
    client.stop_stream()
    error, *results = received
    assert "'nope' not found" in str(error)
    for name, is_one in (("pieces", False), ("whole", True)):
        own = [result for result in results if result.get_response().id == name]
        assert (b"".join(r.as_numpy("text_output")[0] for r in own).decode(), len(own) == 1) == (
            expected,
            is_one,
        )
        finals = [r.get_response().parameters["triton_final_response"].bool_param for r in own]
        assert finals == [False] * (len(own) - 1) + [True]


def test_mlservers_own_codecs(server, expected):
    report = run_client("mlserver", server.url, server.grpc_address, "transformer", PROMPT, "minilm")
    assert report["replies"] == [{"output": [{"generated_text": PROMPT + expected}]}] * 3
    over_rest, over_grpc = np.array(report["vectors"])
    assert (over_rest.shape, report["platform"]) == ((2, 384), "huggingface")
    np.testing.assert_allclose(over_rest, over_grpc, atol=1e-6)


def test_vectors_over_kafka_as_numbers_or_base64(ask_kafka):
    body = {"inputs": [tensor("array_inputs", [PROMPT, QUESTION])]}
    (plain,) = json.loads(ask_kafka(body, "numbers", "minilm").value)["outputs"]
    body["outputs"] = [{"name": "output", "parameters": {"content_type": "base64"}}]
    (packed,) = json.loads(ask_kafka(body, "packed", "minilm").value)["outputs"]
    assert plain["shape"] == packed["shape"] == [2, 384]
    assert np.array(plain["data"], "<f4").tobytes() == base64.b64decode(packed["data"][0])
