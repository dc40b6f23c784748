"""Chooses a batch's tokens without waiting for the device. No row depends on another."""

import hashlib
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F

from deployments.model.engine.detokenizer import Vocabulary
from deployments.model.engine.kernels.reference import Kernels
from deployments.model.engine.transfer import to_device
from deployments.shared.errors import InferenceFailed
from deployments.shared.messages import Token
from deployments.shared.options import GenerationOptions
from deployments.shared.serialization import LOGPROB_FLOOR

_GROUP = 256
NOT_FINITE = "The model's scores for this input are not finite numbers"


def seed_at(seed: int, sequence: int, position: int) -> int:
    """Each draw has a seed of its own, so a sequence can be computed again from any point."""
    digest = hashlib.blake2b(f"{seed} {sequence} {position}".encode(), digest_size=7).digest()
    return int.from_bytes(digest)


def choose(scores: Tensor, options: list[GenerationOptions], seeds: list[int], kernels: Kernels) -> Tensor:
    """A token for each row of `scores` [rows, vocabulary]; -1 where none has a finite score."""
    sampled = [row for row, own in enumerate(options) if not own.is_greedy]
    if len(sampled) == len(options):
        return _draw(_distribution(scores, options, kernels), seeds)
    best, token_ids = scores.max(1)
    token_ids = token_ids.where(best.isfinite(), -1)
    if sampled:
        rows = to_device(sampled, scores.device)
        probabilities = _distribution(scores[rows], [options[row] for row in sampled], kernels)
        token_ids[rows] = _draw(probabilities, [seeds[row] for row in sampled])
    return token_ids


def _distribution(scores: Tensor, options: list[GenerationOptions], kernels: Kernels) -> Tensor:
    """Probabilities, not summing to one where a filter has removed some."""
    width = scores.shape[1]
    scores = scores / to_device([own.temperature for own in options], scores.device)[:, None]
    for row, own in enumerate(options):
        if own.top_h:
            scores[row] = transformers.TopHLogitsWarper(own.top_h)(None, scores[row : row + 1].nan_to_num())[
                0
            ]
    probabilities = scores.softmax(1)
    top_k = [own.top_k if 0 < own.top_k < width else width for own in options]
    top_p = [float(own.top_p) for own in options]
    if min(top_k) < width or min(top_p) < 1:
        kernels.keep_likeliest(probabilities, top_k, top_p)
    for row, own in enumerate(options):
        for keep in _rare_filters(own, scores.device):
            probabilities[row] = keep(None, probabilities[row : row + 1].log())[0].softmax(0)
    return probabilities


def _draw(probabilities: Tensor, seeds: list[int]) -> Tensor:
    """An exponential race among groups of tokens, then one inside the winning group.

    Rounding rarely changes a race, as it would a point on the cumulative distribution. Two small races
    need a hundredth of the random numbers of one over the vocabulary.
    """
    groups = F.pad(probabilities, (0, -probabilities.shape[1] % _GROUP)).unflatten(1, (-1, _GROUP))
    count = groups.shape[1] + _GROUP
    times = np.stack([np.random.default_rng(seed).standard_exponential(count, np.float32) for seed in seeds])
    outer, inner = to_device(times.clip(1e-30), groups.device).split([groups.shape[1], _GROUP], 1)
    speed, group = (groups.sum(2) / outer).max(1)
    member = (groups[torch.arange(len(groups), device=groups.device), group] / inner).argmax(1)
    return (group * _GROUP + member).where(speed > 0, -1)


def _rare_filters(options: GenerationOptions, device: torch.device) -> list[Any]:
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
    own = logprobs.gather(1, to_device(token_ids, logits.device)[:, None])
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
