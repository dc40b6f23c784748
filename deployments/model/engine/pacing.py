"""Which streams send their waiting tokens after a step.

On a CPU, sending one chunk takes about as long as computing a token, and on the same cores.
"""

import time

from deployments.model.engine.job import Job

CHUNKS_PER_S = 100  # of the engine's time, over all streams
LONGEST_WAIT_S = 0.4


class Pacer:
    def __init__(self) -> None:
        self._waiting: dict[Job, float] = {}  # longest first
        self._begun: set[Job] = set()

    def due(self, jobs: list[Job], step_s: float) -> list[Job]:
        """First and last chunks go at once, and so does every token of a lone stream."""
        now, due = time.monotonic(), []
        for job in jobs:
            if job.error or not job.unfinished or job not in self._begun:
                self.forget(job)
                due.append(job)
                if job.unfinished:
                    self._begun.add(job)
            else:
                self._waiting.setdefault(job, now)
        allowed = max(1, round(step_s * CHUNKS_PER_S))
        for place, (job, since) in enumerate(list(self._waiting.items())):
            if place >= allowed and now - since < LONGEST_WAIT_S:
                break
            del self._waiting[job]
            due.append(job)
        return due

    def forget(self, job: Job) -> None:
        self._waiting.pop(job, None)
        self._begun.discard(job)
