"""Reads an MLServer model repository as our settings."""

import json
import logging
import os
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from deployments.shared.errors import ConfigError
from graph.configs import Config, config_with, listen_on

logger = logging.getLogger("headrace")

_RUNTIMES = ("mlserver_huggingface.HuggingFaceRuntime", "mlserver_huggingface.runtime.HuggingFaceRuntime")
# How MLServer batches, logs and describes itself. No result depends on these.
_WITHOUT_EFFECT = {
    *("debug", "parallel_workers", "parallel_workers_timeout", "logging_settings", "use_structured_logging"),
    *("gzip_enabled", "cache_enabled", "cache_size", "max_batch_size", "max_batch_time", "warm_workers"),
    *("server_name", "server_version", "extensions", "platform", "versions", "inputs", "outputs"),
    *("inter_op_threads", "optimum_model", "format", "batch_size", "low_cpu_mem_usage"),
}
_NEUTRAL = {"load_models_at_startup": True, "metrics_endpoint": "/metrics", "framework": "pt"}
_SERVER_KEYS = (
    *("host", "http_port", "grpc_port", "metrics_port", "grpc_max_message_length", "model_repository_root"),
    *("kafka_enabled", "kafka_servers", "kafka_topic_input", "kafka_topic_output"),
)


class Repository(NamedTuple):
    config: Config
    metrics_port: int


def is_repository(folder: Path) -> bool:
    return folder.is_dir() and (
        (folder / "settings.json").exists() or any(folder.rglob("model-settings.json"))
    )


def read_repository(folder: Path) -> Repository:
    path = folder / "settings.json"
    given = _from_environment() | (_read(path) if path.exists() else {})
    server = {key: value for key in _SERVER_KEYS if (value := given.pop(key, None)) is not None}
    _name_the_rest(given, path)
    files = sorted((folder / server.get("model_repository_root", ".")).rglob("model-settings.json"))
    if not files:
        raise ConfigError(f"There is no model-settings.json under {folder}")
    settings: dict[str, Any] = {"models": list(map(_model, files)), "protocols": {"stream_infer": "mlserver"}}
    if "grpc_max_message_length" in server:
        settings["ingress"] = {"max_body_bytes": server["grpc_max_message_length"]}
    if server.get("kafka_enabled"):
        topics = {
            f"{side}_topic": server[key]
            for side in ("input", "output")
            if (key := f"kafka_topic_{side}") in server
        }
        settings["kafka"] = {
            "bootstrap_servers": server.get("kafka_servers", "localhost:9092"),
            "routes": [topics],
        }
    config = config_with(settings)
    listen_on(config, server.get("host"), server.get("http_port", 8080), server.get("grpc_port", 8081))
    return Repository(config, server.get("metrics_port", 8082))


def _from_environment() -> dict[str, Any]:
    values = {}
    for key in _SERVER_KEYS:
        if text := os.getenv(f"MLSERVER_{key.upper()}"):
            values[key] = text
            with suppress(ValueError):
                values[key] = json.loads(text.lower())
    return values


def _model(path: Path) -> dict[str, Any]:
    given = _read(path)
    if (runtime := given.pop("implementation", None)) not in _RUNTIMES:
        raise ConfigError(f"{path}: implementation {runtime!r} cannot be served; only {_RUNTIMES[0]} can")
    parameters = given.pop("parameters", None) or {}
    extra = parameters.pop("extra", None) or {}
    loading = extra.pop("model_kwargs", None) or {}
    uri = parameters.pop("uri", None)
    if not (checkpoint := extra.pop("pretrained_model", None) or uri):
        raise ConfigError(f"{path} names no model: set parameters.extra.pretrained_model or parameters.uri")
    if extra.get("pretrained_tokenizer") == checkpoint:
        del extra["pretrained_tokenizer"]
    task, suffix, device = extra.pop("task", None), extra.pop("task_suffix", None), extra.pop("device", None)
    dtype = loading.pop("dtype", None) or loading.pop("torch_dtype", None)
    model = {
        "name": given.pop("name", None) or path.parent.resolve().name,
        "model": str(local) if (local := path.parent / checkpoint).is_dir() else checkpoint,
        "version": parameters.pop("version", None),
        "task": task + (suffix or "") if task == "translation" else task,
        "device": None if device is None else "cpu" if str(device) in ("-1", "cpu") else "cuda",
        "threads": extra.pop("intra_op_threads", None),
        # MLServer loads float32 unless told otherwise.
        "dtype": str(dtype or "float32").removeprefix("torch."),
        "revision": loading.pop("revision", None),
        "trust_remote_code": loading.pop("trust_remote_code", None),
    }
    _name_the_rest(given | parameters | extra | loading, path)
    return {key: value for key, value in model.items() if value is not None}


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ConfigError(f"{path} is not a JSON object: {error}") from None


def _name_the_rest(given: dict[str, Any], path: Path) -> None:
    rest = {key for key, value in given.items() if value and value != _NEUTRAL.get(key)}
    if refused := sorted(rest - _WITHOUT_EFFECT):
        raise ConfigError(f"{path}: Headrace cannot honour {', '.join(refused)}")
    if rest:
        logger.warning(f"{path}: not used, and no result depends on it: {', '.join(sorted(rest))}")
