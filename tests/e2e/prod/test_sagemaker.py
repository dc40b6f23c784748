import json

import pytest

from tests.checkpoints import GPT2, T5, reference, tokenizer
from tests.e2e.support import PROMPT, QUESTION, run_client, sagemaker_runtime

GREEDY = {"do_sample": False, "max_new_tokens": 12}
T5_ENDPOINT = "/endpoints/flan-t5-small/invocations"


@pytest.fixture(scope="module")
def runtime(server):
    return sagemaker_runtime(server.url)


def test_the_container_contract(http):
    assert http.get("/ping").status_code == 200
    assert http.get("/execution-parameters").json()["BatchStrategy"] == "MULTI_RECORD"


def test_djls_shapes(http, expected):
    one = [{"generated_text": PROMPT + expected}]
    assert http.post("/invocations", json={"text_inputs": [PROMPT], **GREEDY}).json() == [one]
    assert http.post("/invocations", json={"inputs": PROMPT, "parameters": GREEDY}).json() == one
    (reply,) = http.post(
        "/invocations", content=PROMPT, headers={"content-type": "application/x-text"}
    ).json()
    assert reply["generated_text"].startswith(PROMPT)


def test_the_beam_rule_and_seeds(http):
    def texts(**options):
        body = {"text_inputs": PROMPT, "max_new_tokens": 6, "return_full_text": False, **options}
        return [item["generated_text"] for item in http.post("/invocations", json=body).json()]

    beams, _ = reference(GPT2, PROMPT, max_new_tokens=6, num_beams=3, num_return_sequences=3)
    assert texts(num_return_sequences=3, do_sample=False) == tokenizer(GPT2).batch_decode(beams)
    assert texts(seed=1) == texts(seed=1) != texts(seed=2)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"text_inputs": "a", "colour": 1}, "Input payload contains an invalid key 'colour'"),
        ({"max_length": 5}, "Input payload must contain text_inputs key."),
        ({"text_inputs": "a", "max_length": 5.0}, "Option 'max_length'"),
        ({"text_inputs": "a", "num_beams": 1, "num_return_sequences": 2}, "num_beams (1) must be at least"),
        ({"text_inputs": "a", "top_p": 1.5}, "Option 'top_p'"),
        ({"text_inputs": "a", "do_sample": 1}, "Option 'do_sample'"),
        (
            {"instances": [{"data": "a", "configuration": {"attention_matrix": "true"}}]},
            "Option 'attention_matrix'",
        ),
    ],
)
def test_errors_in_both_forms(http, runtime, body, message):
    response = http.post("/invocations", json=body)
    report = response.json()
    assert (response.status_code, report["code"], report["message"]) == (424, 424, "prediction failure")
    assert report["error"].startswith(message)
    with pytest.raises(runtime.exceptions.ModelError) as raised:
        runtime.invoke_endpoint(
            EndpointName="transformer", Body=json.dumps(body), ContentType="application/json"
        )
    assert json.loads(raised.value.response["OriginalMessage"]) == report


def test_boto3(runtime, expected):
    ask = {"EndpointName": "transformer", "ContentType": "application/json", "Accept": "application/json"}
    body = {"inputs": PROMPT, "parameters": GREEDY}
    assert json.load(runtime.invoke_endpoint(**ask, Body=json.dumps(body))["Body"]) == [
        {"generated_text": PROMPT + expected}
    ]
    stream = runtime.invoke_endpoint_with_response_stream(**ask, Body=json.dumps(body | {"stream": True}))
    lines = list(
        map(json.loads, b"".join(event["PayloadPart"]["Bytes"] for event in stream["Body"]).splitlines())
    )
    assert "".join(line["token"]["text"] for line in lines) == lines[-1]["generated_text"] == expected
    assert (stream["ContentType"], lines[-1]["details"]["generated_tokens"]) == ("application/jsonlines", 12)
    with pytest.raises(runtime.exceptions.ValidationError, match="'nope' not found"):
        runtime.invoke_endpoint(EndpointName="nope", Body=b"{}")


def test_seq2seq(server, http):
    answer = {"target": "74 degrees F"}
    assert http.post(T5_ENDPOINT, json={"instances": [{"data": QUESTION}] * 2}).json() == {
        "predictions": [answer] * 2
    }
    lines = "\ufeff" + "\r\n\r\n".join(json.dumps({"source": text}) for text in (PROMPT, QUESTION, PROMPT))
    response = http.post(T5_ENDPOINT, content=lines, headers={"content-type": "application/jsonlines"})
    assert [json.loads(line) == answer for line in response.text.splitlines()] == [False, True, False]
    targets = run_client("sagemaker", server.url + T5_ENDPOINT, [tokenizer(T5).encode(QUESTION)] * 2)
    assert tokenizer(T5).batch_decode(targets) == ["74 degrees F"] * 2


FRAME = bytes.fromhex("0a23d7ce 12000000 0a100a06736f7572636512063a040a020405 0000")


@pytest.mark.parametrize(
    ("content_type", "content", "status", "message"),
    [
        ("text/csv", b"a", 415, "application/x-recordio-protobuf"),
        ("application/jsonlines", b'{"source": "a"}\n\n{"source"\n', 424, "Line 3: It is not valid JSON"),
        ("application/x-recordio-protobuf", FRAME + FRAME[:15], 424, "Record 2, at byte 28, claims 18 bytes"),
        (
            "application/x-recordio-protobuf",
            FRAME + FRAME[:8] + b"\xff" * 20,
            424,
            "Record 2: It is not a valid Record",
        ),
    ],
)
def test_damaged_bodies(http, content_type, content, status, message):
    response = http.post("/invocations", content=content, headers={"content-type": content_type})
    assert (response.status_code, message in response.json()["error"]) == (status, True), response.text
