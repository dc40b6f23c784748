"""What the numba kernels share. numba has no bfloat16, so they see its bits as uint16."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numba
import numpy as np
import torch
from llvmlite import ir
from numba.extending import intrinsic
from numpy.typing import NDArray
from torch import Tensor

Array = NDArray[Any]

# Sums may be reordered, which lets them vectorize. NaN and infinity keep their meaning.
kernel: Callable[..., Any] = partial(
    numba.njit, cache=True, nogil=True, fastmath={"reassoc", "contract", "nsz", "arcp"}, error_model="numpy"
)

_I32 = ir.IntType(32)


def array(tensor: Tensor) -> Array:
    return (tensor.view(torch.uint16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


@intrinsic
def widen(_: Any, value: Any) -> Any:
    """widen(element): a stored element as float32."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        if value != numba.uint16:
            return args[0]
        return builder.bitcast(builder.shl(builder.zext(args[0], _I32), _I32(16)), ir.FloatType())

    return numba.float32(value), generate


@intrinsic
def narrow(_: Any, value: Any, like: Any) -> Any:
    """narrow(number, array): the number as the array stores it, rounded to the nearest, ties to even."""

    def generate(_: Any, builder: Any, __: Any, args: Any) -> Any:
        if like.dtype != numba.uint16:
            return args[0]
        bits = builder.bitcast(args[0], _I32)
        half = builder.add(builder.and_(builder.lshr(bits, _I32(16)), _I32(1)), _I32(0x7FFF))
        return builder.trunc(builder.lshr(builder.add(bits, half), _I32(16)), ir.IntType(16))

    return like.dtype(numba.float32, like), generate


@intrinsic
def _from_bits(_: Any, bits: Any) -> Any:
    return numba.float32(numba.int32), lambda _, builder, __, args: builder.bitcast(args[0], ir.FloatType())


@kernel(inline="always")
def exp_nonpositive(x: np.float32) -> np.float32:
    """exp(x) for x <= 0, within 3e-7 of its value. libm's would keep the loop from vectorizing."""
    x = np.float32(-87) if x < np.float32(-87) else x
    exponent = np.floor(x * np.float32(1.4426950408889634) + np.float32(0.5))
    r = np.float32(np.float64(x) - np.float64(exponent) * 0.6931471805599453)
    series = np.float32(1 / 720) * r + np.float32(1 / 120)
    series = (series * r + np.float32(1 / 24)) * r + np.float32(1 / 6)
    series = ((series * r + np.float32(0.5)) * r + np.float32(1)) * r + np.float32(1)
    return series * _from_bits((np.int32(exponent) + 127) << 23)
