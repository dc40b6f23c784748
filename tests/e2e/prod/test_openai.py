from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
from sentence_transformers import SentenceTransformer

from tests.checkpoints import GPT2, MINILM, SMOLLM, reference_text, tokenizer
from tests.e2e.support import PROMPT, QUESTION


@pytest.fixture(scope="module")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0) as opened:
        yield opened


def test_models(client):
    assert {"transformer", "flan-t5-small", "flan-t5-small-caikit", "smollm2"} <= {
        m.id for m in client.models.list()
    }
    assert client.models.retrieve("smollm2").id == "smollm2"


def test_a_greedy_completion_from_text_or_ids(client):
    ids = tokenizer(GPT2).encode(PROMPT)
    for prompt in (PROMPT, ids):
        reply = client.completions.create(model="transformer", prompt=prompt, temperature=0, echo=True)
        assert reply.choices[0].text == PROMPT + reference_text(GPT2, PROMPT, max_new_tokens=16)
        assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", len(ids) + 16)


def test_ignore_eos(client):
    ask = {"model": "flan-t5-small", "prompt": QUESTION, "temperature": 0, "max_tokens": 12}
    assert client.completions.create(**ask).usage.completion_tokens == 5
    assert client.completions.create(**ask, extra_body={"ignore_eos": True}).usage.completion_tokens == 12


def test_a_seeded_stream_of_several_choices_equals_the_whole_reply(client):
    ask = {
        "model": "transformer",
        "prompt": [PROMPT, QUESTION],
        "n": 2,
        "seed": 5,
        "stop": ["."],
        "logprobs": 1,
    }
    whole = client.completions.create(**ask)
    *chunks, last = client.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({choice.text for choice in whole.choices}) == 4
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert "".join(part.text for part in parts) == choice.text
        assert [
            offset for part in parts for offset in part.logprobs.text_offset
        ] == choice.logprobs.text_offset
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + [choice.finish_reason]
        assert "." not in choice.text


def test_scoring_a_prompt(client):
    (choice,) = client.completions.create(
        model="transformer", prompt=PROMPT, max_tokens=0, echo=True, logprobs=2
    ).choices
    first, *rest = choice.logprobs.token_logprobs
    assert (choice.text, "".join(choice.logprobs.tokens), first) == (PROMPT, PROMPT, None)
    assert all(logprob < 0 for logprob in rest)


def test_bias_and_penalties(client):
    ask = {"model": "transformer", "prompt": PROMPT, "temperature": 0, "max_tokens": 4}
    assert client.completions.create(**ask, logit_bias={"0": 100}).choices[0].text == "!!!!"
    ask |= {"prompt": "a a a a a a a a a", "max_tokens": 12}
    plain, penalized = (client.completions.create(**ask, frequency_penalty=p).choices[0].text for p in (0, 2))
    assert plain.split().count("a") > penalized.split().count("a")


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({"model": "nope"}, openai.NotFoundError, "'nope' not found"),
        ({"prompt": [1, 50257]}, openai.BadRequestError, "outside the vocabulary"),
        ({"prompt": [-1]}, openai.BadRequestError, "outside the vocabulary"),
        ({"max_tokens": 1024}, openai.BadRequestError, "room for 1023 new tokens"),
        ({"max_tokens": -1, "stream": True}, openai.BadRequestError, "Option 'max_tokens'"),
        ({"suffix": "end"}, openai.BadRequestError, "'suffix' is not supported"),
    ],
)
def test_errors(client, changes, kind, message):
    with pytest.raises(kind) as raised:
        client.completions.create(**{"model": "transformer", "prompt": "a"} | changes)
    assert message in raised.value.body["message"]


def test_chat_wakes_its_model_and_uses_the_template(client):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    ask = {"model": "smollm2", "temperature": 0, "logprobs": True, "top_logprobs": 2}
    ids = tokenizer(SMOLLM).apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    reply = client.chat.completions.create(messages=messages, **ask)
    (choice,) = reply.choices
    assert (choice.message.role, choice.finish_reason, reply.usage.prompt_tokens) == (
        "assistant",
        "stop",
        len(ids),
    )
    assert "Paris" in choice.message.content
    assert {len(token.top_logprobs) for token in choice.logprobs.content} == {2}
    parts = [{"role": "user", "content": [{"type": "text", "text": messages[0]["content"]}]}]
    with client.chat.completions.stream(messages=parts, **ask) as stream:
        assert stream.get_final_completion().choices[0].message.content == choice.message.content


def test_structured_output(client):
    class City(pydantic.BaseModel):
        name: Literal["Paris", "Ely"]
        is_capital: bool

    ask = {"model": "smollm2", "messages": [{"role": "user", "content": "Name a city."}], "n": 3, "seed": 1}
    assert [
        type(c.message.parsed) for c in client.chat.completions.parse(**ask, response_format=City).choices
    ] == [City] * 3
    for changes, message in [
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": {"uniqueItems": True}}}},
            "uniqueItems",
        ),
        ({"tools": [{"type": "function", "function": {"name": "f"}}]}, "'tools' is not supported"),
        ({"model": "transformer"}, "no chat template"),
        ({"model": "minilm"}, "cannot generate"),
    ]:
        with pytest.raises(openai.BadRequestError, match=message):
            client.chat.completions.create(**ask | changes)


def test_embeddings_and_rerank(client, http):
    texts = [PROMPT, QUESTION, "Nitrogen boils at 77 kelvin."]
    vectors = SentenceTransformer(MINILM).encode(texts)
    for form in ({}, {"encoding_format": "float"}):  # the client asks for base64 unless told
        reply = client.embeddings.create(model="minilm", input=texts, **form)
        np.testing.assert_allclose([item.embedding for item in reply.data], vectors, atol=1e-5)
    (short,) = client.embeddings.create(model="minilm", input=PROMPT, dimensions=8).data
    np.testing.assert_allclose(short.embedding, vectors[0, :8] / np.linalg.norm(vectors[0, :8]), atol=1e-5)
    body = {
        "query": QUESTION,
        "documents": [PROMPT, {"text": texts[2]}],
        "top_n": 1,
        "return_documents": True,
    }
    best = {
        "index": 1,
        "relevance_score": pytest.approx(vectors[1] @ vectors[2], abs=1e-4),
        "document": {"text": texts[2]},
    }
    assert http.post("/v1/rerank", json=body).json()["results"] == [best]
