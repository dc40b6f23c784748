"""Places models on the cluster's devices, and sizes them to fit."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from deployments.shared.cards import Resources
from deployments.shared.errors import ConfigError
from deployments.shared.settings import ModelSettings

Node = Mapping[str, float]  # Ray's resources, such as {"CPU": 8, "GPU": 1}
MOST_THREADS = 16  # past this a second replica does more than a wider one
DEFAULT_MAX_REPLICAS = 8


@dataclass(frozen=True)
class Placement:
    resources: Resources
    actor_options: dict[str, Any]
    min_replicas: int
    max_replicas: int
    note: str
    will_wait: bool = False


def place(models: Sequence[ModelSettings], nodes: Sequence[Node]) -> list[Placement]:
    num_gpus = int(sum(node.get("GPU", 0) for node in nodes))
    on_gpu = [model for model in models if model.device == "cuda" or (model.device == "auto" and num_gpus)]
    on_cpu = [model for model in models if model not in on_gpu]
    placements = _on_gpus(on_gpu, num_gpus) | _on_cpus(on_cpu, [int(node.get("CPU", 0)) for node in nodes])
    return [placements[model.name] for model in models]


def _on_gpus(models: Sequence[ModelSettings], num_gpus: int) -> dict[str, Placement]:
    # A sleeping model counts as one replica, so that it has somewhere to wake.
    wanted = {model.name: max(_min_replicas(model), 1) for model in models}
    fixed = sum(model.num_gpus * wanted[model.name] for model in models if model.num_gpus)
    flexible = sum(wanted[model.name] for model in models if not model.num_gpus)
    free = math.floor(num_gpus - fixed)
    share = min(
        1.0,
        1 / math.ceil(flexible / free) if free > 0 and flexible else (num_gpus - fixed) / max(flexible, 1),
    )
    placements = {}
    for model in models:
        own = model.num_gpus or (math.floor(share * 100) / 100 if share >= 0.01 else 1.0)
        note = f"{own:g} of a GPU for each replica"
        will_wait = fixed > num_gpus if model.num_gpus else share < 0.01
        if will_wait:
            note += f"; the cluster has {num_gpus} GPU(s), too few, so replicas wait for a node with one"
        most = _max_replicas(model, max(DEFAULT_MAX_REPLICAS, int(num_gpus / own)))
        actor_options = {"num_gpus": own, "num_cpus": 0}
        placements[model.name] = Placement(
            Resources("cuda", model.threads, own),
            actor_options,
            _min_replicas(model),
            most,
            note,
            will_wait,
        )
    return placements


def _on_cpus(models: Sequence[ModelSettings], cores: Sequence[int]) -> dict[str, Placement]:
    """One replica of each model shares a set of cores. A second replica of any needs another set."""
    placements = {}
    widest = max(cores, default=0)
    for model in models:
        threads = model.threads or min(widest, MOST_THREADS) or 2
        if threads > widest > 0 and model.device == "auto":
            raise ConfigError(
                f"Model '{model.name}' asks for {threads} threads, and the largest node has {widest} cores"
            )
        capacity = sum(count // threads for count in cores)
        fewest, note = _min_replicas(model), f"CPU, {threads} thread(s) for each replica"
        if fewest > capacity > 0 and model.device == "auto":
            note += (
                f"; only {capacity} of its {fewest} resting replicas have cores, so it rests at {capacity}"
            )
            fewest = capacity
        if will_wait := max(fewest, 1) > capacity:
            note += f"; the cluster has cores for {capacity} replica(s), so the rest wait for a node"
        placements[model.name] = Placement(
            Resources("cpu", threads, shares_cores=len(models) > 1 and 2 * threads > widest),
            # Half of its share, so that in a rolling change its successor can start beside it.
            {"num_cpus": math.floor(100 * threads / len(models) / 2) / 100},
            fewest,
            _max_replicas(model, max(capacity, fewest, 1)),
            note,
            will_wait,
        )
    return placements


def _min_replicas(model: ModelSettings) -> int:
    return model.autoscaling.get("min_replicas", 1)


def _max_replicas(model: ModelSettings, default: int) -> int:
    return model.autoscaling.get("max_replicas", max(default, 1))
