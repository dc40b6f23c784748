"""One model's engine: jobs join and leave between steps."""

import time
from typing import Any

from deployments.model.engine.batching import Batcher
from deployments.model.engine.detokenizer import Vocabulary
from deployments.model.engine.fallback import Fallback
from deployments.model.engine.sequence import Job, Sequence
from deployments.shared.errors import public


class Engine:
    """Not thread safe. Call it on one thread, in torch's inference mode."""

    def __init__(self, model: Any, vocabulary: Vocabulary, batcher: Batcher | None) -> None:
        self.batcher = batcher
        self._model, self._vocabulary = model, vocabulary
        self._fallback = Fallback(model)
        # Seconds that each has run, so that the two share the device evenly while both have work.
        self._spent: dict[Batcher | Fallback, float] = {lane: 0 for lane in (batcher, self._fallback) if lane}

    @property
    def has_work(self) -> bool:
        return any(lane.has_work for lane in self._spent)

    def add(self, job: Job) -> None:
        """Takes the job on, or sets its error."""
        count = len(job.generation.prompts) * job.generation.options.num_return_sequences
        try:
            job.unfinished = [Sequence(job, index, self._model, self._vocabulary) for index in range(count)]
            self._lane(job).add(job)
        except Exception as error:
            job.error, job.unfinished = public(error), []

    def cancel(self, job: Job) -> None:
        for sequence in job.unfinished:
            self._lane(job).remove(sequence)
        job.unfinished = []

    def step(self) -> list[Job]:
        """Does a little work, and returns the jobs that have output or have ended."""
        lane = min((lane for lane in self._spent if lane.has_work), key=self._spent.__getitem__)
        started = time.monotonic()
        sequences = lane.step()
        # An idle lane saves up no time.
        self._spent = {other: max(spent, self._spent[lane]) for other, spent in self._spent.items()}
        self._spent[lane] += time.monotonic() - started

        for sequence in sequences:
            if sequence.job.error:
                self.cancel(sequence.job)
            elif sequence.finish_reason:
                lane.remove(sequence)
                sequence.job.unfinished.remove(sequence)
        return [
            job for job in dict.fromkeys(sequence.job for sequence in sequences) if job.output or job.error
        ]

    def _lane(self, job: Job) -> Batcher | Fallback:
        return self.batcher if self.batcher and job.generation.options.num_beams == 1 else self._fallback
