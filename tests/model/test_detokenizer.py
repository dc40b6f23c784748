from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from deployments.model.engine.detokenizer import Detokenizer, StopStrings, Vocabulary
from tests.checkpoints import GPT2, SMOLLM, T5, tokenizer

vocabulary = cache(lambda checkpoint: Vocabulary(tokenizer(checkpoint)))


def pieces(checkpoint, token_ids, prompt=()):
    detokenizer = Detokenizer(vocabulary(checkpoint), prompt, skip_special_tokens=True)
    for position, token_id in enumerate(token_ids, 1):
        detokenizer.add(token_id)
        yield detokenizer.take(final=position == len(token_ids))


@pytest.mark.parametrize("checkpoint", [GPT2, T5, SMOLLM])
@given(token_ids=st.lists(st.integers(0, 300) | st.integers(0, 32099), max_size=20))
def test_the_pieces_add_up_to_the_whole(checkpoint, token_ids):
    whole = tokenizer(checkpoint).decode(
        token_ids, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    assert "".join(pieces(checkpoint, token_ids)) == whole


def test_a_character_is_never_split():
    ids = tokenizer(GPT2).encode("a 🦦 swims, 水獺")
    assert "\ufffd" not in "|".join(pieces(GPT2, ids))
    assert "".join(pieces(GPT2, ids, prompt=ids)) == "a 🦦 swims, 水獺"


def test_a_continuation_keeps_its_leading_space():
    prompt, rest = (tokenizer(T5).encode(text, add_special_tokens=False) for text in ("Rain is", "very wet"))
    assert "".join(pieces(T5, rest, prompt)) == " very wet"


def test_ids_past_the_tokenizer_have_no_text():
    assert "".join(pieces(T5, [32127])) == vocabulary(T5).token(32127).piece == ""


@given(
    st.lists(st.text("ab", max_size=3)),
    st.lists(st.text("ab", min_size=1, max_size=4), min_size=1, max_size=3),
)
def test_a_stop_is_found_however_the_text_is_cut(chunks, stops):
    whole = "".join(chunks)
    ends = [
        (end, end - len(stop))
        for end in range(len(whole) + 1)
        for stop in stops
        if whole[:end].endswith(stop)
    ]
    matcher, sent, stopped = StopStrings(stops, include=False), "", False
    for position, chunk in enumerate(chunks, 1):
        if not stopped:
            text, stopped = matcher.feed(chunk, final=position == len(chunks))
            sent += text
    assert (sent, stopped) == ((whole[: min(ends)[1]], True) if ends else (whole, False))
