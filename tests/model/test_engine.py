"""What happens to a request inside the engine, beside others."""

import asyncio
import json
import shutil
import threading
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import GenerationConfig

from deployments.model.engine import pacing
from deployments.model.engine.job import Job
from deployments.model.engine.pacing import Pacer
from deployments.model.engine.runner import Runner
from deployments.model.engine.thread import EngineThread
from deployments.shared.errors import ConfigError, InferenceFailed, InvalidRequest, Unavailable
from deployments.shared.messages import FinishReason, join
from tests.checkpoints import GPT2, SMOLLM, T5, reference
from tests.model.support import Driver, driver, tokens_of

PROMPT = "The history of the town begins"


def edited(folder, target, change):
    shutil.copytree(folder, target, dirs_exist_ok=True)
    weights = load_file(target / "model.safetensors")
    change(weights)
    save_file(weights, target / "model.safetensors", {"format": "pt"})
    return str(target)


def test_options_do_not_leak_between_rows():
    engine = driver(GPT2)
    variants = [
        {"max_new_tokens": 2},
        {"repetition_penalty": 1.5},
        {"do_sample": True, "seed": 1},
        {"do_sample": True, "seed": 2, "top_p": 0.9, "temperature": 0.7},
        {"do_sample": True, "seed": 3, "top_k": 5, "num_return_sequences": 3},
        {"do_sample": True, "seed": 4, "num_beams": 2, "max_new_tokens": 6},
        {"do_sample": True, "seed": 5, "num_beams": 2, "max_new_tokens": 6},
        {"frequency_penalty": 2.0, "logit_bias": {"13": -100}},
        {"stop_strings": " of"},
    ]
    jobs = [engine.add(PROMPT, **options) for options in variants]
    engine.finish()
    together = list(map(tokens_of, jobs))
    assert together == [[c.token_ids for c in engine.run(PROMPT, **options)] for options in variants]
    sequences = [tuple(tokens) for job in together for tokens in job]
    assert len(set(sequences)) == len(sequences)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("beams", [1, 2])
def test_stop_strings(stream, beams):
    engine = driver(GPT2)
    whole = engine.one(PROMPT, num_beams=beams).text
    stop = whole[3:9]  # begins and ends inside tokens
    cut = engine.one(PROMPT, stream=stream, num_beams=beams, stop_strings=["never", stop], length_penalty=0)
    assert (cut.text, cut.finish_reason) == (whole[:3], FinishReason.STOP)
    assert len(cut.token_ids) < 6
    kept = engine.one(PROMPT, num_beams=beams, stop_strings=stop, include_stop_string=True, length_penalty=0)
    assert kept.text == whole[:9]


def test_the_end_token_and_ignoring_it():
    engine, question = driver(T5), "At what temperature does liquid Nitrogen boil?"
    ended = engine.one(question)
    assert (ended.text, len(ended.token_ids), ended.finish_reason) == ("74 degrees F", 5, FinishReason.EOS)
    endless = engine.one(question, ignore_eos=True)
    assert (len(endless.token_ids), endless.finish_reason) == (20, FinishReason.LENGTH)
    assert engine.one(question, max_new_tokens=0).token_ids == []
    assert engine.one(question, max_time=1e-9).finish_reason is FinishReason.TIME


def test_the_checkpoints_generation_config_is_honoured(tiny, tmp_path):
    shutil.copytree(tiny("bart"), tmp_path, dirs_exist_ok=True)
    config = GenerationConfig.from_pretrained(tmp_path)
    config.update(num_beams=3, max_length=9, min_length=5, no_repeat_ngram_size=1, forced_bos_token_id=7)
    config.save_pretrained(tmp_path)
    (expected,), _ = reference(str(tmp_path), PROMPT)
    assert (len(expected), expected[0], expected[-1]) == (8, 7, 2)
    assert Driver(str(tmp_path)).one(PROMPT).token_ids == expected


@pytest.mark.parametrize(("family", "beams"), [("gpt2", 1), ("gpt2", 2), ("bloom", 1)])
def test_a_cancelled_job_leaves_at_once_and_frees_its_cache(tiny, family, beams):
    engine = Driver(tiny(family), max_batch_size=2)
    jobs = [engine.add(PROMPT, max_new_tokens=900, ignore_eos=True, num_beams=beams) for _ in range(6)]
    engine.step(3)
    with torch.inference_mode():
        for job in jobs:
            engine.engine.cancel(job)
    assert not engine.engine.has_work
    if batcher := engine.engine.batcher:
        assert batcher.scheduler.pool.num_free == batcher.scheduler.pool.num_blocks


def test_generate_stalls_no_stream():
    engine = driver(GPT2)
    slow = engine.add(PROMPT, max_new_tokens=900, ignore_eos=True, num_beams=2, guidance_scale=1.5)
    quick = engine.add(PROMPT, stream=True, max_new_tokens=5)
    while quick.unfinished:
        engine.step()
    assert slow.unfinished
    engine.engine.cancel(slow)


def test_a_request_larger_than_the_cache_is_refused(tiny):
    with pytest.raises(InvalidRequest, match="whole cache holds"):
        Driver(tiny("gpt2"), cache_gib=1e-4).one(PROMPT, max_new_tokens=900)


@pytest.mark.parametrize(
    "options", [{}, {"logprobs": 0}, {"do_sample": True, "seed": 1}, {"num_beams": 2}], ids=str
)
def test_a_nan_row_fails_alone_and_taints_no_block(tiny, tmp_path, options):
    poisoned = edited(
        tiny("llama"), tmp_path, lambda w: w["model.embed_tokens.weight"][4242].fill_(torch.nan)
    )
    engine, expected = Driver(poisoned), driver(tiny("llama")).one(PROMPT, **options).token_ids
    bad, good = engine.add([5, 4242] * 20, **options), engine.add(PROMPT, **options)
    engine.finish()
    assert isinstance(bad.error, InferenceFailed)
    assert "not finite" in str(bad.error)
    assert tokens_of(good) == [expected]
    assert engine.one(PROMPT, **options).token_ids == expected


def test_a_checkpoint_that_lacks_weights_is_refused(tiny, tmp_path):
    with pytest.raises(ConfigError, match=r"lacks the weights model\.norm\.weight"):
        Driver(edited(tiny("llama"), tmp_path, lambda weights: weights.pop("model.norm.weight")))


def test_the_thread_survives_cancelled_calls_and_reports_its_own_death(tiny):
    engine = Driver(tiny("gpt2"))
    expected = engine.one(PROMPT)

    async def main():
        thread = EngineThread(lambda: engine.engine)
        await thread.loaded

        async def collect(**options):
            chunks = thread.run(Job(engine.generation(PROMPT, **options), stream=True))
            return join([part async for parts in chunks for part in parts])

        burst = [asyncio.create_task(collect(max_new_tokens=900, ignore_eos=True)) for _ in range(50)]
        await asyncio.sleep(0)
        for task in burst:
            task.cancel()
        assert await collect() == [expected]
        assert not engine.engine.has_work
        thread.check(60)

        engine.engine.step = lambda: 1 / 0
        with pytest.raises(Unavailable):
            await collect()
        with pytest.raises(Unavailable):
            thread.check(60)

    asyncio.run(main())


def test_a_stuck_engine_fails_its_health_check_and_frees_its_callers(tiny):
    engine, entered, release = Driver(tiny("gpt2")), threading.Event(), threading.Event()
    engine.engine.step = lambda: (entered.set(), release.wait(), engine.engine.cancel(job), [])[-1]
    job = Job(engine.generation(PROMPT))

    async def main():
        thread = EngineThread(lambda: engine.engine)
        call = asyncio.ensure_future(anext(thread.run(job)))
        await asyncio.to_thread(entered.wait)
        thread.check(60)
        with pytest.raises(Unavailable, match="in one step"):
            thread.check(0)
        with pytest.raises(Unavailable, match="in one step"):
            await call
        release.set()

    asyncio.run(main())


def test_options_that_forbid_every_token(tiny):
    engine = driver(tiny("gpt2"))
    with pytest.raises(InvalidRequest, match="contradict"):
        engine.one(PROMPT, forced_eos_token_id=5, suppress_tokens=[5])
    with pytest.raises(InvalidRequest, match="no token"):
        engine.one(PROMPT, max_new_tokens=1, forced_eos_token_id=5, json_schema='{"type": "object"}')


def test_a_shared_prefix_is_computed_once_and_changes_no_result(tiny, monkeypatch):
    engine, computed, run = Driver(tiny("llama")), [], Runner.run
    monkeypatch.setattr(
        Runner, "run", lambda self, chunks: (computed.append(chunks[0][1:]), run(self, chunks))[1]
    )
    shared = list(range(100, 170))
    cold = engine.one([*shared, 1], max_new_tokens=3, logprobs=0, prompt_logprobs=True)
    for prompt, reused in [([*shared, 2], 64), (shared[:64], 48), ([7, *shared[1:]], 0)]:
        computed.clear()
        assert [engine.one(prompt, max_new_tokens=5).token_ids] == reference(
            tiny("llama"), prompt, max_new_tokens=5
        )[0]
        assert computed[0] == (reused, len(prompt))
    assert engine.one([*shared, 1], max_new_tokens=3, logprobs=0, prompt_logprobs=True) == cold


SCHEMA = {
    "type": "object",
    "properties": {
        "town": {"enum": ["Ely", "Zürich"]},
        "founded": {"type": "integer", "minimum": 5, "maximum": 9},
    },
    "required": ["town", "founded"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("checkpoint", [GPT2, SMOLLM])
def test_a_json_schema_is_enforced(checkpoint):
    options = {"json_schema": json.dumps(SCHEMA), "do_sample": True, "seed": 1, "num_return_sequences": 4}
    for completion in driver(checkpoint).run(PROMPT, max_new_tokens=60, **options):
        value = json.loads(completion.text)
        assert value["town"] in ("Ely", "Zürich")
        assert (5 <= value["founded"] <= 9, len(value), completion.finish_reason) == (
            True,
            2,
            FinishReason.EOS,
        )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("gpt2", {"stop_strings": ["e e", "ing"], "repetition_penalty": 1.2}),
        ("gpt2", {"json_schema": json.dumps(SCHEMA)}),
        ("t5", {}),
        ("bloom", {}),
        ("pegasus", {}),
    ],
)
def test_a_stream_goes_on_from_any_token_as_if_unbroken(tiny, family, options):
    engine = driver(tiny(family))
    job = engine.add(
        PROMPT, stream=True, do_sample=True, seed=2, num_return_sequences=2, max_new_tokens=9, **options
    )
    engine.finish()
    for cut in range(1, len(job.output), 3):
        before = job.output[:cut]
        sent = {part.index: None if part.finish_reason else part.token_ids for part in join(before)}
        resumed = Job(replace(job.work, sent=sent), stream=True)
        with torch.inference_mode():
            engine.engine.add(resumed)
        engine.finish()
        assert join(before + resumed.output) == join(job.output)


def test_running_out_of_memory_shrinks_the_steps_and_loses_no_request(tiny, monkeypatch):
    engine, run = Driver(tiny("llama")), Runner.run
    expected = driver(tiny("llama")).one(PROMPT * 5).token_ids

    def scarce(self, chunks):
        if sum(end - start for _, start, end in chunks) > 20:
            raise torch.OutOfMemoryError
        return run(self, chunks)

    monkeypatch.setattr(Runner, "run", scarce)
    jobs = [engine.add(PROMPT * 5) for _ in range(30)]
    engine.finish()
    assert list(map(tokens_of, jobs)) == [[expected]] * 30


def test_streams_take_turns_but_begin_and_end_at_once(monkeypatch):
    monkeypatch.setattr(pacing, "LONGEST_WAIT_S", 1e9)
    pacer, jobs = Pacer(), [Job(SimpleNamespace(), unfinished=[1]) for _ in range(4)]
    two_chunks = 2 / pacing.CHUNKS_PER_S
    assert [pacer.due(jobs, two_chunks) for _ in range(3)] == [jobs, jobs[:2], jobs[2:]]
    jobs[3].unfinished = []
    assert pacer.due(jobs, 0) == [jobs[3], jobs[0]]
