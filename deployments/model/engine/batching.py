"""Continuous batching: each step schedules, runs the network and samples."""

import logging
from collections.abc import Iterable
from itertools import chain, islice

import numpy as np
import torch
from torch import Tensor

from deployments.model.engine.beams import BeamSearch, advance_searches
from deployments.model.engine.blocks import BLOCK_SIZE, BlockPool, blocks_for
from deployments.model.engine.decoding import advance
from deployments.model.engine.drafts import FREE_ROWS
from deployments.model.engine.isolation import isolated
from deployments.model.engine.job import Job
from deployments.model.engine.runner import Runner
from deployments.model.engine.scheduler import Chunk, Scheduler
from deployments.model.engine.sequence import Sequence
from deployments.model.engine.stack import Network
from deployments.model.engine.transfer import to_device
from deployments.shared.errors import InferenceFailed, InvalidRequest, public
from deployments.shared.options import GenerationOptions

logger = logging.getLogger("ray.serve")

_SCORED_AT_ONCE = 128  # prompt tokens: each needs a row as wide as the vocabulary
_Row = Sequence | BeamSearch


class Batcher:
    def __init__(
        self, network: Network, num_blocks: int, token_budget: int, max_running: int, longest_draft: int
    ) -> None:
        self.scheduler = Scheduler[_Row](BlockPool(num_blocks), token_budget, max_running)
        self._runner = Runner(network, num_blocks, max_running)
        self._head, self._kernels = network.head, network.kernels
        self._longest_draft = longest_draft
        self._rows: dict[Sequence, _Row] = {}  # a search is known by its first sequence

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    @staticmethod
    def can_run(options: GenerationOptions) -> bool:
        reports = options.logprobs is not None or options.prompt_logprobs
        return options.num_beams == 1 or (options.is_greedy and not reports and options.guidance_scale == 1)

    def add(self, job: Job) -> None:
        options, capacity = job.work.options, self.scheduler.pool.num_blocks
        rows: list[_Row] = list(job.unfinished)
        for sequence in job.unfinished:
            room = (capacity - blocks_for(len(sequence.source))) * BLOCK_SIZE - sequence.decoder_length
            if (
                not sequence.prompt.is_fixed
                and sequence.prompt.min_new_tokens < room < sequence.prompt.max_new_tokens
            ):
                sequence.prompt = sequence.prompt._replace(max_new_tokens=room)
            new = sequence.prompt.max_new_tokens
            needed = blocks_for(sequence.decoder_length + new) + blocks_for(len(sequence.source))
            if (needed := needed + (options.num_beams - 1) * (blocks_for(new) + 1)) > capacity:
                raise InvalidRequest(
                    f"The request needs room for {needed * BLOCK_SIZE} tokens, and the model's whole "
                    f"cache holds {capacity * BLOCK_SIZE}"
                )
            sequence.processors  # noqa: B018 - built here, where a failure is this job's alone
        if options.num_beams > 1:
            count = options.num_return_sequences
            rows = [BeamSearch(job.unfinished[first : first + count]) for first in range(0, len(rows), count)]
        for row in rows:
            self._rows[_sequences(row)[0]] = row
            self.scheduler.add(row)

    def remove(self, sequence: Sequence) -> None:
        if row := self._rows.pop(sequence, None):
            self.scheduler.remove(row)

    def step(self) -> list[Sequence]:
        """Returns the sequences that it worked on."""
        if not (chunks := self.scheduler.schedule()):
            return []
        if self._longest_draft:
            chunks = self._with_drafts(chunks)
        try:
            self._advance(chunks)
        except torch.OutOfMemoryError:
            self._back_off(chunks)
        except Exception as error:
            failure = public(error)
            for chunk in chunks:
                chunk.row.job.error = failure
        return [sequence for chunk in chunks for sequence in _sequences(chunk.row)]

    def _with_drafts(self, chunks: list[Chunk[_Row]]) -> list[Chunk[_Row]]:
        """Drafts fill at most a quarter of the budget, which keeps the time between tokens short."""
        size = sum((end - start) * row.width for row, start, end in chunks)
        num_free, room = (FREE_ROWS - size) // len(chunks), self.scheduler.token_budget // 4 - size
        for index, (row, _, end) in enumerate(chunks):
            if not isinstance(row, Sequence) or end < len(row.tokens):
                continue
            if draft := row.guess(min(self._longest_draft, room), num_free):
                chunks[index], room = self.scheduler.extend(chunks[index], draft), room - len(draft)
        return chunks

    def _advance(self, chunks: list[Chunk[_Row]]) -> None:
        hidden, places = self._runner.run(chunks)
        self.scheduler.commit([chunk for chunk in chunks if not chunk.row.draft])
        by_argmax: dict[Sequence, range] = {}
        by_logits: dict[Sequence, int] = {}
        searches: dict[BeamSearch, range] = {}
        for (row, start, end), place in zip(chunks, places, strict=True):
            if isinstance(row, BeamSearch):
                if end == len(row.tokens):
                    searches[row] = range(place.start, place.stop)
                continue
            if row.needs_every_state:
                with isolated(row.job):
                    self._score_prompt(row, hidden[place], start)
            if end >= len(row.tokens) and row.wants_argmax:
                by_argmax[row] = range(place.stop - 1 - len(row.draft), place.stop)
            elif end == len(row.tokens):
                by_logits[row] = place.stop - 1
        if by_argmax:
            likeliest = iter(self._head.argmax(_rows(hidden, by_argmax.values())).tolist())
            for sequence, indexes in by_argmax.items():
                own = list(islice(likeliest, len(indexes)))
                with isolated(sequence.job):
                    if not sequence.take_likeliest(own):
                        by_logits[sequence] = indexes[0]
        if by_logits:
            advance(list(by_logits), self._head.logits(_rows(hidden, [by_logits.values()])), self._kernels)
        self.scheduler.commit([chunk for chunk in chunks if chunk.row.draft])
        if searches:
            logits = self._head.logits(_rows(hidden, searches.values()))
            advance_searches(list(searches), logits, self.scheduler)

    def _score_prompt(self, sequence: Sequence, hidden: Tensor, start: int) -> None:
        # The state at one position predicts the token at the next.
        unscored = hidden[sequence.num_prompt_scored - 1 - start : sequence.decoder_length - 1 - start]
        for first in range(0, len(unscored), _SCORED_AT_ONCE):
            sequence.score_prompt(self._head.logits(unscored[first : first + _SCORED_AT_ONCE]))

    def _back_off(self, chunks: list[Chunk[_Row]]) -> None:
        """The device ran out of memory: sets the step's rows back, and takes smaller steps from now on."""
        scheduler = self.scheduler
        torch.cuda.empty_cache()
        if len(chunks) == 1 and (chunks[0].end - chunks[0].start == 1):
            chunks[0].row.job.error = InferenceFailed(
                "Even alone, the request does not fit in the device's memory"
            )
            return
        for chunk in reversed(chunks):
            if not _sequences(chunk.row)[0].finish_reason:
                scheduler.preempt(chunk.row)
        scheduler.token_budget = max(
            sum(end - start + (0 if start else len(row.source)) for row, start, end in chunks) // 2, 1
        )
        scheduler.max_running = min(scheduler.max_running, scheduler.token_budget)
        logger.warning(
            f"Out of memory: steps now take at most {scheduler.token_budget} tokens; see cache_gib"
        )


def _rows(hidden: Tensor, runs: Iterable[Iterable[int]]) -> Tensor:
    return hidden.index_select(0, to_device(np.fromiter(chain.from_iterable(runs), np.int64), hidden.device))


def _sequences(row: _Row) -> list[Sequence]:
    return row.sequences if isinstance(row, BeamSearch) else [row]
