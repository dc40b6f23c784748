"""Moves a transformers model's weights into the device's kernels, leaving the model able to run on them."""

from collections.abc import Callable, Container
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from deployments.model.engine.kernels.reference import Head, Kernels, Linear, Norm

_ACTIVATIONS = {
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_fast": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}


class Unsupported(Exception):
    """The stack cannot express this model. It is raised before any weight has moved."""


def require_known(model: Any, model_types: Container[str]) -> None:
    if model.config.model_type not in model_types or not type(model).__module__.startswith("transformers."):
        raise Unsupported(f"the engine has no mapping for {type(model).__name__}")
    if getattr(model.config, "quantization_config", None):
        raise Unsupported("its weights are quantized")


def activation_named(name: str) -> str:
    if name not in _ACTIVATIONS:
        raise Unsupported(f"the engine has no activation '{name}'")
    return _ACTIVATIONS[name]


class _Projection(nn.Module):
    """Takes an adopted linear's place, so that `generate` needs no second copy of the weights."""

    weight = None  # T5 looks at it

    def __init__(self, project: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.forward = project


class Adopter:
    def __init__(self, kernels: Kernels) -> None:
        self.kernels = kernels

    def linear(self, parent: nn.Module, *names: str) -> Linear:
        """The named linears of `parent` as one, with their outputs side by side."""
        weights, biases = zip(*(_parameters(getattr(parent, name)) for name in names), strict=True)
        weight = torch.cat(weights) if len(names) > 1 else weights[0]
        linear = self.kernels.linear(weight, None if biases[0] is None else torch.cat(biases))
        start = 0
        for name, part in zip(names, weights, strict=True):
            setattr(parent, name, _Projection(partial(linear.columns, part=slice(start, start + len(part)))))
            start += len(part)
        return linear

    def head(self, model: Any, bias: Tensor | None = None) -> Head:
        """`bias` is one that the model adds after its `lm_head`."""
        head = self.kernels.head(model.lm_head.weight.data, bias)
        # The model would add the bias a second time.
        model.lm_head = _Projection(partial(head.linear.columns, part=slice(None)))
        if bias is not None:
            model.final_logits_bias = torch.zeros_like(bias)
        return head

    def norm(self, module: Any) -> Norm:
        if isinstance(module, nn.LayerNorm):
            return self.kernels.norm(module.weight.data, module.bias.data, module.eps)
        return self.kernels.norm(module.weight.data, None, module.variance_epsilon)


def _parameters(module: Any) -> tuple[Tensor, Tensor | None]:
    weight = module.weight.data
    bias = None if module.bias is None else module.bias.data
    return (weight.T if isinstance(module, Conv1D) else weight), bias
