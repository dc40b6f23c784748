"""How each supported architecture's modules map onto the stack. `loading` checks the result."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import functional as F

from deployments.model.engine.adoption import Adopter, Unsupported, activation_named, require_known
from deployments.model.engine.blocks import BLOCK_SIZE
from deployments.model.engine.kernels.reference import Head, Kernels
from deployments.model.engine.stack import (
    CrossAttention,
    FeedForward,
    Heads,
    Layer,
    Network,
    SelfAttention,
    Stack,
    Sublayer,
)

Parts = tuple[Stack, Head, Stack | None]  # decoder, head, encoder


def adopt(model: Any, kernels: Kernels, context_length: int) -> Network:
    config = model.config
    require_known(model, _ARCHITECTURES)
    if config.model_type in ("bart", "marian") and not config.is_encoder_decoder:
        raise Unsupported("it is the decoder alone of an encoder-decoder")
    if (getattr(config, "sliding_window", None) or context_length) < context_length:
        raise Unsupported("it has a sliding window")
    return Network(kernels, *_ARCHITECTURES[config.model_type](model, Adopter(kernels)), context_length)


def _gpt2(model: Any, take: Adopter) -> Parts:
    config, body = model.config, model.transformer
    activation = activation_named(config.activation_function)
    heads = Heads(config.n_head, config.n_head, config.n_embd // config.n_head)
    layers: list[Layer] = []
    for block in body.h:
        qkv, out = take.linear(block.attn, "c_attn"), take.linear(block.attn, "c_proj")
        up, down = take.linear(block.mlp, "c_fc"), take.linear(block.mlp, "c_proj")
        attention = SelfAttention(take.norm(block.ln_1), qkv, out, heads, block.attn.scaling)
        layers.append((attention, FeedForward(take.norm(block.ln_2), up, down, activation)))
    decoder = Stack(lambda ids, at: body.wte(ids) + body.wpe(at), layers, heads, take.norm(body.ln_f))
    return decoder, take.head(model), None


def _llama(model: Any, take: Adopter) -> Parts:
    config, body = model.config, model.model
    activation = activation_named(config.hidden_act)
    if body.rotary_emb.rope_type in ("dynamic", "longrope"):
        raise Unsupported("its rotary positions depend on the longest sequence in the batch")
    heads = Heads(config.num_attention_heads, config.num_key_value_heads, body.layers[0].self_attn.head_dim)
    layers: list[Layer] = []
    for block in body.layers:
        source, mlp = block.self_attn, block.mlp
        attention = SelfAttention(
            take.norm(block.input_layernorm),
            take.linear(source, "q_proj", "k_proj", "v_proj"),
            take.linear(source, "o_proj"),
            heads,
            source.scaling,
            (take.norm(source.q_norm), take.norm(source.k_norm)) if hasattr(source, "q_norm") else None,
        )
        gate, up, down = (take.linear(mlp, name) for name in ("gate_proj", "up_proj", "down_proj"))
        layers.append(
            (attention, FeedForward(take.norm(block.post_attention_layernorm), gate, down, activation, up))
        )
    decoder = Stack(
        lambda ids, _: body.embed_tokens(ids), layers, heads, take.norm(body.norm), body.rotary_emb
    )
    return decoder, take.head(model), None


def _t5(model: Any, take: Adopter) -> Parts:
    config = model.config
    activation = activation_named(config.dense_act_fn)
    heads = Heads(config.num_heads, config.num_heads, config.d_kv)

    def sublayer(module: Any) -> Sublayer:
        norm = take.norm(module.layer_norm)
        if own := getattr(module, "SelfAttention", None):
            return SelfAttention(norm, take.linear(own, "q", "k", "v"), take.linear(own, "o"), heads, 1.0)
        if cross := getattr(module, "EncDecAttention", None):
            query, kv, out = take.linear(cross, "q"), take.linear(cross, "k", "v"), take.linear(cross, "o")
            return CrossAttention(norm, query, kv, out, heads, 1.0)
        dense = module.DenseReluDense
        up = take.linear(dense, "wi_0" if config.is_gated_act else "wi")
        gated = take.linear(dense, "wi_1") if config.is_gated_act else None
        return FeedForward(norm, up, take.linear(dense, "wo"), activation, gated)

    def stack(body: Any, output_scale: float) -> Stack:
        reach = config.relative_attention_max_distance + BLOCK_SIZE
        bias = body.block[0].layer[0].SelfAttention.compute_bias(1, 2 * reach + 1, past_seen_tokens=reach)
        norm = take.norm(body.final_layer_norm)
        return Stack(
            lambda ids, _: body.embed_tokens(ids),
            [tuple(map(sublayer, block.layer)) for block in body.block],
            heads,
            norm if output_scale == 1 else lambda x: norm(x) * output_scale,
            distance_bias=bias[0, :, 0].float().contiguous(),
        )

    output_scale = config.d_model**-0.5 if getattr(config, "scale_decoder_outputs", False) else 1
    return stack(model.decoder, output_scale), take.head(model), stack(model.encoder, 1)


def _bart(model: Any, take: Adopter) -> Parts:
    """Marian too: it scales its embeddings elsewhere, does not norm them, and has no position offset."""
    activation = activation_named(model.config.activation_function)

    def layer(block: Any, heads: Heads) -> Layer:
        own = block.self_attn
        qkv, out = take.linear(own, "q_proj", "k_proj", "v_proj"), take.linear(own, "out_proj")
        first = SelfAttention(take.norm(block.self_attn_layer_norm), qkv, out, heads, own.scaling)
        up, down = take.linear(block, "fc1"), take.linear(block, "fc2")
        last = FeedForward(take.norm(block.final_layer_norm), up, down, activation)
        if not (cross := getattr(block, "encoder_attn", None)):
            return first, last
        query, kv = take.linear(cross, "q_proj"), take.linear(cross, "k_proj", "v_proj")
        norm, out = take.norm(block.encoder_attn_layer_norm), take.linear(cross, "out_proj")
        return first, CrossAttention(norm, query, kv, out, heads, cross.scaling), last

    def stack(body: Any) -> Stack:
        attention = body.layers[0].self_attn
        heads = Heads(attention.num_heads, attention.num_heads, attention.head_dim)
        table = body.embed_positions.weight.data[getattr(body.embed_positions, "offset", 0) :]
        scale, norm = getattr(body, "embed_scale", 1), getattr(body, "layernorm_embedding", None)

        def embed(token_ids: Tensor, positions: Tensor) -> Tensor:
            x = body.embed_tokens(token_ids) * scale + F.embedding(positions, table)
            return norm(x) if norm else x

        return Stack(embed, [layer(block, heads) for block in body.layers], heads)

    return (
        stack(model.model.decoder),
        take.head(model, model.final_logits_bias[0]),
        stack(model.model.encoder),
    )


_ARCHITECTURES: dict[str, Callable[[Any, Adopter], Parts]] = {
    "gpt2": _gpt2,
    **dict.fromkeys(("llama", "mistral", "qwen2", "qwen3"), _llama),
    **dict.fromkeys(("t5", "mt5"), _t5),
    **dict.fromkeys(("bart", "marian"), _bart),
}
