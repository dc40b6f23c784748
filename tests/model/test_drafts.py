"""Speculation changes the number of steps, and nothing else."""

import pytest

from benchmarks import workload
from deployments.model.engine.drafts import History
from deployments.shared.messages import join
from tests.checkpoints import GPT2, T5
from tests.model.support import Driver, driver

LOOP = "one two three, one two three, one two three, one"


def test_a_draft_follows_the_longest_match():
    tokens = [1, 2, 3, 4, 50, 51, 9, 3, 4, 60, 1, 2, 3]
    history = History([], tokens)
    tokens.append(4)
    assert history.draft(3, num_free=9) == [50, 51, 9]
    assert history.draft(3, num_free=0) == []
    assert History([7, 8, 9], [0, 7, 8]).draft(1, num_free=9) == [9]
    assert History([], [5, 6] * 20).draft(5, num_free=0) == [5, 6, 5, 6, 5]
    assert History([], [1, 2, 3]).draft(5, num_free=9) == []


def run_all(engine, cases):
    jobs, steps = [engine.add(prompt, **options) for prompt, options in cases], 0
    while engine.engine.has_work:
        engine.step()
        steps += 1
    assert engine.engine.load.cache_use == 0
    return [job.error or join(job.output) for job in jobs], steps


@pytest.mark.parametrize(("checkpoint", "cache_gib"), [(GPT2, None), (GPT2, 0.012), (T5, None)])
def test_the_same_output_in_fewer_steps(checkpoint, cache_gib):
    cases = [
        (LOOP, {"max_new_tokens": 60, "ignore_eos": True, "stream": True}),
        (LOOP, {"max_new_tokens": 40, "min_new_tokens": 12, "stop_strings": "three"}),
        (LOOP, {"max_new_tokens": 40, "min_new_tokens": 9, "eos_token_id": [11, 6]}),
        (LOOP, {"max_new_tokens": 9, "prompt_logprobs": True}),
        (LOOP, {"max_new_tokens": 9, "do_sample": True, "seed": 1}),
        *(
            (task.prompt, {"max_new_tokens": task.new_tokens})
            for task in workload.generation(3, 4, (5, 40), (5, 30))
        ),
    ]
    plain = Driver(checkpoint, speculative_tokens=0)
    guessing = Driver(checkpoint, cache_gib=cache_gib) if cache_gib else driver(checkpoint)
    assert run_all(guessing, cases)[0] == run_all(plain, cases)[0]
    assert run_all(guessing, cases[:1])[1] < 0.6 * run_all(plain, cases[:1])[1]

    # The blocks that a guessing row left behind serve a later prompt.
    longer = [(plain.generation(LOOP).prompts[0].token_ids + plain.one(LOOP, **cases[0][1]).token_ids, {})]
    assert run_all(guessing, longer)[0] == run_all(plain, longer)[0]
