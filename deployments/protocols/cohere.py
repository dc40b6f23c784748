"""Rerank, in the form that Cohere began and others follow."""

import uuid

from deployments.protocols.call import Call, Json
from deployments.protocols.pipelines import flag
from deployments.shared.cards import Head
from deployments.shared.catalog import Catalog
from deployments.shared.errors import HeadraceError
from deployments.shared.messages import Analysed, TaskRequest
from deployments.shared.serialization import as_list, as_text


class RerankCall(Call[Json]):
    def __init__(self, given: Json, catalog: Catalog) -> None:
        default = next((card for card in catalog if card.task == "rerank"), catalog.first_with(Head.POOLED))
        self._name = as_text(given.pop("model", None) or default.name, "'model'")
        self._texts = [
            as_text(
                document.get("text") if isinstance(document, dict) else document,
                "Each document, or its 'text',",
            )
            for document in as_list(given.pop("documents", None), "'documents'")
        ]
        self._returns_documents = flag(given.pop("return_documents", None), "return_documents")
        query = {"query": as_text(given.pop("query", None), "'query'"), "documents": self._texts}
        self.request = TaskRequest(catalog.find(self._name), "rerank", [query], given)

    def reply(self, result: Analysed) -> Json:
        results = [
            {"index": ranked["index"], "relevance_score": ranked["score"]} for ranked in result.results[0]
        ]
        for ranked in results if self._returns_documents else ():
            ranked["document"] = {"text": self._texts[ranked["index"]]}
        return {
            "id": str(uuid.uuid4()),
            "model": self._name,
            "results": results,
            "usage": {"total_tokens": result.num_tokens},
        }


def render_error(error: HeadraceError) -> Json:
    return {"message": str(error)}
