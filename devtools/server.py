"""A real server on free ports, in a Ray cluster of its own that contacts nothing outside."""

import os
import re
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
from prometheus_client.parser import text_string_to_metric_families

from devtools.paths import BIN, ROOT
from devtools.processes import family, kill, wait_until
from graph.configs import free_port
from graph.launch import proxy_environment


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
    return (
        os.environ
        | proxy_environment(home)
        | {
            "HOME": str(home),
            "HF_HOME": os.getenv("HF_HOME", str(Path.home() / ".cache" / "huggingface")),
            "HF_HUB_DISABLE_TELEMETRY": "1",
            "NO_PROXY": "127.0.0.1,localhost",
            "PYTHONUNBUFFERED": "1",
            "RAY_ADDRESS": "local",
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9",
            "RAY_DEDUP_LOGS": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # makes the node's address loopback
        }
    )


class Server:
    def __init__(
        self, config: dict[str, Any], environment: Mapping[str, str] | None = None, program: str = "serve"
    ) -> None:
        """`program` is `serve` or `headrace`."""
        # Short, because Ray puts sockets under it and their paths are limited to 107 bytes.
        self.home = Path(tempfile.mkdtemp(prefix="hr", dir="/tmp"))
        self.port = config["http_options"]["port"] = free_port()
        self.grpc_port = config["grpc_options"]["port"] = free_port()
        self.grpc_address, self.metrics_port = f"127.0.0.1:{self.grpc_port}", free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.config_path = self.home / "config.yaml"
        self.config_path.write_text(yaml.safe_dump(config))
        self.environment = isolated_environment(self.home) | dict(environment or {})
        verb, flag = ("run", "--metrics-export-port") if program == "serve" else ("serve", "--metrics-port")
        self.command = [str(BIN / program), verb, str(self.config_path), f"{flag}={self.metrics_port}"]
        self.folder = ROOT

    def __enter__(self) -> "Server":
        try:
            self.start()
        except BaseException:
            self.__exit__()
            raise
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
                self.command, cwd=self.folder, env=self.environment, stdout=log, stderr=log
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
                if re.search(rf":{re.escape(deployment)}(\.\w+)?$", " ".join(process.cmdline()).strip()):
                    found.append(process)
        return found

    def metrics(self) -> list[Any]:
        """Prometheus samples. Ray asks for its token here."""
        token = (self.home / ".ray" / "auth_token").read_text().strip()
        text = httpx.get(
            f"http://127.0.0.1:{self.metrics_port}/metrics", headers={"Authorization": f"Bearer {token}"}
        ).text
        return [sample for metric in text_string_to_metric_families(text) for sample in metric.samples]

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
