"""What the front ends know of a model without loading it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Head(StrEnum):
    """What a checkpoint computes. It decides which tasks the model can do."""

    CAUSAL = "causal"
    SEQ2SEQ = "seq2seq"
    POOLED = "pooled"  # a vector for each text
    HIDDEN = "hidden"  # a vector for each token
    SEQUENCE = "sequence"  # logits for each text
    TOKEN = "token"  # logits for each token
    SPAN = "span"  # start and end logits for each token
    MASK = "mask"  # logits over the vocabulary for each mask


# transformers' class for each.
AUTO_CLASSES = {
    Head.CAUSAL: "AutoModelForCausalLM",
    Head.SEQ2SEQ: "AutoModelForSeq2SeqLM",
    Head.POOLED: "AutoModel",
    Head.HIDDEN: "AutoModel",
    Head.SEQUENCE: "AutoModelForSequenceClassification",
    Head.TOKEN: "AutoModelForTokenClassification",
    Head.SPAN: "AutoModelForQuestionAnswering",
    Head.MASK: "AutoModelForMaskedLM",
}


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
    task: str  # for routes that name none
    head: Head
    vocab_size: int
    # Prompt and output together for a decoder-only model; each by itself for an encoder-decoder.
    context_length: int
    # Validated layers of generation options: the operator's, and two from the checkpoint.
    defaults: Mapping[str, Any]
    task_specific_params: Mapping[str, Any]
    generation_config: Mapping[str, Any]
    # Put before each text: T5's task prefix, or an embedding model's default prompt.
    prefix: str = ""
    prompts: Mapping[str, str] = field(default_factory=dict)
    lower_case: bool = False
    sigmoid_scores: bool = False  # of a cross-encoder
    # Differs between any two cards that could give different results.
    fingerprint: str = ""

    @property
    def is_encoder_decoder(self) -> bool:
        return self.head is Head.SEQ2SEQ

    @property
    def generates(self) -> bool:
        return self.head in (Head.CAUSAL, Head.SEQ2SEQ)


@dataclass(frozen=True)
class Resources:
    """What one replica may use."""

    device: str = "cpu"
    threads: int | None = None
    gpu_share: float = 1.0
    # Other models' replicas run on the same cores.
    shares_cores: bool = False
