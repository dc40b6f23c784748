"""How each task of `tasks.py` reads the model's output. Where transformers has a pipeline, that does it."""

from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional as F
from transformers.pipelines.text_classification import ClassificationFunction
from transformers.pipelines.token_classification import AggregationStrategy

from deployments.shared.cards import Head, ModelCard
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import Segment

MAX_MASKS = 64


class Reader:
    """What the readouts need of a model."""

    def __init__(self, card: ModelCard, model: Any, tokenizer: Any) -> None:
        self.card, self.tokenizer = card, tokenizer
        self.pipeline = cache(lambda kind: kind(model=model, tokenizer=tokenizer, device=model.device))


class Reading(NamedTuple):
    """One input, with the float32 output of each of its segments."""

    input: Any
    options: Any
    segments: list[Segment]
    outputs: list[Tensor]


def _embedding(_: Reader, reading: Reading) -> Any:
    (vector,), options = reading.outputs, reading.options
    normalize = options.normalize
    if options.dimensions:
        if options.dimensions > len(vector):
            raise InvalidRequest(
                f"Option 'dimensions' is {options.dimensions}, and the model has {len(vector)}"
            )
        # A model's unit vectors stay unit vectors, as OpenAI's do.
        normalize |= abs(float(vector.norm()) - 1) < 1e-4
        vector = vector[: options.dimensions]
    return (F.normalize(vector, dim=0) if normalize else vector).numpy()


def _raw_scores(reader: Reader, reading: Reading) -> Tensor:
    outputs = torch.stack(reading.outputs).double()
    if reader.card.head is Head.POOLED:
        return F.cosine_similarity(outputs[:1], outputs[1:])
    if outputs.shape[1] != 1:
        raise InvalidRequest(
            f"Model '{reader.card.name}' has {outputs.shape[1]} labels, and a score needs one"
        )
    return outputs[:, 0]


def _activated(reader: Reader, scores: Tensor) -> list[float]:
    return (scores.sigmoid() if reader.card.sigmoid_scores else scores).tolist()


def _rerank(reader: Reader, reading: Reading) -> Any:
    # Sorted before the sigmoid, which would round large logits to one score.
    raw, order = _raw_scores(reader, reading).sort(descending=True, stable=True)
    ranking = zip(order.tolist(), _activated(reader, raw), strict=True)
    return [{"index": index, "score": score} for index, score in ranking][: reading.options.top_n]


def _classification(reader: Reader, reading: Reading) -> Any:
    options = reading.options
    function = options.function_to_apply and ClassificationFunction(options.function_to_apply)
    ranked = {"top_k": options.top_k, "_legacy": False} if "top_k" in options.model_fields_set else {}
    pipeline = reader.pipeline(transformers.TextClassificationPipeline)
    return pipeline.postprocess({"logits": reading.outputs}, function, **ranked)


def _zero_shot(reader: Reader, reading: Reading) -> Any:
    outputs = [
        {"candidate_label": name, "sequence": reading.input, "logits": logits[None]}
        for name, logits in zip(reading.options.candidate_labels, reading.outputs, strict=True)
    ]
    return reader.pipeline(transformers.ZeroShotClassificationPipeline).postprocess(
        outputs, reading.options.multi_label
    )


def _entities(reader: Reader, reading: Reading) -> Any:
    outputs = [
        {
            "sentence": reading.input,
            "logits": logits[None],
            "input_ids": [segment.token_ids],
            "offset_mapping": [[place[:2] if place else (0, 0) for place in segment.places or ()]],
            "special_tokens_mask": torch.tensor([[not place for place in segment.places or ()]]),
        }
        for segment, logits in zip(reading.segments, reading.outputs, strict=True)
    ]
    strategy, pipeline = (
        AggregationStrategy(reading.options.aggregation_strategy),
        reader.pipeline(transformers.TokenClassificationPipeline),
    )
    return pipeline.postprocess(outputs, strategy, reading.options.ignore_labels)


def require_masks(reader: Reader, segment: Segment) -> None:
    """Checked before the model runs, since each mask takes a row as wide as the vocabulary."""
    if not 0 < segment.token_ids.count(reader.tokenizer.mask_token_id) <= MAX_MASKS:
        raise InvalidRequest(f"Each text must hold from 1 to {MAX_MASKS} of {reader.tokenizer.mask_token}")


def _fill_mask(reader: Reader, reading: Reading) -> Any:
    pipeline, options = reader.pipeline(transformers.FillMaskPipeline), reading.options
    input_ids, (masked,) = torch.tensor([reading.segments[0].token_ids]), reading.outputs
    # The pipeline reads only the masks' rows, so the rest of this memory is never touched.
    logits = torch.empty(*input_ids.shape, masked.shape[1])
    logits[input_ids == reader.tokenizer.mask_token_id] = masked
    try:
        targets = options.targets and pipeline.get_target_ids(options.targets)
    except ValueError:
        raise InvalidRequest("Option 'targets' holds no token of the model's") from None
    return pipeline.postprocess({"input_ids": input_ids, "logits": logits}, options.top_k, targets)


def _answer(_: Reader, reading: Reading) -> Any:
    """A span's score is the product of the probabilities of its two ends. Answers are whole words."""
    options, scores, no_answer = reading.options, dict[tuple[int, int], float](), 1.0
    for segment, logits in zip(reading.segments, reading.outputs, strict=True):
        # The first token stands for "no answer".
        positions = [0, *(position for position, place in enumerate(segment.places or ()) if place)]
        places = list(filter(None, segment.places or ()))
        starts, ends = logits[positions].softmax(0).T
        no_answer = min(no_answer, float(starts[0] * ends[0]))
        spans = torch.outer(starts[1:], ends[1:]).triu().tril(options.max_answer_len - 1).flatten()
        word_starts = {word: start for start, _, word in reversed(places)}
        word_ends = {word: end for _, end, word in places}
        best = spans.topk(min(2 * options.top_k + 10, int(spans.count_nonzero())))
        for score, index in zip(best.values.tolist(), best.indices.tolist(), strict=True):
            first, last = divmod(index, len(places))
            span = word_starts[places[first][2]], word_ends[places[last][2]]
            scores[span] = max(scores.get(span, 0), score)
    if options.handle_impossible_answer or not scores:
        scores[0, 0] = no_answer
    answers = [
        {"score": score, "start": start, "end": end, "answer": reading.input.context[start:end]}
        for (start, end), score in sorted(scores.items(), key=lambda item: -item[1])[: options.top_k]
    ]
    return answers[0] if options.top_k == 1 else answers


READOUTS: dict[str, Callable[[Reader, Reading], Any]] = {
    "embedding": _embedding,
    "rerank": _rerank,
    "sentence-similarity": lambda reader, reading: _activated(reader, _raw_scores(reader, reading)),
    "text-classification": _classification,
    "zero-shot-classification": _zero_shot,
    "token-classification": _entities,
    "fill-mask": _fill_mask,
    "feature-extraction": lambda _, reading: np.asarray(reading.outputs[0][None]),
    "question-answering": _answer,
}
