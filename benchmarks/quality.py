"""How far a lower precision strays from transformers in float32, on text that nothing was calibrated on."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from benchmarks.workload import CHECKPOINTS, SENTENCES

TOP = 20  # all that a server reports


def passages(name: str) -> list[list[int]]:
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(CHECKPOINTS[name])
    return [tokenizer.encode(" ".join(SENTENCES[first : first + 5])) for first in range(0, len(SENTENCES), 5)]


def sources(name: str) -> list[list[int]]:
    """For an encoder-decoder, of which a server reports only what it generates: the first token counts."""
    return [[*ids[:end], ids[-1]] for ids in passages(name) for end in range(4, len(ids), 3)]


@cache
def _exact(name: str) -> Any:
    import torch

    from benchmarks.baseline import load

    model = load(CHECKPOINTS[name], "float32")
    with torch.inference_mode():
        if model.config.is_encoder_decoder:
            start = torch.tensor([[model.config.decoder_start_token_id]])
            rows = [model(torch.tensor([ids]), decoder_input_ids=start).logits[0] for ids in sources(name)]
        else:
            rows = [model(torch.tensor([ids])).logits[0, :-1] for ids in passages(name)]
        return torch.cat(rows).log_softmax(-1).numpy()


def compare(name: str, likeliest: Sequence[Mapping[Any, float]]) -> list[float]:
    """Top-1 agreement in percent, and the mean KL divergence over the TOP tokens and one class for the rest.

    `likeliest` holds, for each predicted position of the passages, log-probabilities by token id.
    """
    agreements, divergences = [], []
    for exact, reported in zip(_exact(name), likeliest, strict=True):
        ids, logprobs = zip(*sorted(reported.items(), key=lambda item: -item[1])[:TOP], strict=True)
        tops = np.exp([exact[list(map(int, ids))], logprobs], dtype=np.float64)
        p, q = np.append(tops, 1 - tops.sum(1, keepdims=True), 1).clip(1e-6)
        agreements.append(int(ids[0]) == exact.argmax())
        divergences.append((p * np.log(p / q)).sum())
    return [round(100 * float(np.mean(agreements)), 1), round(float(np.mean(divergences)), 5)]
