"""The seeded work that every contender is given."""

import random
from pathlib import Path
from typing import NamedTuple

SENTENCES = Path(__file__).with_name("prose.txt").read_text().splitlines()


class Task(NamedTuple):
    prompt: str
    new_tokens: int


def prose(rng: random.Random, num_words: int) -> str:
    """It opens with a random number, so that no two texts share a prefix that a cache could reuse."""
    words = [f"{rng.randrange(10**6)}."]
    while len(words) < num_words:
        words += rng.choice(SENTENCES).split()
    return " ".join(words[:num_words])


def generation(
    seed: int, count: int = 128, words: tuple[int, int] = (12, 100), new_tokens: tuple[int, int] = (16, 128)
) -> list[Task]:
    rng = random.Random(seed)
    return [Task(prose(rng, rng.randint(*words)), rng.randint(*new_tokens)) for _ in range(count)]
