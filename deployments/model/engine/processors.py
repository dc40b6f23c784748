"""Builds a request's logits processors: transformers' own, and ours for the options that it lacks."""

from typing import Any

import numpy as np
import torch
from llguidance import LLMatcher
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

from deployments.model.engine.detokenizer import Vocabulary
from deployments.model.engine.transfer import to_device
from deployments.shared.errors import InvalidRequest
from deployments.shared.grammar import grammar_of
from deployments.shared.messages import EncodedPrompt
from deployments.shared.options import GenerationOptions

_NEUTRAL = GenerationOptions()
_BY_TRANSFORMERS = (
    "bad_words_ids",
    "begin_suppress_tokens",
    "encoder_no_repeat_ngram_size",
    "encoder_repetition_penalty",
    "exponential_decay_length_penalty",
    "forced_bos_token_id",
    "forced_eos_token_id",
    "guidance_scale",
    "no_repeat_ngram_size",
    "remove_invalid_values",
    "repetition_penalty",
    "suppress_tokens",
)


def build_processors(
    model: Any, vocabulary: Vocabulary, options: GenerationOptions, prompt: EncodedPrompt, decoder_length: int
) -> LogitsProcessorList:
    """All that changes scores before temperature, in `generate`'s order. Empty for most requests."""
    processors = LogitsProcessorList()
    if prompt.min_new_tokens and options.eos_token_id:
        processors.append(MinTokens(decoder_length + prompt.min_new_tokens, options.eos_token_id))
    if options.presence_penalty or options.frequency_penalty:
        processors.append(_CountPenalty(options.presence_penalty, options.frequency_penalty, decoder_length))
    if options.logit_bias:
        processors.append(_LogitBias(options.logit_bias, model.device))

    given = {
        name: value
        for name in _BY_TRANSFORMERS
        if (value := getattr(options, name)) != getattr(_NEUTRAL, name)
    }
    if options.sequence_bias:
        given["sequence_bias"] = {tuple(phrase): bias for phrase, bias in options.sequence_bias}
    if options.ignore_eos or not options.eos_token_id:
        given.pop("exponential_decay_length_penalty", None)
        given.pop("forced_eos_token_id", None)
    if given:
        try:
            config = GenerationConfig(
                max_length=decoder_length + prompt.max_new_tokens, use_cache=True, **given
            )
        except ValueError as error:
            raise InvalidRequest(f"The options contradict each other: {error}") from None
        # The two private names here are our only contact with the insides of `generate`.
        eos = options.eos_token_id
        config._eos_token_tensor = torch.tensor(eos, device=model.device) if eos else None
        source = torch.tensor([prompt.token_ids], device=model.device)
        processors += model._get_logits_processor(config, decoder_length, source, device=model.device)
    if options.json_schema is not None:
        processors.append(_Grammar(options, vocabulary, decoder_length))
    return processors


def apply(processors: LogitsProcessorList, input_ids: Tensor, scores: Tensor) -> Tensor:
    """Calling the list itself inspects each processor's signature, which costs more than most of them."""
    for processor in processors:
        scores = processor(input_ids, scores)
    return scores


class MinTokens:
    def __init__(self, min_length: int, end_ids: list[int]) -> None:
        self._min_length, self._end_ids = min_length, end_ids

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if input_ids.shape[1] < self._min_length:
            scores[:, self._end_ids] = -torch.inf
        return scores


class _Grammar:
    """Allows only tokens that keep the text on the way to JSON that fits the schema."""

    def __init__(self, options: GenerationOptions, vocabulary: Vocabulary, start: int) -> None:
        tokenizer = vocabulary.for_grammars(tuple(options.eos_token_id))
        self._matcher = LLMatcher(tokenizer, grammar_of(options.json_schema), log_level=0)
        self._num_consumed = start

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        self._matcher.consume_tokens(input_ids[0, self._num_consumed :].tolist())
        self._num_consumed = input_ids.shape[1]
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            cause = self._matcher.get_error().partition("\n")[0]
            raise InvalidRequest(f"The model cannot follow the JSON schema: {cause[:300]}")
        allowed = np.unpackbits(mask, count=scores.shape[1], bitorder="little").view(bool)
        return scores.where(to_device(allowed, scores.device), -torch.inf)


class _CountPenalty:
    """OpenAI's penalties, which count generated tokens only."""

    def __init__(self, presence: float, frequency: float, start: int) -> None:
        self._presence, self._frequency, self._start = presence, frequency, start

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        generated = input_ids[:, self._start :]
        scores = scores.scatter(1, generated, scores.gather(1, generated) - self._presence)
        return scores.scatter_add_(1, generated, scores.new_full(generated.shape, -self._frequency))


class _LogitBias:
    def __init__(self, biases: dict[int, float], device: torch.device) -> None:
        self._token_ids = torch.tensor(list(biases), device=device)
        self._biases = torch.tensor(list(biases.values()), device=device)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        return scores.index_add(1, self._token_ids, self._biases.expand(len(scores), -1))
