"""One model's prompts as token ids. The tokenizer's settings are never changed, so threads can share it."""

from typing import Any

from jinja2 import TemplateError

from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import Chat, Encoding, Prompt
from deployments.shared.planning import prompt_label

# No text that a model could take comes near this. It spares tokenizing megabytes only to refuse them.
MAX_CHARACTERS_PER_TOKEN = 128


class Encoder:
    def __init__(self, tokenizer: Any, card: ModelCard) -> None:
        self._tokenizer, self._card = tokenizer, card

    def encode(self, encoding: Encoding) -> list[list[int]]:
        count = len(encoding.prompts)
        return [
            self._encode(prompt, encoding, prompt_label(i, count))
            for i, prompt in enumerate(encoding.prompts)
        ]

    def _encode(self, prompt: Prompt, encoding: Encoding, what: str) -> list[int]:
        if isinstance(prompt, list):
            return _cut(prompt, [0] * len(prompt), encoding)
        text = self._bounded(self._render(prompt) if isinstance(prompt, Chat) else prompt, encoding, what)
        encoded = self._tokenizer(
            text,
            # A chat template writes its own special tokens.
            add_special_tokens=encoding.add_special_tokens and not isinstance(prompt, Chat),
            return_special_tokens_mask=True,
            return_attention_mask=False,
            verbose=False,
        )
        token_ids = _cut(encoded["input_ids"], encoded["special_tokens_mask"], encoding)
        start = self._tokenizer.bos_token_id
        # An empty prompt asks for unconditional text, as in transformers' pipeline.
        return token_ids or ([] if start is None else [start])

    def _render(self, chat: Chat) -> str:
        if not self._tokenizer.chat_template:
            raise InvalidRequest(f"Model '{self._card.name}' has no chat template; send it a plain prompt")
        try:
            return self._tokenizer.apply_chat_template(
                chat.messages, add_generation_prompt=True, tokenize=False
            )
        except TemplateError as error:
            raise InvalidRequest(f"The model's chat template refuses these messages: {error}") from None

    def _bounded(self, text: str, encoding: Encoding, what: str) -> str:
        limit = self._card.context_length
        most = limit * MAX_CHARACTERS_PER_TOKEN
        if len(text) <= most:
            return text
        if encoding.keep:
            return text[-most:] if encoding.keep_end else text[:most]
        raise InvalidRequest(
            f"{what} has {len(text)} characters, and model '{self._card.name}' has a limit of {limit} tokens"
        )


def _cut(token_ids: list[int], is_added: list[int], encoding: Encoding) -> list[int]:
    """Drops tokens of the text, and keeps those that the tokenizer put around it."""
    excess = len(token_ids) - (encoding.keep or len(token_ids))
    if excess <= 0:
        return token_ids
    own = [position for position, added in enumerate(is_added) if not added]
    dropped = set(own[:excess] if encoding.keep_end else own[-excess:])
    return [token_id for position, token_id in enumerate(token_ids) if position not in dropped]
