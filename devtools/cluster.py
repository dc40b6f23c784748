"""A Ray cluster of several nodes on this machine, to which configs are deployed as an operator would."""

import subprocess
from collections.abc import Sequence
from typing import Any

import httpx
import yaml

from devtools.paths import BIN, ROOT
from devtools.processes import family, is_listening, kill, wait_until
from devtools.server import Server
from graph.configs import free_port


class Cluster(Server):
    """HAProxy runs on the head alone, since the nodes share the address that it listens on."""

    def __init__(self, config: dict[str, Any], nodes: Sequence[Sequence[str]]) -> None:
        """Each node is its options for `ray start`."""
        super().__init__(config | {"proxy_location": "HeadOnly"}, {"RAY_AUTH_MODE": "disabled"})
        # The second keeps a node on 127.0.0.1, and forbids more nodes. Ours have other loopback addresses.
        del self.environment["RAY_ADDRESS"], self.environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"]
        self.config, self._nodes = yaml.safe_load(self.config_path.read_text()), nodes
        self._dashboard, self._workers = free_port(), list[subprocess.Popen[bytes]]()

    def start(self) -> None:
        port, common = (
            free_port(),
            [
                str(BIN / "ray"),
                "start",
                "--block",
                "--disable-usage-stats",
                "--object-store-memory=100000000",
            ],
        )
        common += ["--dashboard-agent-listen-port=0", "--min-worker-port=0", "--max-worker-port=0"]
        head, *others = (
            [*common, f"--node-ip-address=127.0.0.{2 + index}", *own] for index, own in enumerate(self._nodes)
        )
        self.command = [
            *head,
            "--head",
            f"--port={port}",
            f"--dashboard-port={self._dashboard}",
            f"--ray-client-server-port={free_port()}",
        ]
        super().start()
        wait_until(lambda: is_listening(self._dashboard), "the head node", 120)
        for options in others:
            command = [*options, f"--address=127.0.0.2:{port}"]
            self._workers.append(
                subprocess.Popen(command, cwd=ROOT, env=self.environment, stdout=subprocess.DEVNULL)
            )
        wait_until(
            lambda: self._api("GET", "v0/nodes")["data"]["result"]["total"] == len(self._nodes),
            "the nodes",
            60,
        )
        self.deploy()

    def deploy(self) -> None:
        """What `serve deploy` sends."""
        self._api("PUT", "serve/applications/", self.config)

    def running(self, deployment: str) -> list[dict[str, Any]]:
        """Serve's details of each replica that takes requests."""
        return [
            replica
            for replica in self.details(deployment).get("replicas", [])
            if replica["state"] == "RUNNING"
        ]

    def details(self, deployment: str) -> dict[str, Any]:
        return self._api("GET", "serve/applications/")["applications"]["headrace"]["deployments"].get(
            deployment, {}
        )

    def actor(self, replica: dict[str, Any]) -> dict[str, Any]:
        return self._api(
            "GET",
            f"v0/actors?detail=1&filter_keys=actor_id&filter_predicates=%3D&filter_values={replica['actor_id']}",
        )["data"]["result"]["result"][0]

    def kill(self) -> None:
        kill([process for worker in self._workers for process in family(worker)])
        super().kill()

    def _api(self, method: str, path: str, body: object = None) -> Any:
        response = httpx.request(
            method, f"http://127.0.0.1:{self._dashboard}/api/{path}", json=body, timeout=120
        )
        if response.is_error:
            raise RuntimeError(response.text)
        return response.json() if response.content else None
