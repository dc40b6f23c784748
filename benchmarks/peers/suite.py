"""Each precision's work, given in turn to Headrace and to each peer that has that precision."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import httpx

from benchmarks import backlogs, quality, senders, servers, workload
from benchmarks.peers import environments
from benchmarks.report import Report
from benchmarks.senders import measure
from devtools.paths import ROOT
from devtools.processes import family

GENERATORS = ("distilgpt2", "flan-t5-small", "smollm2")
_QUALITY = "top-1 agreement, %, and KL divergence"


def in_process(
    report: Report, contender: str, python: Path | str, module: str, name: str, dtype: str, seed: int
) -> None:
    quiet = os.environ | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    output = subprocess.check_output([python, "-m", module, name, dtype, str(seed)], cwd=ROOT, env=quiet)
    figures = json.loads(output.splitlines()[-1])
    if likeliest := figures.pop("likeliest", None):
        report.add(f"{name}, {dtype}: {_QUALITY}", contender, quality.compare(name, likeliest))
    for work, rate in figures.items():
        report.rate(f"{name}, {dtype}, {work}", contender, rate)


def over_http(report: Report, contender: str, url: str, name: str, dtype: str, seed: int) -> None:
    def run(
        work: str, tasks: list[workload.Task], clients: int = 32, stream: bool = False, **options: object
    ) -> None:
        measured = measure(senders.openai(url, name, stream, **options), tasks, clients)
        report.rate(f"{name}, {dtype}, {work}", contender, measured)

    measure(senders.openai(url, name), workload.warm_up(seed), 32)
    run("32 clients", workload.generation(seed))
    run("one client", workload.single(seed + 2), 1)
    if name == "smollm2" and dtype != "int8":
        run("shared prompt", workload.behind_a_shared_prompt(seed))
    if (name, dtype) == ("flan-t5-small", "float32"):
        run("4 beams", workload.generation(seed, 64), num_beams=4)
    if (name, dtype) == ("distilgpt2", "float32"):
        run("32 streams", workload.generation(seed + 3), stream=True)
        run("one stream", workload.single(seed + 4), 1, stream=True)
        run(
            "sampled with penalties",
            workload.generation(seed + 5, 64),
            temperature=0.8,
            top_p=0.9,
            repetition_penalty=1.2,
        )
        run("long prompts", workload.long(seed))


def headrace(report: Report, dtype: str, seed: int) -> None:
    with servers.headrace(dtype, *GENERATORS) as (server, _):
        for name in GENERATORS:
            over_http(report, "Headrace", server.url, name, dtype, seed)
        if dtype != "float32":
            return
        (replica,) = server.replicas("Model-distilgpt2")
        report.add("distilgpt2, float32: peak memory, MiB", "Headrace", servers.peak_mib(replica))

        def seconds(name: str, offset: int) -> float:
            return measure(
                senders.openai(server.url, name), workload.generation(seed + offset, 64), 32
            ).seconds

        in_turn = sum(seconds(name, 6) for name in GENERATORS[:2])
        with ThreadPoolExecutor() as pool:
            at_once = max(pool.map(seconds, GENERATORS[:2], (7, 7)))
        report.add("two models at once: % of their speed in turn", "Headrace", round(100 * in_turn / at_once))


def vllm(report: Report, name: str, dtype: str, seed: int) -> None:
    with servers.vllm(name, dtype) as peer:
        over_http(report, "vLLM", peer.url, name, dtype, seed)
        if (name, dtype) == ("distilgpt2", "float32"):
            report.add("distilgpt2, float32: start, s", "vLLM", round(peer.start_s))
            report.add(
                "distilgpt2, float32: peak memory, MiB",
                "vLLM",
                max(map(servers.peak_mib, family(peer.process))),
            )
        if dtype != "float32":
            bodies = (
                {"prompt": ids, "max_tokens": 1, "prompt_logprobs": quality.TOP}
                for ids in quality.passages(name)
            )
            replies = [
                httpx.post(f"{peer.url}/v1/completions", json=body, timeout=120).json() for body in bodies
            ]
            rows = [row for reply in replies for row in reply["choices"][0]["prompt_logprobs"][1:]]
            likeliest = [{token: entry["logprob"] for token, entry in row.items()} for row in rows]
            report.add(f"{name}, {dtype}: {_QUALITY}", "vLLM", quality.compare(name, likeliest))


def _in_our_process(report: Report, name: str, dtype: str, seed: int) -> None:
    in_process(report, "Headrace's engine", sys.executable, "benchmarks.engine", name, dtype, seed)
    in_process(report, "The limit", sys.executable, "benchmarks.limit", name, dtype, seed)


def _in_a_library(report: Report, peer: str, name: str, dtype: str, seed: int) -> None:
    in_process(report, peer, environments.libraries(), "benchmarks.peers.in_process", name, dtype, seed)


def run(report: Report, dtype: str, seed: int) -> None:
    headrace(report, dtype, seed)
    for name in GENERATORS:
        _in_our_process(report, name, dtype, seed)
        if dtype != "bfloat16":  # CTranslate2 has it only on a GPU
            _in_a_library(report, "CTranslate2", name, dtype, seed)
        if dtype != "int8" and name in ("distilgpt2", "smollm2"):
            vllm(report, name, dtype, seed)


def embeddings(report: Report, seed: int) -> None:
    texts = workload.embedding(seed)
    with servers.headrace("float32", "minilm") as (server, _):
        for work, size, clients in (("32 texts a request", 32, 4), ("64 clients with one text", 1, 64)):
            requests = [texts[first : first + size] for first in range(0, len(texts), size)]
            rates = (
                measure(senders.embeddings(server.url, "minilm"), requests, clients).rate
                for _ in range(workload.PASSES)
            )
            report.rate(f"minilm, float32, {work}", "Headrace", max(rates))
    _in_a_library(report, "ONNX Runtime", "minilm", "float32", seed)
    _in_our_process(report, "minilm", "float32", seed)


def speculation(report: Report, seed: int) -> None:
    """Each work with and without it, one right after the other."""
    works = ("32 clients", workload.generation(seed), 32), ("one client", workload.single(seed + 2), 1)
    for name in GENERATORS:
        with servers.headrace("float32", name, twins=True) as (server, _):
            models = {"off": name, "on": f"{name}-twin"}
            for model in models.values():
                measure(senders.openai(server.url, model), workload.warm_up(seed), 32)
            for (work, tasks, clients), (contender, model) in product(works, models.items()):
                measured = measure(senders.openai(server.url, model), tasks, clients)
                report.rate(f"{name}, float32, {work}: speculation", contender, measured)


def libraries(report: Report, seed: int) -> None:
    for name in ("distilgpt2", "flan-t5-small", "minilm"):
        contender = "sentence-transformers" if name == "minilm" else "transformers"
        in_process(report, contender, sys.executable, "benchmarks.baseline", name, "float32", seed)


def mlserver(report: Report, seed: int) -> None:
    """It answers one request at a time, so a few tell its rate."""
    tasks = workload.generation(seed, 12)
    with servers.broker() as address, servers.mlserver("distilgpt2", address) as peer:
        url = f"{peer.url}/v2/models/distilgpt2/infer"
        backlogs.over_kafka(address, "distilgpt2", [workload.Task("Warm", 2)])
        report.rate(
            "distilgpt2, float32, Open Inference REST",
            "MLServer",
            measure(senders.http(url, senders.mlserver_body), tasks, 32),
        )
        report.rate(
            "distilgpt2, float32, Kafka, at_least_once",
            "MLServer",
            backlogs.over_kafka(address, "distilgpt2", tasks),
        )
