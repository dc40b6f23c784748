import pytest

from deployments.shared.cards import Head
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import GenerationRequest, Priority
from deployments.shared.options import validate
from deployments.shared.planning import plan, resolve_options
from tests.cards import card


def planned(asked, length=10, protocol=None, **changes):
    request = GenerationRequest(card(**changes), ["text"], validate(asked), protocol or {})
    return plan(request, resolve_options(request), [[7] * length], Priority.LIVE)


def test_the_request_beats_the_model_which_beats_the_protocol_which_beats_the_checkpoint():
    options = planned(
        {"top_k": 1},
        defaults={"top_k": 2, "top_p": 0.2},
        protocol={"top_k": 3, "top_p": 0.3, "min_p": 0.3},
        generation_config={"top_k": 4, "top_p": 0.4, "min_p": 0.4, "temperature": 0.4},
    ).options
    assert (options.top_k, options.top_p, options.min_p, options.temperature) == (1, 0.2, 0.3, 0.4)


@pytest.mark.parametrize(
    ("asked", "changes", "fewest", "most"),
    [
        ({}, {}, 0, 20),
        ({"max_length": 15, "min_length": 12}, {}, 2, 5),
        ({"max_length": 15, "max_new_tokens": 9}, {}, 0, 9),
        ({"max_length": 15}, {"defaults": {"max_new_tokens": 30}}, 0, 5),
        ({"max_length": 15}, {"head": Head.SEQ2SEQ}, 0, 14),
        ({"min_new_tokens": 40}, {"defaults": {"max_new_tokens": 30}}, 40, 40),
        ({"max_new_tokens": 3}, {"defaults": {"min_new_tokens": 30}}, 3, 3),
        ({}, {"defaults": {"max_new_tokens": 999}}, 0, 54),
        ({}, {"defaults": {"max_length": 10}}, 0, 20),
        ({"max_new_tokens": 54}, {}, 0, 54),
    ],
)
def test_lengths(asked, changes, fewest, most):
    (prompt,) = planned(asked, **changes).prompts
    assert (prompt.min_new_tokens, prompt.max_new_tokens) == (fewest, most)


@pytest.mark.parametrize(
    ("asked", "length", "message"),
    [
        ({}, 65, "has 65 tokens, and model 'gen' has a limit of 64"),
        ({}, 64, "room for 0 new tokens"),
        ({}, 0, "empty"),
        ({"max_new_tokens": 55}, 10, "room for 54 new tokens, not 55"),
        ({"max_length": 10}, 10, "max_length=10 leaves no room"),
        ({"min_new_tokens": 5, "max_new_tokens": 4}, 10, "minimum of 5"),
        ({"num_beams": 2, "num_return_sequences": 3}, 10, "num_beams"),
        ({"bad_words_ids": [[100]]}, 10, "'bad_words_ids' holds a token id outside"),
        ({"logit_bias": {"100": 1}}, 10, "'logit_bias' holds a token id outside"),
        ({"temprature": 1}, 10, "Unknown option 'temprature'; did you mean 'temperature'"),
        ({"top_p": 1.5}, 10, "Option 'top_p'"),
        ({"max_new_tokens": True}, 10, "Option 'max_new_tokens'"),
        ({"stop_strings": [""]}, 10, "Option 'stop_strings'"),
        ({"penalty_alpha": 0.6}, 10, "'penalty_alpha' is not supported"),
    ],
)
def test_refusals(asked, length, message):
    with pytest.raises(InvalidRequest, match=message):
        planned(asked, length)


def test_neutral_values_are_accepted():
    assert validate({"num_beam_groups": 1, "diversity_penalty": 0.0, "use_cache": True, "top_k": None}) == {}


def test_an_error_uses_the_callers_spelling():
    with pytest.raises(InvalidRequest, match="Option 'max_tokens'"):
        validate({"max_tokens": -1}, {"max_tokens": "max_new_tokens"})
