"""From a checkpoint to a warm engine, whose results were checked against transformers' own."""

import logging
from typing import Any

import torch
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSeq2SeqLM, AutoTokenizer

from deployments.model.engine import memory
from deployments.model.engine.architectures import Unsupported, adopt
from deployments.model.engine.batching import Batcher
from deployments.model.engine.blocks import blocks_for
from deployments.model.engine.detokenizer import Vocabulary
from deployments.model.engine.engine import Engine
from deployments.model.engine.fallback import stock_logits
from deployments.model.engine.kernels import has_native_bfloat16, select_kernels
from deployments.model.engine.kernels.reference import Kernels
from deployments.model.engine.runner import Runner, bytes_per_block
from deployments.model.engine.scheduler import Chunk, Row
from deployments.model.engine.stack import Network
from deployments.shared.cards import ModelCard, Resources
from deployments.shared.errors import ConfigError
from deployments.shared.settings import EngineSettings

logger = logging.getLogger("ray.serve")

_PROBE = (
    "The mill stood where the river narrows, about 3 km below the old weir. Water came in through a "
    "stone channel, turned the wheel, and left again without much noise. Who built it? Nobody in the "
    'village could say, though Mrs. Hale, born in 1931, once told me: "It was here before the church."'
)
# The largest difference in logits that rounding explains, as a share of the largest logit.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 2e-2, torch.bfloat16: 1e-1}


def load_engine(
    card: ModelCard, settings: EngineSettings, resources: Resources, kernels: Kernels | None = None
) -> Engine:
    device = torch.device(resources.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"Model '{card.name}' is placed on a GPU, but torch finds no CUDA device there")
    if resources.threads:
        torch.set_num_threads(resources.threads)
    vocabulary = Vocabulary(AutoTokenizer.from_pretrained(**card.checkpoint.arguments()))
    dtype = _choose_dtype(card, settings.dtype, device)
    model = _load_model(card, dtype, device)

    probe = vocabulary.tokenizer.encode(_PROBE)[: card.context_length]
    source = probe if card.is_encoder_decoder else []
    expected = stock_logits(model, probe, source).float()
    batcher = None
    try:
        network = adopt(model, kernels or select_kernels(device, dtype), card.context_length)
        hidden = _probe(network, Row(tokens=probe, source=source))
        difference = (network.head.logits(hidden) - expected).abs().max() / expected.abs().max()
        if not difference <= _TOLERANCE[dtype]:
            model = _load_model(card, dtype, device)
            raise Unsupported(f"the engine's logits differ from transformers' by {difference:.1%}")
        network.head.calibrate(hidden[1:])
        network.head.argmax(hidden)
        batcher = _batcher(network, card, settings, resources)
    except Unsupported as reason:
        logger.warning(f"Model '{card.name}' runs through transformers' generate, unbatched: {reason}")
    memory.settle(device)
    logger.info(f"Model '{card.name}' is ready on {device}, in {str(dtype).removeprefix('torch.')}")
    return Engine(model, vocabulary, batcher)


def _choose_dtype(card: ModelCard, asked: str, device: torch.device) -> torch.dtype:
    if asked == "float16" and device.type == "cpu":
        raise ConfigError(f"Model '{card.name}': dtype float16 needs a GPU; use bfloat16 or float32")
    if asked != "auto":
        return getattr(torch, asked)
    stored = AutoConfig.from_pretrained(**card.checkpoint.arguments()).dtype
    native = {torch.bfloat16: has_native_bfloat16(device), torch.float16: device.type == "cuda"}
    return stored if native.get(stored) else torch.float32


def _load_model(card: ModelCard, dtype: torch.dtype, device: torch.device) -> Any:
    auto = AutoModelForSeq2SeqLM if card.is_encoder_decoder else AutoModelForCausalLM
    model, report = auto.from_pretrained(**card.checkpoint.arguments(), dtype=dtype, output_loading_info=True)
    if missing := sorted(report["missing_keys"]):
        # transformers would fill them with random numbers.
        raise ConfigError(f"Model '{card.name}': the checkpoint lacks the weights {', '.join(missing[:5])}")
    return model.to(device).eval().requires_grad_(False)


def _probe(network: Network, row: Row) -> Tensor:
    """The row's hidden states, by way of a prefill, a later chunk and a decode step."""
    length, needed = len(row.tokens), blocks_for(len(row.tokens))
    row.blocks, row.source_blocks = list(range(needed)), list(range(needed, 2 * needed))
    runner = Runner(network, 2 * needed)
    chunks = [Chunk(row, 0, length // 2), Chunk(row, length // 2, length - 1), Chunk(row, length - 1, length)]
    return torch.cat([runner.run([chunk])[0][: chunk.end - chunk.start] for chunk in chunks])


def _batcher(network: Network, card: ModelCard, settings: EngineSettings, resources: Resources) -> Batcher:
    on_gpu = network.device.type == "cuda"
    max_running = settings.max_batch_size or (256 if on_gpu else 128)
    token_budget = settings.max_batch_tokens or (4096 if on_gpu else 512)
    if settings.cache_gib:
        budget = int(settings.cache_gib * 2**30)
    else:
        budget = memory.default_cache_bytes(network.device, resources.gpu_share)
    most_useful = max_running * blocks_for(card.context_length) * (2 if network.encoder else 1)
    num_blocks = min(budget // bytes_per_block(network), most_useful)
    if num_blocks < 2:
        raise ConfigError(
            f"Model '{card.name}' has no memory left for its KV cache; see cache_gib and num_gpus"
        )
    return Batcher(network, num_blocks, token_budget, min(max_running, token_budget))
