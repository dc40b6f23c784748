"""The engine against transformers' `generate`."""

import pytest
import torch

from benchmarks import workload
from deployments.model.engine.kernels import is_native
from deployments.model.engine.kernels.reference import Kernels
from tests.checkpoints import GPT2, SMOLLM, T5, assert_same_tokens, reference, reference_model, tokenizer
from tests.model.support import Driver, driver, tokens_of
from tests.model.test_kernels import x86

FAMILIES = ["gpt2", "llama", "mistral", "qwen2", "qwen3", "bart", "marian", "t5", "mt5"]
PROMPT = "The ferry left the harbour, and the ferry left the"
CPU = torch.device("cpu")


def check_alone_and_mixed(engine, count, alone):
    assert engine.engine.batcher is not None
    tasks = workload.generation(5, count, words=(1, 70), new_tokens=(2, 14))
    jobs = []
    for task in tasks:  # they join while others are running
        jobs.append(engine.add(task.prompt, max_new_tokens=task.new_tokens))
        engine.step(len(jobs) % 8 == 0)
    engine.finish()
    for index, (task, job) in enumerate(zip(tasks, jobs, strict=True)):
        (expected,), output = reference(engine.checkpoint, task.prompt, max_new_tokens=task.new_tokens)
        assert_same_tokens(tokens_of(job)[0], expected, output.scores)
        if index < alone:
            single = engine.one(task.prompt, max_new_tokens=task.new_tokens)
            assert_same_tokens(single.token_ids, expected, output.scores)


@pytest.mark.parametrize("checkpoint", [GPT2, T5, SMOLLM])
def test_greedy_on_real_checkpoints(checkpoint):
    check_alone_and_mixed(driver(checkpoint), 32, alone=8)


@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_on_each_family(tiny, family):
    check_alone_and_mixed(driver(tiny(family)), 10, alone=3)


@pytest.mark.parametrize("family", ["gpt2", "qwen3", "bart", "t5"])
def test_plain_kernels_with_chunks_and_a_cache_too_small_for_all(tiny, family):
    engine = Driver(tiny(family), Kernels(CPU, torch.float32), max_batch_tokens=24, cache_gib=2e-4)
    check_alone_and_mixed(engine, 12, alone=1)


@x86
@pytest.mark.parametrize("family", ["qwen3", "t5"])
def test_the_kernels_of_a_processor_without_avx512(tiny, family, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx2": True})
    engine = Driver(tiny(family))
    assert engine.engine.batcher._kernels._uses_onednn
    check_alone_and_mixed(engine, 10, alone=1)


@pytest.mark.parametrize("family", ["llama", "marian", "t5"])
def test_a_row_that_is_set_back_goes_on_the_same(tiny, family):
    tight, roomy = Driver(tiny(family), cache_gib=2e-4, max_batch_tokens=32), driver(tiny(family))
    options = {
        "max_new_tokens": 90,
        "ignore_eos": True,
        "do_sample": True,
        "seed": 3,
        "num_return_sequences": 8,
    }
    job, set_back = tight.add(PROMPT, **options), False
    while tight.engine.has_work:
        tight.step()
        set_back |= any(row.num_generated and not row.num_computed for row in job.unfinished)
    assert set_back
    assert tokens_of(job) == [completion.token_ids for completion in roomy.run(PROMPT, **options)]


def test_t5_past_its_furthest_bucket():
    prompt = workload.generation(1, 1, words=(250, 250))[0].prompt
    (expected,), output = reference(T5, prompt, min_new_tokens=140, max_new_tokens=140)
    actual = driver(T5).one(prompt, min_new_tokens=140, max_new_tokens=140)
    assert_same_tokens(actual.token_ids, expected, output.scores)


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.4},
        {"no_repeat_ngram_size": 2},
        {"encoder_no_repeat_ngram_size": 2},
        {"encoder_repetition_penalty": 1.5},
        {"eos_token_id": [13, 5, 1], "min_new_tokens": 12},
        {"bad_words_ids": [[19127], [262, 19127]], "suppress_tokens": [13, 5], "begin_suppress_tokens": [3]},
        {"sequence_bias": [[[290], 8.0]]},
        {"forced_bos_token_id": 9, "forced_eos_token_id": 1},
        {"exponential_decay_length_penalty": (3, 1.5)},
        {"num_beams": 3},
        {"num_beams": 4, "num_return_sequences": 3, "length_penalty": 2.0, "no_repeat_ngram_size": 2},
        {"num_beams": 2, "early_stopping": True, "min_new_tokens": 6, "repetition_penalty": 1.2},
        {"num_beams": 3, "early_stopping": "never", "length_penalty": 0.5, "eos_token_id": [13, 5, 1]},
    ],
    ids=lambda options: "+".join(options),
)
@pytest.mark.parametrize("checkpoint", [GPT2, T5])
def test_options(checkpoint, options):
    expected, _ = reference(checkpoint, PROMPT, max_new_tokens=16, **options)
    assert [c.token_ids for c in driver(checkpoint).run(PROMPT, max_new_tokens=16, **options)] == expected


def test_guidance():
    (expected,), _ = reference(GPT2, PROMPT, max_new_tokens=8, guidance_scale=2.0)
    assert driver(GPT2).one(PROMPT, max_new_tokens=8, guidance_scale=2.0).token_ids == expected


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.3}, {"num_beams": 3}], ids=str)
@pytest.mark.parametrize("family", ["bloom", "windowed", "pegasus"])
def test_other_architectures_run_through_generate(tiny, family, options):
    engine = driver(tiny(family))
    assert engine.engine.batcher is None
    prompts = (PROMPT, "Short")
    expected = [reference(tiny(family), prompt, max_new_tokens=12, **options)[0][0] for prompt in prompts]
    assert [c.token_ids for c in engine.run(prompts, max_new_tokens=12, **options)] == expected


def test_kernels_that_are_wrong_give_way_to_the_reference_and_it_to_generate(tiny, monkeypatch):
    class WithoutRotation(Kernels):
        def rotate(self, *_):
            pass

    (expected,), _ = reference(tiny("llama"), PROMPT, max_new_tokens=20)
    engine = Driver(tiny("llama"), WithoutRotation(CPU, torch.float32))
    assert (engine.one(PROMPT).token_ids, engine.engine.batcher is None) == (expected, False)
    monkeypatch.setattr(Kernels, "rotate", WithoutRotation.rotate)
    engine = Driver(tiny("llama"), Kernels(CPU, torch.float32))
    assert (engine.one(PROMPT).token_ids, engine.engine.batcher is None) == (expected, True)


@pytest.mark.parametrize("family", ["llama", "bart"])
def test_beam_searches_side_by_side_in_a_cache_too_small_for_all(tiny, family):
    engine = Driver(tiny(family), cache_gib=4e-4, max_batch_tokens=32)
    tasks = workload.generation(2, 8, words=(1, 30), new_tokens=(10, 40))
    cases = [
        (t.prompt, {"max_new_tokens": t.new_tokens, "num_beams": 2 + i % 3}) for i, t in enumerate(tasks)
    ]
    jobs = [engine.add(prompt, **options) for prompt, options in cases]
    engine.finish()
    assert list(map(tokens_of, jobs)) == [
        reference(tiny(family), prompt, **options)[0] for prompt, options in cases
    ]
    assert engine.engine.load.cache_use == 0


@pytest.mark.parametrize("options", [{}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("family", ["gpt2", "bloom"])
def test_log_probabilities(tiny, family, options):
    engine = Driver(tiny(family), max_batch_tokens=4)
    completion = engine.one(PROMPT, max_new_tokens=4, logprobs=2, prompt_logprobs=True, **options)
    first, *tokens = completion.prompt_tokens + completion.tokens
    ids = tokenizer(GPT2).encode(PROMPT) + completion.token_ids
    assert [token.id for token in (first, *tokens)] == ids
    assert first.logprob is None
    with torch.no_grad():
        expected = reference_model(tiny(family))(torch.tensor([ids[:-1]])).logits[0].log_softmax(-1)
    for token, row in zip(tokens, expected, strict=True):
        assert token.logprob == pytest.approx(row[token.id].item(), abs=1e-4)
        assert token.rank == pytest.approx((row > row[token.id]).sum().item() + 1, abs=1)
        assert [other.id for other in token.alternatives] == row.topk(2).indices.tolist()


@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("checkpoint", [T5, SMOLLM])
def test_lower_precision_stays_close_to_float32(checkpoint, dtype):
    if dtype == "int8" and not is_native(dtype, CPU):
        pytest.skip("this processor has no VNNI")
    half = Driver(checkpoint, dtype=dtype)
    assert half.engine.batcher is not None
    prompt, options = (
        "At what temperature does liquid Nitrogen boil?",
        {"max_new_tokens": 2, "min_new_tokens": 2},
    )
    ours, exact = (engine.one(prompt, logprobs=0, **options).tokens for engine in (half, driver(checkpoint)))
    assert [token.id for token in ours] == [token.id for token in exact]
    assert [token.logprob for token in ours] == pytest.approx([token.logprob for token in exact], abs=0.2)
