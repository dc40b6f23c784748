"""Guesses a greedy sequence's next tokens from where its last ones stood before: prompt lookup.

The model checks all of a draft in one step, and keeps it only as far as it would have written it anyway.
"""

from itertools import cycle, islice

# Up to this many rows a step only waits for the weights, so a wrong guess costs nothing.
FREE_ROWS = 10
_MATCHES = (2, 4, 8, 16)
_LOOK_BACK = 4096


class History:
    """A sequence's source and tokens. Each is kept as a character, since `str` has a fast search."""

    def __init__(self, source: list[int], tokens: list[int]) -> None:
        """`tokens` may grow."""
        self._text, self._tokens, self._start = _as_text(source), tokens, len(source)

    def draft(self, most: int, num_free: int) -> list[int]:
        """The longer the match, the more is ventured. The first `num_free` cost the step nothing."""
        self._text += _as_text(self._tokens[len(self._text) - self._start :])
        text, following, count = self._text[-_LOOK_BACK:], 0, 0
        for size in _MATCHES:
            if (found := text.rfind(text[-size:], 0, -1)) < 0:
                break
            following, count = found + size, max(min(2 * size, num_free), size // 8 * 4)
        # A match that runs into the end is a loop.
        return list(map(ord, islice(cycle(text[following:]), max(min(count, most), 0))))


def _as_text(token_ids: list[int]) -> str:
    return "".join(map(chr, token_ids))
