"""An exact argmax over the vocabulary at a third of the cost: int8 shortlists, the real weights decide.

With x = (hidden - centre) / spread and w = weight * spread, a logit is x . w plus a constant of its token.
If x' and w' are their int8 roundings, Cauchy-Schwarz bounds the error of the estimate x' . w':

    |x . w - x' . w'|  <=  |x| |w - w'| + |x - x'| |w'|

A token is scored exactly unless its estimate plus that bound is below an exact score already found.
`centre` and `spread` only make the bound tight. Any values give the same token.
"""

import numba
import numpy as np
import torch
from torch import Tensor

from deployments.model.engine.kernels.jit import Array, array, kernel, narrow, widen
from deployments.model.engine.kernels.onednn import Int8Product, PackedLinear
from deployments.model.engine.kernels.reference import Head

_ROWS_AT_ONCE = 4096
# Past one token in this many, the full product is cheaper than scoring the shortlist.
_LONGEST_SHORTLIST = 16
_UNDECIDED = -1
_SCAN = 64


class ShortlistHead(Head):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(PackedLinear(weight, bias))
        self._weight = weight.contiguous()
        self._bias = torch.zeros(len(weight)) if bias is None else bias.float()
        self._estimate: Int8Product | None = None

    def calibrate(self, hidden: Tensor) -> None:
        self._centre = hidden.float().mean(0)
        # Half of a channel's size moves to the weights, so that neither side has outliers.
        activation = hidden.float().std(0)
        weight = self._weight[:: max(1, len(self._weight) // _ROWS_AT_ONCE)].float().square().mean(0).sqrt()
        self._spread = ((activation + 1e-6) / (weight + 1e-6)).sqrt()
        parts = []
        for rows in self._weight.split(_ROWS_AT_ONCE):
            scaled = rows.float() * self._spread
            scales = scaled.abs().amax(1, keepdim=True).clamp(min=1e-30) / 127
            levels = (scaled / scales).round()
            rounded = levels * scales
            constants = (rows.double() @ self._centre.double()).float()
            parts.append(
                (
                    levels.to(torch.int8),
                    scales[:, 0],
                    constants,
                    (scaled - rounded).norm(dim=1),
                    rounded.norm(dim=1),
                )
            )
        levels, scales, constants, errors, norms = map(torch.cat, zip(*parts, strict=True))
        self._tokens = torch.stack((constants + self._bias, errors, norms)).numpy()
        self._estimate = Int8Product(levels, scales)

    def argmax(self, hidden: Tensor) -> list[int | None]:
        if self._estimate is None:
            return super().argmax(hidden)
        levels, rows = _quantize(array(hidden), self._centre.numpy(), self._spread.numpy())
        estimates = self._estimate(torch.from_numpy(levels)).numpy()
        # Scores that round to the same number tie, so the margin covers a rounding step as well.
        slack = np.float32(max(2 * torch.finfo(hidden.dtype).eps, 1e-5))
        tokens: list[int | None] = _decide(
            estimates, rows, self._tokens, array(hidden), array(self._weight), self._bias.numpy(), slack
        ).tolist()
        if undecided := [row for row, token in enumerate(tokens) if token == _UNDECIDED]:
            for row, token in zip(undecided, super().argmax(hidden[undecided]), strict=True):
                tokens[row] = token
        return tokens


@kernel()
def _quantize(hidden: Array, centre: Array, spread: Array) -> tuple[Array, Array]:
    """x' as uint8 levels, and for each row its scale, |x| and |x - x'|."""
    levels = np.empty(hidden.shape, np.uint8)
    rows = np.empty((len(hidden), 3), np.float32)
    x = np.empty(hidden.shape[1], np.float32)
    for row in range(len(hidden)):
        peak = np.float32(1e-30)
        for d in range(len(x)):
            x[d] = (widen(hidden[row, d]) - centre[d]) / spread[d]
            peak = max(peak, abs(x[d]))
        scale = peak / np.float32(127)
        norm = error = np.float32(0)
        for d in range(len(x)):
            level = np.rint(x[d] / scale)
            levels[row, d] = np.uint8(level + np.float32(128))
            norm += x[d] * x[d]
            error += (x[d] - level * scale) * (x[d] - level * scale)
        rows[row, 0], rows[row, 1], rows[row, 2] = scale, np.sqrt(norm), np.sqrt(error)
    return levels, rows


@kernel(parallel=True)
def _decide(
    estimates: Array, rows: Array, tokens: Array, hidden: Array, weight: Array, bias: Array, slack: np.float32
) -> Array:
    chosen = np.empty(len(hidden), np.int64)
    for row in numba.prange(len(hidden)):
        chosen[row] = _decide_row(estimates[row], rows[row], tokens, hidden[row], weight, bias, slack)
    return chosen


@kernel()
def _decide_row(
    ceilings: Array, row: Array, tokens: Array, hidden: Array, weight: Array, bias: Array, slack: np.float32
) -> int:
    scale, norm, error = row[0], row[1], row[2]
    if not np.isfinite(norm):
        return _UNDECIDED
    for token in range(len(ceilings)):
        ceilings[token] = (
            ceilings[token] * scale + tokens[0, token] + norm * tokens[1, token] + error * tokens[2, token]
        )
    # Both searches count a stretch of tokens first, which vectorizes, and look closer only on a hit.
    chosen, highest = 0, ceilings[0]
    for start in range(0, len(ceilings), _SCAN):
        if _count_from(ceilings[start : start + _SCAN], highest):
            chosen = start + ceilings[start : start + _SCAN].argmax()
            highest = ceilings[chosen]
    best = _score(hidden, weight[chosen], bias[chosen])
    if not np.isfinite(best) or _count_from(ceilings, best) * _LONGEST_SHORTLIST > len(ceilings):
        return _UNDECIDED
    for start in range(0, len(ceilings), _SCAN):
        floor = best - slack * (abs(best) + np.float32(1))
        if _count_from(ceilings[start : start + _SCAN], floor):
            for token in range(start, min(start + _SCAN, len(ceilings))):
                if ceilings[token] >= floor:
                    score = _score(hidden, weight[token], bias[token])
                    if score > best or (score == best and token < chosen):
                        chosen, best = token, score
    return chosen


@kernel()
def _count_from(values: Array, floor: np.float32) -> int:
    count = 0
    for i in range(len(values)):
        count += values[i] >= floor
    return count


@kernel()
def _score(hidden: Array, weight: Array, bias: np.float32) -> np.float32:
    """One logit, rounded as the full product would round it."""
    score = bias
    for d in range(len(hidden)):
        score += widen(hidden[d]) * widen(weight[d])
    return widen(narrow(score, weight))
