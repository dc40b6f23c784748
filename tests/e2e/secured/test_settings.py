import json

import grpc
import pytest
import transformers

from deployments.protocols.protobuf import message_class
from devtools.processes import wait_until
from tests.e2e.support import CAIKIT, KEY, PROMPT, events, reflected
from tests.kafka.support import generated_text, infer_body

ANSWER = "74 DEGREES F"
TEXT = "Angela Merkel loves New York"


def test_the_command_says_where_it_listens_and_what_to_try(server):
    assert f"HTTP  {server.url}" in server.log
    assert f"curl {server.url}/invocations" in server.log


def test_a_handler_applies_on_every_protocol(http, caikit, topics):
    topics.send("{q}", "polite", "polite")
    topics.send("rude", "rude", "polite")
    ask = {"model": "polite", "prompt": "{q}", "temperature": 0, "logprobs": 1, "stream": True}
    (chunk,) = events(http.post("/v1/completions", json=ask))
    assert (chunk["choices"][0]["text"], chunk["choices"][0]["logprobs"]["tokens"]) == (ANSWER, [])
    assert caikit.TextGenerationTaskPredict("polite", text="{q}").generated_text == ANSWER
    assert topics.texts(1) == [ANSWER]
    assert b"Mind your words" in topics.read(topics.errors, 1)[0].value
    response = http.post("/v2/models/polite/infer", json=infer_body("rude"))
    assert (response.status_code, response.json()) == (400, {"error": "Mind your words"})


def test_recordio_through_the_vocabularies(http):
    record = message_class("aialgs.data.Record")
    bare = record(features={"source": {"int32_tensor": {"values": [4]}}}).SerializeToString()
    response = http.post(
        "/endpoints/polite/invocations",
        content=bare,
        headers={"content-type": "application/x-recordio-protobuf"},
    )
    length = int.from_bytes(response.content[4:8], "little")
    assert record.FromString(response.content[8 : 8 + length]).features["target"].int32_tensor.values == [
        1,
        7,
        5,
    ]


def test_lmis_replies_and_mlservers_stream(server, http):
    reply = http.post("/invocations", json={"inputs": PROMPT, "parameters": {"details": True}}).json()
    assert "".join(token["text"] for token in reply["details"]["tokens"]) == reply["generated_text"]
    assert reply["details"]["generated_tokens"] == 30

    request, response = map(message_class, ("inference.ModelInferRequest", "inference.ModelInferResponse"))
    text = {
        "name": "args",
        "datatype": "BYTES",
        "shape": [1],
        "contents": {"bytes_contents": [PROMPT.encode()]},
    }
    greedy = {"do_sample": {"bool_param": False}, "max_new_tokens": {"int64_param": 30}}
    call = grpc.insecure_channel(server.grpc_address).stream_stream(
        "/inference.GRPCInferenceService/ModelStreamInfer", request.SerializeToString, response.FromString
    )
    messages = call(
        iter([request(model_name="transformer", inputs=[text], parameters=greedy)]),
        60,
        [("authorization", KEY)],
    )
    pieces = [
        json.loads(message.outputs[0].contents.bytes_contents[0])["generated_text"] for message in messages
    ]
    assert ("".join(pieces), len(pieces) > 1) == (PROMPT + reply["generated_text"], True)


def test_classifiers_give_plain_numbers_on_each_transport(http, caikit, topics):
    (best,) = transformers.pipeline(
        model="distilbert/distilbert-base-uncased-finetuned-sst-2-english", task="text-classification"
    )(TEXT)
    expected = {"label": best["label"], "score": pytest.approx(best["score"], abs=1e-4)}
    topics.send(TEXT, "sst", "sst")
    *_, record = topics.read(topics.output, lambda records: records and records[-1].key == b"sst")
    for reply in (json.loads(record.value), http.post("/v2/models/sst/infer", json=infer_body(TEXT)).json()):
        assert list(map(json.loads, reply["outputs"][0]["data"])) == [expected]
    assert http.post("/endpoints/sst/invocations", json={"inputs": TEXT}).json() == [expected]
    first, _ = caikit.TextClassificationTaskPredict("sst", text=TEXT).results
    assert {"label": first.label, "score": first.score} == expected

    entities = [("Angela Merkel", "PER"), ("New York", "LOC")]
    assert [
        (e.word, e.entity_group) for e in caikit.TokenClassificationTaskPredict("ner", text=TEXT).results
    ] == entities
    data = http.post("/v2/models/ner/infer", json=infer_body(TEXT, aggregation_strategy="simple")).json()[
        "outputs"
    ][0]["data"]
    assert [(e["word"], e["entity_group"]) for e in map(json.loads, data)] == entities


def test_a_trace_goes_on_from_http_grpc_and_kafka_to_the_model(server, http, topics, collector):
    parents = {letter * 32: f"00-{letter * 32}-{'1' * 16}-01" for letter in "abc"}
    by_http, by_grpc, by_kafka = parents.values()
    http.post("/v1/completions", json={"prompt": PROMPT}, headers={"traceparent": by_http})
    reflected(
        server.grpc_address, CAIKIT, metadata=[("authorization", KEY), ("traceparent", by_grpc)]
    ).TextGenerationTaskPredict("transformer", text=PROMPT)
    topics.send(PROMPT, model="transformer", headers=[("traceparent", by_kafka.encode())])
    traces = collector[1]
    wait_until(
        lambda: all("Model-transformer" in " ".join(traces.get(trace, [])) for trace in parents),
        "the spans",
        20,
    )


def test_a_model_that_cannot_load_leaves_the_others_serving(server, http):
    response = http.post("/v2/models/broken/infer", json=infer_body(PROMPT))
    assert (response.status_code, "Model-broken" in response.text) == (503, True)
    assert http.get("/ping").status_code == 200
    assert generated_text(http.post("/v2/models/transformer/infer", json=infer_body(PROMPT)).json())
