"""Beam search on the paged cache, with the scoring and the stopping rule of transformers' `generate`."""

import torch
from torch import Tensor

from deployments.model.engine.decoding import no_token
from deployments.model.engine.isolation import isolated
from deployments.model.engine.processors import apply
from deployments.model.engine.scheduler import Row, Scheduler
from deployments.model.engine.sequence import Sequence
from deployments.model.engine.transfer import to_device

_STRETCH = 64


class BeamSearch(Row):
    """One prompt's search. When it ends, its best hypotheses become its `sequences`."""

    def __init__(self, sequences: list[Sequence]) -> None:
        self.sequences, first = sequences, sequences[0]
        self.job, self.options = first.job, first.options
        super().__init__(
            tokens=[], source=first.source, priority=first.priority, width=self.options.num_beams
        )
        self._end_ids = [] if self.options.ignore_eos else self.options.eos_token_id
        # Enough that `width` of them go on, even if every end token of every beam is among the best.
        self.num_candidates = max(2, 1 + len(self._end_ids)) * self.width
        self.set_back()

    def set_back(self) -> None:
        self.tokens = list(self.sequences[0].tokens)
        self.scores = [0.0]
        self._finished: list[tuple[float, list[int]]] = []

    def extend(self, candidates: list[tuple[float, int, int]], scheduler: Scheduler) -> None:
        """Takes the best (score, beam, token) in order."""
        first, options, beams = self.sequences[0], self.options, self.beams
        length = len(self.tokens) + 1 - first.decoder_length
        is_last = length >= first.prompt.max_new_tokens or first.is_out_of_time
        going_on = []
        for rank, (score, beam, token_id) in enumerate(candidates):
            generated = [*beams[beam].tokens[first.decoder_length :], token_id]
            if not (is_last or token_id in self._end_ids or first.would_stop(generated)):
                going_on.append((score, beam, token_id))
                if len(going_on) == self.width:
                    break
            elif rank < self.width:
                self._finished.append((score / length**options.length_penalty, generated))
        self._finished = sorted(self._finished, key=lambda hypothesis: -hypothesis[0])[: self.width]
        if going_on and self._may_improve(going_on[0][0], length):
            self.scores = [score for score, _, _ in going_on]
            scheduler.branch(self, [(beam, token_id) for _, beam, token_id in going_on])
            return
        for index, sequence in enumerate(self.sequences):
            sequence.finish_as(self._finished[min(index, len(self._finished) - 1)][1])

    def _may_improve(self, best: float, length: int) -> bool:
        options = self.options
        if len(self._finished) < self.width:
            return True
        if options.early_stopping == "never" and options.length_penalty > 0:
            length = self.sequences[0].prompt.max_new_tokens
        return (
            options.early_stopping is not True
            and best / length**options.length_penalty > self._finished[-1][0]
        )


def advance_searches(searches: list[BeamSearch], logits: Tensor, scheduler: Scheduler) -> None:
    """`logits` has a row for each beam of each search."""
    sizes = [len(search.beams) for search in searches]
    scores = logits.log_softmax(1)
    for search, own in zip(searches, scores.split(sizes), strict=True):
        with isolated(search.job):
            if processors := search.sequences[0].processors:
                own[:] = apply(processors, to_device([beam.tokens for beam in search.beams], own.device), own)
            if search.options.renormalize_logits:
                own[:] = own.log_softmax(1)
    best, token_ids = _top(scores, min(max(search.num_candidates for search in searches), scores.shape[1]))
    best += to_device([score for search in searches for score in search.scores], best.device)[:, None]
    rows = zip(best.tolist(), token_ids.tolist(), strict=True)
    for search, own in zip(searches, logits.split(sizes), strict=True):
        candidates = [
            (score, beam, token_id)
            for beam in range(len(own))
            for score, token_id in zip(*next(rows), strict=True)
            if score != -torch.inf
        ]
        if not candidates or any(score != score for score, _, _ in candidates):
            search.job.error = no_token(own)
        if not search.job.error:
            with isolated(search.job):
                search.extend(sorted(candidates, key=lambda c: -c[0])[: search.num_candidates], scheduler)


def _top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk` over only the stretches with the highest peaks, and the odd end: several times faster."""
    (rows, width), device = scores.shape, scores.device
    if width < 4 * count * _STRETCH:
        return scores.topk(count)
    starts = scores.unfold(1, _STRETCH, _STRETCH).amax(2).topk(count).indices * _STRETCH
    end = torch.arange(width - width % _STRETCH, width, device=device).expand(rows, -1)
    columns = torch.cat(((starts[:, :, None] + torch.arange(_STRETCH, device=device)).flatten(1), end), 1)
    best, places = scores.gather(1, columns).topk(count)
    return best, columns.gather(1, places)
