"""What a model replica tells Prometheus."""

import time

from ray.util.metrics import Counter, Gauge, Histogram

from deployments.model.engine.job import Job, Load

_SECONDS = [0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120]


class ModelMetrics:
    def __init__(self, model: str) -> None:
        def histogram(name: str, description: str) -> Histogram:
            return Histogram(f"headrace_{name}_seconds", description, _SECONDS, ("model",))

        self._tags = {"model": model}
        self._queue = histogram("queue", "From reaching the replica to the first step.")
        self._first_token = histogram("first_token", "From reaching the replica to the first token.")
        self._between_tokens = histogram("between_tokens", "A request's mean time from token to token.")
        self._tokens = Counter("headrace_tokens", "Tokens read and written.", ("model", "kind"))
        self._batch_size = Gauge("headrace_batch_size", "Sequences in the latest step.", ("model",))
        self._held = Gauge("headrace_held_sequences", "Sequences running or waiting.", ("model",))
        self._cache_use = Gauge("headrace_cache_use", "The share of the KV cache in use.", ("model",))

    def job_ended(self, job: Job) -> None:
        if job.scheduled:
            self._queue.observe(job.scheduled - job.arrived, self._tags)
            self._tokens.inc(job.work.num_tokens, self._tags | {"kind": "input"})
        if job.first_token:
            self._first_token.observe(job.first_token - job.arrived, self._tags)
            self._tokens.inc(job.num_generated, self._tags | {"kind": "output"})
            if (gaps := job.num_generated / job.work.num_sequences - 1) > 0:
                self._between_tokens.observe((time.monotonic() - job.first_token) / gaps, self._tags)

    def sample(self, load: Load, num_held: int) -> None:
        self._batch_size.set(load.batch_size, self._tags)
        self._cache_use.set(load.cache_use, self._tags)
        self._held.set(num_held, self._tags)
