"""What the front ends know of a model without loading it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Checkpoint:
    """Where a model's files are: a hub id or a folder."""

    path: str
    revision: str | None = None
    trust_remote_code: bool = False

    def arguments(self) -> dict[str, Any]:
        """The arguments of transformers' `from_pretrained`."""
        return {
            "pretrained_model_name_or_path": self.path,
            "revision": self.revision,
            "trust_remote_code": self.trust_remote_code,
        }


@dataclass(frozen=True)
class ModelCard:
    name: str
    aliases: tuple[str, ...]
    version: str | None
    checkpoint: Checkpoint
    is_encoder_decoder: bool
    vocab_size: int
    # Prompt and output together for a decoder-only model; each by itself for an encoder-decoder.
    context_length: int
    # Validated layers of generation options: the operator's, and two from the checkpoint.
    defaults: Mapping[str, Any]
    task_specific_params: Mapping[str, Any]
    generation_config: Mapping[str, Any]


@dataclass(frozen=True)
class Resources:
    """What one replica may use."""

    device: str = "cpu"
    threads: int | None = None
    gpu_share: float = 1.0
