from contextlib import closing

import httpx
import pytest

from devtools.server import Server, load_config
from tests.checkpoints import GPT2, reference_text
from tests.e2e.support import CAIKIT, PROMPT, reflected
from tests.kafka.support import Topics


@pytest.fixture(scope="package")
def server(broker):
    """configs/prod.yaml as it ships, but for its ports."""
    config = (
        load_config(kafka={"api_version": list(broker.api_version)}) if broker.why_mock else load_config()
    )
    with Server(config, {"KAFKA_BOOTSTRAP_SERVERS": broker.address}) as running:
        running.wait_ready()
        yield running


@pytest.fixture(scope="package")
def http(server):
    with httpx.Client(base_url=server.url, timeout=300) as client:
        yield client


@pytest.fixture(scope="package")
def ask_kafka(server, broker):
    """Sends a record on MLServer's topics, and returns the record that answers it."""
    with closing(Topics(broker, prefix="mlserver")) as topics:

        def ask(value, key, model="transformer", fails=False):
            topics.send(value, key, model)

            def answers(records):
                return [record for record in records if record.key == key.encode()]

            return answers(topics.read(topics.errors if fails else topics.output, answers, 120))[0]

        ask.topics = topics
        yield ask


@pytest.fixture(scope="package")
def caikit(server):
    return reflected(server.grpc_address, CAIKIT)


@pytest.fixture(scope="package")
def expected():
    """The greedy continuation of PROMPT, in twelve tokens."""
    return reference_text(GPT2, PROMPT, max_new_tokens=12)
