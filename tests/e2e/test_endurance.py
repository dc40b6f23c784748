"""What takes minutes to show."""

import json
import os
import random
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from benchmarks import workload
from devtools.cluster import Cluster
from devtools.paths import BIN
from devtools.processes import kill, wait_until
from devtools.server import Server, load_config
from tests.checkpoints import GPT2, reference_text
from tests.e2e.support import CAIKIT, PROMPT, events, reflected
from tests.kafka.support import Topics, generated_text, infer_body

pytestmark = [pytest.mark.long, pytest.mark.timeout(2400)]


def test_streams_outlast_a_long_wait_and_the_replacement_of_their_ingress():
    """The model is frozen for longer than HAProxy's default of 120 s after the reload."""
    config = load_config(models=[{"name": "gen", "model": GPT2}], kafka=None)
    config["applications"][0]["deployments"] = [{"name": "Model-gen", "health_check_timeout_s": 600}]
    expected = reference_text(GPT2, PROMPT, max_new_tokens=20)
    with Cluster(config, [["--num-cpus=2"]]) as cluster, ThreadPoolExecutor() as pool:
        cluster.wait_ready()
        caikit, (model,) = reflected(cluster.grpc_address, CAIKIT), cluster.replicas("Model-gen")
        model.suspend()
        body = {"prompt": PROMPT, "max_tokens": 20, "temperature": 0, "stream": True}
        # Five seconds without a byte would end it, as a proxy with an idle limit would.
        over_http = pool.submit(httpx.post, f"{cluster.url}/v1/completions", json=body, timeout=5)
        over_grpc = pool.submit(
            list, caikit.ServerStreamingTextGenerationTaskPredict("gen", 600, text=PROMPT)
        )
        time.sleep(2)
        (old,) = cluster.running("Ingress")
        cluster.config["applications"][0]["deployments"].append(
            {"name": "Ingress", "ray_actor_options": {"num_cpus": 0.01}}
        )
        cluster.deploy()
        wait_until(
            lambda: [r["pid"] for r in cluster.running("Ingress")] not in ([], [old["pid"]]),
            "a new ingress",
            120,
        )
        time.sleep(150)
        model.resume()
        assert "".join(chunk["choices"][0]["text"] for chunk in events(over_http.result())) == expected
        assert "".join(message.generated_text for message in over_grpc.result()) == expected


def test_a_soak_of_mixed_traffic(real_broker, tmp_path):
    seconds, prompts = (
        float(os.getenv("SOAK_MINUTES", 20)) * 60,
        [task.prompt for task in workload.generation(8, 16)],
    )
    expected = [reference_text(GPT2, prompt, max_new_tokens=24) for prompt in prompts]
    greedy = {"do_sample": False, "max_new_tokens": 24, "return_full_text": False}
    with closing(Topics(real_broker, partitions=4)) as topics:
        kafka = {"bootstrap_servers": real_broker.address, "routes": [topics.route], "group": topics.group}
        with (
            Server(load_config(models=[{"name": "gen", "model": GPT2}], kafka=kafka)) as server,
            ThreadPoolExecutor(12) as pool,
        ):
            server.wait_ready()
            end, http = time.monotonic() + seconds, httpx.Client(base_url=server.url, timeout=300)
            caikit, (ingress,), memory = (
                reflected(server.grpc_address, CAIKIT),
                server.replicas("Ingress"),
                [],
            )

            def repeat(action, pause_s):
                def loop():
                    count = 0
                    while time.monotonic() < end:
                        action(count)
                        count += 1
                        time.sleep(pause_s)
                    return count

                return pool.submit(loop)

            def stream(n):
                body = {"prompt": prompts[n % 16], "max_tokens": 24, "temperature": 0, "stream": True}
                assert (
                    "".join(c["choices"][0]["text"] for c in events(http.post("/v1/completions", json=body)))
                    == expected[n % 16]
                )

            def over_grpc(n):
                messages = caikit.ServerStreamingTextGenerationTaskPredict(
                    "gen", text=prompts[n % 16], max_new_tokens=24
                )
                assert "".join(message.generated_text for message in messages) == expected[n % 16]

            def hang_up(_):
                with http.stream(
                    "POST", "/v1/completions", json={"prompt": PROMPT, "max_tokens": 900, "stream": True}
                ) as response:
                    next(response.iter_raw())

            def bad_input(n):
                assert (
                    http.post("/v2/models/gen/infer", content=random.Random(n).randbytes(99)).status_code
                    == 400
                )

            def bulk(n):
                (path := tmp_path / f"{n}.txt").write_text("\n".join(prompts * 20))
                options = ["--model=gen", f"--url={server.url}", f"--parameters={json.dumps(greedy)}"]
                subprocess.run(
                    [BIN / "headrace", "transform", path, tmp_path, *options], check=True, capture_output=True
                )
                lines = (tmp_path / f"{n}.txt.out").read_text().splitlines()
                assert [json.loads(line)[0]["generated_text"] for line in lines] == expected * 20

            def kill_one(n):
                time.sleep(45)
                kill(server.replicas(["Model-gen", "Tokenizer", "KafkaIngest"][n % 3]))

            loops = [repeat(action, 0.2) for action in (stream, stream, over_grpc, hang_up, bad_input)]
            loops += [
                repeat(bulk, 5),
                repeat(kill_one, 15),
                repeat(lambda _: memory.append(ingress.memory_info().rss), 5),
            ]
            num_records = repeat(
                lambda n: topics.send(infer_body(prompts[n % 16], **greedy), str(n), partition=n % 4), 0.2
            ).result()
            print(
                [loop.result() for loop in loops],
                num_records,
                [rss >> 20 for rss in memory[:: len(memory) // 10]],
            )
            records = topics.read(
                topics.output, lambda records: len({r.key for r in records}) == num_records, 300
            )
    assert all(
        generated_text(json.loads(record.value)) == expected[int(record.key) % 16] for record in records
    )
    assert memory[-1] < 1.1 * memory[len(memory) // 4]
