"""Linears on weights that oneDNN has prepacked, for processors without AVX-512, and for AMX.

These torch operators are private: only here.
"""

import torch
from torch import Tensor

from deployments.model.engine.kernels.reference import Linear

# The batch size that oneDNN picks a weight layout for. That layout serves other sizes well.
_TYPICAL_ROWS = 32
_POST_OPS = {
    None: ("none", ""),
    "relu": ("relu", ""),
    "silu": ("swish", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
}


class OneDnnLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS), bias)

    def __call__(self, x: Tensor, activation: str | None = None) -> Tensor:
        post_op, algorithm = _POST_OPS[activation]
        product = torch.ops.mkldnn._linear_pointwise.default
        return product(x.to(self.weight.dtype), self.weight, self.bias, post_op, [], algorithm).to(x.dtype)

    def columns(self, x: Tensor, part: slice) -> Tensor:
        return self(x)[..., part]
