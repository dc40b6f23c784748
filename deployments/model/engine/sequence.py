"""Each sequence that a request generates."""

import time
from functools import cached_property
from typing import Any

from torch import Tensor
from transformers import LogitsProcessorList

from deployments.model.engine.detokenizer import Detokenizer, StopStrings, Vocabulary
from deployments.model.engine.drafts import History
from deployments.model.engine.job import Job
from deployments.model.engine.processors import MinTokens, build_processors
from deployments.model.engine.sampler import score_tokens
from deployments.model.engine.scheduler import Row
from deployments.shared.messages import Completion, FinishReason, Token


class Sequence(Row):
    """Decides when generation ends, and turns its tokens into the job's output."""

    def __init__(self, job: Job, index: int, model: Any, vocabulary: Vocabulary) -> None:
        generation = job.work
        options = self.options = generation.options
        self.job, self.index = job, index
        self.prompt = generation.prompts[index // options.num_return_sequences]
        start = options.decoder_start_token_id if model.config.is_encoder_decoder else None
        super().__init__(
            tokens=list(self.prompt.token_ids) if start is None else [start],
            source=[] if start is None else self.prompt.token_ids,
            priority=generation.priority,
        )
        self.decoder_length = len(self.tokens)
        self.finish_reason: FinishReason | None = None
        self.vocabulary = vocabulary
        self._model = model
        self._detokenizer = self._new_detokenizer()
        self._stops = StopStrings(options.stop_strings, options.include_stop_string)
        self._part = Completion(index)
        # How many of the prompt's tokens are reported. Nothing predicts the first, or an encoder's.
        self.num_prompt_scored = len(self.prompt.token_ids)
        if options.prompt_logprobs:
            self.num_prompt_scored = len(self.source) or 1
            self._part.prompt_tokens = list(
                map(vocabulary.token, self.prompt.token_ids[: self.num_prompt_scored])
            )

        if sent := generation.sent.get(index):
            self._replay(sent)

    @cached_property
    def processors(self) -> LogitsProcessorList:
        return build_processors(self._model, self.vocabulary, self.options, self.prompt, self.decoder_length)

    @cached_property
    def wants_argmax(self) -> bool:
        """The likeliest token is all that it needs from the output head, unless it must not end yet."""
        plain = self.options.is_greedy and all(
            isinstance(processor, MinTokens) for processor in self.processors
        )
        return plain and self.options.logprobs is None and self.prompt.max_new_tokens > 0

    @cached_property
    def _history(self) -> History:
        return History(self.source, self.tokens)

    def guess(self, most: int, num_free: int) -> list[int]:
        if not self.wants_argmax or self.needs_every_state:
            return []
        return self._history.draft(min(most, self.prompt.max_new_tokens - self.num_generated - 1), num_free)

    def take_likeliest(self, token_ids: list[int]) -> bool:
        """The likeliest after its last token, and after each of its draft's. False if it can take none."""
        before = len(self.tokens)
        for token_id, guess in zip(token_ids, (*self.draft, None), strict=True):
            is_early_end = (
                token_id in self.options.eos_token_id and self.num_generated < self.prompt.min_new_tokens
            )
            if token_id < 0 or is_early_end:
                break
            self.append(token_id)
            if token_id != guess or self.finish_reason:
                break
        return len(self.tokens) > before

    @property
    def is_out_of_time(self) -> bool:
        limit = self.options.max_time
        return limit is not None and time.monotonic() - self.job.arrived > limit

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.decoder_length

    @property
    def needs_every_state(self) -> bool:
        return self.num_prompt_scored < len(self.prompt.token_ids)

    def score_prompt(self, logits: Tensor) -> None:
        """Takes the logits that predict the prompt's next unscored tokens."""
        token_ids = self.prompt.token_ids[self.num_prompt_scored :][: len(logits)]
        self._part.prompt_tokens += score_tokens(
            logits, token_ids, self.options.logprobs or 0, self.vocabulary
        )
        self.num_prompt_scored += len(token_ids)

    def append(self, token_id: int, scored: Token | None = None) -> None:
        options, part, job = self.options, self._part, self.job
        self.tokens.append(token_id)
        part.token_ids.append(token_id)
        if scored:
            part.tokens.append(scored._replace(alternatives=scored.alternatives[: options.logprobs]))
        job.num_generated += 1
        job.first_token = job.first_token or time.monotonic()
        self._detokenizer.add(token_id)
        if token_id in options.eos_token_id and not options.ignore_eos:
            self.report(FinishReason.EOS)
        elif self.num_generated >= self.prompt.max_new_tokens:
            self.report(FinishReason.LENGTH)
        elif options.num_beams == 1 and self.is_out_of_time:
            self.report(FinishReason.TIME)
        elif self.job.stream or options.stop_strings:
            self.report(None)

    def finish_as(self, generated: list[int], scored: list[Token] | None = None) -> None:
        """Takes a finished beam's tokens, makes their text and applies stop strings."""
        for position, token_id in enumerate(generated[: self.prompt.max_new_tokens]):
            if not self.finish_reason:
                self.append(token_id, scored[position] if scored else None)
        if not self.finish_reason:
            self.report(FinishReason.TIME if self.is_out_of_time else FinishReason.LENGTH)

    def would_stop(self, generated: list[int]) -> bool:
        """Whether these tokens, had they been generated, would hold a stop string."""
        if not self.options.stop_strings or len(generated) < self.prompt.min_new_tokens:
            return False
        detokenizer = self._new_detokenizer()
        exempt = max(self.prompt.min_new_tokens - 1, 0)
        for tokens in (generated[:exempt], generated[exempt:]):
            for token_id in tokens:
                detokenizer.add(token_id)
            text = detokenizer.take(final=False)
        return any(stop in text for stop in self.options.stop_strings)

    def _new_detokenizer(self) -> Detokenizer:
        context = [] if self.source else self.prompt.token_ids
        return Detokenizer(self.vocabulary, context, self.options.skip_special_tokens)

    def report(self, reason: FinishReason | None) -> None:
        """Turns the new tokens into text. A reason, or a stop string in that text, ends the sequence."""
        text = self._detokenizer.take(final=reason is not None)
        if self.options.stop_strings and self.num_generated >= self.prompt.min_new_tokens:
            text, stopped = self._stops.feed(text, final=reason is not None)
            reason = FinishReason.STOP if stopped else reason
        self._part.text += text
        self.finish_reason = self._part.finish_reason = reason
        if reason or self.job.stream:
            self.job.output.append(self._part)
            self._part = Completion(self.index)

    def _replay(self, sent: list[int]) -> None:
        """Comes to the state that another replica had after these tokens, and says nothing of them again."""
        self.num_prompt_scored, num_parts = len(self.prompt.token_ids), len(self.job.output)
        for token_id in sent:
            self.append(token_id)
        del self.job.output[num_parts:]
