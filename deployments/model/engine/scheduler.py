"""Decides which tokens each step computes. It handles integers only."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from deployments.model.engine.blocks import BLOCK_SIZE, BlockPool, block_key, blocks_for
from deployments.shared.messages import Priority

# One step in this many serves a lower class first, so that none starves.
LOW_PRIORITY_TURN = 8
# Background work gets these shares of the seats and of a step's tokens. A live request that arrives
# then finds a seat, and waits only for a short step to end.
BACKGROUND_SEATS, BACKGROUND_TOKENS = 0.5, 0.25


def serving_order(step: int) -> list[Priority]:
    classes = list(Priority)
    turn, place = divmod(step, LOW_PRIORITY_TURN)
    if not place:
        classes.insert(0, classes.pop(1 + turn % (len(classes) - 1)))
    return classes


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
    # A beam search takes `width` seats. Its other beams are scheduled with it, and share its source.
    width: int = 1
    forks: list["Row"] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)  # blocks (from, to), before its next step
    keys: list[bytes] = field(default_factory=list)
    draft: list[int] = field(default_factory=list)  # guesses at its next tokens, for this step only

    @property
    def beams(self) -> list["Row"]:
        return [self, *self.forks]

    @property
    def needs_every_state(self) -> bool:
        """Whether it reads the hidden states of its prompt, which a cached prefix does not keep."""
        return False

    def set_back(self) -> None:
        """Called when it has lost its blocks, and will be computed again."""

    def keys_up_to(self, num_tokens: int) -> list[bytes]:
        for index in range(len(self.keys), num_tokens // BLOCK_SIZE):
            tokens = self.tokens[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE]
            self.keys.append(block_key(self.keys[-1] if index else b"", tokens))
        return self.keys[: num_tokens // BLOCK_SIZE]


R = TypeVar("R", bound=Row)


class Chunk(NamedTuple, Generic[R]):
    """The positions from `start` up to `end` of each of a row's beams, or of its tokens and its draft."""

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
        self._num_steps = 0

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

    def preempt(self, row: R) -> None:
        self._evict(row)
        row.set_back()
        self.waiting[row.priority].appendleft(row)

    def schedule(self) -> list[Chunk[R]]:
        """The next step's work, which counts as computed from here on. It may be empty."""
        self._num_steps += 1
        had_room = self._grow()
        order = serving_order(self._num_steps)
        chunks: list[Chunk[R]] = []
        spent = 0
        background_budget = max(int(BACKGROUND_TOKENS * self.token_budget), 1)
        for priority in order:
            is_live = priority is Priority.LIVE
            if not is_live and order[0] is Priority.LIVE and any(map(_is_live_prompt, chunks)):
                break  # a live request's first token waits for nothing else
            own = [row for row in self.running if row.priority is priority]
            decoding = [row for row in own if len(row.tokens) - row.num_computed == 1]
            chunks += [self._take(row, 1) for row in decoding]
            spent += sum(len(row.beams) for row in decoding)
            budget = (self.token_budget if is_live else background_budget) - spent
            if priority is order[0]:
                budget = max(budget, 1)
            prefilling = (row for row in own if row.num_computed < len(row.tokens))
            while budget > 0 and (
                row := next(prefilling, None) or (had_room and self._admit(priority, chunks))
            ):
                chunks.append(chunk := self._take(row, budget))
                cost = chunk.end - chunk.start + (0 if chunk.start else len(row.source))
                spent, budget = spent + cost, budget - cost
        return chunks

    def extend(self, chunk: Chunk[R], draft: list[int]) -> Chunk[R]:
        """Adds a draft to a chunk that ends with the row's last token, unless the cache is nearly full."""
        row, start, end = chunk
        missing = max(blocks_for(end + len(draft)) - len(row.blocks), 0)
        if missing and missing + len(self.running) > self.pool.num_free:
            return chunk
        row.draft, row.blocks = draft, row.blocks + self.pool.allocate(missing)
        return Chunk(row, start, end + len(draft))

    def commit(self, chunks: list[Chunk[R]]) -> None:
        """The chunks were computed: their full blocks may now serve other rows with the same prefix."""
        for row, start, end in chunks:
            if row.draft:  # as far as the row has taken it
                end = row.num_computed = min(end, len(row.tokens) - 1)
                row.draft = []
            if end // BLOCK_SIZE > start // BLOCK_SIZE and not row.source and not row.forks:
                keys = row.keys_up_to(end)
                for index in range(start // BLOCK_SIZE, len(keys)):
                    self.pool.publish(keys[index], row.blocks[index])

    def branch(self, row: R, continuations: list[tuple[int, int]]) -> None:
        """Replaces a row's beams by these: each is the index of its parent, and its new token."""
        parents = [(beam.tokens, beam.blocks) for beam in row.beams]
        row.forks = [Row(tokens=[]) for _ in continuations[1:]]
        for beam, (parent, token_id) in zip(row.beams, continuations, strict=True):
            beam.tokens, beam.blocks = [*parents[parent][0], token_id], self.pool.share(parents[parent][1])
        for _, blocks in parents:
            self.pool.release(blocks)

    def _take(self, row: R, budget: int) -> Chunk[R]:
        start = row.num_computed
        row.num_computed = min(len(row.tokens), start + budget)
        return Chunk(row, start, row.num_computed)

    def _grow(self) -> bool:
        """Gives each beam a block of its own for its newest token. False if a row had to be set back."""
        had_room = True
        for row in list(self.running):
            for beam in row.beams:
                while row.blocks and (
                    (is_full := len(beam.blocks) < blocks_for(len(beam.tokens)))
                    or (row.forks and self.pool.is_shared(beam.blocks[-1]))
                ):
                    if not self.pool.num_free:
                        self.preempt(_least_urgent(self.running))
                        had_room = False
                        continue
                    (block,) = self.pool.allocate(1)
                    if not is_full:
                        row.copies.append((shared := beam.blocks.pop(), block))
                        self.pool.release([shared])
                    beam.blocks.append(block)
        return had_room

    def _admit(self, priority: Priority, chunks: list[Chunk[R]]) -> R | None:
        if not self.waiting[priority]:
            return None
        row = self.waiting[priority][0]
        # The last token is always computed, for its logits.
        reusable = [] if row.source or row.needs_every_state else row.keys_up_to(len(row.tokens) - 1)
        found = self.pool.share(self.pool.find(reusable))
        own, source = blocks_for(len(row.tokens)) - len(found), blocks_for(len(row.source))
        while not self._has_room(row, own + source):
            # A row of a lower class makes way, unless few of them run or it is already in this step.
            lower = [other for other in self.running if other.priority > priority]
            victim = _least_urgent(lower) if len(lower) > self.max_running // LOW_PRIORITY_TURN else None
            if (
                victim is None
                or priority is not Priority.LIVE
                or any(chunk.row is victim for chunk in chunks)
            ):
                self.pool.release(found)
                return None
            self.preempt(victim)
        row.blocks, row.source_blocks = found + self.pool.allocate(own), self.pool.allocate(source)
        row.num_computed = len(found) * BLOCK_SIZE
        self.running.append(self.waiting[priority].popleft())
        return row

    def _has_room(self, row: R, num_blocks: int) -> bool:
        seats = sum(other.width for other in self.running)
        if row.priority is not Priority.LIVE:
            background = sum(other.width for other in self.running if other.priority is not Priority.LIVE)
            if background and background + row.width > BACKGROUND_SEATS * self.max_running:
                return False
        # A spare block for each seat keeps the newcomer from being set back at once.
        return not seats or (
            seats + row.width <= self.max_running and num_blocks + seats <= self.pool.num_free
        )

    def _evict(self, row: R) -> None:
        self.running.remove(row)
        row.draft = []
        for blocks in (row.source_blocks, *(beam.blocks for beam in row.beams)):
            self.pool.release(blocks)
        row.blocks, row.source_blocks, row.forks, row.copies, row.num_computed = [], [], [], [], 0


def _least_urgent(rows: list[R]) -> R:
    """The newest of the lowest class."""
    return max(reversed(rows), key=lambda row: row.priority)


def _is_live_prompt(chunk: Chunk[R]) -> bool:
    return chunk.row.priority is Priority.LIVE and (chunk.end - chunk.start > 1 or not chunk.start)
