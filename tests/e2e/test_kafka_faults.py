"""Records keep coming while everything that handles them is killed in turn."""

import json
from collections import Counter
from contextlib import ExitStack, closing

import pytest

from devtools.processes import kill, wait_until
from devtools.server import Server, load_config
from tests.checkpoints import reference_text
from tests.kafka.support import ScriptedIngest, Topics, generated_text, infer_body

LONG = pytest.mark.long


@pytest.mark.timeout(1200)
@pytest.mark.parametrize(
    ("delivery", "count"),
    [
        ("exactly_once", 600),
        pytest.param("exactly_once", 5000, marks=LONG),
        pytest.param("at_least_once", 5000, marks=LONG),
    ],
)
def test_no_record_is_lost(real_broker, tiny, delivery, count):
    prompts, checkpoint = [f"Record {number}" for number in range(8)], tiny("gpt2")
    with closing(Topics(real_broker, partitions=4)) as topics, ExitStack() as cleanup:
        kafka = {"bootstrap_servers": real_broker.address, "routes": [topics.route], "group": topics.group}
        kafka |= {"delivery": delivery, "session_timeout_s": 6}
        server = cleanup.enter_context(
            Server(load_config(models=[{"name": "gen", "model": checkpoint}], kafka=kafka))
        )

        def restart_server():
            server.kill()
            server.start()

        def restart_broker():
            real_broker.process.stop()
            real_broker.process.start()

        faults = [
            lambda: kill(server.replicas("KafkaIngest")),
            lambda: kill(server.replicas("Model-gen")),
            restart_server,
            restart_broker,
            # It shares the group, and answers with the prompt alone.
            lambda: cleanup.enter_context(ScriptedIngest(topics, delivery=delivery)),
        ]
        size = count // len(faults)
        for number, fault in enumerate(faults):
            for index in range(number * size, (number + 1) * size):
                body = infer_body(prompts[index % 8], max_new_tokens=10 + 20 * (index % 8))
                topics.send(body, str(index), partition=index % 4)
            topics.producer.flush()
            # The fault comes when some of these are answered, and the others are under way.
            topics.read(
                topics.output, lambda records, n=number: any(int(r.key) >= n * size for r in records), 240
            )
            fault()
        records = topics.read(
            topics.output, lambda records: len({record.key for record in records}) == count, 240
        )
        wait_until(
            lambda: sum(topics.committed(number) or 0 for number in range(4)) == count, "the last commit"
        )
        records = topics.read(topics.output, topics.polled_again())
        assert topics.read(topics.errors, topics.polled_again()) == []
    assert delivery == "at_least_once" or set(Counter(record.key for record in records).values()) == {1}
    expected = [
        prompt + reference_text(checkpoint, prompt, max_new_tokens=10 + 20 * i)
        for i, prompt in enumerate(prompts)
    ]
    for record in records:
        assert generated_text(json.loads(record.value)) in (
            expected[int(record.key) % 8],
            prompts[int(record.key) % 8],
        )
