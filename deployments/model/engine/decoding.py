"""From a step's logits to each sequence's next token."""

from torch import Tensor

from deployments.model.engine import sampler
from deployments.model.engine.isolation import isolated
from deployments.model.engine.kernels.reference import Kernels
from deployments.model.engine.processors import apply
from deployments.model.engine.sampler import NOT_FINITE, score_tokens, seed_at
from deployments.model.engine.sequence import Sequence
from deployments.model.engine.transfer import to_device
from deployments.shared.errors import HeadraceError, InferenceFailed, InvalidRequest
from deployments.shared.messages import FinishReason, Token


def advance(sequences: list[Sequence], logits: Tensor, kernels: Kernels) -> None:
    """Chooses and appends each sequence's next token, from its row of the model's `logits`."""
    scores = logits.clone() if any(sequence.processors for sequence in sequences) else logits
    for row, sequence in enumerate(sequences):
        if sequence.processors:
            with isolated(sequence.job):
                input_ids = to_device([sequence.tokens], logits.device)
                scores[row] = apply(sequence.processors, input_ids, scores[row : row + 1])[0]
    # The seed leaves out the prompt's place, so that a prompt gives the same in a batch as alone.
    seeds = [
        seed_at(
            sequence.job.work.seed,
            sequence.index % sequence.options.num_return_sequences,
            sequence.num_generated,
        )
        for sequence in sequences
    ]
    token_ids = sampler.choose(scores, [sequence.options for sequence in sequences], seeds, kernels).tolist()

    scored: dict[int, Token] = {}
    if rows := [
        row for row, s in enumerate(sequences) if s.options.logprobs is not None and token_ids[row] >= 0
    ]:
        most = max(sequences[row].options.logprobs or 0 for row in rows)
        tokens = score_tokens(logits[rows], [token_ids[row] for row in rows], most, sequences[0].vocabulary)
        scored = dict(zip(rows, tokens, strict=True))
    for row, (sequence, token_id) in enumerate(zip(sequences, token_ids, strict=True)):
        if sequence.job.error:
            continue
        if not sequence.prompt.max_new_tokens:
            sequence.report(FinishReason.LENGTH)
        elif token_id < 0:
            sequence.job.error = no_token(logits[row])
        else:
            with isolated(sequence.job):
                sequence.append(token_id, scored.get(row))


def no_token(logits: Tensor) -> HeadraceError:
    if logits.isfinite().all():
        return InvalidRequest("The options leave no token that may be generated")
    return InferenceFailed(NOT_FINITE)
