"""Writes answers and commits offsets. An offset is never committed before its answer is stored.

A failure here ends the connection. The next one starts from the committed offsets, so nothing is lost.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping
from concurrent.futures import Future, wait
from contextlib import suppress
from typing import Any

from kafka import KafkaConsumer, KafkaProducer, OffsetAndMetadata, TopicPartition
from kafka.errors import KafkaError, KafkaTimeoutError, MessageSizeTooLargeError, RecordListTooLargeError

from deployments.kafka.clients import TIMEOUT_MS, TRANSACTION_TIMEOUT_MS
from deployments.kafka.ledger import Entry, Ledger

Ledgers = Mapping[TopicPartition, Ledger]


class Delivery(ABC):
    commit_every_s: float

    def __init__(self, consumer: KafkaConsumer, producer: KafkaProducer, limits: dict[str, int]) -> None:
        self._consumer, self._producer, self._limits = consumer, producer, limits
        self._committed_at = 0.0

    @abstractmethod
    def offer(self, ledger: Ledger, entries: list[Entry]) -> None:
        """Takes answered entries whose key's order allows them to be sent."""

    def advance(self, ledgers: Ledgers) -> None:
        if time.monotonic() - self._committed_at > self.commit_every_s:
            self.commit(ledgers)
            self._committed_at = time.monotonic()

    def finish(self, ledgers: Ledgers) -> None:
        self.commit(ledgers)

    @abstractmethod
    def commit(self, ledgers: Ledgers) -> None: ...

    def _send(self, entry: Entry) -> Any:
        assert entry.answer is not None
        topic, key, value, headers = entry.answer
        return self._producer.send(topic, value, key, headers)

    def _require_stored(self, entry: Entry, receipt: Any) -> None:
        assert entry.answer is not None
        try:
            receipt.get()
        except (MessageSizeTooLargeError, RecordListTooLargeError):
            # The topic takes less than we knew. The next delivery of this record gets an error record.
            topic = entry.answer.topic
            self._limits[topic] = min(self._limits[topic], entry.answer.size - 1)
            raise

    @staticmethod
    def _moved(ledgers: Ledgers) -> dict[TopicPartition, OffsetAndMetadata]:
        return {
            partition: OffsetAndMetadata(ledger.done_up_to)
            for partition, ledger in ledgers.items()
            if ledger.done_up_to != ledger.committed
        }


class AtLeastOnce(Delivery):
    commit_every_s = 0.25

    def __init__(self, consumer: KafkaConsumer, producer: KafkaProducer, limits: dict[str, int]) -> None:
        super().__init__(consumer, producer, limits)
        self._receipts: dict[Entry, tuple[Ledger, Any]] = {}

    def offer(self, ledger: Ledger, entries: list[Entry]) -> None:
        for entry in entries:
            self._receipts[entry] = ledger, self._send(entry)

    def advance(self, ledgers: Ledgers) -> None:
        self._retire_stored()
        super().advance(ledgers)

    def finish(self, ledgers: Ledgers) -> None:
        self._producer.flush(TIMEOUT_MS / 1000)
        self._retire_stored()
        super().finish(ledgers)

    def commit(self, ledgers: Ledgers) -> None:
        if offsets := self._moved(ledgers):
            # A commit fails during a rebalance or an outage. The next one covers the same records.
            with suppress(KafkaError):
                self._consumer.commit(offsets, timeout_ms=TIMEOUT_MS)
                for partition, offset in offsets.items():
                    ledgers[partition].committed = offset.offset

    def _retire_stored(self) -> None:
        for entry, (ledger, receipt) in list(self._receipts.items()):
            if receipt.is_done:
                self._require_stored(entry, receipt)
                ledger.retire(entry)
                del self._receipts[entry]


class ExactlyOnce(Delivery):
    """A transaction holds the finished prefix's answers with its offsets, and waits for no inference."""

    commit_every_s = 0.1

    def __init__(self, consumer: KafkaConsumer, producer: KafkaProducer, limits: dict[str, int]) -> None:
        super().__init__(consumer, producer, limits)
        producer.init_transactions()

    def offer(self, ledger: Ledger, entries: list[Entry]) -> None:
        """They wait in the ledger until all before them are answered."""

    def commit(self, ledgers: Ledgers) -> None:
        # Read before the assignment: if a partition moves after this, the old generation is fenced.
        membership = self._consumer.group_metadata()
        if membership.generation_id < 0:
            return
        assigned = self._consumer.assignment()
        owned = {partition: ledger for partition, ledger in ledgers.items() if partition in assigned}
        entries = []
        for ledger in owned.values():
            for entry in list(ledger.answered_prefix()):
                ledger.retire(entry)
                entries.append(entry)
        if not (offsets := self._moved(owned)):
            return
        # kafka-python waits without end for a request that it lost with its broker.
        outcome: Future[None] = Future()
        threading.Thread(
            target=self._transact, args=(entries, offsets, membership, outcome), daemon=True
        ).start()
        if not wait([outcome], TRANSACTION_TIMEOUT_MS / 1000).done:
            raise KafkaTimeoutError("A transaction did not end")
        outcome.result()
        for partition, offset in offsets.items():
            ledgers[partition].committed = offset.offset

    def _transact(self, entries: list[Entry], offsets: Any, membership: Any, outcome: Future[None]) -> None:
        """Should it end after we gave up, it is still all or nothing, and the next start sees which."""
        try:
            self._producer.begin_transaction()
            receipts = list(map(self._send, entries))
            self._producer.send_offsets_to_transaction(offsets, membership)
            for entry, receipt in zip(entries, receipts, strict=True):
                self._require_stored(entry, receipt)
            self._producer.commit_transaction()
        except Exception as error:
            # Aborting frees the topic's readers now, and not when the transaction times out.
            with suppress(Exception):
                self._producer.abort_transaction()
            outcome.set_exception(error)
        else:
            outcome.set_result(None)
