"""The CPU kernels against the plain torch ones."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.model.engine.blocks import BLOCK_SIZE, blocks_for
from deployments.model.engine.kernels import select_kernels
from deployments.model.engine.kernels.reference import ACTIVATIONS, Kernels
from deployments.model.engine.layout import Layout, Span

CPU = torch.device("cpu")
seeds = st.integers(0, 2**31)


@pytest.fixture(scope="module", params=[torch.float32, torch.bfloat16], ids=str)
def dtype(request):
    if type(select_kernels(CPU, request.param)) is Kernels:
        pytest.skip("this processor runs the plain kernels")
    return request.param


def assert_close(actual, expected):
    tolerance = 1e-4 if actual.dtype == torch.float32 else 6e-2
    torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)


@settings(max_examples=25)
@given(seed=seeds, shape=st.sampled_from([(3, 3, 64), (2, 2, 20)]), biased=st.booleans())
def test_attention_reads_only_its_own_keys(dtype, seed, shape, biased):
    torch.manual_seed(seed)
    rng, (kv_heads, group, dim) = random.Random(seed), shape
    free = rng.sample(range(200), 200)
    cache = torch.full((200 * BLOCK_SIZE, 2, kv_heads, dim), torch.nan, dtype=dtype)
    spans = []
    for queries in sorted(rng.choice([1, 1, 1, 2, 7, 40]) for _ in range(rng.randint(1, 9))):
        keys = queries + rng.choice([0, 1, 15, 16, rng.randrange(200)])
        spans.append(Span(queries, keys, [free.pop() for _ in range(blocks_for(keys))]))
        cache[spans[-1].slots()] = torch.randn(keys, 2, kv_heads, dim).to(dtype)
    count = kv_heads * group
    heads = torch.randn(sum(span.num_queries for span in spans), count + 2 * kv_heads, dim).to(dtype)
    layout = Layout(spans, True, CPU, dtype, torch.randn(count, 21) if biased else None)
    expected = Kernels().attend(heads, count, cache, layout, 0.2)
    assert expected.isfinite().all()
    assert_close(select_kernels(CPU, dtype).attend(heads, count, cache, layout, 0.2), expected)


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_linears(dtype, rows):
    torch.manual_seed(rows)
    weight, bias, x, other = (torch.randn(*s).to(dtype) for s in [(50, 36), (50,), (rows, 36), (rows, 50)])
    plain, fast = Kernels().linear(weight / 6, bias), select_kernels(CPU, dtype).linear(weight / 6, bias)
    for activation in (None, *ACTIVATIONS):
        assert_close(fast(x, activation), plain(x, activation))
    assert_close(fast.plus(x, other), plain.plus(x, other))
    assert_close(fast.times(x, other), plain.times(x, other))
    assert_close(fast.columns(x, slice(10, 30)), plain.columns(x, slice(10, 30)))


def test_norm_rotation_and_store(dtype):
    results = []
    for kernels in (Kernels(), select_kernels(CPU, dtype)):
        torch.manual_seed(0)
        heads, gain, angles = torch.randn(5, 8, 20).to(dtype), torch.randn(160).to(dtype), torch.randn(5, 10)
        cache = torch.zeros(9, 2, 2, 20, dtype=dtype)
        normed = kernels.rms_norm(heads.flatten(1), gain, 1e-5)
        kernels.rotate(heads, 6, angles.cos().repeat(1, 2).to(dtype), angles.sin().repeat(1, 2).to(dtype))
        kernels.store(heads, cache, torch.tensor([7, 0, 3]))
        results.append((normed, heads, cache))
    for expected, actual in zip(*results, strict=True):
        assert_close(actual, expected)


@settings(max_examples=20)
@given(seed=seeds, closeness=st.sampled_from([1, 1e-2, 1e-3]), surprise=st.sampled_from([1, 50]))
def test_the_shortlist_never_changes_the_token(dtype, seed, closeness, surprise):
    """Tokens come in clusters that int8 cannot tell apart, and the states may defy the calibration."""
    torch.manual_seed(seed)
    weight = (torch.randn(250, 64).repeat(20, 1) + closeness * torch.randn(5000, 64)).to(dtype)
    bias = (closeness * torch.randn(5000)).to(dtype)
    head = select_kernels(CPU, dtype).head(weight, bias)
    head.calibrate(torch.randn(40, 64).to(dtype))
    hidden = (torch.randn(9, 64) * surprise ** torch.rand(64)).to(dtype)
    hidden[8, 3] = torch.nan
    *tokens, broken = head.argmax(hidden)
    assert broken is None
    exact = hidden[:8].double() @ weight.double().T + bias.double()
    rounding = 4 * torch.finfo(dtype).eps
    torch.testing.assert_close(exact[range(8), tokens], exact.amax(1), rtol=rounding, atol=0)
