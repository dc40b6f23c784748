"""The GPU's kernels and graphs: on a GPU if there is one, else in Triton's interpreter. They need no hub."""

import os
import re
import subprocess
import sys

import pytest
import torch
from hypothesis import settings

from deployments.model.engine.kernels.reference import Kernels
from tests.checkpoints import assert_same_tokens, reference, save_tiny
from tests.model.support import Driver, tokens_of
from tests.model.test_kernels import PLAIN, assert_close, attention, attention_cases, rowwise

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def kernels(dtype=torch.float32):
    pytest.importorskip("triton")
    from deployments.model.engine.kernels.cuda import CudaKernels

    class Interpreted(CudaKernels):
        capture = Kernels.capture

    return (Interpreted if DEVICE.type == "cpu" else CudaKernels)(DEVICE, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@settings(max_examples=8)
@attention_cases
def test_attention(dtype, seed, shape, causal, biased):
    expected = attention(PLAIN, seed, shape, causal, biased)
    assert_close(
        attention(kernels(dtype), seed, shape, causal, biased),
        expected,
        "float32" if dtype == torch.float32 else "bfloat16",
    )


def test_rotation():
    assert_close(rowwise(kernels()), rowwise(PLAIN))


@pytest.mark.parametrize("family", ["qwen3", "t5"])
def test_recorded_steps_with_rows_that_come_and_go(family, tmp_path):
    checkpoint = save_tiny(family, tmp_path, hub=False)
    engine = Driver(checkpoint, kernels(), DEVICE.type, max_batch_size=4, cache_gib=0.01)
    assert engine.engine.batcher._kernels.can_capture
    cases = [(list(range(5, 5 + length)), new) for length, new in [(14, 5), (3, 2), (30, 4)]]
    jobs = [engine.add(prompt, max_new_tokens=new) for prompt, new in cases]
    engine.finish()
    for job, (prompt, new) in zip(jobs, cases, strict=True):
        (expected,), output = reference(checkpoint, prompt, max_new_tokens=new)
        assert_same_tokens(tokens_of(job)[0], expected, output.scores)


def test_the_kernels_compile_for_real_gpus():
    """The interpreter would not notice a type error, or a tile too large for shared memory."""
    pytest.importorskip("triton")
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    output = subprocess.check_output([sys.executable, "-m", "tests.model.compile_triton"], env=environment)
    shared_bytes = list(map(int, output.split()))
    assert len(shared_bytes) == 4
    assert max(shared_bytes) <= 96 * 1024


@pytest.mark.long
def test_the_benchmark_runs_each_contender():
    options = ["--shapes", "tiny-t5", "tiny-llama", f"--device={DEVICE}", "--dtype=float32", "--clients=4"]
    output = subprocess.check_output([sys.executable, "-m", "benchmarks.gpu", *options], text=True)
    contenders = re.findall(r"float32, (.+): [1-9]\d* tokens/s", output)
    assert contenders == ["generate", "Headrace", "generate", "continuous batching", "Headrace"]
