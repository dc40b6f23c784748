"""Matrix products on weights that oneDNN has prepacked. These torch operators are private: only here."""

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
_unary = torch.ops.mkldnn._linear_pointwise.default
_binary = torch.ops.mkldnn._linear_pointwise.binary


class PackedLinear(Linear):
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__(torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), _TYPICAL_ROWS), bias)

    def __call__(self, x: Tensor, activation: str | None = None) -> Tensor:
        post_op, algorithm = _POST_OPS[activation]
        return _unary(x, self.weight, self.bias, post_op, [], algorithm)

    def plus(self, x: Tensor, other: Tensor) -> Tensor:
        return _binary(x, other, self.weight, self.bias, "add")

    def times(self, x: Tensor, other: Tensor) -> Tensor:
        return _binary(x, other, self.weight, self.bias, "mul")

    def columns(self, x: Tensor, part: slice) -> Tensor:
        return self(x)[..., part]


class Int8Product:
    """x @ (weight * scales[:, None]).T in float32, for int8 weights and uint8 inputs offset by 128."""

    def __init__(self, weight: Tensor, scales: Tensor) -> None:
        self._weight = torch.ops.onednn.qlinear_prepack(weight, [_TYPICAL_ROWS, weight.shape[1]])
        self._scales = scales
        self._zeros = torch.zeros(len(scales), dtype=torch.long)

    @staticmethod
    def is_exact() -> bool:
        """Without VNNI the sums pass through 16 bits, and saturate."""
        capabilities = torch.cpu.get_capabilities()
        return bool(capabilities.get("avx512_vnni") or capabilities.get("avx_vnni"))

    def __call__(self, x: Tensor) -> Tensor:
        return torch.ops.onednn.qlinear_pointwise.default(
            x, 1.0, 128, self._weight, self._scales, self._zeros, None, 1.0, 0, torch.float32, "none", [], ""
        )
