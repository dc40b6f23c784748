"""All that differs between devices. Plain torch is the reference that the rest is tested against."""

import torch

from deployments.model.engine.kernels.reference import Kernels


def is_native(precision: str, device: torch.device) -> bool:
    """Whether the device has instructions for it."""
    if precision == "float32":
        return True
    if device.type == "cuda":
        return precision == "float16" or (
            precision == "bfloat16" and torch.cuda.is_bf16_supported(including_emulation=False)
        )
    feature = {"bfloat16": "avx512_bf16", "int8": "avx512_vnni"}.get(precision, "")
    return bool(torch.cpu.get_capabilities().get(feature))


def weights_dtype(precision: str) -> torch.dtype:
    """What the checkpoint is loaded in."""
    return torch.float32 if precision == "int8" else getattr(torch, precision)


def select_kernels(device: torch.device, precision: str) -> Kernels:
    # Each is imported here, because only it needs Triton or numba.
    if device.type == "cuda":
        from deployments.model.engine.kernels.cuda import CudaKernels

        return CudaKernels(device, weights_dtype(precision))
    if torch.cpu.get_capabilities().get("avx2") and is_native(precision, device):
        from deployments.model.engine.kernels.cpu import CpuKernels

        return CpuKernels(precision)
    return Kernels(device, weights_dtype(precision))
