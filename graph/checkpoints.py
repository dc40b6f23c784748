"""Reads a checkpoint's small files into a model card. No weights are fetched."""

from pathlib import Path
from typing import Any

from transformers import AutoConfig, GenerationConfig
from transformers.models.auto import modeling_auto

from deployments.shared import options
from deployments.shared.cards import Checkpoint, ModelCard
from deployments.shared.errors import ConfigError, InvalidRequest
from deployments.shared.settings import ModelSettings

DEFAULT_CONTEXT_LENGTH = 2048
_GENERATORS = {
    "text-generation": ("AutoModelForCausalLM", modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES),
    "text2text-generation": (
        "AutoModelForSeq2SeqLM",
        modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    ),
}


def read_card(settings: ModelSettings) -> ModelCard:
    folder = Path(settings.model).expanduser()
    path = str(folder.resolve()) if folder.is_dir() else settings.model
    checkpoint = Checkpoint(path, settings.revision, settings.trust_remote_code)
    try:
        return _read(settings, checkpoint)
    except (OSError, ValueError, InvalidRequest) as error:
        cause = " ".join(str(error).split())
        raise ConfigError(f"Model '{settings.name}' cannot be served from '{path}': {cause}") from None


def _read(settings: ModelSettings, checkpoint: Checkpoint) -> ModelCard:
    config = AutoConfig.from_pretrained(**checkpoint.arguments())
    task = _task(config, settings.task)
    text_config = config.get_text_config()
    return ModelCard(
        name=settings.name,
        aliases=settings.aliases,
        version=settings.version,
        checkpoint=checkpoint,
        is_encoder_decoder=task == "text2text-generation",
        vocab_size=text_config.vocab_size,
        context_length=_context_length(text_config, settings.context_length),
        defaults=settings.defaults,
        task_specific_params=_options((getattr(config, "task_specific_params", None) or {}).get(task, {})),
        generation_config=_generation_config(checkpoint, config),
    )


def _task(config: Any, asked: str | None) -> str:
    task = "text2text-generation" if config.is_encoder_decoder else "text-generation"
    auto_class, classes = _GENERATORS[task]
    saved_as = config.architectures or []
    # An encoder such as BERT has a causal class too, but its checkpoints were not trained as one.
    is_known = config.model_type in classes and (
        asked or not saved_as or classes[config.model_type] in saved_as
    )
    if not is_known and auto_class not in getattr(config, "auto_map", {}):
        raise ValueError(f"it is a {', '.join(saved_as) or config.model_type}, which does not generate text")
    if asked not in (None, task):
        raise ValueError(f"its task is {task}, not {asked}")
    return task


def _context_length(config: Any, asked: int | None) -> int:
    positions = getattr(config, "max_position_embeddings", None)
    if asked and positions and asked > positions:
        raise ValueError(f"context_length is {asked}, but the checkpoint has only {positions} positions")
    stated = (getattr(config, name, None) for name in ("n_positions", "max_seq_len", "seq_length"))
    return asked or positions or next(filter(None, stated), DEFAULT_CONTEXT_LENGTH)


def _generation_config(checkpoint: Checkpoint, config: Any) -> dict[str, Any]:
    try:
        saved = GenerationConfig.from_pretrained(checkpoint.path, revision=checkpoint.revision)
    except OSError:
        # Older checkpoints keep these values in config.json.
        raw, _ = type(config).get_config_dict(checkpoint.path, revision=checkpoint.revision)
        saved = GenerationConfig.from_model_config(config.to_dict() | raw)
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
