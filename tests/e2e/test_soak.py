"""Twenty minutes of mixed traffic, while replicas are killed."""

import json
import os
import random
import statistics
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import httpx
import pytest

from benchmarks import workload
from devtools.processes import kill
from devtools.server import Server, load_config
from tests.checkpoints import GPT2, reference_text
from tests.e2e.support import CAIKIT, PROMPT, events, headrace, reflected
from tests.kafka.support import Topics, generated_text, infer_body

pytestmark = [pytest.mark.long, pytest.mark.timeout(2400)]
SECONDS = float(os.getenv("SOAK_MINUTES", 20)) * 60
GREEDY = {"do_sample": False, "max_new_tokens": 24, "return_full_text": False}
# The second is never killed, so that its memory can be watched. Its cache is soon full.
MODELS = [{"name": "gen", "model": GPT2}, {"name": "steady", "model": GPT2, "cache_gib": 0.125}]
# The long ones go through the Tokenizer.
PROMPTS = [task.prompt for task in workload.generation(8, 14) + workload.generation(9, 2, (450, 500))]


class Traffic:
    """Each method takes the number of its call, and checks its own answer."""

    def __init__(self, server, topics, folder):
        self._server, self._topics, self._folder = server, topics, folder
        self._http = httpx.Client(base_url=server.url, timeout=300)
        self._caikit = reflected(server.grpc_address, CAIKIT)
        self._watched = {name: server.replicas(name)[0] for name in ("Ingress", "Model-steady")}
        self.expected = [reference_text(GPT2, prompt, max_new_tokens=24) for prompt in PROMPTS]
        self.memory = {name: [] for name in self._watched}

    def stream(self, n, model="gen"):
        body = {"model": model, "prompt": PROMPTS[n % 16], "max_tokens": 24, "temperature": 0, "stream": True}
        chunks = events(self._http.post("/v1/completions", json=body))
        assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == self.expected[n % 16]

    def steady_stream(self, n):
        self.stream(n, "steady")

    def grpc_stream(self, n):
        call = self._caikit.ServerStreamingTextGenerationTaskPredict
        messages = call("gen", 300, text=PROMPTS[n % 16], max_new_tokens=24)
        assert "".join(message.generated_text for message in messages) == self.expected[n % 16]

    def hang_up(self, n):
        body = {"model": MODELS[n % 2]["name"], "prompt": f"{n} {PROMPT}", "max_tokens": 900, "stream": True}
        with self._http.stream("POST", "/v1/completions", json=body) as response:
            assert response.status_code == 200
            next(response.iter_raw())

    def bad_input(self, n):
        response = self._http.post("/v2/models/gen/infer", content=random.Random(n).randbytes(99))
        assert response.status_code == 400

    def record(self, n):
        self._topics.send(infer_body(PROMPTS[n % 16], **GREEDY), str(n), partition=n % 4)

    def bulk_job(self, n):
        (path := self._folder / f"{n}.txt").write_text("\n".join(PROMPTS * 20))
        options = ["--model=gen", f"--url={self._server.url}", f"--parameters={json.dumps(GREEDY)}"]
        headrace("transform", path, self._folder, *options, check=True)
        lines = (self._folder / f"{n}.txt.out").read_text().splitlines()
        assert [json.loads(line)[0]["generated_text"] for line in lines] == self.expected * 20

    def kill_replica(self, n):
        victims = self._server.replicas(["Model-gen", "Tokenizer", "KafkaIngest"][n % 3])
        assert victims
        kill(victims)

    def note_memory(self, _):
        for name, process in self._watched.items():
            self.memory[name].append(process.memory_info().rss >> 20)


def repeat_all(pauses):
    """Calls each action until the time is up or one fails. Returns how often, by name."""
    end, failed = time.monotonic() + SECONDS, threading.Event()

    def repeat(action):
        count = 0
        while not failed.wait(pauses[action]) and time.monotonic() < end:
            try:
                action(count)
            except BaseException:
                failed.set()
                raise
            count += 1
        return count

    with ThreadPoolExecutor(len(pauses)) as pool:
        return {
            action.__name__: count for action, count in zip(pauses, pool.map(repeat, pauses), strict=True)
        }


def test_no_record_is_lost_no_answer_is_wrong_and_memory_is_flat(real_broker, tmp_path):
    with closing(Topics(real_broker, partitions=4)) as topics:
        kafka = {"bootstrap_servers": real_broker.address, "routes": [topics.route], "group": topics.group}
        with Server(load_config(models=MODELS, kafka=kafka)) as server:
            server.wait_ready()
            do = Traffic(server, topics, tmp_path)
            busy = (do.stream, do.steady_stream, do.grpc_stream, do.hang_up, do.bad_input, do.record)
            counts = repeat_all(
                dict.fromkeys(busy, 0.2) | {do.bulk_job: 5, do.kill_replica: 60, do.note_memory: 5}
            )
            keys = {str(n).encode() for n in range(counts["record"])}
            records = topics.read(topics.output, lambda records: {r.key for r in records} == keys, 300)
            assert "failed unexpectedly" not in server.log
    print(counts, {name: sizes[:: len(sizes) // 10] for name, sizes in do.memory.items()})
    assert all(counts.values())
    assert all(generated_text(json.loads(r.value)) == do.expected[int(r.key) % 16] for r in records)
    for sizes in do.memory.values():
        quarter = len(sizes) // 4
        assert statistics.median(sizes[-quarter:]) < 1.05 * statistics.median(sizes[quarter : 2 * quarter])
