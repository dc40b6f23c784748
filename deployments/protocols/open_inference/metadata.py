"""What the server and its models say of themselves."""

from importlib.metadata import version

from deployments.protocols.call import Json
from deployments.shared.cards import ModelCard
from deployments.shared.catalog import Catalog
from deployments.shared.tasks import TASKS


def server_metadata() -> Json:
    return {
        "name": "headrace",
        "version": version("headrace"),
        "extensions": ["binary_tensor_data", "generate"],
    }


def model_metadata(card: ModelCard, name: str) -> Json:
    inputs = (TASKS[card.task].fields if card.task in TASKS else ()) or ["array_inputs"]
    output = _tensor("output", [-1, 1], "hg_jsonlist")
    return {
        "name": name,
        "versions": [card.version] if card.version else [],
        "platform": "huggingface",
        "inputs": [_tensor(own, [-1], "str") for own in inputs],
        "outputs": [_tensor("output", [-1, -1], "np", "FP32") if card.task == "embedding" else output],
    }


def model_index(catalog: Catalog, ready: list[bool]) -> list[Json]:
    return [
        {
            "name": card.name,
            "version": card.version or "",
            "state": "READY" if is_ready else "UNAVAILABLE",
            "reason": "",
        }
        for card, is_ready in zip(catalog, ready, strict=True)
    ]


def _tensor(name: str, shape: list[int], content_type: str, datatype: str = "BYTES") -> Json:
    return {"name": name, "datatype": datatype, "shape": shape, "parameters": {"content_type": content_type}}
