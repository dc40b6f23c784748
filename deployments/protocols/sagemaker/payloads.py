"""One JSON payload as a call. `/invocations` and bulk jobs both come through here."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from deployments.protocols import pipelines
from deployments.protocols.call import Call, Json
from deployments.shared import options
from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest, quoted
from deployments.shared.messages import Completion, Generated, Token, join
from deployments.shared.planning import require_beams
from deployments.shared.serialization import as_list, as_object, as_text

_JUMPSTART_KEYS = sorted(
    {
        "text_inputs",
        "do_sample",
        "early_stopping",
        "length_penalty",
        "max_length",
        "max_new_tokens",
        "max_time",
    }
    | {"min_length", "min_new_tokens", "no_repeat_ngram_size", "num_beams", "num_return_sequences", "seed"}
    | {"repetition_penalty", "return_full_text", "temperature", "top_k", "top_p"}
)
_LMI_DEFAULTS = {"max_new_tokens": 30, "do_sample": False}


class PayloadCall(Call[Any]):
    stream = False


def payload_call(value: object, card: ModelCard, style: str, is_text: bool = False) -> PayloadCall:
    """`style` is the container whose reply is wanted. `is_text` says that the body was the prompt itself."""
    given = dict(value) if isinstance(value, dict) else {"inputs": value}
    if "text_inputs" in given:
        inputs = given.pop("text_inputs")
        return _PipelineCall(card, inputs, _jumpstart_options(given) if card.generates else given, style)
    parameters = dict(as_object(given.pop("parameters", None) or {}, "'parameters'"))
    if "source" in given or "instances" in given:
        return _Seq2SeqCall(card, given, parameters)
    stream = pipelines.flag(given.pop("stream", parameters.pop("stream", None)), "stream")
    if "inputs" not in given:
        if card.generates:
            raise InvalidRequest(
                "Input payload must contain text_inputs key. Or inputs, source or instances."
            )
        return _PipelineCall(card, None, parameters | given, style)
    _refuse_unknown(given, ["inputs", "parameters", "stream"])
    return _PipelineCall(card, given["inputs"], parameters, style, stream, is_text)


def seq2seq_defaults(card: ModelCard) -> Json:
    has_length = not card.generation_config.keys().isdisjoint({"max_length", "max_new_tokens"})
    return {"do_sample": False, "num_return_sequences": 1} | ({} if has_length else {"max_new_tokens": 100})


def _refuse_unknown(given: Json, valid: list[str]) -> None:
    if unknown := given.keys() - valid:
        raise InvalidRequest(
            f"Input payload contains an invalid key {quoted(min(unknown))}. Valid keys are {valid}."
        )


def _jumpstart_options(given: Json) -> Json:
    _refuse_unknown({key: None for key in given if key not in options.OPTION_NAMES}, _JUMPSTART_KEYS)
    beams, count = given.get("num_beams"), given.get("num_return_sequences")
    if type(beams) is type(count) is int:
        require_beams(beams, count)
    # JumpStart's beam rule, which holds when sampling too.
    return ({"num_beams": given["num_return_sequences"]} if "num_return_sequences" in given else {}) | given


class _PipelineCall(PayloadCall):
    def __init__(
        self,
        card: ModelCard,
        inputs: Any,
        given: Json,
        style: str,
        stream: bool = False,
        is_text: bool = False,
    ) -> None:
        self._style, self._is_text, self.stream = style, is_text, stream and card.generates
        self._details = pipelines.flag(given.pop("details", None), "details")
        defaults = _LMI_DEFAULTS if style == "lmi" else None
        self._pipeline: Any = pipelines.pipeline_call(
            card, inputs, given, style == "djl" and not stream, defaults
        )
        self.request = self._pipeline.request
        self._streamed: list[Completion] = []
        if self._details and (not card.generates or (style != "lmi" and not stream)):
            raise InvalidRequest("Option 'details' is for generation: in a stream, or with LMI's replies")
        if self.stream or (style == "lmi" and card.generates):
            if given.get("num_return_sequences", 1) != 1 or (self.stream and len(self.request.inputs) > 1):
                raise InvalidRequest("This form of reply holds one sequence")
            reported = {"logprobs": 0} if self.stream or self._details else {}
            self.request = replace(
                self.request, options={**self.request.options, "num_return_sequences": 1, **reported}
            )

    def reply(self, result: Any) -> Any:
        if self._style == "djl" or not isinstance(result, Generated):
            return self._pipeline.results(result)
        texts = self._pipeline.texts(result)
        if self._style == "jumpstart":
            if self._is_text:
                return {"generated_text": texts[0][0]}
            return {"generated_texts": [text for own in texts for text in own]}
        replies = [{"generated_text": text} for (text,) in texts]
        for reply, completion in zip(
            replies, join(result.completions) if self._details else (), strict=False
        ):
            reply["details"] = self._summary(completion) | {"tokens": list(map(_token, completion.tokens))}
        return replies if self._pipeline.is_batch else replies[0]

    def events(self, result: Generated) -> Iterable[Json]:
        for part in result.completions:
            self._streamed.append(part)
            line: Json = {"token": _token(part.tokens[-1] if part.tokens else None) | {"text": part.text}}
            if part.finish_reason:
                whole = replace(result, completions=join(self._streamed))
                line |= {
                    "generated_text": self._pipeline.texts(whole)[0][0],
                    "details": self._summary(whole.completions[0]),
                }
            yield line

    def _summary(self, completion: Completion) -> Json:
        return {
            "finish_reason": completion.finish_reason,
            "generated_tokens": len(completion.token_ids),
            "inputs": self.request.inputs[completion.index],
        }


def _token(token: Token | None) -> Json:
    return (
        {"id": token.id, "text": token.text, "log_prob": token.logprob}
        if token
        else {"id": -1, "log_prob": 0}
    )


class _Seq2SeqCall(PayloadCall):
    def __init__(self, card: ModelCard, given: Json, parameters: Json) -> None:
        self._is_batch = "instances" in given
        if self._is_batch:
            _refuse_unknown(given, ["instances", "parameters"])
        key = "data" if self._is_batch else "source"
        texts = [
            _source(instance, key)
            for instance in (as_list(given["instances"], "'instances'") if self._is_batch else [given])
        ]
        if card.generates:
            options.require_neutral("num_return_sequences", parameters.get("num_return_sequences"), 1)
        self._pipeline: Any = pipelines.pipeline_call(card, texts, parameters, False, seq2seq_defaults(card))
        self.request = self._pipeline.request

    def reply(self, result: Any) -> Json:
        targets = (
            [texts[0] for texts in self._pipeline.texts(result)]
            if isinstance(result, Generated)
            else result.results
        )
        predictions = [{"target": target} for target in targets]
        return {"predictions": predictions} if self._is_batch else predictions[0]


def _source(instance: object, key: str) -> str:
    fields = as_object(instance, "Each instance")
    _refuse_unknown(fields, [key, "configuration"])
    for name, value in as_object(fields.get("configuration") or {}, "'configuration'").items():
        options.require_neutral(name[:80], False if value == "false" else value, False)
    return as_text(fields.get(key), f"'{key}'")
