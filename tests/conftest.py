import os
from functools import cache
from types import SimpleNamespace

import pytest
import torch
from hypothesis import settings

from devtools.broker import Broker, BrokerUnavailable

os.environ |= {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.checkpoints")


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random checkpoint of a family."""
    from tests.checkpoints import save_tiny

    return cache(lambda family: save_tiny(family, tmp_path_factory.mktemp(family)))


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """Apache Kafka or, outside CI on a machine without Java or Maven, librdkafka's mock cluster."""
    from tests.kafka.support import secured_listeners

    folder = tmp_path_factory.mktemp("kafka")
    try:
        properties, secured = secured_listeners(folder)
        real = Broker(folder, properties=properties)
        real.start()
    except BrokerUnavailable as reason:
        if os.getenv("CI") == "true":
            raise
        from confluent_kafka import Producer

        mock = Producer({"test.mock.num.brokers": 1, "log_level": 0})
        (node,) = mock.list_topics(timeout=10).brokers.values()
        yield SimpleNamespace(address=f"{node.host}:{node.port}", api_version=(2, 3), why_mock=str(reason))
        return
    yield SimpleNamespace(
        address=real.address, api_version=None, why_mock=None, process=real, secured=secured
    )
    real.stop()


@pytest.fixture
def real_broker(broker):
    if broker.why_mock:
        pytest.skip(f"needs Apache Kafka, and this run is on the mock cluster. {broker.why_mock}")
    return broker
