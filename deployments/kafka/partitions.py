"""The partitions that this consumer owns, each with its ledger."""

from collections import deque
from collections.abc import Iterable
from datetime import datetime

from kafka import ConsumerRebalanceListener, KafkaConsumer, OffsetAndMetadata, TopicPartition

from deployments.kafka.clients import TIMEOUT_MS
from deployments.kafka.ledger import Ledger
from deployments.shared.settings import KafkaSettings


class Partitions(ConsumerRebalanceListener):
    def __init__(
        self,
        consumer: KafkaConsumer,
        probe: KafkaConsumer,
        settings: KafkaSettings,
        known: list[TopicPartition],
    ) -> None:
        self.ledgers: dict[TopicPartition, Ledger] = {}
        self._consumer, self._probe = consumer, probe
        # The listener runs on the client's own thread and must not block, so it only takes notes.
        self._released: deque[TopicPartition] = deque()
        self._starts = self._resolve_starts(settings.start_from, known)

    def on_partitions_revoked(self, revoked: Iterable[TopicPartition]) -> None:
        self._released.extend(revoked)

    def on_partitions_assigned(self, assigned: Iterable[TopicPartition]) -> None:
        """`take_up` finds them."""

    def let_go(self) -> None:
        """Drops the work of partitions that have moved. Their new owner starts at the committed offset."""
        while self._released:
            if ledger := self.ledgers.pop(self._released.popleft(), None):
                cancel_work(ledger)

    def take_up(self) -> set[TopicPartition]:
        """Opens the newly assigned partitions. What was fetched from them so far must be dropped."""
        new = self._consumer.assignment() - self.ledgers.keys()
        for partition in new:
            start = self._consumer.committed(partition, timeout_ms=3 * TIMEOUT_MS)
            if start is None:
                start = self._starts.get(partition)
                if start is None:  # a partition added since: all of its records are new
                    start = self._probe.beginning_offsets([partition], TIMEOUT_MS)[partition]
                # Committed at once, or a restart would resolve `latest` anew and skip records.
                self._consumer.commit({partition: OffsetAndMetadata(start)}, timeout_ms=TIMEOUT_MS)
            self._consumer.seek(partition, start)
            self.ledgers[partition] = Ledger(start)
        return new

    def lag(self) -> int:
        """Records not yet answered. Asks the broker, because a paused partition hears nothing new."""
        ends = self._probe.end_offsets(list(self.ledgers), TIMEOUT_MS) if self.ledgers else {}
        return sum(max(end - self.ledgers[partition].done_up_to, 0) for partition, end in ends.items())

    def _resolve_starts(
        self, start_from: str | datetime, known: list[TopicPartition]
    ) -> dict[TopicPartition, int]:
        if start_from == "earliest":
            return {}
        starts = self._probe.end_offsets(known, TIMEOUT_MS)
        if isinstance(start_from, datetime):
            times = dict.fromkeys(known, int(start_from.timestamp() * 1000))
            found = self._probe.offsets_for_times(times, TIMEOUT_MS)
            starts |= {partition: first.offset for partition, first in found.items() if first}
        return starts


def cancel_work(ledger: Ledger) -> None:
    for entry in ledger.entries.values():
        if entry.work:
            entry.work.cancel()
