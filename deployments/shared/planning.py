"""Settles a request's options and lengths against its model's limits."""

import secrets
from collections.abc import Mapping
from typing import Any

from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest
from deployments.shared.grammar import check_schema
from deployments.shared.messages import EncodedPrompt, Generation, GenerationRequest, Priority, Request
from deployments.shared.options import MAX_SEQUENCES, GenerationOptions, merge

DEFAULT_MAX_NEW_TOKENS = 20  # as in transformers
_NEUTRAL = GenerationOptions()


def resolve_options(request: GenerationRequest) -> GenerationOptions:
    card = request.card
    if not card.generates:
        raise InvalidRequest(f"Model '{card.name}' does {card.task}, and cannot generate text")
    layers = merge(request.options, card.defaults, request.protocol_defaults, card.generation_config)
    options = _NEUTRAL.model_copy(update=layers)
    for name, token_ids in options.token_ids():
        require_in_vocabulary(token_ids, card, f"Option '{name}'")
    if options.num_beams > 1:
        require_beams(options.num_beams, options.num_return_sequences)
    if options.guidance_scale != 1 and card.is_encoder_decoder:
        raise InvalidRequest("Option 'guidance_scale' needs a decoder-only model")
    if options.json_schema is not None:
        if options.num_beams > 1 or options.ignore_eos or not options.eos_token_id:
            raise InvalidRequest("A JSON schema needs an end token, and cannot be used with beams")
        check_schema(options.json_schema)
    require_count(len(request.inputs) * options.num_return_sequences)
    return options


def has_schema(request: Request) -> bool:
    """Compiling one is the slow part of planning."""
    return "json_schema" in request.options or "json_schema" in request.card.defaults


def require_beams(num_beams: int, count: int) -> None:
    if num_beams < count:
        raise InvalidRequest(f"num_beams ({num_beams}) must be at least num_return_sequences ({count})")


def require_count(num_sequences: int) -> None:
    if not num_sequences:
        raise InvalidRequest("The request holds no input")
    if num_sequences > MAX_SEQUENCES:
        raise InvalidRequest(f"The request asks for {num_sequences} sequences; the limit is {MAX_SEQUENCES}")


def tokens_to_keep(card: ModelCard, options: GenerationOptions) -> int | None:
    if options.truncate_input_tokens or not options.truncation:
        return options.truncate_input_tokens
    output = 0 if card.is_encoder_decoder else options.max_new_tokens or DEFAULT_MAX_NEW_TOKENS
    return max(card.context_length - output, 1)


def plan(
    request: GenerationRequest, options: GenerationOptions, prompts: list[list[int]], priority: Priority
) -> Generation:
    encoded = [
        _fit(token_ids, options, request.options, request.card, label(index, len(prompts)))
        for index, token_ids in enumerate(prompts)
    ]
    seed = secrets.randbits(32) if options.seed is None else options.seed
    return Generation(request.card.fingerprint, encoded, options, seed, priority)


def label(index: int, count: int) -> str:
    return "The input" if count == 1 else f"Input {index + 1} of {count}"


def too_long(what: str, count: int, card: ModelCard) -> str:
    return f"{what} has {count} tokens, and model '{card.name}' has a limit of {card.context_length}"


def _fit(
    token_ids: list[int], options: GenerationOptions, asked: Mapping[str, Any], card: ModelCard, what: str
) -> EncodedPrompt:
    """A length that the caller `asked` for must fit. One that comes from a default gives way."""
    if not token_ids:
        raise InvalidRequest(f"{what} is empty")
    require_in_vocabulary(token_ids, card, what)
    count = len(token_ids)
    decoder_length = 1 if card.is_encoder_decoder else count
    room = card.context_length - decoder_length
    if count > card.context_length:
        raise InvalidRequest(too_long(what, count, card))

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
    is_fixed = asked_most and not options.clamp_length
    needed = most if is_fixed else max(1, fewest if asked_fewest else 0)
    if needed > room:
        raise InvalidRequest(
            f"{too_long(what, count, card)}, which leaves room for {room} new tokens, not {needed}"
        )
    most = min(most, room)
    return EncodedPrompt(token_ids, most, min(fewest, most), is_fixed)


def require_in_vocabulary(token_ids: list[int], card: ModelCard, what: str) -> None:
    if token_ids and not 0 <= min(token_ids) <= max(token_ids) < card.vocab_size:
        raise InvalidRequest(
            f"{what} holds a token id outside the vocabulary of '{card.name}' (0 to {card.vocab_size - 1})"
        )
