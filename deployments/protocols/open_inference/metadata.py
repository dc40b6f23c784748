"""What the server and its models say of themselves."""

from importlib.metadata import version

from deployments.protocols.call import Json
from deployments.shared.cards import ModelCard


def server_metadata() -> Json:
    return {"name": "headrace", "version": version("headrace"), "extensions": ["generate"]}


def model_metadata(card: ModelCard, name: str) -> Json:
    return {
        "name": name,
        "versions": [card.version] if card.version else [],
        "platform": "huggingface",
        "inputs": [_tensor("array_inputs", [-1], "str")],
        "outputs": [_tensor("output", [-1, 1], "hg_jsonlist")],
    }


def _tensor(name: str, shape: list[int], content_type: str) -> Json:
    return {"name": name, "datatype": "BYTES", "shape": shape, "parameters": {"content_type": content_type}}
