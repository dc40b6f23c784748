"""Text generation, as caikit's module for TGIS does it."""

from collections.abc import Iterable

from deployments.protocols.call import Call, Json
from deployments.shared import options
from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest, quoted
from deployments.shared.messages import Completion, FinishReason, Generated, GenerationRequest, Token, join

_PRODUCER = {"name": "Text Generation", "version": "0.1.0"}
_DEFAULTS = {"max_new_tokens": 20, "do_sample": False, "num_beams": 1, "include_stop_string": True}
_SPELLINGS = {"stop_sequences": "stop_strings", "include_stop_sequence": "include_stop_string"}
_UNSET_AT_ZERO = (
    "max_time",
    "repetition_penalty",
    "temperature",
    "top_p",
    "truncate_input_tokens",
    "typical_p",
)
_REASONS = {
    None: "NOT_FINISHED",
    FinishReason.LENGTH: "MAX_TOKENS",
    FinishReason.EOS: "EOS_TOKEN",
    FinishReason.TIME: "TIME_LIMIT",
    FinishReason.STOP: "STOP_SEQUENCE",
}


class GenerationCall(Call[Json]):
    lists_tokens = False  # unless the request says otherwise

    def __init__(self, fields: Json, card: ModelCard) -> None:
        given = {name: value for name, value in fields.items() if value or name not in _UNSET_AT_ZERO}
        prompt = given.pop("text", "")
        self._echo = prompt if given.pop("preserve_input_text", False) else ""
        lists_input, self._lists_output = (
            given.pop("input_tokens", False),
            given.pop("generated_tokens", self.lists_tokens),
        )
        self._logprobs, self._ranks = (
            given.pop("token_logprobs", self.lists_tokens),
            given.pop("token_ranks", False),
        )
        if (fields.get("token_logprobs") or self._ranks) and not (lists_input or self._lists_output):
            raise InvalidRequest("token_logprobs and token_ranks need input_tokens or generated_tokens")
        if method := given.pop("decoding_method", None):
            if method not in ("GREEDY", "SAMPLING"):
                raise InvalidRequest(f"decoding_method is {quoted(method)}; use GREEDY or SAMPLING")
            given["do_sample"] = method == "SAMPLING"
        if (decay := given.pop("exponential_decay_length_penalty", None)) is not None:
            given["exponential_decay_length_penalty"] = (
                decay.get("start_index", 0),
                decay.get("decay_factor", 0),
            )
        if given.get("truncate_input_tokens") == -1:
            given |= {"truncate_input_tokens": None, "truncation": True}
        reported = {"logprobs": 0 if self._lists_output else None, "prompt_logprobs": lists_input}
        asked = options.validate(given | reported | {"num_return_sequences": 1}, _SPELLINGS)
        self.request = GenerationRequest(card, [prompt], asked, _DEFAULTS)

    def reply(self, result: Generated) -> Json:
        (completion,) = join(result.completions)
        text = self._echo + completion.text
        return (
            self._message(text, completion)
            | self._details(result, completion, len(completion.token_ids))
            | {"producer_id": _PRODUCER}
        )

    def _message(self, text: str, part: Completion) -> Json:
        return {
            "generated_text": text,
            "tokens": list(map(self._token, part.tokens)),
            "input_tokens": list(map(self._token, part.prompt_tokens)),
        }

    def _details(self, result: Generated, part: Completion, num_generated: int) -> Json:
        generation = result.generation
        return {
            "finish_reason": _REASONS[part.finish_reason],
            "generated_tokens": num_generated,
            "input_token_count": generation.num_tokens,
            "seed": None if generation.options.is_greedy else generation.seed,
        }

    def _token(self, token: Token) -> Json:
        return {
            "text": token.piece,
            "logprob": token.logprob if self._logprobs else None,
            "rank": token.rank if self._ranks else None,
        }


class StreamingCall(GenerationCall):
    lists_tokens = True
    _num_generated = 0

    def events(self, result: Generated) -> Iterable[Json]:
        if not result.completions:
            yield self._message(self._echo, Completion(0)) | {"details": {}, "producer_id": None}
        # A listed token has a message to itself. Mere text that is waiting shares one.
        for part in result.completions if self._lists_output else join(result.completions):
            self._num_generated += len(part.token_ids)
            details = self._details(result, part, self._num_generated)
            yield self._message(part.text, part) | {"details": details, "producer_id": None}
