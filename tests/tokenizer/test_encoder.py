from concurrent.futures import ThreadPoolExecutor

import pytest

from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import Chat, Encoding
from deployments.tokenizer.encoder import Encoder
from tests.cards import card
from tests.checkpoints import GPT2, SMOLLM, T5, tokenizer

TEXT = "one two three four five six"
CHAT = Chat([{"role": "user", "content": "Hello"}])


def encode(checkpoint, prompt, **options):
    return Encoder(tokenizer(checkpoint), card()).encode(Encoding("gen", [prompt], **options))[0]


def test_truncation_keeps_the_end_token_and_leaks_to_no_other_call():
    cases = [({}, TEXT), ({"keep": 3}, "one two"), ({"keep": 3, "keep_end": True}, "five six")] * 11
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda case: encode(T5, TEXT, **case[0]), cases))
    assert results == [tokenizer(T5).encode(text) for _, text in cases]


def test_chat_templates():
    expected = tokenizer(SMOLLM).apply_chat_template(CHAT.messages, add_generation_prompt=True)["input_ids"]
    assert encode(SMOLLM, CHAT) == expected
    with pytest.raises(InvalidRequest, match="no chat template"):
        encode(GPT2, CHAT)


def test_an_empty_prompt_is_the_start_token():
    assert encode(GPT2, "") == [50256]


def test_a_huge_prompt_is_refused_or_cut_without_tokenizing_it():
    with pytest.raises(InvalidRequest, match="5000000 characters"):
        encode(GPT2, "word " * 10**6)
    assert len(encode(GPT2, "word " * 10**6, keep=5)) == 5
