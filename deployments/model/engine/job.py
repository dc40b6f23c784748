"""A request inside an engine, and what every engine offers."""

import time
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

from deployments.shared.errors import HeadraceError
from deployments.shared.messages import Analysis, Generation

W = TypeVar("W", Generation, Analysis)


@dataclass(eq=False)
class Job(Generic[W]):
    work: W
    stream: bool = False
    # The engine fills these. Its caller takes `output` between steps.
    output: list[Any] = field(default_factory=list)
    error: HeadraceError | None = None
    unfinished: list[Any] = field(default_factory=list)
    num_generated: int = 0
    arrived: float = field(default_factory=time.monotonic)
    scheduled: float | None = None
    first_token: float | None = None


class Load(NamedTuple):
    batch_size: int  # sequences in the last step
    cache_use: float = 0


class Engine(Protocol):
    """Not thread safe. Call it on one thread, in torch's inference mode."""

    @property
    def has_work(self) -> bool: ...

    @property
    def load(self) -> Load: ...

    def add(self, job: Job) -> None:
        """Takes the job on, or sets its error."""

    def cancel(self, job: Job) -> None: ...

    def step(self) -> list[Job]:
        """Does a little work, and returns the jobs that have output or have ended."""
