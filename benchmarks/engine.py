"""The engine alone, with no server around it: `python -m benchmarks.engine MODEL DTYPE SEED`."""

import atexit
import gc
import json
import sys
import time
import timeit
from collections.abc import Sequence
from itertools import islice
from typing import Any

import torch

from benchmarks import quality, workload
from deployments.model.engine.job import Job
from deployments.model.engine.loading import load_engine
from deployments.shared import options
from deployments.shared.cards import Resources
from deployments.shared.messages import GenerationRequest, Priority, TaskRequest, Token
from deployments.shared.preparing import Preparer
from deployments.shared.settings import ModelSettings
from graph.checkpoints import read_card


class Bare:
    def __init__(self, checkpoint: str, dtype: str, device: str = "cpu") -> None:
        settings = ModelSettings.model_validate(
            {
                "model": checkpoint,
                "dtype": dtype,
                "cache_gib": workload.CACHE_GIB if device == "cpu" else None,
                "speculative_tokens": 0,
            }
        )
        self.card = read_card(settings)
        self._engine, self._preparer = (
            load_engine(self.card, settings, Resources(device)),
            Preparer(self.card),
        )

    def run(self, requests: Sequence[Any], clients: int) -> list[Job]:
        remaining, jobs, running = iter(requests), list[Job](), list[Job]()
        while True:
            running = [job for job in running if job.unfinished]
            for request in islice(remaining, clients - len(running)):
                work: Any = self._preparer.prepare(request, Priority.LIVE)
                self._engine.add(job := Job(work))
                running.append(job)
                jobs.append(job)
            if not running:
                break
            self._engine.step()
        if errors := [job.error for job in jobs if job.error]:
            raise errors[0]
        return jobs

    def generation(self, prompt: Any, **given: Any) -> GenerationRequest:
        return GenerationRequest(self.card, [prompt], options.validate(given))

    def rate(self, tasks: Sequence[Any], clients: int, **given: Any) -> float:
        """`tasks` holds pairs of a prompt and its number of new tokens."""
        requests = [
            self.generation(prompt, max_new_tokens=count, ignore_eos=True, **given) for prompt, count in tasks
        ]
        started = time.perf_counter()
        self.run(requests, clients)
        return sum(count for _, count in tasks) / (time.perf_counter() - started)


@torch.inference_mode()
def main(name: str, dtype: str, seed: int) -> dict[str, Any]:
    bare = Bare(workload.CHECKPOINTS[name], dtype)
    gc.freeze()  # as Serve does once a replica has started
    atexit.register(gc.unfreeze)
    if not bare.card.generates:
        texts = workload.embedding(seed)
        requests = [TaskRequest(bare.card, "embedding", texts[i : i + 32]) for i in range(0, len(texts), 32)]
        seconds = timeit.repeat(lambda: bare.run(requests, 4), gc.enable, repeat=workload.PASSES, number=1)
        return {"32 texts a request": len(texts) / min(seconds)}
    bare.rate(workload.warm_up(seed), 32)
    figures: dict[str, Any] = {
        "32 clients": bare.rate(workload.generation(seed), 32),
        "one client": bare.rate(workload.single(seed + 2), 1),
    }
    if name == "flan-t5-small" and dtype == "float32":
        figures["4 beams"] = bare.rate(workload.generation(seed, 64), 32, num_beams=4)
    if name == "smollm2" and dtype != "int8":
        figures["shared prompt"] = bare.rate(workload.behind_a_shared_prompt(seed), 32)
    if dtype != "float32":
        figures["likeliest"] = [
            {other.id: other.logprob for other in own.alternatives} for own in scored(bare, name)
        ]
    return figures


def scored(bare: Bare, name: str) -> list[Token]:
    if bare.card.is_encoder_decoder:
        firsts = [
            bare.generation(ids, max_new_tokens=1, logprobs=quality.TOP) for ids in quality.sources(name)
        ]
        return [job.output[0].tokens[0] for job in bare.run(firsts, 1)]
    scoring = [
        bare.generation(ids, max_new_tokens=0, prompt_logprobs=True, logprobs=quality.TOP)
        for ids in quality.passages(name)
    ]
    return [token for job in bare.run(scoring, 1) for token in job.output[0].prompt_tokens[1:]]


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1], sys.argv[2], int(sys.argv[3]))))
