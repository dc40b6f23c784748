"""Chooses one sequence's tokens. Nothing here depends on the rest of the batch."""

import hashlib
from collections.abc import Callable

import torch
import transformers
from torch import Tensor

from deployments.model.engine.detokenizer import Vocabulary
from deployments.shared.errors import InferenceFailed, InvalidRequest
from deployments.shared.messages import Token
from deployments.shared.options import GenerationOptions
from deployments.shared.serialization import LOGPROB_FLOOR

Processor = Callable[[Tensor | None, Tensor], Tensor]
NOT_FINITE = "The model's scores for this input are not finite numbers"


def seed_at(seed: int, sequence: int, position: int) -> int:
    """Each draw has a seed of its own, so a sequence can be computed again from any point."""
    digest = hashlib.blake2b(f"{seed} {sequence} {position}".encode(), digest_size=7).digest()
    return int.from_bytes(digest)


class Sampler:
    def __init__(self, options: GenerationOptions, processors: list[Processor], device: torch.device) -> None:
        self._options = options
        self._processors = processors
        self.is_plain_greedy = options.is_greedy and not processors
        if not options.is_greedy:
            self._generator = torch.Generator(device)
            self._filters = _rare_filters(options, device)

    def __call__(self, logits: Tensor, tokens: list[int], seed: int) -> int:
        """The token to follow `tokens`, from the model's `logits` [vocabulary]."""
        scores = logits
        if self._processors:
            input_ids, scores = torch.tensor([tokens], device=logits.device), logits[None]
            for processor in self._processors:
                scores = processor(input_ids, scores)
            scores = scores[0]
        best = scores.max()
        if not best.isfinite():
            if logits.isfinite().all():
                raise InvalidRequest("The options leave no token that may be generated")
            raise InferenceFailed(NOT_FINITE)
        if self._options.is_greedy:
            return int(scores.argmax())
        scores, token_ids = self._candidates((scores - best) / self._options.temperature)
        # An exponential race: unlike a point on the cumulative distribution, rounding rarely moves it.
        self._generator.manual_seed(seed)
        noise = torch.rand(len(scores), generator=self._generator, device=scores.device)
        winner = (scores - noise.clamp_(min=1e-30).log_().neg_().log_()).argmax()
        return int(winner if token_ids is None else token_ids[winner])

    def _candidates(self, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scores that survive the filters, and their ids unless they are the whole vocabulary."""
        options, token_ids = self._options, None
        if options.top_h:
            scores = transformers.TopHLogitsWarper(options.top_h)(None, scores[None])[0]
        if 0 < options.top_k < len(scores):
            scores, token_ids = scores.topk(options.top_k)
        if options.top_p < 1:
            probabilities = scores.softmax(0)
            if token_ids is None:
                # Tokens below this hold less than 1 - top_p together, so they need no sorting.
                kept = (probabilities >= (1 - options.top_p) / (2 * len(scores))).nonzero()[:, 0]
                probabilities, order = probabilities[kept].sort(descending=True)
                token_ids = kept[order]
                scores = scores[token_ids]
            count = 1 + int((probabilities.cumsum(0)[:-1] < options.top_p).sum())
            scores, token_ids = scores[:count], token_ids[:count]
        for keep in self._filters:
            scores = keep(None, scores[None])[0]
        return scores, token_ids


def _rare_filters(options: GenerationOptions, device: torch.device) -> list[Processor]:
    """They look at scores alone, so they work as well on the candidates as on the vocabulary."""
    filters = []
    if options.min_p:
        filters.append(transformers.MinPLogitsWarper(options.min_p))
    if options.typical_p < 1:
        filters.append(transformers.TypicalLogitsWarper(options.typical_p))
    if options.epsilon_cutoff:
        filters.append(transformers.EpsilonLogitsWarper(options.epsilon_cutoff))
    if options.eta_cutoff:
        filters.append(transformers.EtaLogitsWarper(options.eta_cutoff, device=device))
    return filters


def score_tokens(
    logits: Tensor, token_ids: list[int], alternatives: int, vocabulary: Vocabulary
) -> list[Token]:
    """Each token with its log-probability under the row of `logits` [tokens, vocabulary] that predicts it."""
    logprobs = logits.float().log_softmax(-1)
    own = logprobs.gather(1, torch.tensor(token_ids, device=logits.device)[:, None])
    if own.isnan().any():
        raise InferenceFailed(NOT_FINITE)

    def scored(token_id: int, logprob: float, rank: int) -> Token:
        return vocabulary.token(token_id)._replace(logprob=max(logprob, LOGPROB_FLOOR), rank=rank)

    ranks = (logprobs > own).count_nonzero(1) + 1
    tokens = list(map(scored, token_ids, own[:, 0].tolist(), ranks.tolist()))
    if not alternatives:
        return tokens
    values, ids = logprobs.topk(min(alternatives, logprobs.shape[1]))
    return [
        token._replace(alternatives=tuple(map(scored, top_ids, top_values, range(1, alternatives + 1))))
        for token, top_ids, top_values in zip(tokens, ids.tolist(), values.tolist(), strict=True)
    ]
