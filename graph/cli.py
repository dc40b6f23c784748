"""The `headrace` command."""

import argparse
import asyncio
import codecs
import dataclasses
import json
import logging
import os
import signal
import sys
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from deployments.batch.client import server_status
from deployments.batch.errors import JobError
from deployments.batch.job import Job
from deployments.batch.records import FORMATS, Options
from deployments.shared.errors import ConfigError
from deployments.shared.settings import KEY_VARIABLE, parse_settings
from graph import configs, launch, mlserver

logger = logging.getLogger("headrace")

DEFAULT_URL = "http://127.0.0.1:8000"
_EXAMPLES: dict[str, dict[str, Any]] = {
    "fill-mask": {"inputs": "Rain is [MASK]."},
    "question-answering": {"inputs": {"question": "What is wet?", "context": "Rain is wet."}},
    "rerank": {"inputs": {"query": "What is wet?", "documents": ["Sand", "Rain"]}},
    "sentence-similarity": {"inputs": {"source_sentence": "Rain", "sentences": ["Sand", "Drizzle"]}},
    "zero-shot-classification": {
        "inputs": "Rain is wet.",
        "parameters": {"candidate_labels": ["weather", "art"]},
    },
}


def main() -> None:
    arguments = _parser().parse_args()
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    logger.propagate = False
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(arguments.run(arguments))
    except (ConfigError, JobError, OSError) as error:
        sys.exit(f"headrace: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("headrace", description="A model server for Hugging Face models.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    serve = commands.add_parser("serve", help="serve models, a config or an MLServer repository")
    serve.set_defaults(run=_serve)
    serve.add_argument(
        "what",
        nargs="+",
        metavar="MODEL|CONFIG.yaml|FOLDER",
        help="hub ids or folders; a config; a repository",
    )
    serve.add_argument("--host", help="default: 127.0.0.1")
    serve.add_argument("--port", type=int, help="default: 8000")
    serve.add_argument("--grpc-port", type=int, help="default: 9000")
    serve.add_argument("--metrics-port", type=int, help="for Prometheus; default: any free one")
    serve.add_argument("--task", help="for MODEL; default: read from the checkpoint")
    serve.add_argument("--dtype", help="for MODEL; default: auto")
    serve.add_argument(
        "--allow-public-without-key",
        action="store_true",
        help=f"listen beyond loopback with no {KEY_VARIABLE}",
    )

    transform = commands.add_parser("transform", help="run files through a model; run it again to resume")
    transform.set_defaults(run=_transform)
    transform.add_argument("input", help="a file, a folder or an object-store URL")
    transform.add_argument("output", help="a folder or URL, which gets NAME.out for each file")
    transform.add_argument(
        "--model", required=True, help="its name on the server; with no server, also a hub id or folder"
    )
    transform.add_argument(
        "--url", help=f"the server; default: {DEFAULT_URL} or, if nothing is there, one started for the job"
    )
    transform.add_argument(
        "--config", type=Path, help="where a server started for the job finds the model's settings"
    )
    transform.add_argument("--format", choices=FORMATS, help="default: from each file's name")
    transform.add_argument(
        "--field", help="the JSON field or CSV column of the text; a number for CSV with no header"
    )
    transform.add_argument("--delimiter", type=_delimiter, help="of CSV; default: found from the file")
    transform.add_argument("--encoding", type=_encoding, default="utf-8", help="default: utf-8")
    transform.add_argument(
        "--parameters", type=_json_object, default={}, help="options for every record, as JSON"
    )
    transform.add_argument("--join", action="store_true", help="write each input with its result")
    transform.add_argument("--overwrite", action="store_true", help="replace results that are not this job's")

    status = commands.add_parser("status", help="show models, replicas, devices and Kafka lag")
    status.set_defaults(run=_status)
    status.add_argument("--url", default=DEFAULT_URL)
    return parser


def _delimiter(text: str) -> str:
    if len(text := text.replace("\\t", "\t")) != 1:
        raise argparse.ArgumentTypeError("must be one character")
    return text


def _encoding(name: str) -> str:
    try:
        return "utf-8-sig" if codecs.lookup(name).name == "utf-8" else name
    except LookupError:
        raise argparse.ArgumentTypeError(f"{name} is not known") from None


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError("must be a JSON object")


def _serve(arguments: argparse.Namespace) -> int:
    first, metrics_port = Path(arguments.what[0]), arguments.metrics_port
    chosen = {key: value for key in ("task", "dtype") if (value := getattr(arguments, key))}
    if first.suffix in (".yaml", ".yml") or mlserver.is_repository(first):
        if chosen or len(arguments.what) > 1:
            raise ConfigError("A config or a repository comes alone, with no other model, --task or --dtype")
        config, own_port = (
            mlserver.read_repository(first) if first.is_dir() else (configs.read_config(first), None)
        )
        metrics_port = metrics_port or own_port
    else:
        config = configs.config_with({"models": [{"model": model, **chosen} for model in arguments.what]})
    configs.listen_on(config, arguments.host, arguments.port, arguments.grpc_port)
    if arguments.allow_public_without_key:
        configs.settings_of(config).setdefault("ingress", {})["allow_public_without_key"] = True
    host, port, grpc_port = launch.addresses(config)
    with launch.running(config, metrics_port) as url, suppress(KeyboardInterrupt):
        models = _require_status(url)["models"]
        example = json.dumps(_EXAMPLES.get(models[0]["task"], {"inputs": "Rain is"}))
        key = f' -H "Authorization: Bearer ${KEY_VARIABLE}"' if os.getenv(KEY_VARIABLE) else ""
        print(f"\nServing {', '.join(model['name'] for model in models)}")
        print(f"  HTTP  http://{host}:{port}  (the routes are at /docs)\n  gRPC  {host}:{grpc_port}")
        print(f"Try:\n  curl {url}/invocations{key} --json '{example}'", flush=True)
        while True:
            time.sleep(3600)
    return 0


def _transform(arguments: argparse.Namespace) -> int:
    options = Options(**{field.name: getattr(arguments, field.name) for field in dataclasses.fields(Options)})
    job, url = (
        Job(arguments.input, arguments.output, options, arguments.overwrite),
        arguments.url or DEFAULT_URL,
    )
    with ExitStack() as cleanup:
        if not arguments.url and not server_status(url):
            logger.info(f"No server is at {url}, so one is started for this job")
            url = cleanup.enter_context(launch.running(_config_for_job(arguments.model, arguments.config)))
        status = _require_status(url)
        named = [
            model
            for model in status["models"]
            if arguments.model in (model["name"], model["checkpoint"], *model["aliases"])
        ]
        if not named and url in (arguments.url, DEFAULT_URL):
            names = ", ".join(model["name"] for model in status["models"])
            raise JobError(f"{url} has no model '{arguments.model}'; it has {names}")
        started = time.monotonic()
        try:
            asyncio.run(job.run(url, status, (named or status["models"])[0]))
        except (OSError, KeyboardInterrupt) as error:
            raise JobError(f"{str(error) or 'Interrupted'}. Run the same command again to go on") from None
        seconds, summary = time.monotonic() - started, job.summary
    print(
        f"{summary.num_records} records in {summary.num_files} file(s): {summary.num_failed} failed, "
        f"{summary.num_resumed} were done before, and the rest took {seconds:.1f} s"
    )
    for problem in summary.problems:
        logger.error(f"headrace: {problem}")
    return int(bool(summary.num_failed or summary.problems))


def _config_for_job(name: str, path: Path | None) -> configs.Config:
    """That model alone, awake, on ports that nobody uses."""
    config = configs.read_config(path) if path else configs.shipped_config()
    settings = configs.settings_of(config)
    models = zip(settings["models"], parse_settings(settings).models, strict=True)
    model: dict[str, Any] = next(
        (given for given, parsed in models if name in (parsed.name, *parsed.aliases)), {"model": name}
    )
    settings["models"] = [model | {"autoscaling": model.get("autoscaling", {}) | {"min_replicas": 1}}]
    settings.pop("kafka", None)
    settings.get("protocols", {}).pop("openllm_model", None)
    configs.listen_on(config, "127.0.0.1", configs.free_port(), configs.free_port())
    return config


def _status(arguments: argparse.Namespace) -> int:
    status, columns = _require_status(arguments.url), ("name", "task", "device", "replicas", "state")
    rows = [
        [column.upper() for column in columns],
        *([str(model[column]) for column in columns] for model in status["models"]),
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
    if kafka := status["kafka"]:
        lag, partitions = (sum(member[key] for member in kafka["members"]) for key in ("lag", "partitions"))
        problems = sorted({member["problem"] for member in kafka["members"] if member["problem"]})
        print(
            f"\nKafka: {kafka['replicas']} replica(s), {partitions} partition(s), lag {lag}",
            *problems,
            sep="; ",
        )
    return 0


def _require_status(url: str) -> dict[str, Any]:
    if status := server_status(url):
        return status
    raise JobError(f"No server is at {url}")
