"""What the libraries do in process, without a server: `python -m benchmarks.baseline MODEL DTYPE SEED`."""

import json
import sys
import time
from collections.abc import Sequence
from typing import Any

import torch
import transformers

from benchmarks import workload


def load(checkpoint: str, dtype: str, device: str = "cpu") -> Any:
    is_seq2seq = transformers.AutoConfig.from_pretrained(checkpoint).is_encoder_decoder
    auto = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(checkpoint, dtype=getattr(torch, dtype)).to(device)
    model.generation_config.eos_token_id = None
    return model


def padded_rate(model: Any, tasks: Sequence[tuple[list[int], int]], batch_size: int) -> float:
    """`generate` on padded batches, in order of arrival. Only the tokens that were asked for count."""
    side = "right" if model.config.is_encoder_decoder else "left"
    started = time.perf_counter()
    for first in range(0, len(tasks), batch_size):
        prompts, counts = zip(*tasks[first : first + batch_size], strict=True)
        ids = torch.nn.utils.rnn.pad_sequence(list(map(torch.tensor, prompts)), True, -1, side).to(
            model.device
        )
        output = model.generate(
            ids.clamp(min=0),
            attention_mask=(ids >= 0).long(),
            max_new_tokens=max(counts),
            do_sample=False,
            pad_token_id=0,
        )
        output.tolist()  # waits for the device
    return sum(count for _, count in tasks) / (time.perf_counter() - started)


@torch.inference_mode()
def main(name: str, dtype: str, seed: int) -> dict[str, float]:
    checkpoint = workload.CHECKPOINTS[name]
    if name == "minilm":
        from sentence_transformers import SentenceTransformer

        encoder, texts = SentenceTransformer(checkpoint, device="cpu"), workload.embedding(seed)
        encoder.encode(texts[:32])
        started = time.perf_counter()
        encoder.encode(texts)
        return {"32 texts a request": len(texts) / (time.perf_counter() - started)}
    model, tokenizer = load(checkpoint, dtype), transformers.AutoTokenizer.from_pretrained(checkpoint)
    tasks = [(tokenizer.encode(task.prompt), task.new_tokens) for task in workload.generation(seed)]
    padded_rate(model, [(prompt, 2) for prompt, _ in tasks[:4]], 4)
    sizes = (64, 128) if model.config.is_encoder_decoder else (32, 64)
    return {"32 clients": max(padded_rate(model, tasks[: max(size, 64)], size) for size in sizes)}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
