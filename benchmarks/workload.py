"""The seeded work that every contender is given."""

import random
from pathlib import Path
from typing import NamedTuple

SENTENCES = Path(__file__).with_name("prose.txt").read_text().splitlines()
CACHE_GIB = 1  # for every contender that has such a setting
PASSES = 3  # over the embedding texts, which take only seconds; the best counts
CHECKPOINTS = {
    "distilgpt2": "distilbert/distilgpt2",
    "flan-t5-small": "google/flan-t5-small",
    "smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}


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


def behind_a_shared_prompt(seed: int, count: int = 64) -> list[Task]:
    """Questions behind one system prompt of about 1,000 tokens, in SmolLM2's chat form."""
    system = f"<|im_start|>system\n{prose(random.Random(seed), 850)}<|im_end|>\n<|im_start|>user\n"
    tasks = generation(seed, count, words=(8, 30))
    return [
        Task(f"{system}{task.prompt}<|im_end|>\n<|im_start|>assistant\n", task.new_tokens) for task in tasks
    ]


def embedding(seed: int, count: int = 1024) -> list[str]:
    """Log-normal lengths, with a mean near 40 tokens."""
    rng = random.Random(seed)
    return [prose(rng, min(max(round(rng.lognormvariate(3.3, 0.6)), 2), 190)) for _ in range(count)]


def warm_up(seed: int) -> list[Task]:
    """Enough to have touched the cache's memory that `generation` will need: a first touch is slow."""
    return generation(seed + 1, 96, (90, 100), (2, 8))


def single(seed: int) -> list[Task]:
    return generation(seed, 6, new_tokens=(64, 64))


def long(seed: int) -> list[Task]:
    """Near distilgpt2's limit of 1,024 tokens. Together they fill a cache of 1 GiB."""
    return generation(seed, 36, words=(760, 780), new_tokens=(48, 64))
