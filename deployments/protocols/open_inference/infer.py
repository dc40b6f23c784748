"""An inference request as a call on a model. The inputs' names tell the two dialects apart."""

import json
from typing import Any

from deployments.protocols import pipelines
from deployments.protocols.call import Call
from deployments.protocols.open_inference.arguments import arguments, texts
from deployments.protocols.open_inference.generate import kserve_request
from deployments.protocols.open_inference.messages import InferRequest, InferResponse
from deployments.shared import options
from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest, quoted
from deployments.shared.messages import Generated
from deployments.shared.serialization import Tensor, loads_object

_PROMPT_INPUTS = ("args", "array_inputs", "text_inputs")
# Request parameters that belong to the protocol or to Triton's scheduler, and never to a model.
_TRANSPORT_PARAMETERS = {
    "binary_data_output",
    "content_type",
    "headers",
    "priority",
    "sequence_end",
    "sequence_id",
    "sequence_start",
    "timeout",
    "triton_enable_empty_final_response",
}


class InferCall(Call[InferResponse]):
    def __init__(self, source: InferRequest, card: ModelCard, name: str) -> None:
        self.source, self._card, self._name = source, card, name

    def _response(self, *outputs: Tensor) -> InferResponse:
        return InferResponse(self._name, self._card.version, self.source.id, list(outputs))


def infer_call(request: InferRequest, card: ModelCard, name: str) -> InferCall:
    """`name` is the model's name or alias as the caller wrote it, which the reply repeats."""
    given = arguments(request)
    return (_TritonCall if "text_input" in given else _MLServerCall)(request, card, name, given)


class _MLServerCall(InferCall):
    def __init__(self, source: InferRequest, card: ModelCard, name: str, given: dict[str, Any]) -> None:
        super().__init__(source, card, name)
        found = [key for key in _PROMPT_INPUTS if key in given]
        if len(found) != 1:
            raise InvalidRequest(
                "Send one input that holds text: 'args' for a prompt, or 'array_inputs' for several"
            )
        prompts = texts(given.pop(found[0]), found[0])
        self._batched = found[0] != "args"
        if len(prompts) > 1 and not self._batched:
            raise InvalidRequest("'args' takes one prompt; send several as 'array_inputs'")
        # MLServer leaves request parameters to the caller's own use. We honour those that are options,
        # and pass on near misses to be refused.
        parameters = {
            key: value
            for key, value in source.parameters.items()
            if key in pipelines.OPTION_NAMES or options.closest_option(key)
        }
        self._pipeline = pipelines.pipeline_request(card, prompts, parameters | given)
        self.request = self._pipeline.request

    def reply(self, result: Generated) -> InferResponse:
        return self._response(json_list(self._pipeline.results(result, self._batched)))


def json_list(items: list[Any]) -> Tensor:
    # These are strings inside the reply, spaced as the standard library and so MLServer writes them.
    elements = [json.dumps(item, allow_nan=False) for item in items]
    return Tensor("output", "BYTES", (len(elements), 1), elements, "hg_jsonlist")


class _TritonCall(InferCall):
    def __init__(self, source: InferRequest, card: ModelCard, name: str, given: dict[str, Any]) -> None:
        super().__init__(source, card, name)
        if unknown := source.outputs.keys() - {"text_output"}:
            raise InvalidRequest(
                f"Unknown output {quoted(min(unknown))}; this request has only 'text_output'"
            )
        prompts = texts(given.pop("text_input"), "text_input")
        parameters = {
            key: value for key, value in source.parameters.items() if key not in _TRANSPORT_PARAMETERS
        }
        if isinstance(bundle := given.get("sampling_parameters"), str):
            given["sampling_parameters"] = loads_object(bundle, "'sampling_parameters'")
        self._pipeline = kserve_request(card, prompts, parameters | given)
        self.request = self._pipeline.request

    def reply(self, result: Generated) -> InferResponse:
        flat = [text for sequences in self._pipeline.texts(result) for text in sequences]
        return self._response(Tensor("text_output", "BYTES", (len(flat),), flat))
