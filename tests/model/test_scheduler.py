import random

from hypothesis import given
from hypothesis import strategies as st

from deployments.model.engine.blocks import BLOCK_SIZE, BlockPool
from deployments.model.engine.scheduler import LOW_PRIORITY_TURN, Row, Scheduler
from deployments.shared.messages import Priority

requests = st.tuples(
    st.integers(1, 60),
    st.integers(1, 40),
    st.sampled_from([0, 0, 20]),
    st.sampled_from(Priority),
    st.integers(1, 3),
)


class Search(Row):
    def set_back(self):
        if self.width > 1:
            self.tokens = list(self.prompt)


@given(
    st.lists(requests, min_size=1, max_size=12),
    st.integers(18, 40),
    st.integers(4, 64),
    st.integers().map(random.Random),
)
def test_every_row_finishes_and_always_sees_its_own_tokens(specs, num_blocks, budget, rng):
    """The cache is modelled by the tokens that each slot was computed from."""
    scheduler, goals, slots = Scheduler(BlockPool(num_blocks), budget, max_running=4), {}, {}
    for prompt, new, source, priority, width in specs:
        row = Search(tokens=[rng.randrange(2)] * prompt, source=[0] * source, priority=priority, width=width)
        goals[row], row.prompt = prompt + new, list(row.tokens)
        scheduler.add(row)
    for _ in range(20000):
        if not scheduler.has_work:
            break
        chunks = scheduler.schedule()
        assert sum(row.width for row in scheduler.running) <= 4
        assert sum(end - start for _, start, end in chunks if end - start > 1) <= budget
        held = {
            block
            for row in scheduler.running
            for beam in row.beams
            for block in beam.blocks + row.source_blocks
        }
        assert len(held) == num_blocks - scheduler.pool.num_free
        for row, start, end in chunks:
            while row.copies:
                source, target = row.copies.pop()
                slots |= {(target, i): slots.get((source, i)) for i in range(BLOCK_SIZE)}
            for beam in row.beams:
                for position in range(start, end):
                    slots[beam.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE] = beam.tokens[
                        : position + 1
                    ]
        scheduler.commit(chunks)
        for row, _, end in chunks:
            for beam in row.beams:
                for position in range(0, end, 5):
                    assert (
                        slots[beam.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE]
                        == beam.tokens[: position + 1]
                    )
            if end == len(row.tokens):
                scheduler.branch(
                    row, [(rng.randrange(len(row.beams)), rng.randrange(2)) for _ in range(row.width)]
                )
                if len(row.tokens) == goals[row]:
                    scheduler.remove(row)
    assert all(len(row.tokens) == goal for row, goal in goals.items())
    assert scheduler.pool.num_free == num_blocks


def test_decoding_goes_on_beside_a_long_prompt():
    scheduler = Scheduler(BlockPool(100), token_budget=10, max_running=8)
    short, long = Row(tokens=[1]), Row(tokens=[2] * 100)
    scheduler.add(short)
    scheduler.add(long)
    assert scheduler.schedule() == [(short, 0, 1), (long, 0, 9)]
    short.tokens.append(1)
    assert scheduler.schedule() == [(short, 1, 2), (long, 9, 18)]


def test_live_rows_go_first_but_starve_nobody():
    scheduler = Scheduler(BlockPool(100), token_budget=10, max_running=1)
    for priority in reversed(Priority):
        for _ in range(40):
            scheduler.add(Row(tokens=[0], priority=priority))
    order = []
    for _ in range(4 * LOW_PRIORITY_TURN):
        ((row, _, _),) = scheduler.schedule()
        order.append(row.priority)
        scheduler.remove(row)
    assert order.count(Priority.LIVE) == 4 * (LOW_PRIORITY_TURN - 1)
    assert set(order) == set(Priority)


def test_a_full_cache_sets_back_the_newest_row_of_the_lowest_class():
    scheduler = Scheduler(BlockPool(7), token_budget=400, max_running=8)
    rows = [
        Row(tokens=[i] * 16, priority=p)
        for i, p in enumerate([Priority.KAFKA, Priority.KAFKA, Priority.LIVE])
    ]
    for row in rows:
        scheduler.add(row)
        scheduler.schedule()
        row.tokens.append(0)
    rows[2].tokens += [0] * 32
    scheduler.schedule()
    assert scheduler.running == [rows[0], rows[2]]
    assert rows[1].num_computed == 0


def test_a_live_prompt_has_a_step_to_itself_and_takes_the_place_of_background_work():
    scheduler = Scheduler(BlockPool(12), token_budget=400, max_running=8)
    bulk = [Row(tokens=[i] * 20, priority=Priority.BULK) for i in range(6)]
    for row in bulk:
        scheduler.add(row)
    assert [chunk.row for chunk in scheduler.schedule()] == bulk[:4]
    for row in bulk[:4]:
        row.tokens.append(0)
    scheduler.add(live := Row(tokens=[9] * 60))
    assert scheduler.schedule() == [(live, 0, 60)]
    assert scheduler.running == [*bulk[:2], live]
