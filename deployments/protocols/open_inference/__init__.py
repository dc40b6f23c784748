"""The Open Inference Protocol (KServe V2), in MLServer's dialect and Triton's."""
