"""From a request to work that a model can do without looking anything up."""

from dataclasses import replace
from typing import Any

from deployments.shared import planning
from deployments.shared.cards import Head, ModelCard
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import (
    Analysed,
    Analysis,
    Generation,
    GenerationRequest,
    Priority,
    Request,
    TaskRequest,
    Work,
)
from deployments.shared.serialization import as_text
from deployments.shared.tasks import TOKENIZATION, find_task
from deployments.shared.tokenizing import BareTokenizer, PromptEncoder, SegmentEncoder

MAX_VECTORS = 2**14  # for a task that gives one for each token


class Preparer:
    def __init__(self, card: ModelCard, tokenizer: Any = None) -> None:
        if tokenizer is None:
            # Imported here, so that the tokenizer's process can first keep transformers from loading torch.
            from transformers import AutoTokenizer

            tokenizer = AutoTokenizer.from_pretrained(**card.checkpoint.arguments())
        self._card, self._tokenizer = card, tokenizer
        self._prompts = PromptEncoder(tokenizer, card)
        if not card.generates:
            self._segments = SegmentEncoder(tokenizer, card)

    def portable(self) -> "Preparer | None":
        """One for another process, which needs no transformers there, and has no chat template."""
        bare = BareTokenizer.of(self._tokenizer)
        return Preparer(self._card, bare) if bare else None

    def prepare(self, request: Request, priority: Priority) -> Work | Analysed:
        # During a rolling change the caller's card may be of another revision than this tokenizer.
        request = replace(request, card=self._card)
        if isinstance(request, GenerationRequest):
            return self._generation(request, priority)
        if request.task == TOKENIZATION:
            pieces, count = self._prompts.pieces(as_text(request.inputs[0], "The text"))
            return Analysed([pieces], count)
        return self._analysis(request, priority)

    def _generation(self, request: GenerationRequest, priority: Priority) -> Generation:
        options = planning.resolve_options(request)
        keep, keep_end = planning.tokens_to_keep(self._card, options), bool(options.truncate_input_tokens)
        prompts = [
            self._prompts.encode(
                prompt, planning.label(i, len(request.inputs)), options.add_special_tokens, keep, keep_end
            )
            for i, prompt in enumerate(request.inputs)
        ]
        return planning.plan(request, options, prompts, priority)

    def _analysis(self, request: TaskRequest, priority: Priority) -> Analysis:
        card, task = self._card, find_task(request.task, self._card)
        planning.require_count(len(request.inputs))
        defaults = card.defaults if request.task == card.task else {}
        inputs, options = task.parse(request.inputs, {**defaults, **request.options})
        segments, count = [], 0
        for index, given in enumerate(inputs):
            what, own = planning.label(index, len(inputs)), []
            for text in task.texts(given, options, card):
                own += self._segments.encode(text, what, options, task.needs_places)
                planning.require_count(count + len(own))
            segments.append(own)
            count += len(own)
        analysis = Analysis(card.fingerprint, request.task, inputs, options, segments, priority)
        if card.head is Head.HIDDEN and analysis.num_tokens > MAX_VECTORS:
            raise InvalidRequest(
                f"The reply would hold {analysis.num_tokens} vectors; the limit is {MAX_VECTORS}"
            )
        return analysis
