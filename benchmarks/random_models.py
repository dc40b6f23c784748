"""Checkpoints with random weights, for machines that cannot reach a hub."""

from typing import Any

import transformers
from tokenizers.pre_tokenizers import ByteLevel


def offline_tokenizer() -> Any:
    """One token for each byte."""
    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    return transformers.GPT2Tokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
