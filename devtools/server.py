"""A real `serve run` on free ports, in a Ray cluster of its own that contacts nothing outside."""

import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml

from devtools.paths import BIN, ROOT
from devtools.processes import family, free_port, kill, wait_until


def load_config(name: str = "prod", **args: Any) -> dict[str, Any]:
    """One of `configs/`, with some of its settings replaced. None removes one."""
    config = yaml.safe_load((ROOT / "configs" / f"{name}.yaml").read_text())
    application = config["applications"][0]
    application["args"] = {
        key: value for key, value in (application["args"] | args).items() if value is not None
    }
    return config


def isolated_environment(home: Path) -> dict[str, str]:
    # Without this file, each start of Ray probes the metadata addresses of three clouds.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    return os.environ | {
        "HOME": str(home),
        "HF_HOME": os.getenv("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "PYTHONUNBUFFERED": "1",
        "RAY_ADDRESS": "local",
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
        "RAY_DEDUP_LOGS": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address loopback
        "RAY_SERVE_HAPROXY_CONFIG_FILE_LOC": str(home / "haproxy.cfg"),
        "RAY_SERVE_HAPROXY_SOCKET_PATH": str(home / "admin.sock"),
        "RAY_SERVE_HAPROXY_SERVER_STATE_BASE": str(home),
        "RAY_SERVE_HAPROXY_SERVER_STATE_FILE": str(home / "server-state"),
        "RAY_SERVE_HAPROXY_EXPORTER_SOCKET_PATH": str(home / "exporter.sock"),
        "RAY_SERVE_HAPROXY_METRICS_SOCKET_PATH": str(home / "metrics.sock"),
        "RAY_SERVE_HAPROXY_STATS_PORT": str(free_port()),
        "RAY_SERVE_FALLBACK_PROXY_HTTP_PORT": str(free_port()),
        "RAY_SERVE_FALLBACK_PROXY_GRPC_PORT": str(free_port()),
        "RAY_SERVE_HAPROXY_METRICS_PORT": str(free_port()),
    }


class Server:
    def __init__(self, config: dict[str, Any], environment: Mapping[str, str] | None = None) -> None:
        # Short, because Ray puts sockets under it and their paths are limited to 107 bytes.
        self.home = Path(tempfile.mkdtemp(prefix="hr", dir="/tmp"))
        self.port = config["http_options"]["port"] = free_port()
        self.grpc_port = config["grpc_options"]["port"] = free_port()
        self.grpc_address, self.metrics_port = f"127.0.0.1:{self.grpc_port}", free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.config_path = self.home / "config.yaml"
        self.config_path.write_text(yaml.safe_dump(config))
        self.environment = isolated_environment(self.home) | dict(environment or {})
        self.command = [
            str(BIN / "serve"),
            "run",
            str(self.config_path),
            f"--metrics-export-port={self.metrics_port}",
        ]

    def __enter__(self) -> "Server":
        self.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.kill()
        shutil.rmtree(self.home, ignore_errors=True)

    @property
    def log(self) -> str:
        return (self.home / "output.log").read_text(errors="replace")

    def start(self) -> None:
        with (self.home / "output.log").open("ab") as log:
            self.process = subprocess.Popen(
                self.command, cwd=ROOT, env=self.environment, stdout=log, stderr=log
            )

    def wait_ready(self, path: str = "/v2/health/ready", timeout_s: float = 400) -> None:
        def is_ready() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(f"The server ended:\n{self.log[-5000:]}")
            with suppress(httpx.TransportError):
                return httpx.get(self.url + path).status_code == 200
            return False

        try:
            wait_until(is_ready, "the server to be ready", timeout_s)
        except TimeoutError as error:
            raise TimeoutError(f"{error}:\n{self.log[-5000:]}") from None

    def replicas(self, deployment: str) -> list[psutil.Process]:
        """Ray names each replica's process after its deployment."""
        found = []
        for process in family(self.process):
            with suppress(psutil.Error):
                if " ".join(process.cmdline()).split(".handle_")[0].strip().endswith(f":{deployment}"):
                    found.append(process)
        return found

    def stop(self, signal_number: int = signal.SIGINT) -> int:
        """As an operator would. Returns the exit code."""
        processes = family(self.process)
        self.process.send_signal(signal_number)
        try:
            return self.process.wait(timeout=90)
        finally:
            kill(processes)

    def kill(self) -> None:
        kill(family(self.process))
        self.process.wait()
