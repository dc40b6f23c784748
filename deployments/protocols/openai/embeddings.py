"""`/v1/embeddings`."""

import numpy as np

from deployments.protocols.call import Call, Json
from deployments.protocols.openai.common import take_model, texts_or_ids
from deployments.shared.cards import Head
from deployments.shared.catalog import Catalog
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import Analysed, TaskRequest


class EmbeddingsCall(Call[Json]):
    def __init__(self, given: Json, catalog: Catalog) -> None:
        self._name, card = take_model(given, catalog, Head.POOLED)
        inputs = texts_or_ids(given.pop("input", None), "input")
        self._format = given.pop("encoding_format", None) or "float"
        if self._format not in ("float", "base64"):
            raise InvalidRequest("'encoding_format' must be float or base64")
        self.request = TaskRequest(card, "embedding", inputs, given)

    def reply(self, result: Analysed) -> Json:
        vectors = np.asarray(result.results, "<f4")
        data = [
            {
                "object": "embedding",
                "index": index,
                "embedding": vector if self._format == "float" else vector.tobytes(),
            }
            for index, vector in enumerate(vectors)
        ]
        usage = {"prompt_tokens": result.num_tokens, "total_tokens": result.num_tokens}
        return {"object": "list", "model": self._name, "data": data, "usage": usage}
