from hypothesis import given
from hypothesis import strategies as st

from deployments.model.engine.blocks import BlockPool, blocks_for
from deployments.model.engine.scheduler import LOW_PRIORITY_TURN, Row, Scheduler
from deployments.shared.messages import Priority

requests = st.tuples(st.integers(1, 60), st.integers(1, 40), st.integers(0, 30), st.sampled_from(Priority))


@given(st.lists(requests, min_size=1, max_size=12), st.integers(9, 30), st.integers(4, 64))
def test_every_row_finishes_within_the_budgets(specs, num_blocks, budget):
    scheduler = Scheduler(BlockPool(num_blocks), budget, max_running=4)
    goals = {}
    for index, (prompt, new, source, priority) in enumerate(specs):
        row = Row(tokens=[index] * prompt, source=[0] * source, priority=priority)
        goals[row] = prompt + new
        scheduler.add(row)
    for _ in range(5000):
        if not scheduler.has_work:
            break
        chunks = scheduler.schedule()
        assert 0 < sum(end - start for _, start, end in chunks) <= budget
        assert len(scheduler.running) <= 4
        held = [block for row in scheduler.running for block in row.blocks + row.source_blocks]
        assert len(set(held)) == len(held) == num_blocks - scheduler.pool.num_free
        for row, start, end in chunks:
            assert start < end <= len(row.tokens)
            assert len(row.blocks) >= blocks_for(end)
            if end == len(row.tokens):
                row.tokens.append(row.tokens[0])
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
    scheduler = Scheduler(BlockPool(7), token_budget=100, max_running=8)
    rows = [
        Row(tokens=[i] * 16, priority=p)
        for i, p in enumerate([Priority.KAFKA, Priority.KAFKA, Priority.LIVE])
    ]
    for row in rows:
        scheduler.add(row)
        scheduler.schedule()
        row.tokens.append(0)
    rows[2].tokens += [0] * 32
    assert {chunk.row for chunk in scheduler.schedule()} == {rows[0], rows[2]}
    assert rows[1].num_computed == 0
