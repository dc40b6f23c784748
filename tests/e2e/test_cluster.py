"""Two nodes on this machine: scaling, failover, a rolling change, and placement on GPUs."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

import httpx
import psutil
import pytest

from devtools.cluster import Cluster
from devtools.processes import kill, wait_until
from devtools.server import load_config
from graph.configs import settings_of
from tests.checkpoints import GPT2, reference_text
from tests.e2e.support import CAIKIT, PROMPT, events, headrace, reflected
from tests.kafka.support import Topics, infer_body

pytestmark = pytest.mark.long
MODEL = "Model-gen"
QUICK = {"upscale_delay_s": 0, "downscale_delay_s": 2, "look_back_period_s": 2, "metrics_interval_s": 1}


@contextmanager
def two_nodes(scaling, kafka=None):
    """The model rests at no replica, and does not speculate, so that a stream takes a while."""
    scaling = {"min_replicas": 0, "downscale_to_zero_delay_s": 6} | QUICK | scaling
    model = {"name": "gen", "model": GPT2, "device": "cpu", "speculative_tokens": 0, "autoscaling": scaling}
    # The GPUs are only declared.
    with Cluster(
        load_config(models=[model], kafka=kafka), [["--num-cpus=1"], ["--num-cpus=1", "--num-gpus=2"]]
    ) as running:
        running.wait_ready()
        yield running


@pytest.fixture(scope="module")
def cluster():
    with two_nodes({"target_ongoing_requests": 2}) as running:
        yield running


def test_kafka_lag_and_a_bulk_backlog_add_replicas(real_broker, tmp_path):
    """With the default share of sequences for a model replica, and no live request."""
    options = {"do_sample": False, "min_new_tokens": 40, "max_new_tokens": 40}
    with closing(Topics(real_broker, partitions=2)) as topics:
        kafka = {"bootstrap_servers": real_broker.address, "routes": [topics.route], "group": topics.group}
        with two_nodes({}, kafka | {"autoscaling": QUICK | {"target_ongoing_requests": 100}}) as cluster:

            def await_replicas(deployment, count):
                wait_until(lambda: len(cluster.running(deployment)) == count, f"{count} of {deployment}", 180)

            assert (len(cluster.running(MODEL)), len(cluster.running("KafkaIngest"))) == (0, 1)
            for n in range(1000):
                topics.send(infer_body(PROMPT, **options), str(n), partition=n % 2)
            await_replicas("KafkaIngest", 2)
            await_replicas(MODEL, 2)
            topics.read(topics.output, lambda records: len({r.key for r in records}) == 1000, 240)
            await_replicas("KafkaIngest", 1)
            await_replicas(MODEL, 0)

            (path := tmp_path / "in.txt").write_text(f"{PROMPT}\n" * 1000)
            flags = ["--model=gen", f"--url={cluster.url}", f"--parameters={json.dumps(options)}"]
            with ThreadPoolExecutor() as pool:
                job = pool.submit(headrace, "transform", path, tmp_path, *flags)
                await_replicas(MODEL, 2)
            assert job.result().returncode == 0
    lines = (tmp_path / "in.txt.out").read_text().splitlines()
    assert [json.loads(line)[0]["generated_text"] for line in lines] == [
        PROMPT + reference_text(GPT2, PROMPT, **options)
    ] * 1000


def complete(cluster, **changes):
    body = {
        "prompt": PROMPT,
        "max_tokens": 60,
        "ignore_eos": True,
        "temperature": 0,
        "stream": True,
    } | changes
    chunks = events(httpx.post(f"{cluster.url}/v1/completions", json=body, timeout=240))
    assert chunks[-1].get("choices"), chunks[-1]
    return "".join(chunk["choices"][0]["text"] for chunk in chunks)


@contextmanager
def traffic(call, clients):
    """Calls without a pause. Any failure fails the test, and the replies are collected."""
    stop, replies = threading.Event(), []

    def client():
        while not stop.is_set():
            replies.append(call())

    with ThreadPoolExecutor(clients) as pool:
        running = [pool.submit(client) for _ in range(clients)]
        try:
            yield replies
        finally:
            stop.set()
    for one in running:
        one.result()


def busy_seconds(replicas):
    return [sum(psutil.Process(replica["pid"]).cpu_times()[:2]) for replica in replicas]


def test_a_model_wakes_spreads_survives_a_death_and_goes_back_to_sleep(cluster):
    expected = reference_text(GPT2, PROMPT, max_new_tokens=60)
    assert cluster.running(MODEL) == []
    with traffic(lambda: complete(cluster), 6) as replies:
        replicas = wait_until(
            lambda: len(found := cluster.running(MODEL)) == 2 and found, "two replicas", 180
        )
        assert len({replica["node_id"] for replica in replicas}) == 2

        # Sampled, with a penalty and a stop string that the text keeps coming close to.
        sampled = {
            "max_tokens": 150,
            "temperature": 1,
            "seed": 3,
            "frequency_penalty": 0.5,
            "stop": " the zebra",
        }
        unbroken = complete(cluster, **sampled)
        with ThreadPoolExecutor() as pool:
            streams = [pool.submit(complete, cluster, **sampled) for _ in range(4)]
            count = len(replies)
            wait_until(lambda: len(replies) > count + 1, "the streams to be under way")
            assert not any(stream.done() for stream in streams)
            kill([psutil.Process(replicas[0]["pid"]), psutil.Process(cluster.running("Tokenizer")[0]["pid"])])
        assert [stream.result() for stream in streams] == [unbroken] * 4
        replicas = wait_until(
            lambda: len(found := cluster.running(MODEL)) == 2 and found, "its successor", 180
        )
    assert set(replies) == {expected}

    with traffic(lambda: complete(cluster, prompt=f"{PROMPT} " * 40, max_tokens=20), 4) as replies:
        before = busy_seconds(replicas)
        wait_until(lambda: len(replies) >= 24, "requests with one long prefix")
        idle, busy = sorted(
            after - start for start, after in zip(before, busy_seconds(replicas), strict=True)
        )
        assert busy > 4 * idle
    with traffic(lambda: complete(cluster), 1) as replies:
        wait_until(lambda: len(cluster.details(MODEL)["replicas"]) == 1, "one replica to stop")
    assert set(replies) == {expected}
    wait_until(lambda: not cluster.details(MODEL)["replicas"], "the model to sleep")


def test_a_rolling_change_of_model_drops_no_request_and_gpus_are_placed(cluster, tiny):
    caikit = reflected(cluster.grpc_address, CAIKIT)
    old, new = (
        reference_text(model, PROMPT, max_new_tokens=60, min_new_tokens=60) for model in (GPT2, tiny("bart"))
    )

    def over_grpc():
        messages = caikit.ServerStreamingTextGenerationTaskPredict(
            "gen", text=PROMPT, max_new_tokens=60, min_new_tokens=60
        )
        return "".join(message.generated_text for message in messages)

    def over_http():
        return complete(cluster, ignore_eos=False, min_tokens=60)

    with traffic(over_http, 1) as first, traffic(over_grpc, 1) as second:
        wait_until(lambda: first and second, "the old model to answer", 180)
        (ingress,) = cluster.running("Ingress")
        settings_of(cluster.config)["models"] = [{"name": "gen", "model": tiny("bart"), "device": "cpu"}]
        cluster.deploy()
        wait_until(
            lambda: first[-1] == second[-1] == new and not psutil.pid_exists(ingress["pid"]),
            "the change",
            240,
        )
    assert set(first) == set(second) == {old, new}

    on_gpu = [
        {"name": "whole", "model": GPT2, "num_gpus": 1},
        {"name": "half", "model": GPT2},
        {"name": "other", "model": GPT2},
    ]
    settings_of(cluster.config)["models"] += on_gpu
    cluster.deploy()
    for name, share in [("whole", 1), ("half", 0.5), ("other", 0.5)]:
        (replica,) = wait_until(
            lambda name=name: [
                r for r in cluster.details(f"Model-{name}").get("replicas", []) if r.get("node_id")
            ],
            name,
            120,
        )
        assert cluster.actor(replica)["required_resources"]["GPU"] == share
