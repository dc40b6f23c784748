"""The engine of a model that generates: jobs join and leave between steps."""

import time
from typing import Any

from deployments.model.engine.batching import Batcher
from deployments.model.engine.detokenizer import Vocabulary
from deployments.model.engine.fallback import Fallback
from deployments.model.engine.job import Job, Load
from deployments.model.engine.sequence import Sequence
from deployments.shared.errors import public


class GenerationEngine:
    def __init__(self, model: Any, vocabulary: Vocabulary, batcher: Batcher | None) -> None:
        self.batcher = batcher
        self._model, self._vocabulary = model, vocabulary
        self._fallback = Fallback(model)
        self._batch_size = 0
        # Seconds that each has run, so that the two share the device evenly while both have work.
        self._spent: dict[Batcher | Fallback, float] = {lane: 0 for lane in (batcher, self._fallback) if lane}

    @property
    def has_work(self) -> bool:
        return any(lane.has_work for lane in self._spent)

    @property
    def load(self) -> Load:
        pool = self.batcher and self.batcher.scheduler.pool
        return Load(self._batch_size, 1 - pool.num_free / pool.num_blocks if pool else 0)

    def add(self, job: Job) -> None:
        generation = job.work
        indexes = [
            index for index in range(generation.num_sequences) if generation.sent.get(index, ()) is not None
        ]
        try:
            job.unfinished = [Sequence(job, index, self._model, self._vocabulary) for index in indexes]
            self._lane(job).add(job)
        except Exception as error:
            job.error, job.unfinished = public(error), []

    def cancel(self, job: Job) -> None:
        for sequence in job.unfinished:
            self._lane(job).remove(sequence)
        job.unfinished = []

    def step(self) -> list[Job]:
        lane = min((lane for lane in self._spent if lane.has_work), key=self._spent.__getitem__)
        started = time.monotonic()
        sequences = lane.step()
        # An idle lane saves up no time.
        self._spent = {other: max(spent, self._spent[lane]) for other, spent in self._spent.items()}
        self._spent[lane] += time.monotonic() - started

        self._batch_size = len(sequences)
        for sequence in sequences:
            sequence.job.scheduled = sequence.job.scheduled or started
            if sequence.job.error:
                self.cancel(sequence.job)
            elif sequence.finish_reason:
                lane.remove(sequence)
                sequence.job.unfinished.remove(sequence)
        return [
            job for job in dict.fromkeys(sequence.job for sequence in sequences) if job.output or job.error
        ]

    def _lane(self, job: Job) -> Batcher | Fallback:
        return self.batcher if self.batcher and self.batcher.can_run(job.work.options) else self._fallback
