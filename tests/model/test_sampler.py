from collections import Counter
from types import SimpleNamespace

import pytest
import torch
import transformers as tf

from deployments.model.engine.kernels.reference import Kernels
from deployments.model.engine.processors import build_processors
from deployments.model.engine.sampler import choose, seed_at
from deployments.shared.messages import EncodedPrompt
from deployments.shared.options import GenerationOptions

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, [tf.TemperatureLogitsWarper(0.5)]),
        ({"top_k": 5}, [tf.TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [tf.TopPLogitsWarper(0.7)]),
        ({"top_p": 0.0}, [tf.TopPLogitsWarper(0.0)]),
        ({"top_h": 0.4}, [tf.TopHLogitsWarper(0.4)]),
        (
            {"temperature": 2.0, "top_k": 12, "top_p": 0.8, "min_p": 0.3},
            [
                tf.TemperatureLogitsWarper(2.0),
                tf.TopKLogitsWarper(12),
                tf.TopPLogitsWarper(0.8),
                tf.MinPLogitsWarper(0.3),
            ],
        ),
        ({"top_k": 20, "typical_p": 0.5}, [tf.TopKLogitsWarper(20), tf.TypicalLogitsWarper(0.5)]),
        (
            {"epsilon_cutoff": 0.02, "eta_cutoff": 0.1},
            [tf.EpsilonLogitsWarper(0.02), tf.EtaLogitsWarper(0.1)],
        ),
    ],
)
def test_draws_follow_transformers_distribution(options, warpers):
    logits = 1.5 * torch.randn(40, generator=torch.Generator().manual_seed(1))
    expected = tf.LogitsProcessorList(warpers)(None, logits[None].clone())[0].softmax(0)
    # The tokens are spread over several of the sampler's groups.
    spread = torch.full((2000, 800), -torch.inf)
    spread[:, ::20] = logits
    seeds = [seed_at(7, 0, position) for position in range(2000)]
    chosen = choose(
        spread, [GenerationOptions(do_sample=True, **options)] * 2000, seeds, Kernels(CPU, torch.float32)
    )
    draws = Counter((chosen / 20).tolist())
    shares = torch.tensor([draws[token] / 2000 for token in range(40)])
    assert not shares[expected == 0].any()
    assert shares[expected > 0.01].all()
    assert (shares - expected).abs().max() < 0.035


def test_penalties_count_generated_tokens_only():
    options = GenerationOptions(presence_penalty=1.0, frequency_penalty=0.25, logit_bias={3: 5.0})
    processors = build_processors(SimpleNamespace(device=CPU), None, options, EncodedPrompt([0], 9), 1)
    assert processors(torch.tensor([[0, 1, 2, 2]]), torch.zeros(1, 4)).tolist() == [[0, -1.25, -1.5, 5]]
