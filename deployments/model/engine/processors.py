"""Builds a request's logits processors: transformers' own, and ours for the options that it lacks."""

from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList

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
    model: Any, options: GenerationOptions, prompt: EncodedPrompt, decoder_length: int
) -> LogitsProcessorList:
    """All that changes scores before temperature, in `generate`'s order. Empty for most requests."""
    processors = LogitsProcessorList()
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
    if prompt.min_new_tokens:
        given["min_new_tokens"] = prompt.min_new_tokens
    if given:
        config = GenerationConfig(max_length=decoder_length + prompt.max_new_tokens, use_cache=True, **given)
        # The two private names here are our only contact with the insides of `generate`.
        eos = options.eos_token_id
        config._eos_token_tensor = torch.tensor(eos, device=model.device) if eos else None
        source = torch.tensor([prompt.token_ids], device=model.device)
        processors += model._get_logits_processor(config, decoder_length, source, device=model.device)
    return processors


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
