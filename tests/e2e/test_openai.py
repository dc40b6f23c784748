import openai
import pytest

from tests.checkpoints import GPT2, reference_text, tokenizer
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
