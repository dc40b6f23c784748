"""All that differs between devices. Plain torch is the reference that the rest is tested against."""

import torch

from deployments.model.engine.kernels.reference import Kernels


def has_native_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("avx512_bf16") or capabilities.get("amx_bf16"))


def select_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    has_onednn = torch.backends.mkldnn.is_available() and torch.cpu.get_capabilities().get("avx2")
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and has_native_bfloat16(device))
    if device.type == "cpu" and has_onednn and native:
        # Imported here because only these kernels need numba.
        from deployments.model.engine.kernels.cpu import CpuKernels

        return CpuKernels()
    return Kernels()
