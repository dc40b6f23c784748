"""The service's methods, and their form over HTTP."""

import re
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from google.protobuf import json_format

from deployments.protocols import protobuf
from deployments.protocols.caikit import generation, tasks
from deployments.protocols.call import Call, Json
from deployments.protocols.statuses import status_of
from deployments.shared.cards import ModelCard
from deployments.shared.catalog import Catalog
from deployments.shared.errors import HeadraceError, InvalidRequest, SchemaViolation, quoted

METHODS: dict[str, Callable[[Json, ModelCard], Call[Json]]] = {
    "TextGenerationTask": generation.GenerationCall,
    "ServerStreamingTextGenerationTask": generation.StreamingCall,
    "TokenizationTask": tasks.TokenizationCall,
    "TextClassificationTask": tasks.ClassificationCall,
    "TokenClassificationTask": tasks.EntityCall,
    **{
        f"{name}Task{'s' if many else ''}": partial(kind, many=many)
        for name, kind in (
            ("Embedding", tasks.EmbeddingCall),
            ("Rerank", tasks.RerankCall),
            ("SentenceSimilarity", tasks.SimilarityCall),
        )
        for many in (False, True)
    },
}


def find_model(catalog: Catalog, model_id: object, where: str) -> ModelCard:
    if not model_id or not isinstance(model_id, str):
        raise InvalidRequest(f"Name the model in {where}")
    return catalog.find(model_id)


def render_error(error: HeadraceError) -> Json:
    return {"details": str(error), "code": status_of(error).http, "id": uuid.uuid4().hex}


class HttpMethod:
    """A request's required fields travel under `inputs`, and the others under `parameters`."""

    def __init__(self, name: str) -> None:
        self.name, self._message = name, protobuf.message_class(f"caikit.runtime.Nlp.{name}Request")
        self.path = "/api/v1/task/" + re.sub("(?<=.)(?=[A-Z])", "-", name.removesuffix("Task")).lower()
        fields = protobuf.json_schema(self._message.DESCRIPTOR)["properties"]
        self._required = list(fields)[: 2 if name.startswith(("Rerank", "Sentence")) else 1]
        inputs = {key: fields.pop(key) for key in self._required}
        self.schema = {
            "type": "object",
            "required": ["model_id", "inputs"],
            "properties": {
                "model_id": {"type": "string"},
                "inputs": {"type": "object", "properties": inputs}
                if len(inputs) > 1
                else inputs[self._required[0]],
                "parameters": {"allOf": [{"type": "object", "properties": fields}]},
            },
        }

    def fields(self, body: Json) -> Json:
        if unknown := body.keys() - self.schema["properties"]:
            raise SchemaViolation(f"Unknown key {quoted(min(unknown))}")
        inputs, parameters = body.get("inputs"), body.get("parameters") or {}
        if len(self._required) == 1:
            inputs = {self._required[0]: inputs}
        if (
            not isinstance(parameters, dict)
            or not isinstance(inputs, dict)
            or None in map(inputs.get, self._required)
        ):
            raise SchemaViolation(
                f"'inputs' must hold {' and '.join(self._required)}, and 'parameters' be an object"
            )
        try:
            return protobuf.plain(json_format.ParseDict(parameters | inputs, self._message()))
        except (json_format.Error, TypeError, ValueError) as error:
            raise SchemaViolation(" ".join(str(error).split())[:600]) from None

    def call(self, fields: Json, body: Json, catalog: Catalog) -> Call[Any]:
        call = METHODS[self.name](fields, find_model(catalog, body.get("model_id"), "'model_id'"))
        if isinstance(call, tasks.EmbeddingCall):
            call.vector_field = "data"
        return call
