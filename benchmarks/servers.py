"""Starts each contender that is a server, alone on the machine."""

import json
import os
import re
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from ctypes.util import find_library
from pathlib import Path
from typing import Any, NamedTuple

import httpx
import psutil
from confluent_kafka.admin import AdminClient, NewTopic

from benchmarks.peers import environments
from benchmarks.workload import CACHE_GIB, CHECKPOINTS
from devtools.broker import Broker
from devtools.processes import family, kill, wait_until
from devtools.server import Server, load_config
from graph.configs import free_port

_QUIET = {"HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "VLLM_NO_USAGE_STATS": "1"}


class Peer(NamedTuple):
    url: str
    process: subprocess.Popen[bytes]
    start_s: float


def peak_mib(process: psutil.Process) -> int:
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) // 1024 if found else 0


@contextmanager
def headrace(
    dtype: str, *names: str, kafka: dict[str, Any] | None = None, twins: bool = False
) -> Iterator[tuple[Server, float]]:
    """prod.yaml with these models, and the seconds that it took to be ready. A NAME-twin speculates."""
    # Small models repeat themselves, which flatters speculation: its gain is measured apart.
    kinds: dict[str, dict[str, Any]] = {"": {"speculative_tokens": 0}} | ({"-twin": {}} if twins else {})
    models = [
        {"name": name + suffix, "model": CHECKPOINTS[name], "dtype": dtype, "cache_gib": CACHE_GIB} | own
        for name in names
        for suffix, own in kinds.items()
    ]
    started = time.monotonic()
    with Server(load_config(models=models, kafka=kafka)) as server:
        server.wait_ready()
        yield server, time.monotonic() - started


@contextmanager
def broker() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder:
        (running := Broker(Path(folder))).start()
        try:
            # MLServer does not make its topics.
            topics = [NewTopic(f"mlserver-{end}", 1) for end in ("input", "output")]
            admin = AdminClient({"bootstrap.servers": running.address, "log_level": 0})
            for made in admin.create_topics(topics).values():
                made.result()
            yield running.address
        finally:
            running.stop()


@contextmanager
def vllm(name: str, dtype: str) -> Iterator[Peer]:
    python, port = environments.vllm(), free_port()
    preloads = [find_library("tcmalloc_minimal"), *map(str, python.parent.parent.rglob("libiomp5.so"))][:2]
    if not preloads[0] or not find_library("numa"):
        raise RuntimeError("vLLM needs the packages libnuma1 and libtcmalloc-minimal4")
    environment = {
        "LD_PRELOAD": ":".join(map(str, preloads)),
        "VLLM_CPU_KVCACHE_SPACE": str(CACHE_GIB),
        "VLLM_CPU_OMP_THREADS_BIND": ",".join(map(str, sorted(os.sched_getaffinity(0)))),
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    options = [
        f"--dtype={dtype}",
        f"--served-model-name={name}",
        "--host=127.0.0.1",
        f"--port={port}",
        "--disable-uvicorn-access-log",
    ]
    with _running(
        [python.with_name("vllm"), "serve", CHECKPOINTS[name], *options], environment, port, "/health"
    ) as peer:
        yield peer


@contextmanager
def mlserver(name: str, kafka: str) -> Iterator[Peer]:
    python, port = environments.mlserver(), free_port()
    ports = {"host": "127.0.0.1", "http_port": port, "grpc_port": free_port(), "metrics_port": free_port()}
    settings = ports | {"debug": False, "parallel_workers": 0, "kafka_enabled": True, "kafka_servers": kafka}
    extra = {"task": "text-generation", "pretrained_model": CHECKPOINTS[name], "framework": "pt"}
    model = {
        "name": name,
        "implementation": "mlserver_huggingface.HuggingFaceRuntime",
        "parameters": {"extra": extra},
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "settings.json").write_text(json.dumps(settings))
        Path(folder, "model-settings.json").write_text(json.dumps(model))
        with _running(
            [python.with_name("mlserver"), "start", folder], {}, port, f"/v2/models/{name}/ready"
        ) as peer:
            yield peer


@contextmanager
def _running(command: list[Any], environment: Mapping[str, str], port: int, probe: str) -> Iterator[Peer]:
    url, started = f"http://127.0.0.1:{port}", time.monotonic()
    with tempfile.TemporaryDirectory() as folder, (log := Path(folder, "log")).open("wb") as output:
        variables = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        process = subprocess.Popen(
            command, cwd=folder, env=variables | _QUIET | dict(environment), stdout=output, stderr=output
        )

        def is_ready() -> bool:
            if process.poll() is not None:
                raise RuntimeError(f"{command[0]} ended:\n{log.read_text()[-6000:]}")
            with suppress(httpx.TransportError):
                return httpx.get(url + probe).is_success
            return False

        try:
            wait_until(is_ready, str(command[0]), 600)
            yield Peer(url, process, time.monotonic() - started)
        finally:
            kill(family(process))
