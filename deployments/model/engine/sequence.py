"""A request inside the engine, and each sequence that it generates."""

import time
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch import Tensor

from deployments.model.engine.detokenizer import Detokenizer, StopStrings, Vocabulary
from deployments.model.engine.processors import build_processors
from deployments.model.engine.sampler import Sampler, score_tokens, seed_at
from deployments.model.engine.scheduler import Row
from deployments.shared.errors import HeadraceError
from deployments.shared.messages import Completion, FinishReason, Generation, Token


@dataclass(eq=False)
class Job:
    generation: Generation
    stream: bool = False
    started: float = field(default_factory=time.monotonic)
    # The engine fills these. Its caller takes `output` after each step.
    output: list[Completion] = field(default_factory=list)
    error: HeadraceError | None = None
    unfinished: list["Sequence"] = field(default_factory=list)

    @property
    def is_out_of_time(self) -> bool:
        limit = self.generation.options.max_time
        return limit is not None and time.monotonic() - self.started > limit


class Sequence(Row):
    """Decides when generation ends, and turns its tokens into the job's output."""

    def __init__(self, job: Job, index: int, model: Any, vocabulary: Vocabulary) -> None:
        generation = job.generation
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

    @cached_property
    def sampler(self) -> Sampler:
        processors = build_processors(self._model, self.options, self.prompt, self.decoder_length)
        return Sampler(self.options, processors, self._model.device)

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.decoder_length

    @property
    def is_argmax(self) -> bool:
        """The likeliest token is all that this sequence needs from the output head."""
        return (
            self.sampler.is_plain_greedy and self.options.logprobs is None and self.prompt.max_new_tokens > 0
        )

    @property
    def needs_prompt_scores(self) -> bool:
        return self.num_prompt_scored < len(self.prompt.token_ids)

    def score_prompt(self, logits: Tensor) -> None:
        """Takes the logits that predict the prompt's next unscored tokens."""
        token_ids = self.prompt.token_ids[self.num_prompt_scored :][: len(logits)]
        self._part.prompt_tokens += self._score(logits, token_ids)
        self.num_prompt_scored += len(token_ids)

    def sample(self, logits: Tensor) -> None:
        """Chooses and appends the next token, from the model's `logits` [vocabulary]."""
        if not self.prompt.max_new_tokens:
            self.report(FinishReason.LENGTH)
            return
        # The seed leaves out the prompt's place, so that a prompt gives the same in a batch as alone.
        seed = seed_at(
            self.job.generation.seed, self.index % self.options.num_return_sequences, self.num_generated
        )
        self.append(self.sampler(logits, self.tokens, seed), logits)

    def append(self, token_id: int, logits: Tensor | None = None) -> None:
        options, part = self.options, self._part
        self.tokens.append(token_id)
        part.token_ids.append(token_id)
        if logits is not None and options.logprobs is not None:
            part.tokens += self._score(logits[None], [token_id])
        self._detokenizer.add(token_id)
        if token_id in options.eos_token_id and not options.ignore_eos:
            self.report(FinishReason.EOS)
        elif self.num_generated >= self.prompt.max_new_tokens:
            self.report(FinishReason.LENGTH)
        elif options.num_beams == 1 and self.job.is_out_of_time:
            self.report(FinishReason.TIME)
        elif self.job.stream or options.stop_strings:
            self.report(None)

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

    def _score(self, logits: Tensor, token_ids: list[int]) -> list[Token]:
        return score_tokens(logits, token_ids, self.options.logprobs or 0, self.vocabulary)
