"""The rate if a model's layers were all the work, at our products' best speed. It takes MODEL DTYPE SEED."""

import json
import re
import sys
import time

import torch
import transformers
from transformers.pytorch_utils import Conv1D

from benchmarks import workload
from deployments.model.engine.kernels import select_kernels

_READS_THE_SOURCE = re.compile(r"^encoder\.|EncDecAttention\.[kv]$")


def best_products(dtype: str) -> float:
    """Multiplications a second, on a layer that fits in the cache."""
    weight, x = torch.randn(1536, 768), torch.randn(120, 768)
    linear, seconds = select_kernels(torch.device("cpu"), dtype).linear(weight, None), []
    for _ in range(1000):
        started = time.perf_counter()
        linear(x)
        seconds.append(time.perf_counter() - started)
    return len(x) * weight.numel() / min(seconds)


@torch.inference_mode()
def main(name: str, dtype: str, seed: int) -> dict[str, float]:
    config = transformers.AutoConfig.from_pretrained(workload.CHECKPOINTS[name])
    encode = transformers.AutoTokenizer.from_pretrained(workload.CHECKPOINTS[name]).encode
    with torch.device("meta"):
        modules = transformers.AutoModel.from_config(config).named_modules()
    sizes = {
        path: module.weight.numel()
        for path, module in modules
        if isinstance(module, torch.nn.Linear | Conv1D) and not path.startswith("pooler.")
    }
    if name == "minilm":
        texts = workload.embedding(seed)
        work = sum(sizes.values()) * sum(len(encode(text)) for text in texts)
        return {"32 texts a request": len(texts) * best_products(dtype) / work}
    tasks = workload.generation(seed)
    read, written = sum(len(encode(task.prompt)) for task in tasks), sum(task.new_tokens for task in tasks)
    work = sum(
        size
        * (
            (read if _READS_THE_SOURCE.search(path) else written)
            if config.is_encoder_decoder
            else read + written
        )
        for path, size in sizes.items()
    )
    return {"32 clients": written * best_products(dtype) / work}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
