"""Builds the Serve application from the settings: `import_path: graph.app:build`."""

import logging
from typing import Any

import ray
from ray import serve
from ray.serve import Application
from ray.serve.exceptions import RayServeException

from deployments.ingress.deployment import Ingress
from deployments.kafka.deployment import KafkaIngest
from deployments.kafka.ingest import DRAIN_S
from deployments.model.deployment import Model
from deployments.shared.catalog import Catalog
from deployments.shared.errors import ConfigError
from deployments.shared.pipeline import Wiring
from deployments.shared.settings import KafkaSettings, Settings, parse_settings
from deployments.tokenizer.deployment import Tokenizer
from graph import autoscaling as scaling
from graph.checkpoints import read_card
from graph.sizing import place

logger = logging.getLogger("ray.serve")

# These processes mostly wait, and a reserved core would be lost to the models.
_NO_CORE = {"num_cpus": 0}
# The engine does the queueing, by priority. Serve's own queue knows none.
_MODEL_CALL_SLOTS = 1024
_MODEL_ENV = {"env_vars": {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}}
_TOKENIZER_ENV = {"env_vars": {"TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}}


def build(args: dict[str, Any]) -> Application:
    try:
        return compose(parse_settings(args), [node["Resources"] for node in ray.nodes() if node["Alive"]])
    except ConfigError as error:
        # Serve reports this kind as it stands. Any other it retries, and then buries in a traceback.
        raise RayServeException(str(error)) from None


def compose(settings: Settings, nodes: list[dict[str, float]]) -> Application:
    for model in settings.models:
        scaling.autoscaling(f"model '{model.name}'", scaling.MODEL, model.autoscaling)
    cards = [read_card(model) for model in settings.models]
    catalog = Catalog(cards)

    models: dict[str, Any] = {}
    resting_replicas = {}
    for model, card, placement in zip(settings.models, cards, place(settings.models, nodes), strict=True):
        logger.log(
            logging.WARNING if placement.will_wait else logging.INFO,
            f"Model '{model.name}': {placement.note}",
        )
        sized = {"min_replicas": placement.min_replicas, "max_replicas": placement.max_replicas}
        deployment = serve.deployment(
            name=f"Model-{model.name}",
            autoscaling_config=scaling.autoscaling(
                f"model '{model.name}'", scaling.MODEL, model.autoscaling | sized
            ),
            max_ongoing_requests=_MODEL_CALL_SLOTS,
            max_replicas_per_node=placement.max_replicas_per_node,  # type: ignore[arg-type]
            ray_actor_options=placement.actor_options | {"runtime_env": _MODEL_ENV},
        )(Model)
        models[model.name] = deployment.bind(card, model, placement.resources)
        resting_replicas[deployment.name] = placement.min_replicas

    tokenizer_scaling = scaling.autoscaling(
        "the tokenizer", scaling.TOKENIZER, settings.tokenizer.autoscaling
    )
    resting_replicas["Tokenizer"] = tokenizer_scaling.min_replicas
    tokenizer: Any = serve.deployment(
        autoscaling_config=tokenizer_scaling,
        max_ongoing_requests=256,
        ray_actor_options=_NO_CORE | {"runtime_env": _TOKENIZER_ENV},
    )(Tokenizer).bind(catalog)

    wiring = Wiring(catalog, tokenizer, models, resting_replicas, settings.model_start_timeout_s)
    background = [_kafka(wiring, settings.kafka)] if settings.kafka else []
    return serve.deployment(
        autoscaling_config=scaling.autoscaling(
            "the ingress", scaling.FRONT_END, settings.ingress.autoscaling
        ),
        max_ongoing_requests=4096,
        ray_actor_options=_NO_CORE,
    )(serve.ingress()(Ingress)).bind(wiring, settings.ingress, *background)


def _kafka(wiring: Wiring, settings: KafkaSettings) -> Application:
    config = scaling.autoscaling("kafka", scaling.KAFKA, settings.autoscaling)
    if not config.min_replicas:
        raise ConfigError(
            "Bad settings: autoscaling of kafka: min_replicas must be 1 or more, to measure the lag"
        )
    return serve.deployment(
        autoscaling_config=config, graceful_shutdown_timeout_s=DRAIN_S + 15, ray_actor_options=_NO_CORE
    )(KafkaIngest).bind(wiring, settings)
