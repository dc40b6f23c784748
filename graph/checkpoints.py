"""Reads a checkpoint's small files into a model card. No weights are fetched."""

import hashlib
import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig
from transformers.utils import cached_file

from deployments.protocols.sagemaker.recordio import Vocabularies
from deployments.shared import options
from deployments.shared.cards import Checkpoint, Head, ModelCard
from deployments.shared.errors import ConfigError, InvalidRequest
from deployments.shared.settings import ModelSettings
from deployments.shared.tasks import TASKS
from graph.tasks import choose_task

DEFAULT_CONTEXT_LENGTH = 2048
# These count positions from after the padding token's id.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "camembert", "mpnet")


def read_card(settings: ModelSettings) -> ModelCard:
    folder = Path(settings.model).expanduser()
    path = str(folder.resolve()) if folder.is_dir() else settings.model
    try:
        if path.startswith(("/", ".", "~")) and not folder.is_dir():
            raise ValueError("there is no such folder")
        card = _read(settings, Checkpoint(path, settings.revision, settings.trust_remote_code))
    except (OSError, ValueError, InvalidRequest) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"Model '{settings.name}' cannot be served from '{path}': {cause}") from None
    files = (
        sorted((file.name, file.stat().st_size, file.stat().st_mtime) for file in folder.glob("*.*"))
        if folder.is_dir()
        else []
    )
    identity = replace(card, aliases=(), version=None), settings.dtype, settings.handler, files
    return replace(card, fingerprint=hashlib.sha256(repr(identity).encode()).hexdigest()[:16])


def read_vocabularies(folder: str) -> Vocabularies:
    try:
        source, target = (
            dict(json.loads(Path(folder, f"vocab.{side}.json").read_bytes())) for side in ("src", "trg")
        )
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"The vocabularies in '{folder}' cannot be read: {error}") from None
    return Vocabularies({number: word for word, number in source.items()}, target)


def _read(settings: ModelSettings, checkpoint: Checkpoint) -> ModelCard:
    config = AutoConfig.from_pretrained(**checkpoint.arguments())
    if not Path(checkpoint.path).is_dir():
        # A branch may move, and a replica that starts later must load the commit that the others did.
        snapshot = Path(cached_file(checkpoint.path, "config.json", revision=checkpoint.revision)).parent
        checkpoint = replace(checkpoint, revision=snapshot.name)
    sentence_config = _json(checkpoint, "config_sentence_transformers.json")
    has_modules = bool(_json(checkpoint, "modules.json"))
    task, head = choose_task(
        config,
        settings.task,
        sentence_config.get("model_type", "SentenceTransformer") if has_modules else None,
    )
    text_config = config.get_text_config()
    card = ModelCard(
        name=settings.name,
        aliases=settings.aliases,
        version=settings.version,
        checkpoint=checkpoint,
        task=task,
        head=head,
        vocab_size=text_config.vocab_size,
        context_length=_context_length(text_config, settings.context_length),
        defaults=_defaults(settings.defaults, task),
        task_specific_params={},
        generation_config={},
    )
    return (
        _generator(card, config)
        if card.generates
        else _encoder(card, config, sentence_config, settings.context_length)
    )


def _defaults(given: dict[str, Any], task: str) -> dict[str, Any]:
    if cuts := given.keys() & {"truncation", "truncate_input_tokens"}:
        raise ValueError(
            f"defaults: '{min(cuts)}' is for a caller to ask for, so that no text is cut unknown to it"
        )
    if task not in TASKS:
        return options.validate(given)
    TASKS[task].parse([], ({"candidate_labels": "any"} if task == "zero-shot-classification" else {}) | given)
    return given


def _generator(card: ModelCard, config: Any) -> ModelCard:
    own = (getattr(config, "task_specific_params", None) or {}).get(card.task, {})
    saved = _generation_config(card.checkpoint, config)
    if card.task in ("text-generation", "text2text-generation"):
        return replace(card, task_specific_params=_options(own), generation_config=saved)
    # A summarizer or translator is not one without these, whichever protocol calls it.
    prefix = own.get("prefix") or getattr(config, "prefix", None) or ""
    return replace(card, prefix=prefix, generation_config=options.merge(_options(own), saved))


def _encoder(
    card: ModelCard, config: Any, sentence_config: dict[str, Any], asked_length: int | None
) -> ModelCard:
    module = (
        _json(card.checkpoint, "sentence_bert_config.json")
        if card.head in (Head.POOLED, Head.SEQUENCE)
        else {}
    )
    trained = module.get("max_seq_length") or _json(card.checkpoint, "tokenizer_config.json").get(
        "model_max_length"
    )
    prompts = {name: text or "" for name, text in (sentence_config.get("prompts") or {}).items()}
    activation = (
        sentence_config.get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
        or "Sigmoid"
    )
    if not activation.endswith(("Sigmoid", "Identity")):
        raise ValueError(f"its scores pass through {activation}, which is not supported")
    return replace(
        card,
        context_length=asked_length or int(min(card.context_length, trained or card.context_length)),
        prompts=prompts,
        prefix=prompts.get(sentence_config.get("default_prompt_name"), ""),
        lower_case=bool(module.get("do_lower_case")),
        sigmoid_scores=card.head is Head.SEQUENCE and activation.endswith("Sigmoid"),
    )


def _json(checkpoint: Checkpoint, name: str) -> Any:
    """Empty if the checkpoint has no such file."""
    path = cached_file(
        checkpoint.path, name, revision=checkpoint.revision, _raise_exceptions_for_missing_entries=False
    )
    return json.loads(Path(path).read_bytes()) if path else {}


def _context_length(config: Any, asked: int | None) -> int:
    positions = getattr(config, "max_position_embeddings", None)
    if positions and config.model_type in _OFFSET_POSITIONS:
        positions -= config.pad_token_id + 1
    if asked and positions and asked > positions:
        raise ValueError(f"context_length is {asked}, but the checkpoint has only {positions} positions")
    stated = (getattr(config, name, None) for name in ("n_positions", "max_seq_len", "seq_length"))
    return asked or positions or next(filter(None, stated), DEFAULT_CONTEXT_LENGTH)


def _generation_config(checkpoint: Checkpoint, config: Any) -> dict[str, Any]:
    if values := _json(checkpoint, "generation_config.json"):
        saved = GenerationConfig.from_dict(values)
    else:  # older checkpoints keep these values in config.json
        saved = GenerationConfig.from_model_config(config.to_dict() | _json(checkpoint, "config.json"))
    values = saved.to_diff_dict()
    if config.is_encoder_decoder and values.setdefault("decoder_start_token_id", saved.bos_token_id) is None:
        raise ValueError("it names no decoder_start_token_id")
    return _options(values)


def _options(values: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint's files also hold bookkeeping, and switches for outputs that no protocol carries."""
    known = options.OPTION_NAMES | {
        name for name in options.NEUTRAL_ONLY if not name.startswith(("output_", "return_"))
    }
    return options.validate({name: value for name, value in values.items() if name in known})
