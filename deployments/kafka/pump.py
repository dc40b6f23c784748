"""Moves records from the broker to the models, and answers back, over one connection and on one thread."""

import queue
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress

from kafka import KafkaConsumer, TopicPartition
from kafka.structs import MemberState

from deployments.kafka.delivery import Delivery
from deployments.kafka.ledger import Entry, Ledger
from deployments.kafka.partitions import Partitions
from deployments.protocols.mlserver_kafka import Outgoing, Record
from deployments.shared.settings import KafkaSettings

# Records held for each one in flight. Most are answers that wait for an earlier record.
_HELD_PER_SLOT = 32
_BUSY_WAIT_S = 0.05
_LONG_POLL_MS = 1000


class Pump:
    def __init__(
        self,
        consumer: KafkaConsumer,
        partitions: Partitions,
        delivery: Delivery,
        start_work: Callable[[Record], Future[Outgoing]],
        settings: KafkaSettings,
    ) -> None:
        self._consumer, self._partitions, self._delivery = consumer, partitions, delivery
        self._start_work, self._settings = start_work, settings
        self._backlog: deque[Entry] = deque()
        self._finished: queue.SimpleQueue[Entry] = queue.SimpleQueue()
        self._num_working = 0
        self._polled_at = 0.0
        self._has_more = False

    def turn(self) -> None:
        """Polling goes on however long inference takes, so the group never takes us for dead."""
        ledgers = self._partitions.ledgers
        is_idle = not any(ledger.entries for ledger in ledgers.values())
        # kafka-python throws away a join that ends between two polls, and starts the rebalance again.
        if is_idle or self._consumer.group_metadata().state != MemberState.STABLE:
            self._fetch(_LONG_POLL_MS)
        elif time.monotonic() - self._polled_at > _BUSY_WAIT_S or self._is_running_dry():
            self._fetch(0)
        while self._backlog and self._num_working < self._settings.max_in_flight:
            self._start(self._backlog.popleft())
        self._collect(0 if is_idle and not self._num_working else _BUSY_WAIT_S)
        self._partitions.let_go()
        self._delivery.advance(ledgers)

    def drain(self, timeout_s: float) -> None:
        """Finishes what is at the models and starts nothing new."""
        deadline = time.monotonic() + timeout_s
        while self._num_working and time.monotonic() < deadline:
            self._collect(_BUSY_WAIT_S)
            self._partitions.let_go()
            self._delivery.advance(self._partitions.ledgers)
        self._delivery.finish(self._partitions.ledgers)

    def _is_running_dry(self) -> bool:
        """The last poll was cut short by its own limit, and what it brought is used up."""
        return self._has_more and not self._backlog

    def _fetch(self, timeout_ms: int) -> None:
        ledgers, settings = self._partitions.ledgers, self._settings
        room = settings.max_in_flight * _HELD_PER_SLOT - sum(
            len(ledger.entries) for ledger in ledgers.values()
        )
        room = min(room, 2 * settings.max_in_flight - len(self._backlog))
        is_full = (
            room <= 0 or sum(ledger.num_bytes for ledger in ledgers.values()) >= settings.max_buffered_bytes
        )
        # A partition may be taken away between these two calls; the next turn sees that.
        with suppress(KeyError):
            (self._consumer.pause if is_full else self._consumer.resume)(*self._consumer.assignment())
        batches = self._consumer.poll(timeout_ms, max_records=max(room, 1))
        self._polled_at = time.monotonic()
        self._has_more = sum(map(len, batches.values())) >= max(room, 1)
        self._partitions.let_go()
        restarted = self._partitions.take_up()
        for partition, records in batches.items():
            if partition in ledgers and partition not in restarted:
                self._backlog.extend(filter(None, map(ledgers[partition].add, records)))

    def _start(self, entry: Entry) -> None:
        if self._ledger_of(entry):
            self._num_working += 1
            entry.work = self._start_work(entry.record)
            entry.work.add_done_callback(lambda _: self._finished.put(entry))

    def _collect(self, timeout_s: float) -> None:
        with suppress(queue.Empty):
            while True:
                entry, timeout_s = self._finished.get(timeout=timeout_s), 0
                self._num_working -= 1
                if entry.work and (ledger := self._ledger_of(entry)):
                    self._delivery.offer(ledger, ledger.answer(entry, entry.work.result()))

    def _ledger_of(self, entry: Entry) -> Ledger | None:
        """None if its partition was taken away, even if it has come back since."""
        ledger = self._partitions.ledgers.get(TopicPartition(entry.record.topic, entry.record.partition))
        return ledger if ledger and ledger.holds(entry) else None
