"""An inference request as a call on a model. The inputs' names tell the two dialects apart."""

import json
from dataclasses import replace
from typing import Any

import numpy as np

from deployments.protocols import pipelines
from deployments.protocols.call import Call
from deployments.protocols.open_inference.arguments import arguments, texts
from deployments.protocols.open_inference.generate import kserve_request
from deployments.protocols.open_inference.messages import InferRequest, InferResponse
from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest, quoted
from deployments.shared.messages import Generated, TaskRequest
from deployments.shared.serialization import Tensor, loads_object

_TEXT_INPUTS = ("args", "array_inputs", "text_inputs", "inputs", "text_input")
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
    # On a gRPC stream: whether to send the text piece by piece.
    streams = True

    def __init__(self, source: InferRequest, card: ModelCard, name: str) -> None:
        self.source, self._card, self._name = source, card, name

    def response(self, *outputs: Tensor) -> InferResponse:
        return InferResponse(self._name, self._card.version, self.source.id, list(outputs))


def infer_call(request: InferRequest, card: ModelCard, name: str) -> InferCall:
    """`name` is the model's name or alias as the caller wrote it, which the reply repeats."""
    given = arguments(request)
    call = (_TritonCall if "text_input" in given and card.generates else _MLServerCall)(
        request, card, name, given
    )
    if microseconds := request.parameters.get("timeout"):
        if type(microseconds) is not int or microseconds < 0:
            raise InvalidRequest("Parameter 'timeout' must be a whole number of microseconds")
        call.request = replace(call.request, timeout_s=microseconds / 1e6)
    return call


class _MLServerCall(InferCall):
    def __init__(self, source: InferRequest, card: ModelCard, name: str, given: dict[str, Any]) -> None:
        super().__init__(source, card, name)
        found = [key for key in _TEXT_INPUTS if key in given]
        if len(found) > 1 or (card.generates and not found):
            raise InvalidRequest(
                "Send one input that holds text: 'args' for a prompt, or 'array_inputs' for several"
            )
        inputs = given.pop(found[0]) if found else None
        if found == ["args"] and isinstance(inputs, list):
            if len(inputs) != 1:
                raise InvalidRequest("'args' takes one text; send several as 'array_inputs'")
            inputs = inputs[0]
        elif found not in ([], ["args"]) and not isinstance(inputs, list):
            inputs = [inputs]
        # MLServer leaves request parameters to the caller's own use. We honour those that are options.
        parameters = {
            key: value for key, value in source.parameters.items() if pipelines.is_option(key, card)
        }
        self._pipeline = pipelines.pipeline_call(card, inputs, parameters | given)
        self.request = self._pipeline.request

    def reply(self, result: Any) -> InferResponse:
        if isinstance(self.request, TaskRequest) and self.request.task == "embedding":
            vectors = np.asarray(result.results, np.float32)
            return self.response(Tensor("output", "FP32", vectors.shape, vectors.ravel(), "np"))
        items = self._pipeline.results(result)
        # These are strings inside the reply, spaced as the standard library and so MLServer writes them.
        elements = [
            json.dumps(item, allow_nan=False, default=lambda number: number.tolist())
            for item in (items if isinstance(items, list | np.ndarray) else [items])
        ]
        return self.response(Tensor("output", "BYTES", (len(elements), 1), elements, "hg_jsonlist"))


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
        self.streams = (parameters | given).get("stream") is True
        self._pipeline = kserve_request(card, prompts, parameters | given)
        self.request = self._pipeline.request

    def reply(self, result: Generated) -> InferResponse:
        flat = [text for sequences in self._pipeline.texts(result) for text in sequences]
        return self.response(Tensor("text_output", "BYTES", (len(flat),), flat))
