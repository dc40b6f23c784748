"""How the BERT family's modules map onto the stack. `loading` checks the result."""

from typing import Any

import torch
from torch import Tensor

from deployments.model.engine.adoption import Adopter, Unsupported, activation_named, require_known
from deployments.model.engine.blocks import BLOCK_SIZE
from deployments.model.engine.kernels.reference import Kernels
from deployments.model.engine.stack import FeedForward, Heads, Layer, SelfAttention, Stack

_MPNET_MAX_DISTANCE = 128
_FAMILIES = ("bert", "camembert", "distilbert", "mpnet", "roberta", "xlm-roberta")


def adopt(body: Any, kernels: Kernels) -> Stack:
    """`body` is the model without its head."""
    config, take = body.config, Adopter(kernels)
    require_known(body, _FAMILIES)
    if getattr(config, "is_decoder", False):
        raise Unsupported("it is a decoder")
    is_distilled = config.model_type == "distilbert"
    activation = activation_named(config.activation if is_distilled else config.hidden_act)
    count = config.num_attention_heads
    heads = Heads(count, count, config.hidden_size // count)

    def layer(block: Any) -> Layer:
        own = block.attention
        if is_distilled:
            qkv, out = take.linear(own, "q_lin", "k_lin", "v_lin"), take.linear(own, "out_lin")
            up, down = take.linear(block.ffn, "lin1"), take.linear(block.ffn, "lin2")
            norms = block.sa_layer_norm, block.output_layer_norm
        else:
            up, down = take.linear(block.intermediate, "dense"), take.linear(block.output, "dense")
            if config.model_type == "mpnet":
                qkv, out = take.linear(own.attn, "q", "k", "v"), take.linear(own.attn, "o")
                norms = own.LayerNorm, block.output.LayerNorm
            else:
                qkv, out = take.linear(own.self, "query", "key", "value"), take.linear(own.output, "dense")
                norms = own.output.LayerNorm, block.output.LayerNorm
        first, second = map(take.norm, norms)
        return SelfAttention(first, qkv, out, heads, heads.dim**-0.5), FeedForward(
            second, up, down, activation
        )

    tables, norm = body.embeddings, take.norm(body.embeddings.LayerNorm)
    # RoBERTa and MPNet count positions from after the padding token's id.
    offset = getattr(tables, "padding_idx", -1) + 1

    def embed(token_ids: Tensor, positions: Tensor, type_ids: Tensor) -> Tensor:
        x = tables.word_embeddings(token_ids).to(kernels.dtype)
        if types := getattr(tables, "token_type_embeddings", None):
            x += types(type_ids)
        return norm(x.add_(tables.position_embeddings(positions + offset)))

    blocks = body.transformer.layer if is_distilled else body.encoder.layer
    bias = _mpnet_bias(body.encoder) if config.model_type == "mpnet" else None
    return Stack(embed, list(map(layer, blocks)), heads, distance_bias=bias)


def _mpnet_bias(encoder: Any) -> Tensor:
    table, reach = encoder.relative_attention_bias, _MPNET_MAX_DISTANCE + BLOCK_SIZE
    distances = torch.arange(-reach, reach + 1, device=table.weight.device)
    return table(encoder.relative_position_bucket(distances)).T.float().contiguous()
