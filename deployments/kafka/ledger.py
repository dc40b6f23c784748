"""The records of one partition that are not done yet: which may be sent, and what may be committed."""

from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from itertools import takewhile

from deployments.protocols.mlserver_kafka import Outgoing, Record


@dataclass(eq=False)
class Entry:
    record: Record
    work: Future[Outgoing] | None = None
    answer: Outgoing | None = None

    @property
    def size(self) -> int:
        return (
            len(self.record.value or b"")
            + len(self.record.key or b"")
            + (self.answer.size if self.answer else 0)
        )


class Ledger:
    def __init__(self, committed: int) -> None:
        self.committed = committed
        # In order of offset. An entry leaves only when the broker has its answer.
        self.entries: dict[int, Entry] = {}
        self.num_bytes = 0
        self._position = committed
        self._unsent_by_key: dict[bytes, deque[Entry]] = {}

    @property
    def done_up_to(self) -> int:
        """The end of the gap-free finished prefix. Offsets may skip, as in a compacted topic."""
        return next(iter(self.entries), self._position)

    def add(self, record: Record) -> Entry | None:
        """None for a record that was fetched again while it is still held."""
        if record.offset in self.entries:
            return None
        entry = self.entries[record.offset] = Entry(record)
        self._position = record.offset + 1
        self.num_bytes += entry.size
        if record.key:
            self._unsent_by_key.setdefault(record.key, deque()).append(entry)
        return entry

    def holds(self, entry: Entry) -> bool:
        return self.entries.get(entry.record.offset) is entry

    def answer(self, entry: Entry, answer: Outgoing) -> list[Entry]:
        """Returns the entries that are now answered with no earlier one of their key unanswered."""
        entry.answer = answer
        self.num_bytes += answer.size
        if not (key := entry.record.key):
            return [entry]
        unsent, ready = self._unsent_by_key[key], []
        while unsent and unsent[0].answer:
            ready.append(unsent.popleft())
        if not unsent:
            del self._unsent_by_key[key]
        return ready

    def answered_prefix(self) -> Iterator[Entry]:
        return takewhile(lambda entry: entry.answer is not None, self.entries.values())

    def retire(self, entry: Entry) -> None:
        del self.entries[entry.record.offset]
        self.num_bytes -= entry.size
