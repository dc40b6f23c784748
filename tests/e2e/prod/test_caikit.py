import grpc
import pytest
from google.protobuf.json_format import MessageToDict
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.e2e.support import CAIKIT, PROMPT, QUESTION, events, run_client

MODEL = "flan-t5-small-caikit"


def test_the_published_run(caikit):
    assert MessageToDict(caikit.TextGenerationTaskPredict(MODEL, text=QUESTION)) == {
        "generatedText": "74 degrees F",
        "generatedTokens": "5",
        "finishReason": "EOS_TOKEN",
        "producerId": {"name": "Text Generation", "version": "0.1.0"},
        "inputTokenCount": "10",
    }
    opening, *messages = caikit.ServerStreamingTextGenerationTaskPredict(MODEL, text=QUESTION)
    assert MessageToDict(opening) == {"details": {}}
    tokens = [(token.text, round(token.logprob, 3)) for message in messages for token in message.tokens]
    assert tokens == [("▁", -1.599), ("74", -3.362), ("▁degrees", -0.516), ("▁F", -1.175), ("</s>", -0.009)]
    assert [(m.details.generated_tokens, m.details.finish_reason) for m in messages] == [
        (1, 0),
        (2, 0),
        (3, 0),
        (4, 0),
        (5, 2),
    ]
    quiet = caikit.ServerStreamingTextGenerationTaskPredict(MODEL, text=QUESTION, generated_tokens=False)
    assert not any(message.tokens for message in quiet)


def test_caikit_nlp_client(server, expected):
    for report in run_client("caikit", server.url, server.grpc_port, "transformer", PROMPT).values():
        assert report["text"] == "".join(report["pieces"]) == expected
        assert {"max_new_tokens", "exponential_decay_length_penalty"} <= set(report["parameters"])
        assert ["'nope' not found" in error for error in report["errors"]] == [True, True]


def test_options(caikit, expected):
    ask = {"model": "transformer", "text": PROMPT, "max_new_tokens": 12}
    stop = expected.split()[2]
    reply = caikit.TextGenerationTaskPredict(
        **ask, stop_sequences=[stop], preserve_input_text=True, input_tokens=True, token_ranks=True
    )
    assert reply.generated_text == PROMPT + expected[: expected.index(stop)] + stop
    assert (reply.finish_reason, [token.rank > 0 for token in reply.input_tokens]) == (
        5,
        [False] + [True] * 5,
    )
    sampled = caikit.TextGenerationTaskPredict(**ask, decoding_method="SAMPLING", top_p=0, temperature=0)
    again = caikit.TextGenerationTaskPredict(**ask, decoding_method="SAMPLING", seed=sampled.seed)
    assert again.generated_text == sampled.generated_text != expected


@pytest.mark.parametrize(
    ("model", "fields", "code", "status"),
    [
        (None, {}, "INVALID_ARGUMENT", 400),
        ("nope", {}, "NOT_FOUND", 404),
        ("minilm", {}, "INVALID_ARGUMENT", 400),
        (MODEL, {"decoding_method": "BEAM"}, "INVALID_ARGUMENT", 400),
        (MODEL, {"min_new_tokens": 9, "max_new_tokens": 3}, "INVALID_ARGUMENT", 400),
    ],
)
def test_errors(caikit, http, model, fields, code, status):
    for method in (caikit.TextGenerationTaskPredict, caikit.ServerStreamingTextGenerationTaskPredict):
        with pytest.raises(grpc.RpcError) as raised:
            list(method(model, text="a", **fields))
        assert raised.value.code().name == code
    body = {"model_id": model, "inputs": "a", "parameters": fields}
    response = http.post("/api/v1/task/text-generation", json=body)
    assert (response.status_code, response.json()["details"]) == (
        status,
        raised.value.details().replace("the metadata key 'mm-model-id'", "'model_id'"),
    )
    assert events(http.post("/api/v1/task/server-streaming-text-generation", json=body))[0]["code"] == status
    assert (
        http.post("/api/v1/task/text-generation", json=body | {"parameters": {"colour": 1}}).status_code
        == 422
    )


def test_tokenization_and_the_embedding_module(caikit, http):
    tokens = caikit.TokenizationTaskPredict("transformer", text="Rain is wet")
    assert ([token.text for token in tokens.results], tokens.token_count) == (["Rain", " is", " wet"], 3)
    one = caikit.EmbeddingTaskPredict("minilm", text=PROMPT).result.data_npfloat32sequence.values
    many = http.post(
        "/api/v1/task/embedding-tasks", json={"model_id": "minilm", "inputs": [PROMPT, QUESTION]}
    ).json()
    first, second = (vector["data"]["values"] for vector in many["results"]["vectors"])
    assert list(one) == pytest.approx(first, abs=1e-6)
    cosine = pytest.approx(sum(a * b for a, b in zip(first, second, strict=True)), abs=1e-5)
    similar = caikit.SentenceSimilarityTasksPredict("minilm", source_sentences=[PROMPT], sentences=[QUESTION])
    assert similar.results[0].scores[0] == cosine
    documents = [{"text": QUESTION, "id": 7}, {"_text": PROMPT}]
    ranked = caikit.RerankTaskPredict("minilm", query=PROMPT, documents=documents, return_text=False).result
    assert MessageToDict(ranked.scores[1]) == {"document": documents[0], "score": cosine}
    body = {
        "model_id": "minilm",
        "inputs": {"queries": [PROMPT], "documents": documents},
        "parameters": {"top_n": 1},
    }
    (result,) = http.post("/api/v1/task/rerank-tasks", json=body).json()["results"]
    assert (result["query"], [score["index"] for score in result["scores"]]) == (PROMPT, [1])


def test_health(server):
    health = health_pb2_grpc.HealthStub(grpc.insecure_channel(server.grpc_address))
    for service in ("", CAIKIT):
        request = health_pb2.HealthCheckRequest(service=service)
        assert health.Check(request).status == next(health.Watch(request)).status == 1
    with pytest.raises(grpc.RpcError, match="NOT_FOUND"):
        health.Check(health_pb2.HealthCheckRequest(service="nope"))
