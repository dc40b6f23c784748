"""Runs a list of operations on all threads, with no Python and no OpenMP barrier between them.

Every thread calls every operation, which takes `items` of work until there are none. An operation
is over when its items are, not when each thread has passed it: a thread that another process has displaced
holds up the rest only while it has an item in hand.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numpy.typing import NDArray

from deployments.model.engine.kernels.cpu import simd
from deployments.model.engine.kernels.cpu.simd import I32, I64, VECTOR_BYTES

SCRATCH_BYTES = 2**15  # each thread's own
_MOST_ARGUMENTS = 14
_LINE = VECTOR_BYTES  # of the cache: two threads' counters must not share one
# About a millisecond. Sleeping sooner, or moving the thread that lost its core, only cost speed.
_SPINS_BEFORE_SLEEP = 60_000

Call = list[int]


class Operation:
    """A kernel whose arguments are a worker, the step's number of rows, and more whole numbers."""

    def __init__(self, function: Callable[..., None]) -> None:
        self._function = function

    @cached_property
    def _compiled(self) -> Any:
        parameters = [numba.int64] * len(inspect.signature(self._function).parameters)
        return numba.cfunc(numba.void(*parameters), **simd.OPTIONS)(self._function)

    def __call__(self, *arguments: int) -> Call:
        """The call, to be run later. C lets a function ignore arguments after its own."""
        return [self._compiled.address, *arguments, *[0] * (_MOST_ARGUMENTS - len(arguments))]


def as_table(calls: Sequence[Call]) -> NDArray[np.int64]:
    return np.array(calls, np.int64)


@simd.kernel(parallel=True)
def run(calls: NDArray, rows: int, num_threads: int) -> None:
    # For each call: the items that are done, then those taken from each thread's share.
    call_bytes = (1 + num_threads) * _LINE
    counters = np.zeros(len(calls) * call_bytes + _LINE, np.uint8)
    workers = np.empty(num_threads * (_LINE + SCRATCH_BYTES) + _LINE, np.uint8)
    first_counter, first_worker, table = simd.aligned(counters), simd.aligned(workers), calls.ctypes.data
    for index in numba.prange(num_threads):
        thread = np.int64(index)
        worker = first_worker + thread * (_LINE + SCRATCH_BYTES)
        _work(worker, thread, num_threads, first_counter, np.int64(table), len(calls), rows)
    simd.keep_alive(counters)
    simd.keep_alive(workers)


@simd.kernel()
def _work(
    worker: int, thread: int, num_threads: int, counters: int, calls: int, count: int, rows: int
) -> None:
    """A worker is the address of the thread's number, the team's size and the call's counters."""
    state = simd.integers(worker, 3)
    for call in range(count):
        state[0], state[1], state[2] = thread, num_threads, counters + call * (1 + num_threads) * _LINE
        _invoke(calls + 8 * (1 + _MOST_ARGUMENTS) * call, worker, rows)


@simd.kernel(cache=False)  # numba cannot call a generator that came from its cache
def items(worker: int, num_items: int) -> Iterator[int]:
    """Those of the thread's own share, then any left of the others'. It ends when all are done."""
    thread, num_threads, done = _read(worker), _read(worker + 8), _read(worker + 16)
    num_taken = 0
    for share in range(thread, thread + num_threads):
        owner = share % num_threads
        # Rounded up, so that a lone item is the first thread's.
        first, last = -(-owner * num_items // num_threads), -(-(owner + 1) * num_items // num_threads)
        taken = done + (1 + owner) * _LINE
        while first + _read(taken) < last:
            item = first + _add(taken, 1)
            if item < last:
                num_taken += 1
                yield item
    if num_taken:
        _add(done, num_taken)
    _await(done, num_items)


@simd.kernel()
def _await(done: int, num_items: int) -> None:
    spins = 0
    while _read(done) < num_items:
        spins += 1
        if spins < _SPINS_BEFORE_SLEEP:
            _pause()
        else:
            _sleep()


@simd.kernel(forceinline=True)
def scratch(worker: int) -> int:
    return worker + _LINE


@simd.kernel(forceinline=True)
def thread_of(worker: int) -> int:
    return _read(worker)


@simd.instruction(numba.void, numba.int64, numba.int64, numba.int64)
def _invoke(builder: Any, call: Any, worker: Any, rows: Any) -> None:
    fields = simd.pointer(builder, call, I64)
    address, *arguments = (builder.load(builder.gep(fields, [I64(i)])) for i in range(1 + _MOST_ARGUMENTS))
    function = ir.FunctionType(ir.VoidType(), [I64] * (2 + _MOST_ARGUMENTS))
    builder.call(simd.pointer(builder, address, function), [worker, rows, *arguments])


@simd.instruction(numba.int64, numba.int64, numba.int64)
def _add(builder: Any, counter: Any, amount: Any) -> Any:
    return builder.atomic_rmw("add", simd.pointer(builder, counter, I64), amount, "acq_rel")


@simd.instruction(numba.int64, numba.int64)
def _read(builder: Any, counter: Any) -> Any:
    return builder.load_atomic(simd.pointer(builder, counter, I64), "acquire", 8, typ=I64)


@simd.instruction(numba.void)
def _pause(builder: Any) -> None:
    simd.call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@simd.instruction(numba.void)
def _sleep(builder: Any) -> None:
    simd.call(builder, "usleep", I32, I32(1))
