"""Runs what the batcher cannot through transformers' `generate`: other architectures, and sampled beams.

Each call is a coroutine on the engine's thread that gives way after every token, and between layers once
its time is up. A thread of its own would bring a second OpenMP team to fight the batcher's for the cores.
"""

import time
from collections import deque
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from transformers.modeling_layers import GradientCheckpointingLayer

from deployments.model.engine.decoding import advance
from deployments.model.engine.job import Job
from deployments.model.engine.kernels.reference import Kernels
from deployments.model.engine.sampler import NOT_FINITE, score_tokens, seed_at
from deployments.model.engine.sequence import Sequence
from deployments.shared.errors import InferenceFailed, public

MAX_RUNNING = 4  # each has a cache of its own, outside the memory budget
TIME_SLICE_S = 0.05
_BEAM_OPTIONS = {
    "num_beams",
    "num_return_sequences",
    "length_penalty",
    "early_stopping",
    "renormalize_logits",
}
_SAMPLING_OPTIONS = {"temperature", "top_p", "min_p", "top_h", "typical_p", "epsilon_cutoff", "eta_cutoff"}


@dataclass(eq=False)
class _Call:
    sequences: list[Sequence]  # one, or all those of one prompt in a beam search
    coroutine: greenlet


class Fallback:
    def __init__(self, model: Any) -> None:
        self._model = model
        # A request's options already hold the checkpoint's, and `generate` must not apply them again.
        model.generation_config = GenerationConfig()
        self._waiting: list[_Call] = []
        self._running: deque[_Call] = deque()
        self._current: _Call | None = None
        self._deadline = 0.0
        for module in model.modules():
            if isinstance(module, GradientCheckpointingLayer):
                module.register_forward_pre_hook(self._between_layers)

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    def add(self, job: Job) -> None:
        options = job.work.options
        run, size = (
            (self._search, options.num_return_sequences) if options.num_beams > 1 else (self._follow, 1)
        )
        for first in range(0, len(job.unfinished), size):
            sequences = job.unfinished[first : first + size]
            self._waiting.append(_Call(sequences, greenlet(partial(run, *sequences))))
        self._waiting.sort(key=lambda call: call.sequences[0].priority)

    def remove(self, sequence: Sequence) -> None:
        for calls in (self._running, self._waiting):
            if call := next((call for call in calls if sequence in call.sequences), None):
                calls.remove(call)
                call.coroutine.throw()
                return

    def step(self) -> list[Sequence]:
        """Gives one call its turn, and returns its sequences."""
        while self._waiting and len(self._running) < MAX_RUNNING:
            self._running.appendleft(self._waiting.pop(0))
        call = self._current = self._running[0]
        self._running.rotate(-1)
        self._deadline = time.monotonic() + TIME_SLICE_S
        try:
            call.coroutine.switch()
        except Exception as error:
            call.sequences[0].job.error = public(error)
        self._current = None
        return call.sequences

    def _between_layers(self, *_: object) -> None:
        if self._current and time.monotonic() > self._deadline:
            getcurrent().parent.switch()

    def _follow(self, sequence: Sequence) -> None:
        """`generate` keeps the model's cache, and is made to follow the tokens that our sampler picks."""

        def pick(_: Tensor, scores: Tensor) -> Tensor:
            advance([sequence], scores, Kernels(scores.device, scores.dtype))
            getcurrent().parent.switch()
            forced = torch.full_like(scores, -torch.inf)
            forced[0, sequence.tokens[-1]] = 0
            return forced

        self._score_prompt(sequence)
        self._generate(sequence, {}, LogitsProcessorList([pick]), StoppingCriteriaList())

    def _search(self, *sequences: Sequence) -> None:
        first = sequences[0]
        options = first.options

        def give_way(input_ids: Tensor, scores: Tensor) -> Tensor:
            if scores.isnan().any():
                raise InferenceFailed(NOT_FINITE)
            getcurrent().parent.switch()
            # Beam sampling draws from the global generator next, before anything else can run.
            cuda = scores.device.type == "cuda"
            generator = (
                torch.cuda.default_generators[scores.device.index] if cuda else torch.default_generator
            )
            generator.manual_seed(seed_at(first.job.work.seed, 0, input_ids.shape[1]))
            return scores

        def has_ended(input_ids: Tensor, *_: object, **__: object) -> Tensor:
            generated = input_ids[:, first.decoder_length :].tolist()
            if first.is_out_of_time:
                return input_ids.new_ones(len(generated), dtype=torch.bool)
            return torch.tensor([first.would_stop(tokens) for tokens in generated], device=input_ids.device)

        config = options.model_dump(include=_BEAM_OPTIONS)
        if not options.is_greedy:
            config |= options.model_dump(include=_SAMPLING_OPTIONS) | {
                "do_sample": True,
                "top_k": max(options.top_k, 0),
            }
        if options.eos_token_id and not options.ignore_eos:
            config |= {"eos_token_id": options.eos_token_id, "pad_token_id": options.eos_token_id[0]}
        processors = LogitsProcessorList([*first.processors, give_way])
        output = self._generate(first, config, processors, StoppingCriteriaList([has_ended]))
        lengths = (output.beam_indices >= 0).sum(1).tolist()
        for sequence, tokens, length in zip(sequences, output.sequences.tolist(), lengths, strict=True):
            self._score_prompt(sequence)
            self._replay(sequence, tokens[: first.decoder_length + length])

    def _generate(self, sequence: Sequence, config: dict[str, Any], processors: Any, criteria: Any) -> Any:
        inputs = _inputs(self._model, sequence.tokens, sequence.source)
        return self._model.generate(
            **inputs,
            generation_config=GenerationConfig(
                max_new_tokens=max(sequence.prompt.max_new_tokens - sequence.num_generated, 1),
                decoder_start_token_id=sequence.options.decoder_start_token_id,
                return_dict_in_generate=True,
                **config,
            ),
            logits_processor=processors,
            stopping_criteria=criteria,
        )

    def _replay(self, sequence: Sequence, tokens: list[int]) -> None:
        generated, scored = tokens[sequence.decoder_length :], None
        if (alternatives := sequence.options.logprobs) is not None:
            logits = stock_logits(self._model, tokens[:-1], sequence.source)[sequence.decoder_length - 1 :]
            scored = score_tokens(logits, generated, alternatives, sequence.vocabulary)
        sequence.finish_as(generated, scored)

    def _score_prompt(self, sequence: Sequence) -> None:
        if sequence.needs_every_state:
            sequence.score_prompt(stock_logits(self._model, sequence.prompt.token_ids[:-1], []))


def stock_logits(model: Any, tokens: list[int], source: list[int]) -> Tensor:
    """transformers' own forward pass: [tokens, vocabulary]."""
    return model(**_inputs(model, tokens, source), use_cache=False).logits[0]


def _inputs(model: Any, tokens: list[int], source: list[int]) -> dict[str, Tensor]:
    inputs = {"input_ids": source, "decoder_input_ids": tokens} if source else {"input_ids": tokens}
    tensors = {name: torch.tensor([ids], device=model.device) for name, ids in inputs.items()}
    return tensors | {"attention_mask": torch.ones_like(tensors["input_ids"])}
