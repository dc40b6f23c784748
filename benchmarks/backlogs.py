"""Work that is all there from the start: a Kafka topic, or a bulk job's file."""

import json
import re
import subprocess
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from confluent_kafka import Consumer, Producer, TopicPartition

from benchmarks.senders import mlserver_body, pipeline_options, units
from benchmarks.workload import Task
from devtools.paths import BIN


def produce(address: str, model: str, tasks: Sequence[Any]) -> None:
    producer = Producer({"bootstrap.servers": address, "queue.buffering.max.messages": 10**6})
    for task in tasks:
        producer.produce(
            "mlserver-input", json.dumps(mlserver_body(task)).encode(), headers={"mlserver-model": model}
        )
    producer.flush()


def over_kafka(address: str, model: str, tasks: Sequence[Any]) -> float:
    """Units a second, from the first record sent to the last reply read. librdkafka is the lighter client."""
    with closing(
        Consumer(
            {
                "bootstrap.servers": address,
                "group.id": "bench",
                "fetch.wait.max.ms": 100,
                "fetch.min.bytes": 10**6,
            }
        )
    ) as consumer:
        replies = TopicPartition("mlserver-output", 0)
        consumer.assign(
            [TopicPartition("mlserver-output", 0, consumer.get_watermark_offsets(replies, 30)[1])]
        )
        started, missing = time.perf_counter(), len(tasks)
        produce(address, model, tasks)
        heard_at = started
        while missing:
            if count := len(consumer.consume(missing, 0.1)):
                missing, heard_at = missing - count, time.perf_counter()
            elif time.perf_counter() - heard_at > 180:
                raise TimeoutError(f"{missing} records have no reply")
        return sum(map(units, tasks)) / (heard_at - started)


def start_job(url: str, model: str, tasks: Sequence[Any], folder: Path) -> subprocess.Popen[str]:
    payloads = (
        {"inputs": t.prompt, "parameters": pipeline_options(t)} if isinstance(t, Task) else {"inputs": t[0]}
        for t in tasks
    )
    (path := folder / f"{time.time_ns()}.jsonl").write_text(
        "".join(json.dumps(payload) + "\n" for payload in payloads)
    )
    command: list[str | Path] = [
        BIN / "headrace",
        "transform",
        path,
        folder / "out",
        f"--model={model}",
        f"--url={url}",
    ]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)


def as_bulk_job(url: str, model: str, tasks: Sequence[Any], folder: Path) -> float:
    """Units a second, by the job's own clock, which leaves out the start of Python."""
    with start_job(url, model, tasks, folder) as job:
        summary = job.communicate()[0]
    if job.returncode or not (seconds := re.search(r"took ([\d.]+) s", summary)):
        raise RuntimeError(f"The job failed: {summary}")
    return sum(map(units, tasks)) / float(seconds[1])
