"""Loads a checkpoint's weights with the libraries that saved them."""

from typing import Any

import torch
import transformers

from deployments.model.engine.kernels import is_native
from deployments.shared.cards import AUTO_CLASSES, Head, ModelCard
from deployments.shared.errors import ConfigError


def choose_precision(card: ModelCard, asked: str, device: torch.device) -> str:
    if asked == "auto":
        stored = str(
            transformers.AutoConfig.from_pretrained(**card.checkpoint.arguments()).dtype
        ).removeprefix("torch.")
        return stored if stored != "int8" and is_native(stored, device) else "float32"
    needs = {"float16": "a GPU", "int8": "a CPU with AVX-512 VNNI"}
    if asked in needs and not is_native(asked, device):
        raise ConfigError(f"Model '{card.name}': dtype {asked} needs {needs[asked]}; use bfloat16 or float32")
    return asked


def load_model(card: ModelCard, dtype: torch.dtype, device: torch.device) -> Any:
    auto = getattr(transformers, AUTO_CLASSES[card.head])
    model, report = auto.from_pretrained(**card.checkpoint.arguments(), dtype=dtype, output_loading_info=True)
    unused = "pooler." if card.head is Head.HIDDEN else "\0"
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        # transformers would fill them with random numbers.
        raise ConfigError(f"Model '{card.name}': the checkpoint lacks the weights {', '.join(missing[:5])}")
    return model.to(device).eval().requires_grad_(False)


def load_sentence_transformer(
    card: ModelCard, dtype: torch.dtype, device: torch.device
) -> tuple[Any, list[Any]]:
    """The model, and the modules that follow it: pooling, Dense layers, normalizing."""
    # Imported here because it takes seconds.
    from sentence_transformers import SentenceTransformer

    checkpoint = card.checkpoint
    first, *rest = (
        SentenceTransformer(
            checkpoint.path,
            device=str(device),
            revision=checkpoint.revision,
            trust_remote_code=checkpoint.trust_remote_code,
            model_kwargs={"dtype": dtype},
        )
        .eval()
        .requires_grad_(False)
    )
    # Others, such as a convolution, would read across the border between two packed texts.
    known = "Transformer", "Pooling", "Dense", "Normalize", "LayerNorm", "Dropout"
    if unknown := [name for module in (first, *rest) if (name := type(module).__name__) not in known]:
        raise ConfigError(f"Model '{card.name}': sentence-transformers' module {unknown[0]} is not supported")
    return first.auto_model, [module.float() for module in rest]
