"""One model's texts as token ids. The tokenizer's settings are never changed, so threads can share it."""

from copy import deepcopy
from typing import Any

from jinja2 import TemplateError

from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import Chat, Prompt, Segment
from deployments.shared.options import MAX_SEQUENCES
from deployments.shared.planning import require_in_vocabulary, too_long
from deployments.shared.tasks import Options, Text

# No text that a model could take comes near this. It spares tokenizing megabytes only to refuse them.
MAX_CHARACTERS_PER_TOKEN = 128
# For a text that is read in windows, or only tokenized.
MAX_CHARACTERS = 2**20


class BareTokenizer:
    """A transformers tokenizer's Rust backend, with the little of its interface that plain text needs."""

    def __init__(self, tokenizer: Any) -> None:
        self.bos_token_id, self.model_input_names = tokenizer.bos_token_id, tokenizer.model_input_names
        self.backend_tokenizer = backend = deepcopy(tokenizer.backend_tokenizer)
        backend.no_truncation()
        backend.no_padding()

    @classmethod
    def of(cls, tokenizer: Any) -> "BareTokenizer | None":
        """None if the tokenizer's class does more to a text than its backend does."""
        from transformers import TokenizersBackend

        is_plain = isinstance(tokenizer, TokenizersBackend) and all(
            getattr(type(tokenizer), name) is getattr(TokenizersBackend, name)
            for name in ("__call__", "_encode_plus")
        )
        return cls(tokenizer) if is_plain and not tokenizer.split_special_tokens else None

    def __call__(self, text: str, add_special_tokens: bool = True, **_: bool) -> dict[str, Any]:
        encoded = self.backend_tokenizer.encode(text, add_special_tokens=add_special_tokens)
        return {"input_ids": encoded.ids, "special_tokens_mask": encoded.special_tokens_mask}


class PromptEncoder:
    """For generation."""

    def __init__(self, tokenizer: Any, card: ModelCard) -> None:
        self._tokenizer, self._card = tokenizer, card

    def encode(
        self,
        prompt: Prompt,
        what: str,
        add_special_tokens: bool = True,
        keep: int | None = None,
        keep_end: bool = False,
    ) -> list[int]:
        """`keep` cuts the prompt to that many tokens."""
        if isinstance(prompt, list):
            return _cut(prompt, [0] * len(prompt), keep, keep_end)
        text = self._render(prompt) if isinstance(prompt, Chat) else self._card.prefix + prompt
        encoded = self._tokenizer(
            _bounded(text, what, self._card, keep is not None, keep_end),
            # A chat template writes its own special tokens.
            add_special_tokens=add_special_tokens and not isinstance(prompt, Chat),
            return_special_tokens_mask=True,
            return_attention_mask=False,
            verbose=False,
        )
        token_ids = _cut(encoded["input_ids"], encoded["special_tokens_mask"], keep, keep_end)
        start = self._tokenizer.bos_token_id
        # An empty prompt asks for unconditional text, as in transformers' pipeline.
        return token_ids or ([] if start is None else [start])

    def pieces(self, text: str) -> tuple[list[dict[str, Any]], int]:
        """The text's own tokens with their places, and its count with the special ones."""
        if len(text) > MAX_CHARACTERS:
            raise InvalidRequest(f"The text has {len(text)} characters; the limit is {MAX_CHARACTERS}")
        encoded = self._tokenizer(
            text, return_offsets_mapping=True, return_special_tokens_mask=True, verbose=False
        )
        places = zip(encoded.get("offset_mapping", ()), encoded["special_tokens_mask"], strict=False)
        own = [
            {"start": start, "end": end, "text": text[start:end]}
            for (start, end), added in places
            if not added
        ]
        return own, len(encoded["input_ids"])

    def _render(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest(f"Model '{self._card.name}' has no chat template; send it a plain prompt")
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise InvalidRequest(f"The model's chat template refuses these messages: {error}") from None


class SegmentEncoder:
    """For encoders."""

    def __init__(self, tokenizer: Any, card: ModelCard) -> None:
        self._card, self._backend = card, tokenizer.backend_tokenizer
        # A checkpoint may be saved with either turned on.
        self._backend.no_truncation()
        self._backend.no_padding()
        self._has_types = "token_type_ids" in tokenizer.model_input_names

    def encode(self, text: Text, what: str, options: Options, with_places: bool) -> list[Segment]:
        """One segment or, for a task that reads in windows, as many as the text needs."""
        card = self._card
        limit = min(options.max_length or card.context_length, card.context_length)
        if isinstance(text.first, list):
            return [self._from_ids(text.first[:limit] if options.truncation else text.first, what)]
        overlap = options.overlap()
        texts = [text.prefix + text.first] + ([] if text.second is None else [text.second])
        if overlap is None:
            texts = [_bounded(part, what, card, options.truncation) for part in texts]
        elif (length := sum(map(len, texts))) > MAX_CHARACTERS:
            raise InvalidRequest(f"{what} has {length} characters; the limit is {MAX_CHARACTERS}")
        parts = list(map(self._tokens, texts))
        added = self._backend.num_special_tokens_to_add(len(parts) == 2)
        room, windows = limit - added, [parts[-1]]
        if (count := sum(map(len, parts))) > room:
            if overlap is not None:
                windows = _windows(parts[-1], room - count + len(parts[-1]), overlap, what)
            elif options.truncation and room > 0:
                _cut_longest_first(parts, room)
            else:
                raise InvalidRequest(f"{too_long(what, count + added, card)}; ask for truncation to cut it")
        skipped = self._num_prefix_tokens(text.prefix)
        return [self._segment([*parts[:-1], window], skipped, with_places, what) for window in windows]

    def _tokens(self, text: str) -> Any:
        return self._backend.encode(text.lower() if self._card.lower_case else text, add_special_tokens=False)

    def _num_prefix_tokens(self, prefix: str) -> int:
        """With the special tokens before it, as sentence-transformers counts them."""
        if not prefix:
            return 0
        whole = self._backend.post_process(self._tokens(prefix))
        return len(whole) - whole.special_tokens_mask[-1]

    def _segment(self, parts: list[Any], num_prefix_tokens: int, with_places: bool, what: str) -> Segment:
        whole = self._backend.post_process(*parts)
        places: list[Any] | None = None
        if not len(whole):
            raise InvalidRequest(f"{what} is empty")
        if with_places:
            own = [position for position, added in enumerate(whole.special_tokens_mask) if not added]
            places = [None] * len(whole)
            offsets, words = whole.offsets, whole.word_ids
            for position in own[len(own) - len(parts[-1]) :]:
                places[position] = (*offsets[position], words[position])
        types = whole.type_ids if self._has_types and len(parts) == 2 else None
        return Segment(whole.ids, types, num_prefix_tokens, places)

    def _from_ids(self, token_ids: list[int], what: str) -> Segment:
        if not 0 < len(token_ids) <= self._card.context_length:
            raise InvalidRequest(
                too_long(what, len(token_ids), self._card) if token_ids else f"{what} is empty"
            )
        require_in_vocabulary(token_ids, self._card, what)
        return Segment(token_ids)


def _bounded(text: str, what: str, card: ModelCard, may_cut: bool, keep_end: bool = False) -> str:
    most = card.context_length * MAX_CHARACTERS_PER_TOKEN
    if len(text) > most and not may_cut:
        raise InvalidRequest(
            f"{what} has {len(text)} characters, and model '{card.name}' takes {card.context_length} tokens"
        )
    return text[-most:] if keep_end else text[:most]


def _cut(token_ids: list[int], is_added: list[int], keep: int | None, keep_end: bool) -> list[int]:
    """Drops tokens of the text, and keeps those that the tokenizer put around it."""
    excess = len(token_ids) - (keep or len(token_ids))
    if excess <= 0:
        return token_ids
    own = [position for position, added in enumerate(is_added) if not added]
    dropped = set(own[:excess] if keep_end else own[-excess:])
    return [token_id for position, token_id in enumerate(token_ids) if position not in dropped]


def _cut_longest_first(parts: list[Any], room: int) -> None:
    *shorter, longest = sorted(parts, key=len)
    for part in shorter:
        _shorten(part, room // 2)
    _shorten(longest, room - sum(map(len, shorter)))


def _shorten(part: Any, length: int) -> None:
    # A cut keeps what it removes as overflow, each piece of which a pair would be joined with. A second
    # cut replaces that overflow with one token.
    part.truncate(length + 1)
    part.truncate(length)


def _windows(part: Any, size: int, overlap: int, what: str) -> list[Any]:
    if size <= overlap:
        raise InvalidRequest(
            f"{what} leaves windows of {max(size, 0)} tokens, too few for a stride of {overlap}"
        )
    if (count := len(part) // (size - overlap)) > MAX_SEQUENCES:
        raise InvalidRequest(f"{what} needs {count} windows; the limit is {MAX_SEQUENCES}")
    part.truncate(size, overlap)
    return [part, *part.overflowing]
