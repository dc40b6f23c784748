"""Keeps a connection to Kafka up, and says when it is not."""

import asyncio
import logging
import threading
import time
from concurrent.futures import Future
from contextlib import ExitStack

from kafka import KafkaProducer, TopicPartition
from kafka.errors import KafkaError, KafkaTimeoutError, TopicAuthorizationFailedError

from deployments.kafka import clients
from deployments.kafka.answering import Answerer
from deployments.kafka.delivery import AtLeastOnce, ExactlyOnce
from deployments.kafka.partitions import Partitions, cancel_work
from deployments.kafka.pump import Pump
from deployments.protocols.mlserver_kafka import Outgoing, Record
from deployments.shared.errors import ConfigError
from deployments.shared.settings import KafkaSettings

logger = logging.getLogger("ray.serve")

DRAIN_S = 15.0
_RECONNECT_PAUSE_S = 1.0
_MEASURE_EVERY_S = 3.0


class Ingest:
    def __init__(self, answerer: Answerer, settings: KafkaSettings) -> None:
        self.lag = self.num_partitions = 0
        self._answerer, self._settings = answerer, settings
        self._loop = asyncio.get_running_loop()
        self._limits: dict[str, int] = {}
        self.problem: str | None = "not connected yet"
        self._stopping = threading.Event()
        self._refusals = clients.Refusals()
        self._thread = threading.Thread(target=self._main, name="kafka", daemon=True)
        self._thread.start()

    @property
    def is_alive(self) -> bool:
        return self._thread.is_alive()

    async def stop(self) -> None:
        self._stopping.set()
        await asyncio.to_thread(self._thread.join)
        self._refusals.close()

    def _main(self) -> None:
        while not self._stopping.is_set():
            try:
                with ExitStack() as cleanup:
                    self._consume(cleanup)
            except (KafkaError, ConfigError, OSError) as error:
                self._report(error)
            except Exception:
                logger.exception("The Kafka ingest failed, and starts again from its committed offsets")
            self._stopping.wait(_RECONNECT_PAUSE_S)

    def _consume(self, cleanup: ExitStack) -> None:
        settings = self._settings
        producer = clients.open_producer(settings)
        cleanup.callback(producer.close, timeout=0)
        inputs = [route.input_topic for route in settings.routes]
        outputs = {topic for route in settings.routes for topic in (route.output_topic, route.error_topic)}
        numbers = {topic: _partitions_of(producer, topic) for topic in (*inputs, *sorted(outputs))}
        self._limits = clients.record_limits(settings, outputs, self._limits)

        probe = clients.open_probe(settings)
        cleanup.callback(probe.close)
        consumer = clients.open_consumer(settings)
        cleanup.callback(consumer.close, autocommit=False, timeout_ms=clients.TIMEOUT_MS)
        known = [TopicPartition(topic, number) for topic in inputs for number in numbers[topic]]
        partitions = Partitions(consumer, probe, settings, known)
        cleanup.callback(lambda: list(map(cancel_work, partitions.ledgers.values())))
        consumer.subscribe(inputs, listener=partitions)
        kind = ExactlyOnce if settings.delivery == "exactly_once" else AtLeastOnce
        pump = Pump(consumer, partitions, kind(consumer, producer, self._limits), self._start_work, settings)

        measured_at = 0.0
        while not self._stopping.is_set():
            pump.turn()
            if time.monotonic() - measured_at > _MEASURE_EVERY_S:
                self._measure(partitions)
                measured_at = time.monotonic()
        pump.drain(DRAIN_S)

    def _start_work(self, record: Record) -> Future[Outgoing]:
        return asyncio.run_coroutine_threadsafe(self._answerer.answer(record, self._limits), self._loop)

    def _measure(self, partitions: Partitions) -> None:
        """The clients ride out an outage without a word, so this is also how we notice one."""
        try:
            self.lag, self.num_partitions = partitions.lag(), len(partitions.ledgers)
        except KafkaError as error:
            self._report(error)
            return
        if self.problem and partitions.ledgers:
            self.problem = None
            topics = ", ".join(sorted({partition.topic for partition in partitions.ledgers}))
            logger.info(f"Reading {topics} from Kafka at {self._settings.bootstrap_servers}")

    def _report(self, error: Exception) -> None:
        problem = str(error)
        if isinstance(error, KafkaTimeoutError):
            problem = self._refusals.take() or "no broker answers"
        if problem != self.problem:
            self.problem = problem
            logger.error(f"Kafka at {self._settings.bootstrap_servers}: {problem}. Trying until it works")


def _partitions_of(producer: KafkaProducer, topic: str) -> set[int]:
    """Asking also creates the topic, on a broker that is set to."""
    try:
        return producer.partitions_for(topic)
    except TopicAuthorizationFailedError:
        raise ConfigError(f"access to topic '{topic}' is forbidden") from None
    except KafkaTimeoutError:
        raise ConfigError(f"topic '{topic}' does not exist") from None
