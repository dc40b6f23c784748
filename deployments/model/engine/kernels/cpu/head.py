"""An exact argmax over the vocabulary at a third of the cost: int8 shortlists, the real weights decide.

With x = (hidden - centre) / spread and w = weight * spread, a logit is x . w plus a constant of its token.
If x' and w' are their int8 roundings, Cauchy-Schwarz bounds the error of the estimate x' . w':

    |x . w - x' . w'|  <=  |x| |w - w'| + |x - x'| |w'|

A token is scored exactly unless its estimate plus that bound is below an exact score already found.
`centre` and `spread` only make the bound tight. Any values give the same token.
"""

from collections.abc import Callable

import numba
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from deployments.model.engine.kernels.cpu import simd
from deployments.model.engine.kernels.cpu.packing import INT8_GROUP, int8_scale, quantize
from deployments.model.engine.kernels.cpu.simd import LANES, load_first
from deployments.model.engine.kernels.reference import Head, Linear

_ROWS_AT_ONCE = 4096
# Past one token in this many, the full product is cheaper than scoring the shortlist.
_LONGEST_SHORTLIST = 16
_UNDECIDED = -1


class ShortlistHead(Head):
    def __init__(
        self, linear: Linear, weight: Tensor, bias: Tensor | None, in_int8: Callable[[Tensor, Tensor], Linear]
    ) -> None:
        """`linear` is the full product, which rounds its input to the type of `weight`."""
        super().__init__(linear)
        self._weight, self._in_int8 = weight.contiguous(), in_int8
        self._bias = torch.zeros(len(weight)) if bias is None else bias.float()
        self._estimate: Linear | None = None

    def calibrate(self, hidden: Tensor) -> None:
        self._centre = hidden.mean(0)
        # Half of a channel's size moves to the weights, so that neither side has outliers.
        sample = self._weight[:: max(1, len(self._weight) // _ROWS_AT_ONCE)].float()
        self._spread = ((hidden.std(0) + 1e-6) / (sample.square().mean(0).sqrt() + 1e-6)).sqrt()
        scaled, parts = self._weight * self._spread, []
        for rows, original in zip(
            scaled.split(_ROWS_AT_ONCE), self._weight.split(_ROWS_AT_ONCE), strict=True
        ):
            levels, scales = quantize(rows)
            rounded = levels * scales[:, None]
            constants = (original.double() @ self._centre.double()).float()
            parts.append((constants, (rows - rounded).norm(dim=1), rounded.norm(dim=1)))
        constants, self._errors, self._norms = map(torch.cat, zip(*parts, strict=True))
        self._estimate = self._in_int8(scaled, constants + self._bias)

    def argmax(self, hidden: Tensor) -> Tensor:
        if self._estimate is None:
            return super().argmax(hidden)
        hidden = hidden.to(self._weight.dtype).float()
        x = (hidden - self._centre) / self._spread
        estimates = self._estimate(x)
        weight = self._weight.view(torch.uint16) if self._weight.dtype == torch.bfloat16 else self._weight
        arrays = (
            tensor.numpy() for tensor in (estimates, x, self._errors, self._norms, hidden, weight, self._bias)
        )
        tokens = _decide(*arrays)
        if undecided := np.flatnonzero(tokens == _UNDECIDED).tolist():
            tokens[undecided] = super().argmax(hidden[undecided]).numpy()
        return torch.from_numpy(tokens)


@simd.kernel(parallel=True)
def _decide(
    estimates: NDArray,
    x: NDArray,
    errors: NDArray,
    norms: NDArray,
    hidden: NDArray,
    weight: NDArray,
    bias: NDArray,
) -> NDArray:
    chosen = np.empty(len(x), np.int64)
    for row in numba.prange(len(x)):
        chosen[row] = _decide_row(estimates[row], x[row], errors, norms, hidden[row], weight, bias)
    return chosen


@simd.kernel()
def _decide_row(
    ceilings: NDArray,
    x: NDArray,
    errors: NDArray,
    norms: NDArray,
    hidden: NDArray,
    weight: NDArray,
    bias: NDArray,
) -> int:
    norm, error = _norm_and_error(np.int64(x.ctypes.data), len(x))
    if not np.isfinite(norm):
        return _UNDECIDED
    size, address = len(ceilings), np.int64(ceilings.ctypes.data)
    peaks = np.empty(-(-size // LANES), np.float32)
    for token in range(size):
        ceilings[token] += norm * errors[token] + error * norms[token]
    for stretch in range(len(peaks)):
        count = size - stretch * LANES
        peaks[stretch] = simd.highest(
            simd.keep_first(load_first(address + 4 * LANES * stretch, count), count, -np.inf)
        )
    start = peaks.argmax() * LANES
    chosen = start + ceilings[start : start + LANES].argmax()
    best, num_scored = _score(hidden, weight[chosen], bias[chosen]), 0
    for stretch in range(len(peaks)):
        # The margin covers the rounding of the sums themselves.
        floor = best - np.float32(1e-5) * (abs(best) + np.float32(1))
        if peaks[stretch] >= floor:
            for token in range(stretch * LANES, min((stretch + 1) * LANES, size)):
                if ceilings[token] >= floor:
                    score, num_scored = _score(hidden, weight[token], bias[token]), num_scored + 1
                    if score > best or (score == best and token < chosen):
                        chosen, best = token, score
            if num_scored * _LONGEST_SHORTLIST > size:
                return _UNDECIDED
    return chosen if np.isfinite(best) else _UNDECIDED


@simd.kernel()
def _norm_and_error(x: int, depth: int) -> tuple[float, float]:
    """|x| and |x - x'|."""
    squares = errors = simd.vector(0.0)
    for start in range(0, depth, INT8_GROUP):
        end = min(start + INT8_GROUP, depth)
        scale = int8_scale(x, start, end)
        for d in range(start, end, LANES):
            value = load_first(x + 4 * d, depth - d)
            error = value - simd.rounded(value * (1 / scale)) * scale
            squares, errors = squares + value * value, errors + error * error
    return np.sqrt(simd.total(squares)), np.sqrt(simd.total(errors))


@simd.kernel()
def _score(hidden: NDArray, weight: NDArray, bias: float) -> float:
    """One logit. numba has no bfloat16, so it sees those weights as uint16."""
    score = np.float32(bias)
    for d in range(len(hidden)):
        is_bits = weight.itemsize == 2
        score += hidden[d] * (
            np.uint32(np.uint32(weight[d]) << 16).view(np.float32) if is_bits else np.float32(weight[d])
        )
    return score
