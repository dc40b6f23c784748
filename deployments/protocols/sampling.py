"""Options as OpenAI and KServe have them: sampling is the default, and temperature 0 turns it off."""

from collections.abc import Mapping, Sequence
from typing import Any

from deployments.shared import options
from deployments.shared.cards import ModelCard
from deployments.shared.messages import GenerationRequest, Prompt

_SPELLINGS = {
    "include_stop_str_in_output": "include_stop_string",
    "max_completion_tokens": "max_new_tokens",
    "max_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
    "n": "num_return_sequences",
    "stop": "stop_strings",
    "truncate_prompt_tokens": "truncate_input_tokens",
}
_DEFAULTS = {"do_sample": True, "temperature": 1.0, "top_p": 1.0, "num_beams": 1, "num_return_sequences": 1}


def request(
    card: ModelCard, prompts: Sequence[Prompt], given: Mapping[str, Any], defaults: Mapping[str, Any]
) -> GenerationRequest:
    """Log-probabilities are spelt differently by each route, which therefore asks for them itself."""
    asked = options.validate(given, _SPELLINGS)
    options.refuse_unreported(asked)
    if asked.get("temperature"):
        asked.setdefault("do_sample", True)
    return GenerationRequest(card, prompts, asked, {**_DEFAULTS, **defaults})
