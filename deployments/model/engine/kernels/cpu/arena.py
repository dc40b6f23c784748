"""Memory on huge pages, where the system has them: a stream of weights outruns a TLB of small ones."""

import math
import mmap
from contextlib import suppress

import torch
from torch import Tensor

from deployments.model.engine.kernels.cpu.simd import VECTOR_BYTES


class Arena:
    """Nothing is given back until all that shares its mapping has gone."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        # A vector load may run a little past the end of a tensor.
        padded = (size // VECTOR_BYTES + 3) * VECTOR_BYTES
        if padded > len(self._free):
            memory = mmap.mmap(-1, max(padded, 2**28), flags=mmap.MAP_PRIVATE)
            with suppress(AttributeError, OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
            self._free = torch.frombuffer(memory, dtype=torch.uint8)
        taken, self._free = self._free[:size], self._free[padded:]
        return taken.view(dtype).view(shape)
