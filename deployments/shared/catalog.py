"""Finds a model by the name that a caller gave."""

from collections.abc import Iterator, Sequence

from deployments.shared.cards import Head, ModelCard
from deployments.shared.errors import ModelNotFound, quoted


class Catalog:
    def __init__(self, cards: Sequence[ModelCard]) -> None:
        self._cards = cards
        self._by_name = {name: card for card in cards for name in (card.name, *card.aliases)}
        self.default = cards[0]

    def __iter__(self) -> Iterator[ModelCard]:
        return iter(self._cards)

    def first_with(self, *heads: Head) -> ModelCard:
        """The default for a route that only some models can serve."""
        return next((card for card in self._cards if card.head in heads), self.default)

    def find(self, name: str, version: str | None = None) -> ModelCard:
        card = self._by_name.get(name)
        if card is None:
            raise ModelNotFound(f"Model {quoted(name)} not found; the models are {', '.join(self._by_name)}")
        if version and version != (card.version or "1"):
            raise ModelNotFound(f"Model {quoted(name)} with version {quoted(version)} not found")
        return card
