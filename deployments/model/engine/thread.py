"""Runs an engine on a thread of its own, for callers on an event loop."""

import asyncio
import logging
import queue
import threading
import time
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from deployments.model.engine.job import Engine, Job, Load
from deployments.model.engine.pacing import Pacer
from deployments.model.engine.turns import Turns
from deployments.shared.errors import HeadraceError, ReplicaDied, Unavailable

logger = logging.getLogger("ray.serve")

_Update = tuple[Job, list[Any], HeadraceError | None, bool]


@dataclass
class _Inbox:
    """A job's output that its caller has not taken yet. The job's own length bounds it."""

    parts: list[Any] = field(default_factory=list)
    error: HeadraceError | None = None
    ended: bool = False
    filled: asyncio.Event = field(default_factory=asyncio.Event)


class EngineThread:
    """The engine loads on that thread too, so that the process has one OpenMP team."""

    def __init__(
        self, load: Callable[[], Engine], pacer: Pacer | None = None, turns: Turns | None = None
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self._pacer, self._turns = pacer, turns
        self._commands: queue.SimpleQueue[tuple[Job, bool]] = queue.SimpleQueue()  # with "is wanted"
        self._inboxes: dict[Job, _Inbox] = {}
        self._failure: HeadraceError | None = None
        self._stepping_since: float | None = None
        self.load = Load(0)
        self.loaded: asyncio.Future[None] = self._loop.create_future()
        threading.Thread(target=self._main, args=(load,), name="engine", daemon=True).start()

    def check(self, stuck_after_s: float) -> None:
        since = self._stepping_since
        if since is not None and time.monotonic() - since > stuck_after_s:
            self._fail_all(f"The model's engine has been in one step for over {stuck_after_s:g} s")
        if self._failure:
            raise self._failure

    async def run(self, job: Job) -> AsyncGenerator[list[Any]]:
        """Yields all the output that is waiting each time. Closing the generator cancels the job."""
        if self._failure:  # this job had no part in it
            raise Unavailable(str(self._failure))
        inbox = self._inboxes[job] = _Inbox()
        self._commands.put((job, True))
        try:
            while not inbox.ended or inbox.filled.is_set():
                await inbox.filled.wait()
                inbox.filled.clear()
                if inbox.error:
                    raise inbox.error
                parts, inbox.parts = inbox.parts, []
                yield parts
        finally:
            del self._inboxes[job]
            if not inbox.ended:
                self._commands.put((job, False))

    @torch.inference_mode()
    def _main(self, load: Callable[[], Engine]) -> None:
        try:
            engine = load()
        except Exception as error:
            self._loop.call_soon_threadsafe(self.loaded.set_exception, error)
            return
        self._loop.call_soon_threadsafe(self.loaded.set_result, None)
        try:
            while True:
                self._turn(engine)
        except Exception:
            logger.exception("The engine has stopped")
            self._loop.call_soon_threadsafe(self._fail_all, "The model's engine has stopped")
        finally:
            if self._turns:
                self._turns.leave()

    def _turn(self, engine: Engine) -> None:
        if engine.has_work and self._turns:
            self._turns.take()
        if engine.has_work and self._commands.empty():
            started = self._stepping_since = time.monotonic()
            jobs = engine.step()
            self._stepping_since, self.load = None, engine.load
            self._publish(self._pacer.due(jobs, time.monotonic() - started) if self._pacer else jobs)
            return
        if not engine.has_work:
            self.load = Load(0)
            if self._turns:
                self._turns.leave()
        job, is_wanted = self._commands.get()
        if not is_wanted:
            engine.cancel(job)
            if self._pacer:
                self._pacer.forget(job)
            return
        engine.add(job)
        if not job.unfinished:
            self._publish([job])

    def _publish(self, jobs: list[Job]) -> None:
        """Wakes the event loop once for a whole step."""
        updates = [(job, job.output, job.error, not job.unfinished) for job in jobs]
        for job in jobs:
            job.output = []
        if updates:
            self._loop.call_soon_threadsafe(self._deliver, updates)

    def _deliver(self, updates: list[_Update]) -> None:
        for job, parts, error, ended in updates:
            if (inbox := self._inboxes.get(job)) and not inbox.ended:
                inbox.parts += parts
                inbox.error, inbox.ended = error, ended
                inbox.filled.set()

    def _fail_all(self, cause: str) -> None:
        """To its callers this replica is as good as dead, so they go on elsewhere."""
        self._failure = ReplicaDied(cause)
        self._deliver([(job, [], self._failure, True) for job in self._inboxes])
