"""Guesses a greedy sequence's next tokens from where its last ones stood before: prompt lookup.

The model checks all of a draft in one step, and keeps it only as far as it would have written it anyway.
"""

from itertools import cycle, islice

# Up to this many rows a step only waits for the weights, so a wrong guess costs nothing.
FREE_ROWS = 12
_MATCHES = (2, 4, 8, 16)
_LOOK_BACK = 4096


def draft(history: str, most: int, num_free: int) -> list[int]:
    """`history` is `as_text` of the tokens. The longer the match, the more is ventured."""
    start, count = max(len(history) - _LOOK_BACK, 0), 0
    for size in _MATCHES:
        if (found := history.rfind(history[-size:], start, -1)) < 0:
            break
        following, count = found + size, max(min(2 * size, num_free), size // 8 * 4)
    # A match that runs into the end is a loop.
    return (
        list(map(ord, islice(cycle(history[following:]), min(count, most)))) if min(count, most) > 0 else []
    )


def as_text(token_ids: list[int]) -> str:
    """One character for each token, since `str` has a fast search."""
    return "".join(map(chr, token_ids))
