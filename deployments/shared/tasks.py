"""The encoder tasks: what each takes, and what it has tokenized. `readouts.py` reads the model's output."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from types import GenericAlias
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

from deployments.shared.cards import Head, ModelCard
from deployments.shared.errors import InvalidRequest, describe, quoted
from deployments.shared.options import MAX_LIST, MAX_SEQUENCES, listed

Positive = Annotated[int, Field(ge=1, lt=2**31)]
Label = Annotated[str, Field(min_length=1, max_length=1024)]


def _split(value: object) -> object:
    return [part.strip() for part in value.split(",") if part.strip()] if isinstance(value, str) else value


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)


class Options(_Strict):
    # A text that is too long is refused, unless the caller asks for its end to be cut off.
    truncation: bool = False
    max_length: Positive | None = None

    def overlap(self) -> int | None:
        """For a task that reads a long text in windows: the tokens that two of them share."""
        return None


class EmbeddingOptions(Options):
    prompt_name: str | None = None
    prompt: str | None = None
    normalize: bool = False  # as well as whatever the model does itself
    dimensions: Positive | None = None


class RerankOptions(Options):
    top_n: Positive | None = None


class ClassificationOptions(Options):
    top_k: Positive | None = None  # given as null, it means all
    function_to_apply: Literal["sigmoid", "softmax", "none"] | None = None


class ZeroShotOptions(Options):
    candidate_labels: Annotated[
        list[Label], BeforeValidator(_split), Field(min_length=1, max_length=MAX_LIST)
    ]
    hypothesis_template: Annotated[Label, Field(pattern=r"\{\}")] = "This example is {}."
    multi_label: bool = False


class EntityOptions(Options):
    aggregation_strategy: Literal["none", "simple", "first", "average", "max"] = "none"
    ignore_labels: Annotated[list[Label], BeforeValidator(listed), Field(max_length=MAX_LIST)] = ["O"]
    stride: Annotated[int, Field(ge=0)] | None = None

    def overlap(self) -> int | None:
        return self.stride


class FillMaskOptions(Options):
    top_k: Annotated[int, Field(ge=1, le=100)] = 5
    targets: (
        Annotated[list[Label], BeforeValidator(listed), Field(min_length=1, max_length=MAX_LIST)] | None
    ) = None


class AnswerOptions(Options):
    max_length: Annotated[Positive | None, Field(alias="max_seq_len")] = 384
    doc_stride: Annotated[int, Field(ge=0)] = 128
    top_k: Annotated[int, Field(ge=1, le=100)] = 1
    max_answer_len: Positive = 15
    handle_impossible_answer: bool = False

    def overlap(self) -> int:
        return self.doc_stride


class Pair(_Strict):
    text: str
    text_pair: str | None = None


class Question(_Strict):
    question: Annotated[str, Field(min_length=1)]
    context: Annotated[str, Field(min_length=1)]


Texts = Annotated[list[str], BeforeValidator(listed), Field(min_length=1, max_length=MAX_SEQUENCES)]


class Query(_Strict):
    query: str
    documents: Texts


class Comparison(_Strict):
    source_sentence: str
    sentences: Texts


class Text(NamedTuple):
    first: str | list[int]
    second: str | None = None
    prefix: str = ""


@dataclass(frozen=True)
class Task:
    heads: tuple[Head, ...]
    input_type: Any
    options_type: type[Options]
    texts: Callable[[Any, Any, ModelCard], list[Text]] = lambda text, *_: [Text(text)]
    needs_places: bool = False

    @cached_property
    def _inputs(self) -> TypeAdapter:
        listed: Any = GenericAlias(list, self.input_type)
        return TypeAdapter(listed)

    @property
    def fields(self) -> tuple[str, ...]:
        """The keys of an input that must be an object."""
        return tuple(getattr(self.input_type, "model_fields", ()))

    def from_keywords(self, given: dict[str, Any]) -> tuple[list[Any], bool]:
        """Takes the inputs out of a pipeline's keyword arguments. A list in place of a string is a batch."""
        values = {name: given.pop(name) for name in self.fields if name in given}
        lists = [
            name
            for name, value in values.items()
            if isinstance(value, list) and self.input_type.model_fields[name].annotation is str
        ]
        if len({len(values[name]) for name in lists}) > 1:
            raise InvalidRequest(f"{' and '.join(lists)} differ in length")
        rows = zip(*(values[name] for name in lists), strict=True)
        return (
            ([values | dict(zip(lists, row, strict=True)) for row in rows], True)
            if lists
            else ([values], False)
        )

    def parse(self, inputs: Any, options: Mapping[str, Any]) -> tuple[list[Any], Options]:
        # A batch size changes no result here.
        given = {name: value for name, value in options.items() if name not in ("batch_size", "padding")}
        try:
            parsed = self.options_type.model_validate(given)
        except ValidationError as error:
            raise InvalidRequest(f"Bad option: {describe(error)}") from None
        if parsed.max_length and not parsed.truncation and parsed.overlap() is None:
            raise InvalidRequest("Option 'max_length' needs 'truncation'")
        try:
            return self._inputs.validate_python(list(inputs)), parsed
        except ValidationError as error:
            raise InvalidRequest(f"Bad input, counting from 0: {describe(error)}") from None


def _to_embed(text: str | list[int], options: EmbeddingOptions, card: ModelCard) -> list[Text]:
    if options.prompt_name is not None and options.prompt_name not in card.prompts:
        known = ", ".join(card.prompts) or "none"
        raise InvalidRequest(
            f"Model '{card.name}' has no prompt {quoted(options.prompt_name)}; it has {known}"
        )
    named = card.prompts[options.prompt_name] if options.prompt_name else card.prefix
    return [Text(text, prefix=named if options.prompt is None else options.prompt)]


def _to_score(first: str, others: list[str], card: ModelCard, prefixes: tuple[str, str]) -> list[Text]:
    """A cross-encoder reads pairs. An embedding model reads each text once, and the score is the cosine."""
    if card.head is Head.SEQUENCE:
        return [Text(first, other, card.prefix) for other in others]
    return [Text(first, prefix=prefixes[0]), *(Text(other, prefix=prefixes[1]) for other in others)]


def _to_rank(query: Query, _: Options, card: ModelCard) -> list[Text]:
    def prompt(*names: str) -> str:
        return next(filter(None, map(card.prompts.get, names)), card.prefix)

    return _to_score(
        query.query, query.documents, card, (prompt("query"), prompt("document", "passage", "corpus"))
    )


_SCORERS = Head.SEQUENCE, Head.POOLED
TASKS = {
    "embedding": Task(
        (Head.POOLED,), str | list[Annotated[int, Field(strict=True)]], EmbeddingOptions, _to_embed
    ),
    "rerank": Task(_SCORERS, Query, RerankOptions, _to_rank),
    "sentence-similarity": Task(
        _SCORERS[::-1],
        Comparison,
        Options,
        lambda given, _, card: _to_score(
            given.source_sentence, given.sentences, card, (card.prefix, card.prefix)
        ),
    ),
    "text-classification": Task(
        (Head.SEQUENCE,),
        str | Pair,
        ClassificationOptions,
        lambda given, *_: [Text(given) if isinstance(given, str) else Text(given.text, given.text_pair)],
    ),
    "zero-shot-classification": Task(
        (Head.SEQUENCE,),
        str,
        ZeroShotOptions,
        # Not str.format, with which a caller's template could ask for any amount of padding.
        lambda text, options, _: [
            Text(text, options.hypothesis_template.replace("{}", name, 1))
            for name in options.candidate_labels
        ],
    ),
    "token-classification": Task((Head.TOKEN,), str, EntityOptions, needs_places=True),
    "fill-mask": Task((Head.MASK,), str, FillMaskOptions),
    "feature-extraction": Task((Head.HIDDEN,), str, Options),
    "question-answering": Task(
        (Head.SPAN,), Question, AnswerOptions, lambda given, *_: [Text(given.question, given.context)], True
    ),
}
# The tokenizer answers this one itself, for any model.
TOKENIZATION = "tokenization"


def find_task(name: object, card: ModelCard) -> Task:
    possible = [known for known, task in TASKS.items() if card.head in task.heads]
    if name not in possible:
        raise InvalidRequest(
            f"Model '{card.name}' cannot do {quoted(name)}; it does {', '.join(possible) or card.task}"
        )
    return TASKS[str(name)]
