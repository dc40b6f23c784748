"""Lets the replicas that share a machine's cores use them in turn.

Each runs a thread on every core, and those threads wait for one another thousands of times a second.
Run at once, two replicas would spend most of their time waiting for a thread that the other displaced.
"""

import fcntl
import time
from pathlib import Path

_SLICE_S = 0.03


class Turns:
    """File locks, so that a replica which dies gives up its turn."""

    def __init__(self, stem: Path) -> None:
        self._queue, self._cores = (stem.with_suffix(suffix).open("a") for suffix in (".queue", ".cores"))
        self._since: float | None = None

    def take(self) -> None:
        """Call before each step. It gives way to a waiting replica once this one has had its slice."""
        if self._since is not None and time.monotonic() - self._since < _SLICE_S:
            return
        self.leave()
        # Whoever waits holds the queue's lock, so the one who has just left cannot slip back in first.
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        fcntl.flock(self._cores, fcntl.LOCK_EX)
        fcntl.flock(self._queue, fcntl.LOCK_UN)
        self._since = time.monotonic()

    def leave(self) -> None:
        fcntl.flock(self._cores, fcntl.LOCK_UN)
        self._since = None
