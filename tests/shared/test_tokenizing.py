import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoTokenizer

from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import Chat
from deployments.shared.tasks import Options, Text
from deployments.shared.tokenizing import BareTokenizer, PromptEncoder, SegmentEncoder
from tests.cards import card
from tests.checkpoints import GPT2, MINILM, SMOLLM, T5, tokenizer

TEXT = "one two three four five six"
CHAT = Chat([{"role": "user", "content": "Hello"}])


def encode(checkpoint, prompt, **options):
    return PromptEncoder(tokenizer(checkpoint), card()).encode(prompt, "It", **options)


def test_truncation_keeps_the_end_token_and_leaks_to_no_other_call():
    cases = [({}, TEXT), ({"keep": 3}, "one two"), ({"keep": 3, "keep_end": True}, "five six")] * 11
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda case: encode(T5, TEXT, **case[0]), cases))
    assert results == [tokenizer(T5).encode(text) for _, text in cases]


@pytest.fixture(scope="module", params=[GPT2, T5, SMOLLM, MINILM])
def whole_and_bare(request):
    whole = tokenizer(request.param)
    return [
        PromptEncoder(own, card()) for own in (whole, pickle.loads(pickle.dumps(BareTokenizer.of(whole))))
    ]


@given(
    pieces=st.lists(st.text(max_size=9) | st.sampled_from([" ", "\n", "</s>", "<|endoftext|>", "[SEP]"])),
    special=st.booleans(),
    keep=st.none() | st.integers(3, 9),
)
def test_a_front_ends_tokenizer_gives_the_same_ids(whole_and_bare, pieces, special, keep):
    whole, bare = (encoder.encode("".join(pieces), "It", special, keep) for encoder in whole_and_bare)
    assert bare == whole


def test_a_tokenizer_with_code_of_its_own_is_not_lent():
    own = AutoTokenizer.from_pretrained(GPT2)
    own.__class__ = type("Own", (type(own),), {"_encode_plus": lambda *_, **__: None})
    assert BareTokenizer.of(own) is None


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


@pytest.fixture(scope="module")
def segments():
    return SegmentEncoder(AutoTokenizer.from_pretrained(MINILM), card())


@given(first=st.integers(1, 40), second=st.integers(1, 40), limit=st.integers(5, 60))
def test_a_pair_is_cut_as_transformers_cuts_it(segments, first, second, limit):
    texts = "a " * first, "b " * second
    (segment,) = segments.encode(Text(*texts), "It", Options(truncation=True, max_length=limit), False)
    expected = tokenizer(MINILM)(*texts, truncation=True, max_length=limit)
    assert (segment.token_ids, segment.type_ids) == (expected["input_ids"], expected["token_type_ids"])
