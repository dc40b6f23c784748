"""How much memory the cache may take, and how the allocator should treat the rest."""

import ctypes
import gc
import platform
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

_CPU_CACHE_BYTES = 2 * 2**30
_GPU_USABLE = 0.8  # the rest is for activations, the CUDA context and `generate`
_M_TRIM_THRESHOLD, _M_TOP_PAD, _M_MMAP_THRESHOLD = -1, -2, -3


def default_cache_bytes(device: torch.device, gpu_share: float) -> int:
    if device.type != "cuda":
        return _CPU_CACHE_BYTES
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(device)
    # Ray does not divide a shared GPU's memory, so each replica keeps to its own part.
    return int(min(total * gpu_share * _GPU_USABLE - torch.cuda.memory_allocated(device), free * _GPU_USABLE))


def own_weights(model: Any) -> None:
    """Copies the weights that no kernel will pack, so that the mapped checkpoint file can go afterwards."""
    packed = {id(module.weight) for module in model.modules() if isinstance(module, torch.nn.Linear | Conv1D)}
    packed -= {id(getattr(model.get_output_embeddings(), "weight", None))}
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.device.type == "cpu" and id(tensor) not in packed:
            tensor.data = tensor.data.clone()


def settle(device: torch.device) -> None:
    """Returns what loading left behind, and from here on keeps freed activations for the next step."""
    gc.collect()
    if device.type == "cpu" and platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL("libc.so.6")
        libc.malloc_trim(0)
        # By default each large tensor is mapped afresh, and its page faults cost as much as its use.
        for parameter, mebibytes in ((_M_MMAP_THRESHOLD, 32), (_M_TRIM_THRESHOLD, 256), (_M_TOP_PAD, 64)):
            libc.mallopt(parameter, mebibytes * 2**20)
