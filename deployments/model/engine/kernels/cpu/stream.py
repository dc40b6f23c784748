"""Where the kernels send their calls: to the threads at once, or into a recording of a whole forward pass.

A recording is to a CPU what a CUDA graph is to a GPU, but one serves any number of rows up to its capacity.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.model.engine.kernels.cpu import team
from deployments.model.engine.kernels.cpu.arena import Arena
from deployments.model.engine.kernels.reference import Body, Step
from deployments.model.engine.layout import Layout

_FEWEST_ROWS = 128
# What an operation reads of a layout. An array stands for its address.
Description = tuple[int | NDArray[np.int64] | Tensor, ...]


class _Described:
    def __init__(self, describe: Callable[..., Description], layout: Layout, *more: int) -> None:
        self._describe, self._more = describe, more
        self.fields = np.array(self._addresses(layout), np.int64)

    def refill(self, layout: Layout) -> None:
        self.fields[:] = self._addresses(layout)

    def _addresses(self, layout: Layout) -> list[int]:
        self._kept_alive = self._describe(layout, *self._more)
        return [
            part
            if isinstance(part, int)
            else part.data_ptr()
            if isinstance(part, Tensor)
            else part.ctypes.data
            for part in self._kept_alive
        ]


class Stream:
    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads
        self._recording: _Recording | None = None

    def empty(self, rows: int, width: int) -> Tensor:
        return self._recording.empty(rows, width) if self._recording else torch.empty(rows, width)

    def launch(self, rows: int, *calls: team.Call) -> None:
        if self._recording:
            self._recording.calls += calls
        else:
            team.run(team.as_table(calls), rows, self.num_threads)

    def address_of(self, describe: Callable[..., Description], layout: Layout, *more: int) -> int:
        """Of `describe(layout, *more)`, while the layout lives. A recording writes it anew for each step."""
        if (key := (describe, more)) not in layout.described:
            layout.described[key] = _Described(describe, layout, *more)
        return layout.described[key].fields.ctypes.data

    def recorded(self, body: Body) -> Body:
        recording: _Recording | None = None

        def replay(x: Tensor, step: Step) -> Tensor:
            nonlocal recording
            if not recording or len(x) > recording.capacity:
                fresh = self._recording = _Recording(x, step)
                try:
                    fresh.finish(body)
                finally:
                    self._recording = None
                recording = fresh
            return recording.replay(x, step, self.num_threads)

        return replay


class _Recording:
    """The calls of a body that uses nothing but the stream's kernels, and the buffers that they name."""

    def __init__(self, x: Tensor, step: Step) -> None:
        self.capacity = max(1 << (len(x) - 1).bit_length(), _FEWEST_ROWS)
        self.calls: list[team.Call] = []
        self._arena, self._free = Arena(), defaultdict[tuple[int, int], list[Tensor]](list)
        self._inputs = [self.empty(self.capacity, given.shape[1]) for given in (x, *(step.rotation or ()))]
        self._step = step._replace(rotation=step.rotation and (self._inputs[1], self._inputs[2]))

    def empty(self, rows: int, width: int) -> Tensor:
        """A buffer is used again once Python has let go of it, so all layers share a few."""
        if not (free := self._free[rows, width]):
            free.append(self._arena.empty((rows, width), torch.float32))
        lease = (buffer := free.pop()).numpy()
        weakref.finalize(lease, free.append, buffer)
        return torch.from_numpy(lease)

    def finish(self, body: Body) -> None:
        self._result = body(self._inputs[0], self._step)
        self._table = team.as_table(self.calls)

    def replay(self, x: Tensor, step: Step, num_threads: int) -> Tensor:
        rows = len(x)
        for buffer, given in zip(self._inputs, (x, *(step.rotation or ())), strict=True):
            buffer[:rows] = given
        for recorded, new in (self._step.layout, step.layout), (self._step.cross_layout, step.cross_layout):
            if recorded and new:
                for described in recorded.described.values():
                    described.refill(new)
        team.run(self._table, rows, num_threads)
        return self._result[:rows]
