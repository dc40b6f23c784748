from functools import cache

import torch

from deployments.model.engine.job import Job
from deployments.model.engine.loading import load_engine
from deployments.shared.cards import Resources
from deployments.shared.messages import GenerationRequest, Priority, join
from deployments.shared.options import validate
from deployments.shared.planning import plan, resolve_options
from deployments.shared.settings import ModelSettings
from graph.checkpoints import read_card
from tests.checkpoints import tokenizer


class Driver:
    """Steps a real engine by hand."""

    @torch.inference_mode()
    def __init__(self, checkpoint, kernels=None, device="cpu", **settings):
        self.checkpoint = checkpoint
        model = ModelSettings(model=checkpoint, **{"dtype": "float32"} | settings)
        self.card = read_card(model)
        self.engine = load_engine(self.card, model, Resources(device), kernels)

    def generation(self, prompts, priority=Priority.LIVE, **options):
        prompts = prompts if isinstance(prompts, tuple) else (prompts,)
        ids = [tokenizer(self.checkpoint).encode(p) if isinstance(p, str) else p for p in prompts]
        request = GenerationRequest(self.card, ids, validate(options))
        return plan(request, resolve_options(request), ids, priority)

    @torch.inference_mode()
    def add(self, prompts, stream=False, **options):
        """`prompts` is one prompt, as text or ids, or a tuple of them."""
        job = Job(self.generation(prompts, **options), stream)
        self.engine.add(job)
        return job

    @torch.inference_mode()
    def step(self, count=1):
        for _ in range(count):
            self.engine.step()

    def finish(self):
        while self.engine.has_work:
            self.step()

    def run(self, prompts, **options):
        job = self.add(prompts, **options)
        self.finish()
        if job.error:
            raise job.error
        return join(job.output)

    def one(self, prompt, **options):
        (completion,) = self.run(prompt, **options)
        return completion


driver = cache(Driver)


def tokens_of(job):
    assert job.error is None
    return [completion.token_ids for completion in join(job.output)]
