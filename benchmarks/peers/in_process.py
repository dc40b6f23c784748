"""CTranslate2 and ONNX Runtime, as a program for their own environment. It takes MODEL DTYPE SEED."""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import ctranslate2
import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from transformers import AutoConfig, AutoTokenizer

from benchmarks import quality, workload
from devtools.paths import CACHE

THREADS = len(os.sched_getaffinity(0))


def rate(run: Callable[[Sequence[Any]], object], items: Sequence[Any], size: int, units: int) -> float:
    started = time.perf_counter()
    for first in range(0, len(items), size):
        run(items[first : first + size])
    return units / (time.perf_counter() - started)


def with_ctranslate2(name: str, dtype: str, seed: int) -> dict[str, Any]:
    checkpoint, folder = workload.CHECKPOINTS[name], CACHE / f"ctranslate2-{name}"
    if not (folder / "model.bin").exists():
        ctranslate2.converters.TransformersConverter(checkpoint).convert(
            str(folder), quantization="float32", force=True
        )
    tokenizer, is_seq2seq = AutoTokenizer.from_pretrained(checkpoint), name == "flan-t5-small"
    model = (ctranslate2.Translator if is_seq2seq else ctranslate2.Generator)(
        str(folder), compute_type=dtype, intra_threads=THREADS
    )

    def pieces(tasks: list[workload.Task]) -> list[tuple[list[str], int]]:
        return [
            (tokenizer.convert_ids_to_tokens(tokenizer.encode(task.prompt)), task.new_tokens)
            for task in tasks
        ]

    def timed(tasks: list[tuple[list[str], int]], size: int, beams: int = 1) -> float:
        def run(batch: Sequence[tuple[list[str], int]]) -> None:
            prompts, count = [prompt for prompt, _ in batch], max(count for _, count in batch)
            if is_seq2seq:
                model.translate_batch(
                    prompts, beam_size=beams, min_decoding_length=count, max_decoding_length=count
                )
            else:
                model.generate_batch(
                    prompts, min_length=count, max_length=count, include_prompt_in_result=False
                )

        return rate(run, tasks, size, sum(count for _, count in tasks))

    def sorted_by_output(count: int) -> list[tuple[list[str], int]]:
        return sorted(pieces(workload.generation(seed, count)), key=lambda task: task[1])

    timed(pieces(workload.generation(seed + 1, 2, new_tokens=(4, 4))), 2)
    figures: dict[str, Any] = {"one client": timed(pieces(workload.single(seed + 2))[:3], 1)}
    if is_seq2seq:
        figures["32 clients"] = timed(sorted_by_output(128), 32)
        if dtype == "float32":
            figures["4 beams"] = timed(sorted_by_output(64), 16, beams=4)
    elif dtype == "int8":
        # It cannot batch prompts of different lengths well, so it gets its best case: all of the mean length.
        tasks = pieces(workload.generation(seed))
        length, count = (
            round(float(np.mean(sizes))) for sizes in zip(*((len(p), n) for p, n in tasks), strict=True)
        )
        figures["32 clients"] = timed([((prompt * length)[:length], count) for prompt, _ in tasks[:64]], 32)
    if dtype == "int8":
        figures["likeliest"] = [
            {int(i): float(row[i]) for i in np.argsort(-row)[: quality.TOP]}
            for row in log_probabilities(model, tokenizer, name)
        ]
    return figures


def log_probabilities(model: Any, tokenizer: Any, name: str) -> Iterator[Any]:
    if isinstance(model, ctranslate2.Generator):
        for ids in quality.passages(name):
            yield from np.array(model.forward_batch([ids], return_log_probs=True))[0, :-1]
        return
    # Its converter takes Flan-T5's head for a tied one, and scales the logits down.
    unscale = AutoConfig.from_pretrained(workload.CHECKPOINTS[name]).d_model ** 0.5
    for source in map(tokenizer.convert_ids_to_tokens, quality.sources(name)):
        (result,) = model.translate_batch(
            [source], beam_size=1, min_decoding_length=0, max_decoding_length=1, return_logits_vocab=True
        )
        logits = np.array(result.logits[0][0]).ravel() * unscale
        yield logits - np.logaddexp.reduce(logits)


def with_onnx_runtime(seed: int) -> dict[str, Any]:
    tokenizer, options = (
        AutoTokenizer.from_pretrained(workload.CHECKPOINTS["minilm"]),
        onnxruntime.SessionOptions(),
    )
    options.intra_op_num_threads = THREADS
    session = onnxruntime.InferenceSession(
        hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), options
    )

    def run(batch: Sequence[str]) -> object:
        inputs = dict(tokenizer(list(batch), padding=True, return_tensors="np", return_token_type_ids=True))
        sums = (session.run(None, inputs)[0] * inputs["attention_mask"][..., None]).sum(1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)

    texts = sorted(workload.embedding(seed), key=lambda text: len(tokenizer.encode(text)))
    return {
        "32 texts a request": max(rate(run, texts, size, len(texts)) for size in (8, 32) * workload.PASSES)
    }


if __name__ == "__main__":
    model_name, precision, number = sys.argv[1], sys.argv[2], int(sys.argv[3])
    print(
        json.dumps(
            with_onnx_runtime(number)
            if model_name == "minilm"
            else with_ctranslate2(model_name, precision, number)
        )
    )
