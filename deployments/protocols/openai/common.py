"""What OpenAI's routes share: errors, the model list, and the envelope of a generated reply."""

import time
import uuid
from abc import abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from deployments.protocols import sampling
from deployments.protocols.call import Call, Json
from deployments.protocols.pipelines import flag
from deployments.protocols.statuses import status_of
from deployments.shared import options
from deployments.shared.cards import ModelCard
from deployments.shared.catalog import Catalog
from deployments.shared.errors import HeadraceError
from deployments.shared.messages import Completion, FinishReason, Generated, Prompt, join
from deployments.shared.serialization import as_object, as_text

FINISH_REASONS = {
    None: None,
    FinishReason.EOS: "stop",
    FinishReason.STOP: "stop",
    FinishReason.LENGTH: "length",
    FinishReason.TIME: "length",
}
# Labels that OpenAI files a request under. They ask nothing of a model.
_LABELS = ("user", "metadata", "safety_identifier", "prompt_cache_key", "service_tier")
_STARTED = int(time.time())


def render_error(error: HeadraceError) -> Json:
    status = status_of(error)
    return {
        "error": {
            "message": str(error),
            "type": status.openai_type,
            "param": None,
            "code": status.openai_code,
        }
    }


def model_object(name: str) -> Json:
    return {"id": name, "object": "model", "created": _STARTED, "owned_by": "headrace"}


def model_list(catalog: Catalog) -> Json:
    return {
        "object": "list",
        "data": [model_object(name) for card in catalog for name in (card.name, *card.aliases)],
    }


def take_model(given: Json, catalog: Catalog) -> tuple[str, ModelCard]:
    """Removes the model's name and the labels from a body."""
    for label in _LABELS:
        given.pop(label, None)
    name = as_text(given.pop("model", None) or catalog.default.name, "'model'")
    return name, catalog.find(name)


class ChoicesCall(Call[Json]):
    """A subclass takes its own keys out of `given`, and then calls `_ask`."""

    id_prefix: str
    reply_object: str
    chunk_object: str

    def __init__(self, given: Json, catalog: Catalog) -> None:
        name, self.card = take_model(given, catalog)
        self.stream = flag(given.pop("stream", None), "stream")
        stream_options = dict(as_object(given.pop("stream_options", None) or {}, "'stream_options'"))
        self._include_usage = flag(stream_options.pop("include_usage", None), "include_usage")
        for key, value in stream_options.items():
            options.require_neutral(f"stream_options.{key[:80]}", value, False)
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": name,
        }
        self._num_prompt_tokens = self._num_generated = 0

    def _ask(
        self, prompts: Sequence[Prompt], given: Json, reported: Mapping[str, Any], max_tokens: int
    ) -> None:
        request = sampling.request(self.card, prompts, given, {"max_new_tokens": max_tokens})
        self.request = replace(request, options={**request.options, **reported})

    @abstractmethod
    def _choice(self, completion: Completion, result: Generated) -> Json:
        """A choice's own fields, for the whole sequence or in a stream for its new part."""

    def reply(self, result: Generated) -> Json:
        choices = self._choices(result)
        return {**self._head, "object": self.reply_object, "choices": choices, "usage": self._usage()}

    def events(self, result: Generated) -> Iterable[Json]:
        # Clients commonly read only a chunk's first choice.
        return [self._chunk([choice], None) for choice in self._choices(result)]

    def closing_events(self) -> Iterable[Json]:
        return [self._chunk([], self._usage())] if self._include_usage else []

    def _choices(self, result: Generated) -> list[Json]:
        self._num_prompt_tokens = result.generation.num_prompt_tokens
        self._num_generated += sum(len(part.token_ids) for part in result.completions)
        return [
            {
                "index": part.index,
                **self._choice(part, result),
                "finish_reason": FINISH_REASONS[part.finish_reason],
            }
            for part in join(result.completions)
        ]

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = {**self._head, "object": self.chunk_object, "choices": choices}
        return chunk | {"usage": usage} if self._include_usage else chunk

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._num_prompt_tokens,
            "completion_tokens": self._num_generated,
            "total_tokens": self._num_prompt_tokens + self._num_generated,
        }
