"""One model through each way in, and under more work than it can do."""

import asyncio
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks import backlogs, senders, servers, workload
from benchmarks.load import Measurement, Timing
from benchmarks.report import Report
from benchmarks.senders import measure
from devtools.server import Server

GENERATOR = "distilgpt2"


def run(report: Report, seed: int) -> None:
    texts = [[text] for text in workload.embedding(seed, 3072)]
    for delivery in ("at_least_once", "exactly_once"):
        with servers.broker() as address, tempfile.TemporaryDirectory() as folder:
            kafka = {"bootstrap_servers": address, "delivery": delivery}
            with servers.headrace("float32", GENERATOR, "minilm", kafka=kafka) as (server, start_s):
                for name, tasks in ((GENERATOR, workload.generation(seed + 1, 256)), ("minilm", texts)):
                    backlogs.over_kafka(
                        address, name, workload.warm_up(seed + 9) if name == GENERATOR else texts[:200]
                    )
                    report.rate(
                        f"{name}, float32, Kafka, {delivery}",
                        "Headrace",
                        backlogs.over_kafka(address, name, tasks),
                    )
                if delivery == "exactly_once":
                    continue
                report.add(f"{GENERATOR}, float32: start, s", "Headrace", round(start_s))
                for name, tasks in ((GENERATOR, workload.generation(seed + 2, 256)), ("minilm", texts)):
                    report.rate(
                        f"{name}, float32, bulk job",
                        "Headrace",
                        backlogs.as_bulk_job(server.url, name, tasks, Path(folder)),
                    )
                peak = _protocols(report, server, seed)
                _overload(report, server, peak, seed)
                _behind_a_backlog(report, server, address, Path(folder), seed)


def _protocols(report: Report, server: Server, seed: int) -> float:
    """Each gets the same lengths, behind its own first word so that the prefix cache helps none."""
    rates, opened = [], senders.protocols(server.url, server.grpc_address, GENERATOR)
    for number, (protocol, sender) in enumerate(opened.items()):
        tasks = [task._replace(prompt=f"{number} {task.prompt}") for task in workload.generation(seed)]
        rates.append(
            report.rate(f"{GENERATOR}, float32, {protocol}", "Headrace", measure(sender, tasks, 32).rate)
        )
    return max(rates)


def _overload(report: Report, server: Server, peak: float, seed: int, seconds: int = 30) -> None:
    """Requests arrive at ten times the peak, whatever becomes of them."""
    per_second = 10 * peak / 72
    tasks, refusals, done = (
        workload.generation(seed + 3, int(per_second * seconds)),
        list[float](),
        list[int](),
    )

    async def flood() -> float:
        async with senders.openai(server.url, GENERATOR) as send:

            async def one(task: workload.Task) -> None:
                timing = Timing()
                try:
                    done.append(await send(task, timing))
                except senders.Refused:
                    refusals.append(time.perf_counter() - timing.started)

            started = time.perf_counter()
            async with asyncio.TaskGroup() as group:
                for index, task in enumerate(tasks):
                    await asyncio.sleep(started + index / per_second - time.perf_counter())
                    group.create_task(one(task))
            return time.perf_counter() - started

    elapsed = asyncio.run(flood())
    report.rate(f"{GENERATOR}, float32, at ten times its capacity", "Headrace", sum(done) / elapsed)
    report.add(
        "at ten times capacity: a refusal, ms, p95",
        "Headrace",
        round(1000 * sorted(refusals)[len(refusals) * 95 // 100], 1),
    )


def _behind_a_backlog(report: Report, server: Server, address: str, folder: Path, seed: int) -> None:
    async def live(offset: int) -> Measurement:
        rng, timings = random.Random(seed), []
        async with senders.openai(server.url, GENERATOR, stream=True) as send:
            for task in workload.generation(seed + offset, 40, new_tokens=(4, 4)):
                await asyncio.sleep(rng.random() / 4)
                timings.append(timing := Timing())
                timing.units = await send(task, timing)
        return Measurement(0, timings)

    work = "a live request's first token, ms, p50 and p95"
    report.add(work, "idle", [round(ms) for ms in asyncio.run(live(4)).first_token_ms()])
    kafka, bulk = (workload.generation(seed + offset, 200) for offset in (5, 6))
    with backlogs.start_job(server.url, GENERATOR, bulk, folder) as job, ThreadPoolExecutor() as pool:
        started = time.perf_counter()
        backlog = pool.submit(backlogs.over_kafka, address, GENERATOR, kafka)
        time.sleep(3)
        report.add(
            work, "behind Kafka and a bulk job", [round(ms) for ms in asyncio.run(live(7)).first_token_ms()]
        )
        backlog.result()
        job.wait()
    tokens = 40 * 4 + sum(task.new_tokens for task in kafka + bulk)
    report.rate(
        f"{GENERATOR}, float32, Kafka, bulk and live together",
        "Headrace",
        tokens / (time.perf_counter() - started),
    )


def memory(report: Report) -> None:
    """The peak of each process that holds records, after 10,000 and after 100,000 short texts."""
    with (
        servers.broker() as address,
        tempfile.TemporaryDirectory() as folder,
        servers.headrace("float32", "minilm", kafka={"bootstrap_servers": address}) as (server, _),
    ):
        for count in (10_000, 100_000):
            texts, job_peak = [[f"a{number % 10}"] for number in range(count)], 0
            backlogs.over_kafka(address, "minilm", texts)
            with backlogs.start_job(server.url, "minilm", texts, Path(folder)) as job:
                while job.poll() is None:
                    with suppress(OSError, psutil.Error):
                        job_peak = max(job_peak, servers.peak_mib(psutil.Process(job.pid)))
                    time.sleep(0.2)
            report.add(f"peak memory at {count} records, MiB", "headrace transform", job_peak)
            for name in ("KafkaIngest", "Ingress", "Model-minilm"):
                report.add(
                    f"peak memory at {count} records, MiB",
                    name,
                    servers.peak_mib(server.replicas(name)[0]),
                )
