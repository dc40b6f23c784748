"""The protocol's messages, whichever transport carries them."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from deployments.shared.serialization import Tensor


@dataclass(frozen=True)
class InferRequest:
    id: str
    inputs: list[Tensor]
    parameters: Mapping[str, Any] = field(default_factory=dict)
    # The parameters of each output that was asked for, by name.
    outputs: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)

    def output_parameter(self, output: str, key: str) -> Any:
        """MLServer ignores the names of requested outputs, so a lone one stands for any."""
        if len(self.outputs) == 1:
            return next(iter(self.outputs.values())).get(key)
        return self.outputs.get(output, {}).get(key)

    def wants_base64(self, output: str) -> bool:
        return self.output_parameter(output, "content_type") == "base64"


@dataclass(frozen=True)
class InferResponse:
    model_name: str
    model_version: str | None
    id: str
    outputs: list[Tensor]


def cloud_event_headers(response: InferResponse) -> dict[str, str]:
    """What MLServer sends with each reply. Consumers filter on these values, so they stay its own."""
    return {
        "Ce-Specversion": "0.3",
        "Ce-Type": "io.seldon.serving.inference.response",
        "Ce-Source": "io.seldon.serving.deployment.mlserver",
        "Ce-Id": response.id,
        "Ce-Requestid": response.id,
        "Ce-Modelid": response.model_name,
        "Ce-Endpoint": response.model_name,
        "Ce-Inferenceservicename": "mlserver",
    }
