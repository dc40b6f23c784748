"""The engine of an encoder: all callers' segments are packed into batches limited by tokens."""

import time
from collections import deque
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from deployments.model.engine.encoders.network import StockEncoder
from deployments.model.engine.encoders.readouts import READOUTS, Reader, Reading, require_masks
from deployments.model.engine.isolation import isolated
from deployments.model.engine.job import Job, Load
from deployments.model.engine.sampler import NOT_FINITE
from deployments.model.engine.scheduler import serving_order
from deployments.shared.cards import Head
from deployments.shared.errors import InferenceFailed, public
from deployments.shared.messages import Priority, Segment


@dataclass(eq=False)
class _Progress:
    """A job's segments are computed in order, and each input is read as soon as it is whole."""

    job: Job
    pending: deque[Segment]
    outputs: list[Tensor]
    results: list[object]


class EncoderEngine:
    def __init__(self, encoder: StockEncoder, reader: Reader, token_budget: int) -> None:
        self.encoder, self._reader, self._token_budget = encoder, reader, token_budget
        self._queues: dict[Priority, dict[Job, _Progress]] = {priority: {} for priority in Priority}
        self._num_steps = 0
        self.load = Load(0)

    @property
    def has_work(self) -> bool:
        return any(self._queues.values())

    def add(self, job: Job) -> None:
        pending = deque(segment for segments in job.work.segments for segment in segments)
        with isolated(job):
            if self.encoder.head is Head.MASK:
                for segment in pending:
                    require_masks(self._reader, segment)
            job.unfinished = [_Progress(job, pending, [], [])]
            self._queues[job.work.priority][job] = job.unfinished[0]

    def cancel(self, job: Job) -> None:
        self._queues[job.work.priority].pop(job, None)
        job.unfinished = []

    def step(self) -> list[Job]:
        batch = self._take()
        self.load = Load(len(batch))
        progresses = dict.fromkeys(progress for progress, _ in batch)
        try:
            order = sorted(range(len(batch)), key=lambda i: len(batch[i][1].token_ids) > 1)
            outputs = dict(zip(order, self.encoder([batch[i][1] for i in order]), strict=True))
            for index, (progress, _) in enumerate(batch):
                progress.outputs.append(outputs[index].float().cpu())
        except Exception as error:
            if isinstance(error, torch.OutOfMemoryError) and len(batch) > 1:
                self._back_off(batch)
                return []
            failure = public(error)
            for progress in progresses:
                progress.job.error = failure
        for progress in progresses:
            if not progress.job.error:
                with isolated(progress.job):
                    self._read(progress)
        ended = [progress.job for progress in progresses if progress.job.error or progress.job.output]
        for job in ended:
            self.cancel(job)
        return ended

    def _take(self) -> list[tuple[_Progress, Segment]]:
        """One class's segments, so that a live batch waits for no background work but the one under way."""
        self._num_steps += 1
        queue = next(filter(None, map(self._queues.get, serving_order(self._num_steps))))
        batch: list[tuple[_Progress, Segment]] = []
        budget = self._token_budget
        for job, progress in list(queue.items()):
            job.scheduled = job.scheduled or time.monotonic()
            while progress.pending and (not batch or len(progress.pending[0].token_ids) <= budget):
                budget -= len(progress.pending[0].token_ids)
                batch.append((progress, progress.pending.popleft()))
            if progress.pending:
                # To the back, so that a large job holds up no small one.
                if batch[0][0] is progress:
                    queue[job] = queue.pop(job)
                break
        return batch

    def _read(self, progress: _Progress) -> None:
        analysis, results = progress.job.work, progress.results
        while len(results) < len(analysis.inputs):
            segments = analysis.segments[len(results)]
            if len(progress.outputs) < len(segments):
                return
            outputs, progress.outputs = progress.outputs[: len(segments)], progress.outputs[len(segments) :]
            if not all(np.isfinite(output.numpy()).all() for output in outputs):
                raise InferenceFailed(NOT_FINITE)
            reading = Reading(analysis.inputs[len(results)], analysis.options, segments, outputs)
            results.append(READOUTS[analysis.task](self._reader, reading))
        progress.job.output = results

    def _back_off(self, batch: list[tuple[_Progress, Segment]]) -> None:
        torch.cuda.empty_cache()
        self._token_budget = sum(len(segment.token_ids) for _, segment in batch) // 2
        for progress, segment in reversed(batch):
            progress.pending.appendleft(segment)
