"""Checkpoints with random weights, for machines that cannot reach a hub."""

from collections.abc import Callable
from typing import Any

import transformers
from tokenizers.pre_tokenizers import ByteLevel

SHAPES: dict[str, Callable[[], Any]] = {
    "llama-1b": lambda: transformers.LlamaConfig(
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    ),
    "t5-large": lambda: transformers.T5Config(
        d_model=1024, d_ff=4096, num_layers=24, num_heads=16, decoder_start_token_id=0
    ),
    # For trying the benchmark itself on a CPU.
    "tiny-t5": lambda: transformers.T5Config(
        d_model=64, d_ff=64, num_layers=2, num_heads=2, decoder_start_token_id=0
    ),
    "tiny-llama": lambda: transformers.LlamaConfig(
        vocab_size=512, hidden_size=64, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    ),
}


def save_random(config: Any, folder: str, dtype: Any) -> None:
    auto = (
        transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    )
    tokenizer = offline_tokenizer()
    config.tokenizer_class = type(tokenizer).__name__
    auto.from_config(config, dtype=dtype).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def offline_tokenizer() -> Any:
    """One token for each byte."""
    pieces = [*sorted(ByteLevel.alphabet()), "<|endoftext|>"]
    return transformers.GPT2Tokenizer(vocab={piece: index for index, piece in enumerate(pieces)}, merges=[])
