"""The `generate` extension of Triton and KServe: `text_input` in, `text_output` out."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from deployments.protocols import sampling
from deployments.protocols.call import Call, Json
from deployments.protocols.pipelines import GenerationPipeline, flag
from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import FinishReason, Generated, Token, join
from deployments.shared.serialization import as_object, as_text


def kserve_request(card: ModelCard, prompts: list[str], parameters: Mapping[str, Any]) -> GenerationPipeline:
    given = dict(parameters)
    given |= as_object(given.pop("sampling_parameters", None) or {}, "'sampling_parameters'")
    given.pop("stream", None)  # the route decides
    exclude_input = flag(given.pop("exclude_input_in_output", None), "exclude_input_in_output", True)
    full_text = flag(given.pop("return_full_text", None), "return_full_text", not exclude_input)
    return GenerationPipeline(sampling.request(card, prompts, given, {"max_new_tokens": 20}), full_text)


class GenerateCall(Call[Json]):
    def __init__(self, body: Json, card: ModelCard, name: str) -> None:
        given = dict(body)
        prompt = as_text(given.pop("text_input"), "'text_input'")
        self._head = {"model_name": name, "model_version": card.version or "1"}
        if (request_id := given.pop("id", None)) is not None:
            self._head["id"] = as_text(request_id, "'id'")
        # Triton takes parameters beside `text_input` as well.
        parameters = as_object(given.pop("parameters", None) or {}, "'parameters'") | given
        self._details = flag(parameters.pop("details", None), "details")
        self._pipeline = kserve_request(card, [prompt], parameters)
        asked = self._pipeline.request.options
        if asked.get("num_return_sequences", 1) != 1:
            raise InvalidRequest("'text_output' holds one sequence; ask for several through `infer`")
        fixed = {"num_return_sequences": 1, "logprobs": 0 if self._details else None}
        self.request = replace(self._pipeline.request, options={**asked, **fixed})

    def reply(self, result: Generated) -> Json:
        (completion,) = join(result.completions)
        return self._message(result, {"logprobs": list(map(_token, completion.tokens))})

    def events(self, result: Generated) -> Iterable[Json]:
        if not self._details:
            return super().events(result)
        return [
            self._message(
                replace(result, completions=[part]), {"token": _token(part.tokens[-1])} if part.tokens else {}
            )
            for part in result.completions
        ]

    def _message(self, result: Generated, details: Json) -> Json:
        message: Json = {**self._head, "text_output": self._pipeline.texts(result)[0][0]}
        if self._details:
            reason = result.completions[-1].finish_reason
            message["details"] = {
                "finish_reason": "length" if reason is FinishReason.TIME else reason,
                **details,
            }
        return message


def _token(token: Token) -> Json:
    return {"id": token.id, "text": token.text, "logprob": token.logprob, "special": token.special}
