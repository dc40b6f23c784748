"""Opens kafka-python's clients from our settings."""

import logging
import os
import re
import uuid
from contextlib import closing, suppress
from typing import Any

from kafka import KafkaAdminClient, KafkaConsumer, KafkaProducer
from kafka.admin import ConfigResource
from kafka.coordinator.assignors.cooperative_sticky import CooperativeStickyAssignor
from kafka.errors import KafkaError

from deployments.shared.errors import ConfigError
from deployments.shared.settings import KafkaSettings

_CLIENT_LOG = logging.getLogger("kafka")
TIMEOUT_MS = 5000
# Also how long a dead replica's open transaction holds up `read_committed` readers.
TRANSACTION_TIMEOUT_MS = 10_000
DEFAULT_RECORD_LIMIT = 2**20  # a broker's default


class Refusals(logging.Handler):
    """Takes over kafka-python's log, which has a line for each attempt to connect.

    A refused login or certificate shows only there: the client itself raises a timeout.
    """

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self._last: str | None = None
        _CLIENT_LOG.propagate = False
        _CLIENT_LOG.addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        for cause in record.args or ():
            if isinstance(cause, Exception) and re.search("SASL|SSL|Authentication", str(cause), re.I):
                self._last = str(cause)

    def take(self) -> str | None:
        last, self._last = self._last, None
        return last

    def close(self) -> None:
        _CLIENT_LOG.removeHandler(self)
        super().close()


def open_consumer(settings: KafkaSettings) -> KafkaConsumer:
    session_ms = int(settings.session_timeout_s * 1000)
    return KafkaConsumer(
        **_connection(settings),
        group_id=settings.group,
        enable_auto_commit=False,
        # For a committed offset that retention has since removed: go on with what is left.
        auto_offset_reset="earliest",
        isolation_level="read_committed",
        partition_assignment_strategy=(CooperativeStickyAssignor,),
        session_timeout_ms=session_ms,
        heartbeat_interval_ms=session_ms // 10,
        request_timeout_ms=session_ms + 20_000,
        fetch_max_bytes=max(settings.max_buffered_bytes // 4, 1),
        metadata_max_age_ms=30_000,
    )


def open_probe(settings: KafkaSettings) -> KafkaConsumer:
    """For looking up offsets, which on the consumer's own connection would queue behind a waiting fetch."""
    return KafkaConsumer(**_connection(settings), isolation_level="read_committed")


def open_producer(settings: KafkaSettings) -> KafkaProducer:
    transactional = settings.delivery == "exactly_once"
    return KafkaProducer(
        **_connection(settings),
        # The group's generation fences a stale member, so the id need only be unique.
        transactional_id=f"{settings.group}-{uuid.uuid4()}" if transactional else None,
        transaction_timeout_ms=TRANSACTION_TIMEOUT_MS,
        compression_type=settings.compression,
        max_block_ms=2 * TIMEOUT_MS,
        max_request_size=2**30,  # each topic's own limit applies
    )


def record_limits(settings: KafkaSettings, topics: set[str], learnt: dict[str, int]) -> dict[str, int]:
    """Each topic's `max.message.bytes`. Where we may not read it: what refused records have taught us."""
    limits = dict.fromkeys(topics, DEFAULT_RECORD_LIMIT) | learnt
    resources = [ConfigResource("topic", topic, ["max.message.bytes"]) for topic in topics]
    with (
        suppress(KafkaError),
        closing(KafkaAdminClient(**_connection(settings), request_timeout_ms=TIMEOUT_MS)) as admin,
    ):
        for topic, values in admin.describe_configs(resources, config_filter="all").get("topic", {}).items():
            if values:
                limits[topic] = int(values["max.message.bytes"]["value"])
    return limits


def _connection(settings: KafkaSettings) -> dict[str, Any]:
    config: dict[str, Any] = {
        "bootstrap_servers": [server.strip() for server in settings.bootstrap_servers.split(",")],
        "client_id": "headrace",
        "api_version": settings.api_version,
        "bootstrap_timeout_ms": TIMEOUT_MS,
        "reconnect_backoff_max_ms": 2000,
        "security_protocol": ("SASL_" if settings.sasl else "") + ("SSL" if settings.tls else "PLAINTEXT"),
    }
    if settings.sasl:
        config["sasl_mechanism"] = settings.sasl.mechanism
        config["sasl_plain_username"] = _secret("KAFKA_SASL_USERNAME")
        config["sasl_plain_password"] = _secret("KAFKA_SASL_PASSWORD")
    if tls := settings.tls:
        config |= {"ssl_cafile": tls.ca_file, "ssl_certfile": tls.cert_file, "ssl_keyfile": tls.key_file}
        config["ssl_password"] = os.getenv("KAFKA_TLS_KEY_PASSWORD")
    return config


def _secret(variable: str) -> str:
    if not (value := os.getenv(variable)):
        raise ConfigError(f"kafka.sasl is set, but the environment has no {variable}")
    return value
