"""Each deployment's default autoscaling, and the operator's changes to it."""

from typing import Any

from pydantic import ValidationError
from ray.serve.config import AutoscalingConfig

from deployments.shared.errors import ConfigError, describe

_COMMON = {"min_replicas": 1, "upscale_delay_s": 10, "downscale_delay_s": 300, "look_back_period_s": 15}
# A front-end replica is one Python process, which is busy at a few hundred open requests.
FRONT_END = {"max_replicas": 8, "target_ongoing_requests": 512}
TOKENIZER = {"max_replicas": 8, "target_ongoing_requests": 16}
MODEL = {
    "target_ongoing_requests": 64,
    "metrics_interval_s": 3,
    "policy": {"policy_function": "deployments.model.scaling:follow_load"},
}
ENCODER = MODEL | {"target_ongoing_requests": 96}
KAFKA = {
    "max_replicas": 8,
    "target_ongoing_requests": 2000,
    "upscale_delay_s": 30,
    "policy": {"policy_function": "deployments.kafka.scaling:follow_lag"},
}


def autoscaling(
    what: str, defaults: dict[str, Any], given: dict[str, Any], fewest: int = 0
) -> AutoscalingConfig:
    if unknown := given.keys() - AutoscalingConfig.model_fields.keys():
        raise ConfigError(f"Bad settings: autoscaling of {what}: unknown key '{min(unknown)}'")
    values: dict[str, Any] = _COMMON | defaults | given
    if "max_replicas" not in given and isinstance(values["min_replicas"], int):
        values["max_replicas"] = max(values.get("max_replicas", 1), values["min_replicas"])
    try:
        config = AutoscalingConfig(**values)
    except ValidationError as error:
        raise ConfigError(f"Bad settings: autoscaling of {what}: {describe(error)}") from None
    if config.min_replicas < fewest:
        raise ConfigError(f"Bad settings: autoscaling of {what}: min_replicas must be at least {fewest}")
    return config
