"""The ingest against a real broker. The model is scripted, so that a test decides what finishes when."""

import base64
import json
import logging
import threading
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from kafka import KafkaProducer
from kafka.admin import ACL, ACLOperation, ACLPermissionType, ResourcePattern, ResourceType

from deployments.kafka import clients, ingest
from deployments.kafka.scaling import follow_lag
from devtools.processes import wait_until
from graph.configs import free_port
from tests.kafka.support import PASSWORD, ScriptedIngest, Topics, infer_body

MODES = ["at_least_once", "exactly_once"]


@pytest.fixture
def new_topics(broker):
    with ExitStack() as cleanup:
        yield lambda **options: cleanup.enter_context(closing(Topics(broker, **options)))


@pytest.fixture
def topics(new_topics):
    return new_topics()


@pytest.fixture(params=MODES)
def delivery(request):
    if request.param == "exactly_once":
        request.getfixturevalue("real_broker")
    return request.param


@pytest.fixture
def log(caplog, monkeypatch):
    """What the ingest has said so far. Ray's logger passes nothing on to pytest's."""
    monkeypatch.setattr(ingest, "logger", logging.getLogger("ingest-under-test"))
    caplog.set_level(logging.INFO, "ingest-under-test")
    return caplog


def test_ids_keys_and_headers(topics):
    trace = [("traceparent", b"00-abc-def-01"), ("kafka_correlationId", b"\xff\x00")]
    topics.send(infer_body("a") | {"id": "lost"}, key="job-7", headers=[*trace, ("secret", b"\xff")])
    topics.send(infer_body("b") | {"id": "own"})
    topics.send("c")
    topics.send("d", key=b"\x00\xff")
    with ScriptedIngest(topics):
        replies = {record.key: record for record in topics.read(topics.output, 4)}
    ids = {key: json.loads(record.value)["id"] for key, record in replies.items()}
    made = f"{topics.input}-0-"
    assert ids == {b"job-7": "job-7", b"own": "own", f"{made}2".encode(): f"{made}2", b"\x00\xff": f"{made}3"}
    headers = dict(replies[b"job-7"].headers)
    assert (headers["Ce-Id"], headers["Ce-Modelid"], headers["Ce-Specversion"]) == (b"job-7", b"gen", b"0.3")
    assert [(name, value) for name, value in headers.items() if not name.startswith("Ce-")] == trace
    assert topics.committed() == 4


def test_poison_records_become_error_records_that_can_be_replayed(topics, delivery):
    for value in (b"{", b"\xff", None):
        topics.send(value, key="bad")
    topics.send("no header", model=None)
    topics.send("wrong model", model="nope")
    topics.send("good")
    with ScriptedIngest(topics, delivery=delivery):
        assert topics.texts(1) == ["good"]
        reports = sorted(
            (json.loads(r.value) for r in topics.read(topics.errors, 5)), key=lambda r: r["source"]["offset"]
        )
    assert [report["status"] for report in reports] == [400, 400, 400, 400, 404]
    causes = ["not valid JSON", "not valid JSON", "no value", "'mlserver-model' header", "'nope' not found"]
    assert all(cause in report["error"] for cause, report in zip(causes, reports, strict=True))
    assert base64.b64decode(reports[1]["record"]["value"]) == b"\xff"
    assert reports[1]["record"]["headers"] == [["mlserver-model", base64.b64encode(b"gen").decode()]]
    assert topics.committed() == 6


def test_nothing_is_committed_past_a_slow_record_and_only_its_key_waits(topics, monkeypatch):
    monkeypatch.setattr(ingest, "DRAIN_S", 0.1)
    for text, key in [
        ("first", None),
        ("hold", "k"),
        ("same key", "k"),
        ("other key", "j"),
        ("no key", None),
    ]:
        topics.send(text, key)
    with ScriptedIngest(topics):
        assert sorted(topics.texts(3)) == ["first", "no key", "other key"]
    assert topics.committed() == 1
    with ScriptedIngest(topics) as restarted:
        restarted.release.set()
        texts = topics.texts(7)
    assert texts.index("hold") < texts.index("same key")
    assert (texts.count("first"), topics.committed()) == (1, 5)


def test_a_transaction_holds_only_the_finished_prefix(real_broker, topics, monkeypatch):
    monkeypatch.setattr(ingest, "DRAIN_S", 0.1)
    for text in ("first", "hold", "fast"):
        topics.send(text)
    with ScriptedIngest(topics, delivery="exactly_once") as running:
        wait_until(lambda: "fast" in running.seen, "the last record")
        assert topics.texts(1) == ["first"]
    assert topics.committed() == 1
    with ScriptedIngest(topics, delivery="exactly_once") as restarted:
        restarted.release.set()
        assert topics.texts(3) == ["first", "hold", "fast"]


@pytest.mark.parametrize("call", ["send_offsets_to_transaction", "commit_transaction"])
def test_a_transaction_that_never_ends_is_given_up_and_done_once(real_broker, topics, monkeypatch, call):
    original = getattr(KafkaProducer, call)

    def lost(*_):
        monkeypatch.setattr(KafkaProducer, call, original)
        threading.Event().wait()

    monkeypatch.setattr(KafkaProducer, call, lost)
    for module in ("clients", "delivery"):
        monkeypatch.setattr(f"deployments.kafka.{module}.TRANSACTION_TIMEOUT_MS", 2000)
    topics.send("once")
    with ScriptedIngest(topics, delivery="exactly_once"):
        assert topics.texts(1) == topics.texts(topics.polled_again()) == ["once"]


def test_work_is_bounded_and_shutdown_drains(topics):
    for number in range(300):
        topics.send(f"hold {number}")
    with ScriptedIngest(topics, max_in_flight=5) as running:
        wait_until(lambda: running.ingest.lag == 300 and len(running.seen) >= 5, "the lag to be measured")
        assert len(running.seen) == 5
        running.release.set()
    assert topics.committed() == len(running.seen) == len(topics.texts(len(running.seen)))


@pytest.mark.parametrize("knows_limit", [True, False])
def test_a_reply_too_large_for_its_topic(real_broker, new_topics, delivery, knows_limit, monkeypatch):
    topics = new_topics(configs={"max.message.bytes": "50000"})
    if not knows_limit:
        monkeypatch.setattr(
            clients, "record_limits", lambda _, names, learnt: dict.fromkeys(names, 2**20) | learnt
        )
    topics.send("big 200000", key="large")
    topics.send(b"{" * 200000, key="large and bad")
    topics.send("small")
    with ScriptedIngest(topics, delivery=delivery):
        records = topics.read(topics.errors, lambda records: len({record.key for record in records}) == 2)
        assert set(topics.texts(1)) == {"small"}
    assert {(r["id"], r["status"]) for r in (json.loads(record.value) for record in records)} == {
        ("large", 413),
        ("large and bad", 400),
    }


def test_consumers_share_the_work_and_a_busy_one_is_not_evicted(real_broker, new_topics, delivery):
    topics = new_topics(partitions=2)
    for partition in (0, 1):
        topics.send(f"hold {partition}", partition=partition)
    with ScriptedIngest(topics, delivery=delivery) as first:
        wait_until(lambda: len(first.seen) == 2, "both records to start")
        with ScriptedIngest(topics, delivery=delivery) as second:
            wait_until(lambda: second.seen, "one partition to move")
            first.release.set()
            second.release.set()
            for number in range(10):
                topics.send(f"later {number}", partition=number % 2)
            texts = topics.texts(12)
    assert sorted(texts) == ["hold 0", "hold 1", *(f"later {number}" for number in range(10))]
    assert (len(first.seen), len(second.seen)) == (7, 6)


def test_latest_is_committed_as_soon_as_it_is_resolved(topics):
    topics.send("before").get()
    with ScriptedIngest(topics, start_from="latest"):
        wait_until(lambda: topics.committed() == 1, "the start to be committed")
    topics.send("while down").get()
    with ScriptedIngest(topics, start_from="latest"):
        assert topics.texts(1) == ["while down"]


def test_starting_from_a_time(real_broker, topics):
    now = int(time.time())
    for age in (300, 200, 100):
        topics.send(f"{age} s old", timestamp_ms=(now - age) * 1000).get()
    with ScriptedIngest(topics, start_from=datetime.fromtimestamp(now - 250, UTC)):
        assert sorted(topics.texts(2)) == ["100 s old", "200 s old"]


def test_routes_with_a_fixed_model_and_every_codec(real_broker, new_topics):
    plain, fixed = new_topics(), new_topics()
    codecs = ["gzip", "lz4", "snappy", "zstd"]
    for codec in codecs:
        with closing(
            KafkaProducer(bootstrap_servers=real_broker.address, compression_type=codec)
        ) as producer:
            producer.send(fixed.input, json.dumps(infer_body(codec * 100)).encode())
    fixed.send("other model", model="gen")
    plain.send("plain")
    with ScriptedIngest(plain, routes=[plain.route, fixed.route | {"model": "other"}], compression="zstd"):
        assert sorted(fixed.texts(4)) == [codec * 100 for codec in codecs]
        assert b"serves only model 'other'" in fixed.read(fixed.errors, 1)[0].value
        assert plain.texts(1) == ["plain"]


def test_sasl_and_tls(real_broker, new_topics, log, monkeypatch):
    topics, forbidden, secured = new_topics(), new_topics(), real_broker.secured
    login = {
        "bootstrap_servers": secured.address,
        "sasl": {"mechanism": "PLAIN"},
        "tls": {"ca_file": secured.ca_file},
    }
    monkeypatch.setenv("KAFKA_SASL_USERNAME", "ada")
    monkeypatch.setenv("KAFKA_SASL_PASSWORD", "wrong-horse")
    topics.send("secret")
    with ScriptedIngest(topics, **login):
        wait_until(lambda: "Authentication" in log.text, "the failed login to be reported")
        monkeypatch.setenv("KAFKA_SASL_PASSWORD", PASSWORD)
        assert topics.texts(1) == ["secret"]
    assert "horse" not in log.text

    pattern = ResourcePattern(ResourceType.TOPIC, forbidden.output)
    with closing(topics.admin()) as admin:
        admin.create_acls([ACL("User:ada", "*", ACLOperation.ALL, ACLPermissionType.DENY, pattern)])
    with ScriptedIngest(topics, **login | {"tls": {}}):
        wait_until(lambda: "certificate verify failed" in log.text, "the unknown certificate to be reported")
    with ScriptedIngest(forbidden, **login):
        wait_until(lambda: f"topic '{forbidden.output}' is forbidden" in log.text, "the topic to be reported")


def test_a_broker_that_is_away_is_reported_once(topics, log, monkeypatch):
    attempts, open_producer = [], clients.open_producer
    monkeypatch.setattr(clients, "TIMEOUT_MS", 100)
    monkeypatch.setattr(
        clients, "open_producer", lambda settings: (attempts.append(1), open_producer(settings))[1]
    )
    with ScriptedIngest(topics, bootstrap_servers=f"127.0.0.1:{free_port()}", api_version=None):
        wait_until(lambda: len(attempts) >= 3, "three attempts")
    (record,) = (record for record in log.records if record.name == "ingest-under-test")
    assert "no broker answers" in record.message


@pytest.mark.parametrize(
    ("lags", "partitions", "replicas"),
    [([0], [4], 1), ([150, 120], [2, 2], 3), ([9000], [4], 4), ([0], [0], 2)],
)
def test_lag_scales_the_ingest_up_to_the_partition_count(lags, partitions, replicas):
    def series(values):
        return {replica: [SimpleNamespace(value=value)] for replica, value in enumerate(values)}

    context = SimpleNamespace(
        raw_metrics={"lag": series(lags), "partitions": series(partitions)},
        config=SimpleNamespace(get_target_ongoing_requests=lambda: 100),
        target_num_replicas=2,
    )
    assert follow_lag(context) == (replicas, {})
