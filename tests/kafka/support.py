"""A user's side of Kafka, and an ingest whose model is scripted."""

import asyncio
import itertools
import json
import threading
import time
import uuid
from contextlib import closing
from types import SimpleNamespace

import trustme
from cryptography.hazmat.primitives.serialization import (
    Encoding,
    NoEncryption,
    PrivateFormat,
    load_pem_private_key,
)
from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer, TopicPartition

from deployments.kafka.answering import Answerer
from deployments.kafka.ingest import Ingest
from deployments.shared.catalog import Catalog
from deployments.shared.messages import Completion, Generated, Priority
from deployments.shared.planning import plan, resolve_options
from deployments.shared.settings import KafkaSettings
from graph.configs import free_port
from tests.cards import card

PASSWORD = "correct-horse"


def secured_listeners(folder):
    """Broker properties for a second listener, with TLS and a login; and how to reach it."""
    authority, address = trustme.CA(), f"127.0.0.1:{free_port()}"
    authority.cert_pem.write_to_path(folder / "ca.pem")
    certificate = authority.issue_cert("127.0.0.1")
    key = load_pem_private_key(certificate.private_key_pem.bytes(), None)
    pkcs8 = key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption())
    (folder / "broker.pem").write_bytes(pkcs8 + certificate.cert_chain_pems[0].bytes())
    login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_ada="{PASSWORD}";'
    properties = {
        "listeners": f"SASL_SSL://{address}",
        "inter.broker.listener.name": "PLAINTEXT",
        "listener.security.protocol.map": "PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT,SASL_SSL:SASL_SSL",
        "sasl.enabled.mechanisms": "PLAIN",
        "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
        "ssl.keystore.type": "PEM",
        "ssl.keystore.location": folder / "broker.pem",
        # The login above is the only user that needs to be granted anything.
        "authorizer.class.name": "org.apache.kafka.metadata.authorizer.StandardAuthorizer",
        "super.users": "User:ANONYMOUS",
        "allow.everyone.if.no.acl.found": "true",
    }
    return properties, SimpleNamespace(address=address, ca_file=str(folder / "ca.pem"))


def infer_body(text, **options):
    """MLServer's request for one prompt, with pipeline arguments."""
    raw = {"shape": [1], "datatype": "BYTES", "parameters": {"content_type": "raw"}}
    extra = [{"name": name, "data": [value], **raw} for name, value in options.items()]
    return {"inputs": [{"name": "args", "shape": [1], "datatype": "BYTES", "data": [text]}, *extra]}


def generated_text(reply):
    return json.loads(reply["outputs"][0]["data"][0])["generated_text"]


class Topics:
    """One route's topics and group, new for each test unless a prefix is given."""

    def __init__(self, broker, prefix=None, partitions=1, configs=None):
        self.broker, self.group = broker, prefix or f"t{uuid.uuid4().hex[:8]}"
        self.input, self.output, self.errors = (
            f"{self.group}-{kind}" for kind in ("input", "output", "errors")
        )
        self.route = {"input_topic": self.input, "output_topic": self.output, "error_topic": self.errors}
        self._connection = {"bootstrap_servers": broker.address, "api_version": broker.api_version}
        self.producer = KafkaProducer(**self._connection, max_request_size=2**24)
        if not broker.why_mock and not prefix:
            one = {"num_partitions": 1, "replication_factor": 1, "configs": configs or {}}
            topics = {
                self.input: one | {"num_partitions": partitions, "configs": {}},
                self.output: one,
                self.errors: one,
            }
            with closing(self.admin()) as admin:
                admin.create_topics(topics)
        self._readers = {}

    def admin(self):
        return KafkaAdminClient(**self._connection)

    def send(self, value, key=None, model="gen", headers=(), partition=0, **more):
        if isinstance(value, str):
            value = infer_body(value)
        value = json.dumps(value).encode() if isinstance(value, dict) else value
        headers = [*([("mlserver-model", model.encode())] if model else []), *headers]
        key = key.encode() if isinstance(key, str) else key
        return self.producer.send(self.input, value, key, headers, partition, **more)

    def read(self, topic, until, timeout_s=60):
        """All of a topic's committed records, once there are `until` of them, or once `until` holds."""
        if topic not in self._readers:
            reader = KafkaConsumer(
                **self._connection, auto_offset_reset="earliest", isolation_level="read_committed"
            )
            reader.assign([TopicPartition(topic, number) for number in self.producer.partitions_for(topic)])
            self._readers[topic] = reader, []
        (reader, records), deadline = self._readers[topic], time.monotonic() + timeout_s
        while not (until(records) if callable(until) else len(records) >= until):
            assert time.monotonic() < deadline, f"{topic} has only {len(records)} records"
            records += [record for batch in reader.poll(100).values() for record in batch]
        return list(records)

    @staticmethod
    def polled_again():
        """For `read`: goes on for ten more polls, to catch what should not be there."""
        polls = itertools.count()
        return lambda _: next(polls) >= 10

    def texts(self, until):
        return [generated_text(json.loads(record.value)) for record in self.read(self.output, until)]

    def committed(self, partition=0, group=None):
        with closing(KafkaConsumer(**self._connection, group_id=group or self.group)) as consumer:
            return consumer.committed(TopicPartition(self.input, partition))

    def close(self):
        self.producer.close()
        for reader, _ in self._readers.values():
            reader.close()


class ScriptedIngest:
    """The real ingest. Its model repeats the prompt: "hold ..." waits for `release`, "big N" is long."""

    def __init__(self, topics, **settings):
        self.catalog = Catalog([card("gen", context_length=1024), card("other")])
        self.seen, self.release = [], threading.Event()
        broker = topics.broker
        defaults = {
            "bootstrap_servers": broker.address,
            "api_version": broker.api_version,
            "session_timeout_s": 6,
        }
        self._settings = KafkaSettings(
            **defaults | {"routes": [topics.route], "group": topics.group} | settings
        )

    async def run(self, request):
        (prompt,) = request.inputs
        self.seen.append(prompt)
        while prompt.startswith("hold") and not self.release.is_set():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        text = "x" * int(prompt.split()[1]) if prompt.startswith("big") else ""
        return Generated(
            plan(request, resolve_options(request), [[1]], Priority.KAFKA), [Completion(0, text)]
        )

    def __enter__(self):
        async def start():
            return Ingest(Answerer(self, self._settings), self._settings)

        self._loop = asyncio.new_event_loop()
        threading.Thread(target=self._loop.run_forever, daemon=True).start()
        self.ingest = asyncio.run_coroutine_threadsafe(start(), self._loop).result()
        return self

    def __exit__(self, *_):
        asyncio.run_coroutine_threadsafe(self.ingest.stop(), self._loop).result()
        self._loop.call_soon_threadsafe(self._loop.stop)
