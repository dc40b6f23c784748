"""The engine alone beside transformers, on random weights. It needs no hub and no Ray."""

import argparse
import random
import tempfile
import time
from typing import Any

import torch
import transformers

from benchmarks import baseline
from benchmarks.engine import Bare
from benchmarks.random_models import SHAPES, save_random

Tasks = list[tuple[list[int], int]]


def tasks_of(seed: int, count: int, new_tokens: tuple[int, int]) -> Tasks:
    rng = random.Random(seed)
    return [
        ([rng.randrange(2, 256) for _ in range(rng.randint(16, 128))], rng.randint(*new_tokens))
        for _ in range(count)
    ]


def continuous_rate(model: Any, tasks: Tasks) -> float:
    """transformers' own continuous batching, which has decoder-only models."""
    config = transformers.GenerationConfig(
        do_sample=False, eos_token_id=-1, max_new_tokens=max(count for _, count in tasks)
    )
    with model.continuous_batching_context_manager(generation_config=config) as manager:
        started = time.perf_counter()
        for prompt, count in tasks:
            manager.add_request(prompt, max_new_tokens=count)
        for _ in tasks:
            if manager.get_result(timeout=600) is None:
                raise TimeoutError("transformers' continuous batching gave no result")
        return sum(count for _, count in tasks) / (time.perf_counter() - started)


def bandwidth(device: str) -> float:
    """Bytes a second, by reading a gibibyte."""
    data, best = torch.ones(2**28, device=device), 0.0
    for _ in range(5):
        started = time.perf_counter()
        data.sum().item()
        best = max(best, data.nbytes / (time.perf_counter() - started))
    return best


@torch.inference_mode()
def compare(shape: str, device: str, dtype: str, clients: int) -> None:
    many, one, warm = (
        tasks_of(0, 4 * clients, (16, 128)),
        tasks_of(1, 2, (128, 128)),
        tasks_of(2, clients, (4, 4)),
    )
    with tempfile.TemporaryDirectory() as folder:
        save_random(SHAPES[shape](), folder, getattr(torch, dtype))
        model = baseline.load(folder, dtype, device)
        # What one step of one stream reads: the decoder's layers and the output head.
        layers = model.get_decoder().block if model.config.is_encoder_decoder else model.get_decoder().layers
        step_bytes = sum(weight.nbytes for weight in (*layers.parameters(), model.lm_head.weight))
        baseline.padded_rate(model, warm, clients)
        rates = {
            "generate": (baseline.padded_rate(model, many, clients), baseline.padded_rate(model, one, 1))
        }
        if not model.config.is_encoder_decoder:
            rates["continuous batching"] = continuous_rate(model, many), continuous_rate(model, one[:1])
        del model, layers
        bare = Bare(folder, dtype, device)
        bare.rate(warm, clients)
        rates["Headrace"] = bare.rate(many, clients), bare.rate(one, 1)
        del bare
    for name, (together, alone) in rates.items():
        print(f"{shape}, {dtype}, {name}: {together:.0f} tokens/s for {clients} clients, {alone:.0f} for one")
    share = step_bytes * rates["Headrace"][1] / bandwidth(device)
    print(f"{shape}: one stream reads at {share:.0%} of the memory's bandwidth")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.gpu")
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["llama-1b", "t5-large"])
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--dtype", default="bfloat16")
    parser.add_argument("--clients", type=int, default=64)
    arguments = parser.parse_args()
    for chosen in arguments.shapes:
        compare(chosen, arguments.device, arguments.dtype, arguments.clients)
