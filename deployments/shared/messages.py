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
    BULK = 2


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
    inputs: Sequence[Prompt]
    options: Mapping[str, Any]
    protocol_defaults: Mapping[str, Any] = field(default_factory=dict)
    timeout_s: float | None = None


@dataclass(frozen=True)
class TaskRequest:
    """A call on an encoder. `tasks.py` says what each task's inputs and options are."""

    card: ModelCard
    task: str
    inputs: Sequence[Any]
    options: Mapping[str, Any] = field(default_factory=dict)
    timeout_s: float | None = None


Request = GenerationRequest | TaskRequest


class EncodedPrompt(NamedTuple):
    token_ids: list[int]
    max_new_tokens: int
    min_new_tokens: int = 0
    is_fixed: bool = True  # the caller asked for this maximum, so it may not be lowered to fit


@dataclass(frozen=True)
class Generation:
    """What a model is asked to do. Nothing is left to look up, so a retry gives the same result."""

    fingerprint: str
    prompts: list[EncodedPrompt]
    options: GenerationOptions
    seed: int
    priority: Priority = Priority.LIVE
    # For a stream that moves to another replica: the tokens already sent, by sequence. None if it ended.
    sent: Mapping[int, list[int] | None] = field(default_factory=dict)

    @property
    def num_tokens(self) -> int:
        return sum(len(prompt.token_ids) for prompt in self.prompts)

    @property
    def num_sequences(self) -> int:
        return len(self.prompts) * self.options.num_return_sequences


class Segment(NamedTuple):
    """One sequence for an encoder."""

    token_ids: list[int]
    type_ids: list[int] | None = None
    num_prefix_tokens: int = 0
    # For tasks that point into the last text: each token's (start, end, word) there, or None.
    places: list[tuple[int, int, int] | None] | None = None


@dataclass(frozen=True)
class Analysis:
    """What an encoder is asked to do."""

    fingerprint: str
    task: str
    inputs: Sequence[Any]
    options: Any
    segments: list[list[Segment]]  # for each input
    priority: Priority = Priority.LIVE

    @property
    def num_tokens(self) -> int:
        return sum(len(segment.token_ids) for segments in self.segments for segment in segments)

    @property
    def num_sequences(self) -> int:
        return sum(map(len, self.segments))


Work = Generation | Analysis


@dataclass(frozen=True)
class Analysed:
    """A task's result for each input."""

    results: list[Any]
    num_tokens: int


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


Result = Generated | Analysed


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
