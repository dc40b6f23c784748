"""Continuous batching: each step schedules, runs the network and samples."""

from collections.abc import Callable

from torch import Tensor

from deployments.model.engine.blocks import BLOCK_SIZE, BlockPool, blocks_for
from deployments.model.engine.runner import Runner
from deployments.model.engine.sampler import NOT_FINITE
from deployments.model.engine.scheduler import Chunk, Scheduler
from deployments.model.engine.sequence import Job, Sequence
from deployments.model.engine.stack import Network
from deployments.shared.errors import InferenceFailed, InvalidRequest, public

_SCORED_AT_ONCE = 128  # prompt tokens: each needs a row as wide as the vocabulary


class Batcher:
    def __init__(self, network: Network, num_blocks: int, token_budget: int, max_running: int) -> None:
        self.scheduler = Scheduler[Sequence](BlockPool(num_blocks), token_budget, max_running)
        self._runner = Runner(network, num_blocks)
        self._head = network.head

    @property
    def has_work(self) -> bool:
        return self.scheduler.has_work

    def add(self, job: Job) -> None:
        capacity = self.scheduler.pool.num_blocks
        for sequence in job.unfinished:
            longest = sequence.decoder_length + sequence.prompt.max_new_tokens
            if (needed := blocks_for(longest) + blocks_for(len(sequence.source))) > capacity:
                raise InvalidRequest(
                    f"The request needs room for {needed * BLOCK_SIZE} tokens, and the model's whole "
                    f"cache holds {capacity * BLOCK_SIZE}"
                )
        for sequence in job.unfinished:
            self.scheduler.add(sequence)

    def remove(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)

    def step(self) -> list[Sequence]:
        """Returns the sequences that it worked on."""
        chunks = self.scheduler.schedule()
        try:
            self._advance(chunks)
        except Exception as error:
            failure = public(error)
            for chunk in chunks:
                chunk.row.job.error = failure
        return [chunk.row for chunk in chunks]

    def _advance(self, chunks: list[Chunk[Sequence]]) -> None:
        hidden, offsets = self._runner.run(chunks)
        by_argmax: dict[Sequence, int] = {}
        by_logits: dict[Sequence, int] = {}
        for (sequence, start, end), offset in zip(chunks, offsets, strict=True):
            if sequence.needs_prompt_scores:
                _isolated(self._score_prompt, sequence, hidden[offset : offset + end - start], start)
            if end == len(sequence.tokens):
                (by_argmax if sequence.is_argmax else by_logits)[sequence] = offset + end - start - 1
        if by_argmax:
            tokens = self._head.argmax(hidden[list(by_argmax.values())])
            for sequence, token_id in zip(by_argmax, tokens, strict=True):
                if token_id is None:
                    sequence.job.error = InferenceFailed(NOT_FINITE)
                else:
                    _isolated(Sequence.append, sequence, token_id)
        if by_logits:
            for sequence, logits in zip(
                by_logits, self._head.logits(hidden[list(by_logits.values())]), strict=True
            ):
                _isolated(Sequence.sample, sequence, logits)

    def _score_prompt(self, sequence: Sequence, hidden: Tensor, start: int) -> None:
        # The state at one position predicts the token at the next.
        unscored = hidden[sequence.num_prompt_scored - 1 - start : sequence.decoder_length - 1 - start]
        for first in range(0, len(unscored), _SCORED_AT_ONCE):
            sequence.score_prompt(self._head.logits(unscored[first : first + _SCORED_AT_ONCE]))


def _isolated(action: Callable[..., None], sequence: Sequence, *args: object) -> None:
    """One sequence's failure ends its own job and no other."""
    try:
        action(sequence, *args)
    except Exception as error:
        sequence.job.error = public(error)
