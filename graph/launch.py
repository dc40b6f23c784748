"""Runs a config in this process, as `serve run` does, but watches it start and drains it at the end."""

import logging
import os
import signal
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import httpx
import yaml
from huggingface_hub import snapshot_download

from deployments.shared.errors import ConfigError
from deployments.shared.settings import Settings, parse_settings
from graph.configs import Config, free_port, settings_of

logger = logging.getLogger("headrace")

# Weights in any other form are fetched by the replica, without a progress bar.
_FILES = ["*.json", "*.txt", "*.model", "*.spm", "*.jinja", "model*.safetensors"]
_OTHER_RUNTIMES = ["onnx/*", "coreml/*", "openvino/*"]


def addresses(config: Config) -> tuple[str, int, int]:
    """The host, the HTTP port and the gRPC port, with Serve's defaults."""
    http = config.get("http_options", {})
    return (
        http.get("host", "0.0.0.0"),
        http.get("port", 8000),
        config.get("grpc_options", {}).get("port", 9000),
    )


@contextmanager
def running(config: Config, metrics_port: int | None = None) -> Iterator[str]:
    """Gives the URL, once it answers."""
    settings = parse_settings(settings_of(config))
    host, *ports = addresses(config)
    for port in ports:
        _require_free(host, port)
    _download(settings)
    with tempfile.TemporaryDirectory(prefix="headrace-") as folder:
        if os.environ.setdefault("RAY_ADDRESS", "local") == "local":
            os.environ.update(proxy_environment(Path(folder)) | dict(os.environ))
        # Imported here, because Ray reads the environment once, when it is imported.
        import ray
        from ray import serve
        from ray.serve import scripts

        (path := Path(folder, "config.yaml")).write_text(yaml.safe_dump(config))
        name = config["applications"][0].get("name", "default")
        with _own_signals():
            metrics = [f"--metrics-export-port={metrics_port}"] if metrics_port else []
            scripts.run.main([str(path), "--non-blocking", *metrics], standalone_mode=False)
        try:
            _await_start(lambda: serve.status().applications.get(name), settings)
            url = str(
                httpx.URL(scheme="http", host="127.0.0.1" if host == "0.0.0.0" else host, port=ports[0])
            )
            while not _answers(url):
                time.sleep(0.2)
            yield url
            logger.info("Finishing the requests under way, then stopping")
            serve.get_app_handle(name).broadcast("drain").results()
        finally:
            # Serve stops callers before what they call, but itself waits for only 30 s.
            serve.shutdown()
            while any(
                actor["name"] == "SERVE_CONTROLLER_ACTOR"
                for actor in ray.util.list_named_actors(all_namespaces=True)
            ):
                time.sleep(0.5)
            ray.shutdown()


@contextmanager
def _own_signals() -> Iterator[None]:
    """Ray's handler of SIGTERM would kill the replicas in mid-request."""
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.default_int_handler)


def proxy_environment(folder: Path) -> dict[str, str]:
    """Files and ports of its own for HAProxy, which by default shares them with any other server here."""
    files = {
        "CONFIG_FILE_LOC": "cfg",
        "SOCKET_PATH": "admin",
        "SERVER_STATE_FILE": "state",
        "SERVER_STATE_BASE": "",
    }
    files |= {"EXPORTER_SOCKET_PATH": "exporter", "METRICS_SOCKET_PATH": "metrics"}
    ports = [
        "HAPROXY_STATS_PORT",
        "HAPROXY_METRICS_PORT",
        "FALLBACK_PROXY_HTTP_PORT",
        "FALLBACK_PROXY_GRPC_PORT",
    ]
    own = {f"RAY_SERVE_HAPROXY_{key}": str(folder / name) for key, name in files.items()}
    return own | {f"RAY_SERVE_{key}": str(free_port()) for key in ports}


def _answers(url: str) -> bool:
    """The proxy learns of the ingress a moment after it is up."""
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/ping").is_success
    return False


def _require_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {os.strerror(error.errno or 0)}") from None


def _download(settings: Settings) -> None:
    for model in settings.models:
        if not Path(model.model).expanduser().is_dir():
            logger.info(f"Fetching {model.model}")
            # Reading the checkpoint comes next, and says better what is wrong.
            with suppress(Exception):
                snapshot_download(
                    model.model,
                    revision=model.revision,
                    allow_patterns=_FILES,
                    ignore_patterns=_OTHER_RUNTIMES,
                )


def _await_start(status: Any, settings: Settings) -> None:
    """Only a model other than the default may fail without ending the server."""
    optional, seen = {f"Model-{model.name}" for model in settings.models[1:]}, dict[str, str]()
    while True:
        time.sleep(0.5)
        if not (application := status()):
            continue
        if application.status == "DEPLOY_FAILED" and not application.deployments:
            raise ConfigError(application.message.strip().splitlines()[-1])
        for name, own in application.deployments.items():
            if seen.get(name) == own.status:
                continue
            seen[name] = own.status
            if own.status != "DEPLOY_FAILED":
                logger.info(f"{name}: {'starting' if own.status == 'UPDATING' else 'ready'}")
                continue
            failure = f"{name} failed to start: {own.message.strip().splitlines()[-1]}"
            if name not in optional:
                raise ConfigError(failure)
            logger.error(failure)
        if seen and "UPDATING" not in seen.values():
            return
