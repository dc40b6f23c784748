"""The typed requests and results that pass between protocols and deployments."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum, StrEnum
from typing import Any, NamedTuple

from deployments.shared.cards import ModelCard
from deployments.shared.options import GenerationOptions


class Priority(IntEnum):
    """The lower value is served first."""

    LIVE = 0
    KAFKA = 1


class FinishReason(StrEnum):
    LENGTH = "length"
    EOS = "eos_token"
    STOP = "stop_sequence"
    TIME = "time_limit"


@dataclass(frozen=True)
class Chat:
    """A conversation for the model's chat template."""

    messages: list[dict[str, Any]]


Prompt = str | Chat | list[int]


@dataclass(frozen=True)
class GenerationRequest:
    """What a protocol makes of a call. Both layers of options are validated."""

    card: ModelCard
    prompts: Sequence[Prompt]
    options: Mapping[str, Any]
    protocol_defaults: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Encoding:
    """What the tokenizer is asked to do."""

    model: str
    prompts: Sequence[Prompt]
    add_special_tokens: bool = True
    keep: int | None = None  # cut each prompt to this many tokens
    keep_end: bool = False


class EncodedPrompt(NamedTuple):
    token_ids: list[int]
    max_new_tokens: int
    min_new_tokens: int = 0


@dataclass(frozen=True)
class Generation:
    """What a model is asked to do. Nothing is left to look up, so a retry gives the same result."""

    model: str
    prompts: list[EncodedPrompt]
    options: GenerationOptions
    seed: int
    priority: Priority = Priority.LIVE

    @property
    def num_prompt_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)


class Token(NamedTuple):
    id: int
    text: str
    piece: str  # as the vocabulary spells it
    special: bool
    # Under the model's own distribution, before any penalty or temperature. None if nothing predicts it.
    logprob: float | None = None
    rank: int = 0  # 1 for the likeliest token
    alternatives: tuple["Token", ...] = ()


@dataclass(slots=True)
class Completion:
    """One generated sequence or, in a stream, the part of it that is new."""

    index: int  # prompt * num_return_sequences + sequence
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    tokens: list[Token] = field(default_factory=list)  # with the option `logprobs`
    prompt_tokens: list[Token] = field(default_factory=list)  # with the option `prompt_logprobs`
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Generated:
    """A request's result or, in a stream, the part of it that is new."""

    generation: Generation
    completions: list[Completion]


def join(parts: Iterable[Completion]) -> list[Completion]:
    """The parts of each sequence as one, in order of index."""
    joined: dict[int, Completion] = {}
    for part in parts:
        whole = joined.setdefault(part.index, Completion(part.index))
        whole.text += part.text
        whole.token_ids += part.token_ids
        whole.tokens += part.tokens
        whole.prompt_tokens += part.prompt_tokens
        whole.finish_reason = part.finish_reason
    return [joined[index] for index in sorted(joined)]
