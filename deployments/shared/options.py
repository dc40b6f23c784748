"""Generation options under transformers' names, validated here for every protocol."""

import difflib
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Strict, ValidationError

from deployments.shared.errors import InvalidRequest, quoted

MAX_SEQUENCES = 4096  # in one request, over all of its inputs
MAX_BEAMS = 32
MAX_LIST = 1024
MAX_SCHEMA_LENGTH = 2**17


def listed(value: object) -> object:
    return value if isinstance(value, list) else [value]


Count = Annotated[int, Field(ge=0, lt=2**31)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Penalty = Annotated[float, Field(ge=1e-3, le=1e3)]
TokenIds = Annotated[list[Count], BeforeValidator(listed), Field(max_length=MAX_LIST)]
Phrase = Annotated[list[Count], Field(min_length=1, max_length=64)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]


class GenerationOptions(BaseModel):
    """How to generate. Every default is neutral."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    max_new_tokens: Count | None = None
    min_new_tokens: Count | None = None
    # These two count the prompt of a decoder-only model, and the start token of an encoder-decoder.
    max_length: Annotated[Count, Field(ge=1)] | None = None
    min_length: Count | None = None
    # Shorten a maximum that the context has no room for, where it would otherwise be refused.
    clamp_length: bool = False
    max_time: Annotated[float, Field(gt=0)] | None = None
    stop_strings: Annotated[list[StopString], BeforeValidator(listed), Field(max_length=64)] = []
    include_stop_string: bool = False
    eos_token_id: TokenIds = []
    ignore_eos: bool = False

    do_sample: bool = False
    temperature: Annotated[float, Field(ge=0, le=1e6)] = 1.0
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] = 0  # 0 and -1 both mean no limit
    top_p: Fraction = 1.0
    min_p: Fraction = 0.0
    top_h: Annotated[float, Field(gt=0, le=1)] | None = None
    typical_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    epsilon_cutoff: Annotated[float, Field(ge=0, lt=1)] = 0.0
    eta_cutoff: Annotated[float, Field(ge=0, lt=1)] = 0.0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    num_return_sequences: Annotated[int, Field(ge=1, le=128)] = 1

    num_beams: Annotated[int, Field(ge=1, le=MAX_BEAMS)] = 1
    length_penalty: Annotated[float, Field(ge=-10, le=10)] = 1.0
    early_stopping: bool | Literal["never"] = False
    renormalize_logits: bool = False

    repetition_penalty: Penalty = 1.0
    encoder_repetition_penalty: Penalty = 1.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    no_repeat_ngram_size: Count = 0
    encoder_no_repeat_ngram_size: Count = 0
    exponential_decay_length_penalty: (
        Annotated[tuple[Count, Annotated[float, Field(ge=1, le=10)]], Strict(False)] | None
    ) = None
    guidance_scale: Annotated[float, Field(ge=-100, le=100)] = 1.0
    logit_bias: Annotated[
        dict[Annotated[Count, Strict(False)], Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=MAX_LIST),
    ] = {}
    sequence_bias: Annotated[
        list[Annotated[tuple[Phrase, float], Strict(False)]], Field(max_length=MAX_LIST)
    ] = []
    bad_words_ids: Annotated[list[Phrase], Field(max_length=MAX_LIST)] = []
    suppress_tokens: TokenIds = []
    begin_suppress_tokens: TokenIds = []
    forced_bos_token_id: Count | None = None
    forced_eos_token_id: TokenIds = []
    decoder_start_token_id: Count | None = None
    remove_invalid_values: bool = False
    # The output is JSON that fits this schema, which is given as JSON text.
    json_schema: Annotated[str, Field(max_length=MAX_SCHEMA_LENGTH)] | None = None

    # Report each token's log-probability, with this many of the likeliest alternatives.
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    prompt_logprobs: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool = True
    # Cut the end off a prompt that would not fit.
    truncation: bool = False
    # Keep only this many of the prompt's last tokens.
    truncate_input_tokens: Annotated[Count, Field(ge=1)] | None = None

    @property
    def is_greedy(self) -> bool:
        return not self.do_sample or self.temperature < 1e-5

    def token_ids(self) -> Iterator[tuple[str, list[int]]]:
        """Each option that names tokens, with the ids that it names."""
        for name in ("eos_token_id", "forced_eos_token_id", "suppress_tokens", "begin_suppress_tokens"):
            yield name, getattr(self, name)
        yield "forced_bos_token_id", [self.forced_bos_token_id or 0]
        yield "decoder_start_token_id", [self.decoder_start_token_id or 0]
        yield "logit_bias", list(self.logit_bias)
        yield "bad_words_ids", [token for phrase in self.bad_words_ids for token in phrase]
        yield "sequence_bias", [token for phrase, _ in self.sequence_bias for token in phrase]


OPTION_NAMES = frozenset(GenerationOptions.model_fields)

# Hints on how to compute, which change no result here: nothing is padded, and a cache is always used.
_WITHOUT_EFFECT = frozenset(
    {"batch_size", "bos_token_id", "cache_implementation", "pad_token_id", "padding", "use_cache"}
    | {"prompt_lookup_num_tokens"}
)
# Modes that transformers has dropped and outputs that we do not return, each with its neutral value.
NEUTRAL_ONLY: dict[str, object] = {
    "num_beam_groups": 1,
    "diversity_penalty": 0,
    "penalty_alpha": 0,
    "dola_layers": None,
    "constraints": [],
    "force_words_ids": [],
    "watermarking_config": None,
    "token_healing": False,
    "clean_up_tokenization_spaces": False,
    "output_attentions": False,
    "output_hidden_states": False,
    "output_logits": False,
    "output_scores": False,
    "return_dict_in_generate": False,
    "return_tensors": False,
}
# Two ways to state one bound: a layer that uses either replaces both in the layers below it.
_RIVALS = (("max_new_tokens", "max_length"), ("min_new_tokens", "min_length"))


def closest_option(name: str) -> str | None:
    """The option that `name` is likely a misspelling of."""
    return next(iter(difflib.get_close_matches(name[:100], OPTION_NAMES, n=1, cutoff=0.85)), None)


def validate(given: Mapping[str, Any], spellings: Mapping[str, str] | None = None) -> dict[str, Any]:
    """One layer of options, checked and under our names. A null is an option not given.

    `spellings` maps a protocol's names to ours, so that an error uses the name that the caller wrote.
    """
    layer: dict[str, Any] = {}
    written_as: dict[str, str] = {}
    for written, value in given.items():
        name = (spellings or {}).get(written, written)
        if value is None or name in _WITHOUT_EFFECT:
            continue
        if name in NEUTRAL_ONLY:
            require_neutral(written, value, NEUTRAL_ONLY[name])
        elif name not in OPTION_NAMES:
            hint = f"; did you mean '{match}'?" if (match := closest_option(name)) else ""
            raise InvalidRequest(f"Unknown option {quoted(written)}{hint}")
        elif layer.get(name, value) != value:
            raise InvalidRequest(f"Options '{written_as[name]}' and '{written}' mean the same but differ")
        else:
            layer[name], written_as[name] = value, written
    try:
        options = GenerationOptions.model_validate(layer)
    except ValidationError as error:
        fault = error.errors(include_url=False, include_input=False)[0]
        raise InvalidRequest(f"Option '{written_as[str(fault['loc'][0])]}': {fault['msg']}") from None
    return {name: getattr(options, name) for name in layer}


def require_neutral(name: str, value: object, neutral: object) -> None:
    if value is not None and value != neutral:
        raise InvalidRequest(f"Option '{name}' is not supported, except at its neutral value {neutral!r}")


def refuse_unreported(asked: Mapping[str, Any]) -> None:
    """For a route whose reply has no place for log-probabilities under these names."""
    for name in ("logprobs", "prompt_logprobs"):
        require_neutral(name, asked.get(name) or None, None)


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Validated layers as one. An earlier layer wins."""
    merged: dict[str, Any] = {}
    for layer in reversed(layers):
        for rivals in _RIVALS:
            if not layer.keys().isdisjoint(rivals):
                merged = {name: value for name, value in merged.items() if name not in rivals}
        merged.update(layer)
    return merged
