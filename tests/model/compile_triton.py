"""Compiles the Triton kernels for GPUs that need not be here, and prints the shared memory of each."""

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from deployments.model.engine.kernels import cuda


def compile_for(capability, kernel, types, **constants):
    signature = {name: "constexpr" if name in constants else types[name] for name in kernel.arg_names}
    print(
        triton.compile(
            ASTSource(kernel, signature, constants), GPUTarget("cuda", capability, 32)
        ).metadata.shared
    )


for capability, element, dim, rows, keys, reach in [
    (90, "bf16", 64, 16, 64, 0),
    (80, "fp16", 128, 64, 64, 144),
    (80, "fp32", 64, 16, 64, 0),
]:
    types = dict.fromkeys(("heads", "cache", "out"), f"*{element}") | dict.fromkeys(
        ("tiles", "table"), "*i64"
    )
    types |= {"table_stride": "i32", "bias": "*fp32", "scale": "fp32"}
    shape = {"all_heads": 48, "num_heads": 32, "kv_heads": 8, "dim": dim, "padded_dim": dim, "block_size": 16}
    compile_for(
        capability,
        cuda._attend,
        types,
        reach=reach,
        causal=not reach,
        tile_rows=rows,
        tile_keys=keys,
        **shape,
    )
types = dict.fromkeys(("heads", "cos", "sin"), "*bf16")
compile_for(90, cuda._rotate, types, num_heads=48, num_rotated=40, dim=64, padded_heads=64, padded_half=32)
