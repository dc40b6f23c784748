"""Tokenization, embeddings, rerank, similarity and classification."""

from typing import Any

from deployments.protocols.call import Call, Json
from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import Analysed, TaskRequest
from deployments.shared.tasks import TOKENIZATION


class TokenizationCall(Call[Json]):
    def __init__(self, fields: Json, card: ModelCard) -> None:
        self.request = TaskRequest(card, TOKENIZATION, [fields.get("text", "")])

    def reply(self, result: Analysed) -> Json:
        return {"results": result.results[0], "token_count": result.num_tokens}


class ClassificationCall(Call[Json]):
    def __init__(self, fields: Json, card: ModelCard) -> None:
        self.request = TaskRequest(card, "text-classification", [fields.get("text", "")], {"top_k": None})

    def reply(self, result: Analysed) -> Json:
        return {"results": result.results[0]}


class EntityCall(Call[Json]):
    def __init__(self, fields: Json, card: ModelCard) -> None:
        self._threshold = fields.get("threshold", 0)
        grouping = {"aggregation_strategy": card.defaults.get("aggregation_strategy", "simple")}
        self.request = TaskRequest(card, "token-classification", [fields.get("text", "")], grouping)

    def reply(self, result: Analysed) -> Json:
        def entity(found: Json) -> Json:
            label = found.get("entity_group") or found["entity"]
            place = {key: found[key] for key in ("start", "end", "word")}
            return place | {
                "entity": label,
                "entity_group": label,
                "score": float(found["score"]),
                "token_count": None,
            }

        return {
            "results": [entity(found) for found in result.results[0] if found["score"] >= self._threshold]
        }


class _EmbeddingModuleCall(Call[Json]):
    """Each of these methods has a twin that takes a list."""

    task: str
    names: tuple[str, str]  # of the main field, in each twin

    def __init__(self, fields: Json, card: ModelCard, many: bool) -> None:
        self._fields, self._many = fields, many
        self._texts = fields.get(self.names[1], []) if many else [fields.get(self.names[0], "")]
        # 0 refuses a long text, and -1 cuts it to what the model takes.
        length = fields.get("truncate_input_tokens", 0)
        cut = {"truncation": length != 0, "max_length": length if length > 0 else None}
        self.request = TaskRequest(
            card, self.task, list(map(self._input, self._texts)), cut | self._options()
        )

    def reply(self, result: Analysed) -> Json:
        results = list(map(self._result, self._texts, result.results))
        return {
            **({"results": self._listed(results)} if self._many else {"result": results[0]}),
            "producer_id": {"name": "EmbeddingModule", "version": "0.0.1"},
            "input_token_count": result.num_tokens,
        }

    def _input(self, text: str) -> Any:
        return text

    def _options(self) -> Json:
        return {}

    def _result(self, text: str, result: Any) -> Json:
        return {"scores": result}

    def _listed(self, results: list[Json]) -> Any:
        return results


class EmbeddingCall(_EmbeddingModuleCall):
    task, names = "embedding", ("text", "texts")
    # Over HTTP the oneof goes by its own name.
    vector_field = "data_npfloat32sequence"

    def _result(self, text: str, result: Any) -> Json:
        return {self.vector_field: {"values": result}}

    def _listed(self, results: list[Json]) -> Any:
        return {"vectors": results}


class SimilarityCall(_EmbeddingModuleCall):
    task, names = "sentence-similarity", ("source_sentence", "source_sentences")

    def _input(self, text: str) -> Any:
        return {"source_sentence": text, "sentences": self._fields.get("sentences", [])}


class RerankCall(_EmbeddingModuleCall):
    task, names = "rerank", ("query", "queries")

    def _input(self, text: str) -> Any:
        return {"query": text, "documents": list(map(_text_of, self._fields.get("documents", [])))}

    def _options(self) -> Json:
        return {"top_n": top_n} if (top_n := self._fields.get("top_n", 0)) > 0 else {}

    def _result(self, text: str, result: Any) -> Json:
        def unless_off(flag: str, value: Any) -> Any:
            return value if self._fields.get(flag, True) else None

        documents = [self._fields["documents"][ranked["index"]] for ranked in result]
        scores = [
            ranked
            | {
                "document": unless_off("return_documents", document),
                "text": unless_off("return_text", _text_of(document)),
            }
            for ranked, document in zip(result, documents, strict=True)
        ]
        return {
            "query": unless_off("return_queries" if self._many else "return_query", text),
            "scores": scores,
        }


def _text_of(document: Json) -> str:
    if not isinstance(text := document.get("text", document.get("_text")), str):
        raise InvalidRequest("Each document needs a string under 'text' or '_text'")
    return text
