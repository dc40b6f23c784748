"""Each device's kernels against the plain torch ones."""

import random
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from deployments.model.engine.blocks import BLOCK_SIZE, blocks_for
from deployments.model.engine.kernels import is_native, select_kernels
from deployments.model.engine.kernels.cpu import tile
from deployments.model.engine.kernels.cpu.onednn import OneDnnLinear
from deployments.model.engine.kernels.reference import ACTIVATIONS, Kernels
from deployments.model.engine.layout import Layout, Span

CPU = torch.device("cpu")
PLAIN = Kernels(CPU, torch.float32)
TOLERANCE = {"float32": 2e-5, "bfloat16": 3e-2, "int8": 8e-2}
seeds = st.integers(0, 2**31)
x86 = pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx2"), reason="these kernels are for x86")


@pytest.fixture(scope="module", params=TOLERANCE)
def precision(request):
    if not is_native(request.param, CPU) or type(select_kernels(CPU, request.param)) is Kernels:
        pytest.skip(f"this processor has no kernels of ours for {request.param}")
    return request.param


def assert_close(actual, expected, precision="float32"):
    torch.testing.assert_close(
        actual.cpu().float(), expected, rtol=TOLERANCE[precision], atol=TOLERANCE[precision]
    )


def attention(kernels, seed, shape, causal, biased):
    """Over scattered blocks, in a cache whose every other slot holds NaN."""
    torch.manual_seed(seed)
    rng, (kv_heads, group, dim), device = random.Random(seed), shape, kernels.device
    count, free, spans = kv_heads * group, rng.sample(range(200), 200), []
    for queries in sorted(rng.choice([1, 1, 1, 2, 7, 40]) for _ in range(rng.randint(1, 6))):
        keys = queries + rng.choice([0, 1, 15, 16, rng.randrange(200)])
        spans.append(Span(queries, keys, [free.pop() for _ in range(blocks_for(keys))]))

    def heads(num_tokens):
        return torch.randn(num_tokens, count + 2 * kv_heads, dim).to(device, kernels.dtype)

    cache = kernels.new_cache(200, kv_heads, dim).fill_(torch.nan)
    whole = [span._replace(num_queries=span.num_keys) for span in spans]
    kernels.store(
        heads(sum(span.num_keys for span in spans)), cache, Layout(whole, causal, device, kernels.dtype)
    )
    bias = torch.nn.functional.pad(torch.randn(1, count, 21), (BLOCK_SIZE, BLOCK_SIZE), "replicate")[0].to(
        device
    )
    layout = Layout(spans, causal, device, kernels.dtype, bias if biased else None)
    for earlier, span in pairwise(spans):  # half begin with their neighbour's blocks
        shared = rng.choice([0, min(earlier.num_keys, span.num_keys) // BLOCK_SIZE])
        span.blocks[:shared] = earlier.blocks[:shared]
    if biased and not causal:  # as in an encoder, where every token is a query
        layout.spans = sorted(whole, key=lambda span: span.num_queries)
    return kernels.attend(heads(sum(span.num_queries for span in layout.spans)), count, cache, layout, 0.2)


attention_cases = given(
    seed=seeds,
    shape=st.sampled_from([(3, 3, 64), (2, 2, 20), (1, 14, 8), (4, 1, 32)]),
    causal=st.booleans(),
    biased=st.booleans(),
)


@settings(max_examples=40)
@attention_cases
def test_attention_reads_only_its_own_keys(precision, seed, shape, causal, biased):
    expected = attention(PLAIN, seed, shape, causal, biased)
    assert_close(attention(select_kernels(CPU, precision), seed, shape, causal, biased), expected, precision)


def check_linear(fast, weight, bias, rows, precision):
    plain = PLAIN.linear(weight, bias)
    x, other = torch.randn(rows, weight.shape[1]), torch.rand(rows, len(weight))
    for activation in (None, *ACTIVATIONS):
        assert_close(fast(x, activation), plain(x, activation), precision)
    assert_close(fast.plus(x, other), plain.plus(x, other), precision)
    assert_close(fast.times(x, other), plain.times(x, other), precision)
    assert_close(fast.columns(x[None], slice(1, 30)), plain.columns(x[None], slice(1, 30)), precision)
    x[0, -1] = torch.nan
    assert fast(x).isnan().all(1).tolist() == [True] + [False] * (rows - 1)


@given(
    rows=st.integers(1, 40) | st.just(250),
    width=st.integers(2, 100),
    depth=st.integers(1, 900),
    halves=st.booleans(),
)
def test_linears(precision, rows, width, depth, halves):
    torch.manual_seed(rows)
    weight, bias = torch.randn(width, depth) / depth**0.5, torch.randn(width)
    weight = weight.bfloat16().float() if halves else weight
    stored = torch.bfloat16 if precision == "bfloat16" else torch.float32
    check_linear(
        select_kernels(CPU, precision).linear(weight.to(stored), bias.to(stored)),
        weight,
        bias,
        rows,
        precision,
    )


@pytest.mark.skipif(not torch.cpu.get_capabilities().get("avx512_f"), reason="the tile needs AVX-512")
@pytest.mark.parametrize("kind", [tile.FLOAT32, tile.PAIRED], ids=["plain", "paired"])
@settings(max_examples=30)
@given(seed=seeds, depth=st.integers(20, 900), size=st.sampled_from([1e-12, 1, 1e12]), halves=st.booleans())
def test_both_float32_products_round_finely_at_any_scale_and_in_any_batch(kind, seed, depth, size, halves):
    torch.manual_seed(seed)
    weight = torch.randn(40, depth) * 1e3 ** torch.randn(40, 1).clamp(-2, 2)
    weight = weight.bfloat16().float() if halves else weight
    x = (torch.randn(23, depth) + 1) * size * 1e3 ** torch.rand(23, 1)
    x[:, seed % depth] *= 1000
    linear = select_kernels(CPU, "float32")._packed(weight, None, kind)
    error = linear(x) - x.double() @ weight.double().T
    assert (error.abs() / torch.outer(x.double().norm(dim=1), weight.double().norm(dim=1))).max() < 2e-6
    assert torch.equal(linear(x[7:8]), linear(x)[7:8])


@x86
def test_the_linear_of_other_processors():
    weight, bias = torch.randn(50, 36) / 6, torch.randn(50)
    check_linear(OneDnnLinear(weight, bias), weight, bias, 5, "float32")


def rowwise(kernels):
    torch.manual_seed(0)
    heads, gain, angles = (torch.randn(*shape).to(kernels.device) for shape in [(5, 7, 20), (140,), (5, 10)])
    normed = [kernels.norm(gain, bias, 1e-5)(heads.flatten(1) + 3) for bias in (None, -gain)]
    kernels.norm(gain[:20], None, 1e-5).in_place(heads[:, 2:5])
    kernels.rotate(heads, 6, angles.cos().repeat(1, 2), angles.sin().repeat(1, 2))
    return torch.cat([*normed, heads.flatten(1)])


@x86
def test_norms_and_rotation():
    assert_close(rowwise(select_kernels(CPU, "float32")), rowwise(PLAIN))


@x86
@given(seed=seeds, top_k=st.integers(1, 333), top_p=st.sampled_from([0.0, 0.3, 0.9, 1.0]))
def test_top_k_and_top_p(seed, top_k, top_p):
    torch.manual_seed(seed)
    expected = (2 * torch.randn(2, 333)).softmax(1)
    actual = expected.clone()
    PLAIN.keep_likeliest(expected, [top_k, 333], [top_p, 1.0])
    select_kernels(CPU, "float32").keep_likeliest(actual, [top_k, 333], [top_p, 1.0])
    assert torch.equal(actual, expected)


@settings(max_examples=20)
@given(seed=seeds, closeness=st.sampled_from([1, 1e-2, 1e-3]), surprise=st.sampled_from([1, 50]))
def test_the_shortlist_never_changes_the_token(precision, seed, closeness, surprise):
    """Tokens come in clusters that int8 cannot tell apart, and the states may defy the calibration."""
    torch.manual_seed(seed)
    weight = torch.randn(250, 200).repeat(20, 1) + closeness * torch.randn(5000, 200)
    weight = weight.bfloat16() if precision == "bfloat16" else weight
    head = select_kernels(CPU, precision).head(weight, (closeness * torch.randn(5000)).to(weight.dtype))
    head.calibrate(torch.randn(40, 200))
    hidden = torch.randn(9, 200) * surprise ** torch.rand(200)
    hidden[8, 3] = torch.nan
    *tokens, broken = head.argmax(hidden).tolist()
    assert broken == -1
    logits = head.logits(hidden[:8])
    torch.testing.assert_close(logits[range(8), tokens], logits.amax(1), rtol=2e-6, atol=0)
