"""Token ids to text, piece by piece, so that the pieces add up to the text of the whole."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import llguidance.hf

from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import Token

_INCOMPLETE = "\ufffd"
_CONTEXT = 4  # tokens: the most that one character's bytes can span


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        added = {token_id for token_id, token in tokenizer.added_tokens_decoder.items() if token.special}
        self.special_ids = frozenset(tokenizer.all_special_ids) | added
        self._size = len(tokenizer)
        self._anchor = tokenizer.encode("a", add_special_tokens=False)
        self._tokens: dict[int, Token] = {}
        self.for_grammars = lru_cache(maxsize=2)(self._for_grammars)

    def _for_grammars(self, end_ids: tuple[int, ...]) -> Any:
        try:
            return llguidance.hf.from_tokenizer(self.tokenizer, eos_token=list(end_ids))
        except ValueError as error:
            raise InvalidRequest(f"This model's tokenizer cannot follow a JSON schema: {error}") from None

    def decode(self, token_ids: list[int]) -> str:
        # A model's output layer is often padded past the tokenizer's last id.
        known = [token_id for token_id in token_ids if token_id < self._size]
        return self.tokenizer.decode(known, clean_up_tokenization_spaces=False)

    def token(self, token_id: int) -> Token:
        """A token by itself. It is decoded after an anchor, or SentencePiece would drop its space."""
        if token_id not in self._tokens:
            text = self.decode([*self._anchor, token_id])[len(self.decode(self._anchor)) :]
            piece = self.tokenizer.convert_ids_to_tokens(token_id) if token_id < self._size else None
            self._tokens[token_id] = Token(token_id, text, piece or "", token_id in self.special_ids)
        return self._tokens[token_id]


class Detokenizer:
    """Decodes new tokens behind the ones before them, because a token's text depends on its place."""

    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int], skip_special_tokens: bool) -> None:
        self._vocabulary = vocabulary
        self._skipped = vocabulary.special_ids if skip_special_tokens else frozenset()
        self._pending: list[int] = []
        self._context = [token_id for token_id in prompt[-_CONTEXT:] if token_id not in self._skipped]
        while (text := vocabulary.decode(self._context)).startswith(_INCOMPLETE):
            del self._context[0]
        self._context_length = len(text)

    def add(self, token_id: int) -> None:
        if token_id not in self._skipped:
            self._pending.append(token_id)

    def take(self, final: bool) -> str:
        """The text that is new. The start of a character is held back until its end, unless `final`."""
        if not self._pending:
            return ""
        new = self._vocabulary.decode(self._context + self._pending)[self._context_length :]
        if not new or (new.endswith(_INCOMPLETE) and not final):
            return ""
        self._context, self._pending = self._pending, []
        self._context_length = len(self._vocabulary.decode(self._context))
        return new


class StopStrings:
    """Finds the first stop string in text that arrives in pieces."""

    def __init__(self, stops: Sequence[str], include: bool) -> None:
        self._stops, self._include = stops, include
        self._held = ""

    def feed(self, text: str, final: bool) -> tuple[str, bool]:
        """The text that is safe to send, and whether a stop string ended it."""
        text = self._held + text
        if found := [(start + len(stop), start) for stop in self._stops if (start := text.find(stop)) >= 0]:
            end, start = min(found)
            return text[: end if self._include else start], True
        safe = len(text)
        if not final:
            opens = (i for i in range(len(text)) if any(stop.startswith(text[i:]) for stop in self._stops))
            safe = next(opens, safe)
        self._held = text[safe:]
        return text[:safe], False
