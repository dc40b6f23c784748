"""Settles a request's options and lengths against its model's limits."""

import secrets
from collections.abc import Mapping
from typing import Any

from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import EncodedPrompt, Encoding, Generation, GenerationRequest, Priority
from deployments.shared.options import MAX_SEQUENCES, GenerationOptions, merge

DEFAULT_MAX_NEW_TOKENS = 20  # as in transformers
_NEUTRAL = GenerationOptions()


def resolve_options(request: GenerationRequest) -> GenerationOptions:
    card = request.card
    layers = merge(request.options, card.defaults, request.protocol_defaults, card.generation_config)
    options = _NEUTRAL.model_copy(update=layers)
    for name, token_ids in options.token_ids():
        _require_in_vocabulary(token_ids, card, f"Option '{name}'")
    if 1 < options.num_beams < options.num_return_sequences:
        raise InvalidRequest(
            f"num_beams ({options.num_beams}) must be at least "
            f"num_return_sequences ({options.num_return_sequences})"
        )
    if options.guidance_scale != 1 and card.is_encoder_decoder:
        raise InvalidRequest("Option 'guidance_scale' needs a decoder-only model")
    if not request.prompts:
        raise InvalidRequest("The request holds no prompt")
    if (count := len(request.prompts) * options.num_return_sequences) > MAX_SEQUENCES:
        raise InvalidRequest(f"The request asks for {count} sequences; the limit is {MAX_SEQUENCES}")
    return options


def encoding(request: GenerationRequest, options: GenerationOptions) -> Encoding:
    card = request.card
    keep = options.truncate_input_tokens
    if options.truncation and not keep:
        output = 0 if card.is_encoder_decoder else options.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
        keep = max(card.context_length - output, 1)
    return Encoding(
        card.name, request.prompts, options.add_special_tokens, keep, bool(options.truncate_input_tokens)
    )


def plan(
    request: GenerationRequest, options: GenerationOptions, prompts: list[list[int]], priority: Priority
) -> Generation:
    encoded = [
        _fit(token_ids, options, request.options, request.card, prompt_label(index, len(prompts)))
        for index, token_ids in enumerate(prompts)
    ]
    seed = secrets.randbits(32) if options.seed is None else options.seed
    return Generation(request.card.name, encoded, options, seed, priority)


def prompt_label(index: int, count: int) -> str:
    return "The prompt" if count == 1 else f"Prompt {index + 1} of {count}"


def _fit(
    token_ids: list[int], options: GenerationOptions, asked: Mapping[str, Any], card: ModelCard, what: str
) -> EncodedPrompt:
    """A length that the caller `asked` for must fit. One that comes from a default gives way."""
    if not token_ids:
        raise InvalidRequest(f"{what} is empty")
    _require_in_vocabulary(token_ids, card, what)
    count = len(token_ids)
    too_long = f"{what} has {count} tokens, and model '{card.name}' has a limit of {card.context_length}"
    decoder_length = 1 if card.is_encoder_decoder else count
    room = card.context_length - decoder_length
    if count > card.context_length:
        raise InvalidRequest(too_long)

    most = options.max_new_tokens
    if most is None and options.max_length is not None and options.max_length > decoder_length:
        most = options.max_length - decoder_length
    elif most is None and "max_length" in asked:
        raise InvalidRequest(f"{what} has {count} tokens: max_length={options.max_length} leaves no room")
    fewest = options.min_new_tokens
    if fewest is None:
        fewest = max(0, (options.min_length or 0) - decoder_length)

    asked_most = "max_new_tokens" in asked or "max_length" in asked
    asked_fewest = "min_new_tokens" in asked or "min_length" in asked
    if most is None:
        most = max(DEFAULT_MAX_NEW_TOKENS, fewest)
    if asked_fewest and fewest > most:
        if asked_most:
            raise InvalidRequest(f"The minimum of {fewest} new tokens is above the maximum of {most}")
        most = fewest
    needed = most if asked_most else max(1, fewest if asked_fewest else 0)
    if needed > room:
        raise InvalidRequest(f"{too_long}, which leaves room for {room} new tokens, not {needed}")
    most = min(most, room)
    return EncodedPrompt(token_ids, most, min(fewest, most))


def _require_in_vocabulary(token_ids: list[int], card: ModelCard, what: str) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < card.vocab_size:
        raise InvalidRequest(
            f"{what} holds a token id outside the vocabulary of '{card.name}' (0 to {card.vocab_size - 1})"
        )
