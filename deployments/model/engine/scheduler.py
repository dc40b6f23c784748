"""Decides which tokens each step computes. It handles integers only."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from deployments.model.engine.blocks import BlockPool, blocks_for
from deployments.shared.messages import Priority

# One admission in this many goes to a lower class, so that none starves.
LOW_PRIORITY_TURN = 8


@dataclass(eq=False, kw_only=True)
class Row:
    """A sequence as the scheduler sees it: tokens known and tokens computed."""

    tokens: list[int]
    priority: Priority = Priority.LIVE
    # The encoder's input. It is computed whole, at admission, into `source_blocks`.
    source: list[int] = field(default_factory=list)
    num_computed: int = 0
    blocks: list[int] = field(default_factory=list)
    source_blocks: list[int] = field(default_factory=list)


R = TypeVar("R", bound=Row)


class Chunk(NamedTuple, Generic[R]):
    """The positions from `start` up to `end` of one row."""

    row: R
    start: int
    end: int


class Scheduler(Generic[R]):
    def __init__(self, pool: BlockPool, token_budget: int, max_running: int) -> None:
        self.pool = pool
        self.token_budget = token_budget
        self.max_running = max_running
        self.waiting: dict[Priority, deque[R]] = {priority: deque() for priority in Priority}
        self.running: list[R] = []  # oldest first
        self._num_admitted = 0

    @property
    def has_work(self) -> bool:
        return bool(self.running) or any(self.waiting.values())

    def add(self, row: R) -> None:
        self.waiting[row.priority].append(row)

    def remove(self, row: R) -> None:
        if row.blocks:
            self._evict(row)
        else:
            self.waiting[row.priority].remove(row)

    def schedule(self) -> list[Chunk[R]]:
        """The next step's work, which counts as computed from here on. Decoding rows come first."""
        had_room = self._grow()
        budget = self.token_budget
        chunks = []
        for row in sorted(
            self.running, key=lambda row: (len(row.tokens) - row.num_computed > 1, row.priority)
        ):
            if budget > 0:
                chunks.append(chunk := self._take(row, budget))
                budget -= chunk.end - chunk.start
        while had_room and budget > 0 and (admitted := self._admit()):
            chunks.append(chunk := self._take(admitted, budget))
            budget -= chunk.end - chunk.start + len(admitted.source)
        return chunks

    def _take(self, row: R, budget: int) -> Chunk[R]:
        start = row.num_computed
        row.num_computed = min(len(row.tokens), start + budget)
        return Chunk(row, start, row.num_computed)

    def _grow(self) -> bool:
        """Gives each running row room for its newest token. False if a row had to be set back."""
        had_room = True
        for row in list(self.running):
            while row.blocks and len(row.blocks) < blocks_for(len(row.tokens)):
                if self.pool.num_free:
                    row.blocks += self.pool.allocate(1)
                else:
                    self._preempt(max(reversed(self.running), key=lambda other: other.priority))
                    had_room = False
        return had_room

    def _admit(self) -> R | None:
        queues = [queue for queue in self.waiting.values() if queue]
        if not queues or len(self.running) >= self.max_running:
            return None
        turns, place = divmod(self._num_admitted + 1, LOW_PRIORITY_TURN)
        queue = queues[1 + turns % (len(queues) - 1)] if place == 0 and len(queues) > 1 else queues[0]
        row = queue[0]
        own, source = blocks_for(len(row.tokens)), blocks_for(len(row.source))
        # A spare block for each running row keeps the newcomer from being set back at once.
        if own + source + len(self.running) > self.pool.num_free:
            return None
        row.blocks, row.source_blocks = self.pool.allocate(own), self.pool.allocate(source)
        self.running.append(queue.popleft())
        self._num_admitted += 1
        return row

    def _preempt(self, row: R) -> None:
        self._evict(row)
        self.waiting[row.priority].appendleft(row)

    def _evict(self, row: R) -> None:
        self.running.remove(row)
        self.pool.release(row.blocks + row.source_blocks)
        row.blocks, row.source_blocks, row.num_computed = [], [], 0
