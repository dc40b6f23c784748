"""transformers' `generate` on padded batches, in a process of its own: prints tokens per second."""

import sys
import time

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from benchmarks import workload


@torch.inference_mode()
def main(checkpoint: str, seed: int, batch_size: int) -> None:
    is_seq2seq = AutoConfig.from_pretrained(checkpoint).is_encoder_decoder
    auto = AutoModelForSeq2SeqLM if is_seq2seq else AutoModelForCausalLM
    model = auto.from_pretrained(checkpoint, dtype=torch.float32)
    model.generation_config.eos_token_id = None
    tokenizer = AutoTokenizer.from_pretrained(checkpoint, padding_side="right" if is_seq2seq else "left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token

    def run(batch: list[workload.Task]) -> None:
        inputs = tokenizer([task.prompt for task in batch], padding=True, return_tensors="pt")
        longest = max(task.new_tokens for task in batch)
        output = model.generate(
            **inputs, max_new_tokens=longest, do_sample=False, pad_token_id=tokenizer.pad_token_id
        )
        tokenizer.batch_decode(output, skip_special_tokens=True)

    run(workload.generation(seed + 1, batch_size, new_tokens=(4, 4)))
    tasks = workload.generation(seed)
    started = time.perf_counter()
    for first in range(0, len(tasks), batch_size):
        run(tasks[first : first + batch_size])
    print(sum(task.new_tokens for task in tasks) / (time.perf_counter() - started))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
