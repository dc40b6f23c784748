"""Runs an engine on a thread of its own, for callers on an event loop."""

import asyncio
import logging
import queue
import threading
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass, field

import torch

from deployments.model.engine.engine import Engine
from deployments.model.engine.sequence import Job
from deployments.shared.errors import HeadraceError, Unavailable
from deployments.shared.messages import Completion, Generation

logger = logging.getLogger("ray.serve")

_Command = tuple[Callable[[Engine, Job], None], Job]
_Update = tuple[Job, list[Completion], HeadraceError | None, bool]


@dataclass
class _Inbox:
    """A job's output that its caller has not taken yet. The job's own length bounds it."""

    parts: list[Completion] = field(default_factory=list)
    error: HeadraceError | None = None
    ended: bool = False
    filled: asyncio.Event = field(default_factory=asyncio.Event)


class EngineThread:
    """The engine loads on that thread too, so that the process has one OpenMP team."""

    def __init__(self, load: Callable[[], Engine]) -> None:
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[_Command | None] = queue.SimpleQueue()
        self._inboxes: dict[Job, _Inbox] = {}
        self._failure: HeadraceError | None = None
        self.loaded: asyncio.Future[None] = self._loop.create_future()
        self._thread = threading.Thread(target=self._main, args=(load,), name="engine", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._failure:
            raise self._failure

    async def stop(self) -> None:
        self._commands.put(None)
        await asyncio.to_thread(self._thread.join)

    async def run(self, generation: Generation, stream: bool) -> AsyncGenerator[list[Completion]]:
        """Yields all that is waiting each time. Closing the generator cancels the job."""
        self.check()
        job = Job(generation, stream)
        inbox = self._inboxes[job] = _Inbox()
        self._commands.put((Engine.add, job))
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
                self._commands.put((Engine.cancel, job))

    @torch.inference_mode()
    def _main(self, load: Callable[[], Engine]) -> None:
        try:
            engine = load()
        except Exception as error:
            self._loop.call_soon_threadsafe(self.loaded.set_exception, error)
            return
        self._loop.call_soon_threadsafe(self.loaded.set_result, None)
        try:
            self._serve(engine)
        except Exception:
            logger.exception("The engine has stopped")
            self._loop.call_soon_threadsafe(self._fail_all, Unavailable("The model's engine has stopped"))

    def _serve(self, engine: Engine) -> None:
        while True:
            if engine.has_work and self._commands.empty():
                self._publish(engine.step())
            elif command := self._commands.get():
                action, job = command
                action(engine, job)
                if job.error:
                    self._publish([job])
            else:
                return

    def _publish(self, jobs: list[Job]) -> None:
        """Wakes the event loop once for a whole step."""
        updates = [(job, job.output, job.error, not job.unfinished) for job in jobs]
        for job in jobs:
            job.output = []
        if updates:
            self._loop.call_soon_threadsafe(self._deliver, updates)

    def _deliver(self, updates: list[_Update]) -> None:
        for job, parts, error, ended in updates:
            if inbox := self._inboxes.get(job):
                inbox.parts += parts
                inbox.error, inbox.ended = error, ended
                inbox.filled.set()

    def _fail_all(self, error: HeadraceError) -> None:
        self._failure = error
        self._deliver([(job, [], error, True) for job in self._inboxes])
