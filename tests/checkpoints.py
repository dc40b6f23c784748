"""The checkpoints under test, and transformers' own output for them."""

from functools import cache

import torch
import transformers as tf

from benchmarks.random_models import offline_tokenizer

GPT2 = "distilbert/distilgpt2"
T5 = "google/flan-t5-small"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
MINILM = "sentence-transformers/all-MiniLM-L6-v2"

_DECODER = {
    "vocab_size": 50257,
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "eos_token_id": 50256,
    "bos_token_id": 50256,
}
_SEQ2SEQ = {
    "vocab_size": 50257,
    "d_model": 48,
    "encoder_layers": 2,
    "decoder_layers": 3,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 64,
    "decoder_ffn_dim": 80,
    "max_position_embeddings": 256,
    "scale_embedding": True,
    "pad_token_id": 1,
    "decoder_start_token_id": 1,
    "eos_token_id": 2,
    "forced_eos_token_id": 2,
    "tie_word_embeddings": True,
}
_T5 = {"vocab_size": 50257, "d_model": 48, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
TINY = {
    "gpt2": lambda: tf.GPT2Config(n_embd=48, n_layer=2, n_head=4, scale_attn_by_inverse_layer_idx=True),
    "llama": lambda: tf.LlamaConfig(**_DECODER, attention_bias=True, mlp_bias=True),
    "mistral": lambda: tf.MistralConfig(**_DECODER, sliding_window=None),
    "qwen2": lambda: tf.Qwen2Config(**_DECODER),
    "qwen3": lambda: tf.Qwen3Config(**_DECODER, head_dim=20),
    "bart": lambda: tf.BartConfig(**_SEQ2SEQ),
    "marian": lambda: tf.MarianConfig(**_SEQ2SEQ, activation_function="swish"),
    "t5": lambda: tf.T5Config(**_T5, decoder_start_token_id=0, n_positions=256),
    "mt5": lambda: tf.MT5Config(**_T5, decoder_start_token_id=0, n_positions=256),
    # These the engine leaves to `generate`.
    "bloom": lambda: tf.BloomConfig(vocab_size=50257, hidden_size=48, n_layer=2, n_head=4),
    "windowed": lambda: tf.MistralConfig(**_DECODER, sliding_window=8),
    "pegasus": lambda: tf.PegasusConfig(**_SEQ2SEQ),
}


def _auto_class(config):
    return tf.AutoModelForSeq2SeqLM if config.is_encoder_decoder else tf.AutoModelForCausalLM


@torch.no_grad()
def randomize(model):
    """The usual initial weights are so small that every prompt would give the same token."""
    for name, tensor in model.state_dict().items():
        if tensor.is_floating_point() and (
            "embed_positions" not in name or model.config.model_type == "bart"
        ):
            is_gain = tensor.dim() == 1 and name.endswith("weight")
            tensor.normal_(float(is_gain), 0.1 if tensor.dim() == 1 else 0.25)
    return model


def save_tiny(family, folder, hub=True):
    torch.manual_seed(0)
    config, words = TINY[family](), tokenizer(GPT2) if hub else offline_tokenizer()
    config.tokenizer_class = type(words).__name__
    randomize(_auto_class(config).from_config(config)).save_pretrained(folder)
    words.save_pretrained(folder)
    return str(folder)


@cache
def tokenizer(checkpoint):
    return tf.AutoTokenizer.from_pretrained(checkpoint)


@cache
def reference_model(checkpoint):
    config = tf.AutoConfig.from_pretrained(checkpoint)
    return _auto_class(config).from_pretrained(checkpoint, dtype=torch.float32)


def reference(checkpoint, prompt, **options):
    """`generate`'s new tokens for each sequence, and its output with the scores of each step."""
    model = reference_model(checkpoint)
    ids = torch.tensor([tokenizer(checkpoint).encode(prompt) if isinstance(prompt, str) else prompt])
    output = model.generate(
        ids, attention_mask=torch.ones_like(ids), return_dict_in_generate=True, output_scores=True, **options
    )
    sequences = output.sequences[:, 1 if model.config.is_encoder_decoder else ids.shape[1] :].tolist()
    if (beams := getattr(output, "beam_indices", None)) is not None:
        sequences = [tokens[: int((row >= 0).sum())] for tokens, row in zip(sequences, beams, strict=True)]
    return sequences, output


def reference_text(checkpoint, prompt, **options):
    (tokens,), _ = reference(checkpoint, prompt, **options)
    return tokenizer(checkpoint).decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)


def assert_same_tokens(actual, expected, scores):
    """Equal, unless they part where transformers' own two best tokens are a rounding error apart."""
    for step, (ours, theirs) in enumerate(zip(actual, expected, strict=False)):
        if ours != theirs:
            assert scores[step][0, theirs] - scores[step][0, ours] < 1e-3, (step, actual, expected)
            return
    assert actual == expected
