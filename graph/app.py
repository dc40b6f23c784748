"""Builds the Serve application from the settings: `import_path: graph.app:build`."""

import logging
from functools import partial
from typing import Any

import ray
from ray import serve
from ray.serve import Application
from ray.serve.exceptions import RayServeException

from deployments.ingress.access import Access
from deployments.ingress.deployment import Ingress
from deployments.kafka.deployment import KafkaIngest
from deployments.kafka.ingest import DRAIN_S
from deployments.model.deployment import Model
from deployments.shared.cards import ModelCard
from deployments.shared.catalog import Catalog
from deployments.shared.errors import ConfigError
from deployments.shared.handlers import find_handler
from deployments.shared.messages import Priority
from deployments.shared.pipeline import ModelWiring, Wiring
from deployments.shared.settings import KafkaSettings, ModelSettings, Settings, parse_settings
from deployments.tokenizer.deployment import Tokenizer
from graph import autoscaling as scaling
from graph.checkpoints import read_card, read_vocabularies
from graph.exposure import check_exposure
from graph.sizing import Placement, place

logger = logging.getLogger("ray.serve")

# These processes mostly wait, and a reserved core would be lost to the models.
_NO_CORE = {"num_cpus": 0}
_MODEL_ENV = {"env_vars": {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TOKENIZERS_PARALLELISM": "false"}}
_TOKENIZER_ENV = {"env_vars": {"TRANSFORMERS_VERBOSITY": "error", "TOKENIZERS_PARALLELISM": "false"}}


def build(args: dict[str, Any]) -> Application:
    try:
        settings = parse_settings(args)
        client: Any = serve.context._get_global_client()  # Serve has no public way to read its own options
        access = check_exposure(client.http_config, settings)
        return compose(settings, [node["Resources"] for node in ray.nodes() if node["Alive"]], access)
    except ConfigError as error:
        # Serve reports this kind as it stands. Any other it retries, and then buries in a traceback.
        raise RayServeException(str(error)) from None


def compose(settings: Settings, nodes: list[dict[str, float]], access: Access) -> Application:
    for model in settings.models:
        scaling.autoscaling(f"model '{model.name}'", scaling.MODEL, model.autoscaling)
        if model.handler:
            find_handler(model.handler)
    cards = [read_card(model) for model in settings.models]
    catalog = Catalog(cards)
    # A change starts every new replica before it stops an old one, and lets that one's requests end.
    deployment: Any = partial(
        serve.deployment, max_surge_percent=100, graceful_shutdown_timeout_s=settings.longest_request_s
    )

    models = {
        model.name: _model(deployment, model, card, placement)
        for model, card, placement in zip(settings.models, cards, place(settings.models, nodes), strict=True)
    }
    tokenizer: Any = deployment(
        autoscaling_config=scaling.autoscaling(
            "the tokenizer", scaling.TOKENIZER, settings.tokenizer.autoscaling, fewest=1
        ),
        max_ongoing_requests=256,
        ray_actor_options=_NO_CORE | {"runtime_env": _TOKENIZER_ENV},
    )(Tokenizer).bind(catalog)
    wiring = Wiring(catalog, tokenizer, models, settings.model_start_timeout_s, settings.longest_request_s)
    vocabularies = {
        model.name: read_vocabularies(model.vocabularies) for model in settings.models if model.vocabularies
    }
    return deployment(
        autoscaling_config=scaling.autoscaling(
            "the ingress", scaling.FRONT_END, settings.ingress.autoscaling, fewest=1
        ),
        max_ongoing_requests=4096,
        max_queued_requests=1024,
        ray_actor_options=_NO_CORE,
    )(serve.ingress()(Ingress)).bind(
        wiring, settings, access, vocabularies, settings.kafka and _kafka(wiring, settings.kafka)
    )


def _model(deployment: Any, settings: ModelSettings, card: ModelCard, placement: Placement) -> ModelWiring:
    logger.log(
        logging.WARNING if placement.will_wait else logging.INFO, f"Model '{card.name}': {placement.note}"
    )
    sized = {"min_replicas": placement.min_replicas, "max_replicas": placement.max_replicas}
    defaults = scaling.MODEL if card.generates else scaling.ENCODER
    handle = deployment(
        name=f"Model-{card.name}",
        autoscaling_config=scaling.autoscaling(
            f"model '{card.name}'", defaults, settings.autoscaling | sized
        ),
        # The replica does the queueing, by priority, and the refusing. Serve's own queue knows no priority.
        max_ongoing_requests=(len(Priority) + 1) * settings.max_requests + 256,
        max_queued_requests=1024,
        request_router_config={"request_router_class": "deployments.model.routing:PrefixRouter"},
        ray_actor_options=placement.actor_options | {"runtime_env": _MODEL_ENV},
    )(Model).bind(card, settings, placement.resources)
    return ModelWiring(handle, placement.min_replicas, placement.resources.device, settings.handler)


def _kafka(wiring: Wiring, settings: KafkaSettings) -> Application:
    return serve.deployment(
        autoscaling_config=scaling.autoscaling("kafka", scaling.KAFKA, settings.autoscaling, fewest=1),
        max_surge_percent=100,
        graceful_shutdown_timeout_s=DRAIN_S + 15,
        ray_actor_options=_NO_CORE,
    )(KafkaIngest).bind(wiring, settings)
