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
from deployments.shared.cards import Head, ModelCard
from deployments.shared.catalog import Catalog
from deployments.shared.errors import HeadraceError, InvalidRequest
from deployments.shared.messages import Completion, FinishReason, Generated, Prompt, join
from deployments.shared.serialization import as_object, as_text, dumps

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


def take_model(given: Json, catalog: Catalog, *heads: Head) -> tuple[str, ModelCard]:
    """Removes the model's name and the labels from a body."""
    for label in _LABELS:
        given.pop(label, None)
    name = as_text(given.pop("model", None) or catalog.first_with(*heads).name, "'model'")
    return name, catalog.find(name)


def texts_or_ids(value: object, name: str) -> list[Any]:
    def is_ids(item: object) -> bool:
        return isinstance(item, list) and set(map(type, item)) == {int}

    if isinstance(value, str) or is_ids(value):
        return [value]
    if (
        isinstance(value, list)
        and value
        and (all(map(is_ids, value)) or all(isinstance(item, str) for item in value))
    ):
        return value
    raise InvalidRequest(f"'{name}' must be a string or a list of token ids, or a list of either")


def _schema(response_format: Json) -> str | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"} | {"type": "json_schema", "json_schema": {"schema": None}}:
            return '{"type": "object"}'
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return dumps(schema).decode()
    raise InvalidRequest(
        "'response_format' must be of type text or json_object, or json_schema with a schema"
    )


class ChoicesCall(Call[Json]):
    """A subclass takes its own keys out of `given`, and then calls `_ask`."""

    id_prefix: str
    reply_object: str
    chunk_object: str

    def __init__(self, given: Json, catalog: Catalog) -> None:
        name, self.card = take_model(given, catalog, Head.CAUSAL, Head.SEQ2SEQ)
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
        if (wanted := given.pop("response_format", None)) is not None:
            given["json_schema"] = _schema(as_object(wanted, "'response_format'"))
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
        self._num_prompt_tokens = result.generation.num_tokens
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
