"""Registers the services with Serve's gRPC servers: `grpc_servicer_functions` names `add_services`."""

from typing import Any

import grpc

from deployments.protocols.protobuf import POOL

REFLECTION = "grpc.reflection.v1alpha.ServerReflection"
HEALTH = "grpc.health.v1.Health"
PROTOCOLS = {
    "bentoml.grpc.v1.BentoService": "openllm-grpc",
    "caikit.runtime.Nlp.NlpService": "caikit-grpc",
    "inference.GRPCInferenceService": "open-inference-grpc",
}
SERVICES = [*PROTOCOLS, HEALTH, REFLECTION]
# Serve calls the ingress's method of the same bare name, so no two services may share one.
METHODS = {method.name: method for service in SERVICES for method in POOL.FindServiceByName(service).methods}


def add_services(_: object, server: Any) -> None:
    """Messages stay bytes until the ingress: those of a private pool cannot be pickled on the way."""
    for service in SERVICES:
        handlers = {}
        for method in POOL.FindServiceByName(service).methods:
            kind = "_".join(
                "stream" if streams else "unary"
                for streams in (method.client_streaming, method.server_streaming)
            )
            handlers[method.name] = getattr(grpc, f"{kind}_rpc_method_handler")(None)
        # The final version of reflection has the same messages under another name.
        for name in {service, service.replace("v1alpha", "v1")}:
            server.add_generic_rpc_handlers((grpc.method_handlers_generic_handler(name, handlers),))
