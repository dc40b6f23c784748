"""From a checkpoint to a warm engine, whose results were checked against transformers' own."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from transformers import AutoTokenizer

from deployments.model.engine import memory
from deployments.model.engine.adoption import Unsupported
from deployments.model.engine.architectures import adopt
from deployments.model.engine.batching import Batcher
from deployments.model.engine.blocks import blocks_for
from deployments.model.engine.checkpoint import choose_precision, load_model, load_sentence_transformer
from deployments.model.engine.detokenizer import Vocabulary
from deployments.model.engine.encoders.engine import EncoderEngine
from deployments.model.engine.encoders.network import PackedEncoder, StockEncoder
from deployments.model.engine.encoders.readouts import Reader
from deployments.model.engine.engine import GenerationEngine
from deployments.model.engine.fallback import stock_logits
from deployments.model.engine.job import Engine
from deployments.model.engine.kernels import select_kernels, weights_dtype
from deployments.model.engine.kernels.reference import Kernels
from deployments.model.engine.runner import Runner, bytes_per_block
from deployments.model.engine.scheduler import Chunk, Row
from deployments.model.engine.stack import Network
from deployments.shared.cards import Head, ModelCard, Resources
from deployments.shared.errors import ConfigError
from deployments.shared.messages import Segment
from deployments.shared.options import MAX_BEAMS
from deployments.shared.settings import EngineSettings

logger = logging.getLogger("ray.serve")

_PROBE = (
    "The mill stood where the river narrows, about 3 km below the old weir. Water came in through a "
    "stone channel, turned the wheel, and left again without much noise. Who built it? Nobody in the "
    'village could say, though Mrs. Hale, born in 1931, once told me: "It was here before the church."'
)
# The largest difference in output that rounding explains, as a share of the largest value.
_TOLERANCE = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 1e-1, "int8": 4e-1}
_STOCK = "transformers' own code, unbatched"


def load_engine(
    card: ModelCard, settings: EngineSettings, resources: Resources, kernels: Kernels | None = None
) -> Engine:
    """Tries the device's kernels, then the reference kernels, then transformers' own code."""
    device = torch.device(resources.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ConfigError(f"Model '{card.name}' is placed on a GPU, but torch finds no CUDA device there")
    if resources.threads:
        torch.set_num_threads(resources.threads)
    loader = _Loader(card, settings, resources)
    engine = (
        loader.attempt(lambda: kernels or select_kernels(device, loader.precision), "the reference kernels")
        or loader.attempt(lambda: Kernels(device, loader.dtype), _STOCK)
        or loader.build(None)
    )
    memory.settle(device)
    logger.info(f"Model '{card.name}' is ready on {device}, in {loader.precision}")
    return engine


class _Loader:
    """Each attempt loads the weights afresh, because adopting them takes them out of the model."""

    def __init__(self, card: ModelCard, settings: EngineSettings, resources: Resources) -> None:
        self._card, self._settings, self._resources = card, settings, resources
        self._device = torch.device(resources.device)
        self._tokenizer: Any = AutoTokenizer.from_pretrained(**card.checkpoint.arguments())
        self._probe = self._tokenizer.encode(_PROBE)[: card.context_length]
        self._token_budget = settings.max_batch_tokens or (4096 if self._device.type == "cuda" else 512)
        self.precision = choose_precision(card, settings.dtype, self._device)
        self.dtype = weights_dtype(self.precision)
        self.build = self._generator if card.generates else self._encoder

    def attempt(self, make_kernels: Callable[[], Kernels], successor: str) -> Engine | None:
        try:
            return self.build(make_kernels())
        except (ConfigError, OSError):
            raise
        except Exception as error:
            self._give_way(error, successor)
            return None

    def _give_way(self, error: Exception, successor: str) -> None:
        name = self._card.name
        if self.precision == "int8":
            raise ConfigError(f"Model '{name}' cannot run in int8: {error}") from None
        logger.warning(f"Model '{name}' runs on {successor}: {error!r}")

    @contextmanager
    def _if_supported(self) -> Iterator[None]:
        """A model that the stack cannot express still has its weights, and runs as it is."""
        try:
            yield
        except Unsupported as error:
            self._give_way(error, _STOCK)

    def _generator(self, kernels: Kernels | None) -> Engine:
        card, batcher = self._card, None
        model = load_model(card, self.dtype, self._device)
        if kernels:
            with self._if_supported():
                source = self._probe if card.is_encoder_decoder else []
                expected = stock_logits(model, self._probe, source)
                memory.own_weights(model)
                network = adopt(model, kernels, card.context_length)
                hidden = _states(network, _Probe(tokens=self._probe, source=source))
                self._compare(network.head.logits(hidden), expected)
                network.head.calibrate(hidden[1:])
                network.head.argmax(hidden)
                kernels.keep_likeliest(torch.ones(1, 2, device=self._device), [1], [0.5])
                batcher = self._batcher(network)
        return GenerationEngine(model, Vocabulary(self._tokenizer), batcher)

    def _encoder(self, kernels: Kernels | None) -> Engine:
        card, mask_id = self._card, self._tokenizer.mask_token_id
        if card.head is Head.POOLED:
            model, pooling = load_sentence_transformer(card, self.dtype, self._device)
        else:
            model, pooling = load_model(card, self.dtype, self._device), []
        encoder = StockEncoder(model, card.head, mask_id, pooling)
        if kernels:
            with self._if_supported():
                masked = [*self._probe[:3], mask_id or 0, *self._probe[4:]]
                segments = [Segment(masked[:7]), Segment(masked)]
                expected = torch.cat(encoder(segments))
                memory.own_weights(model)
                encoder = PackedEncoder(encoder, kernels)
                self._compare(torch.cat(encoder(segments)), expected)
        return EncoderEngine(encoder, Reader(card, model, self._tokenizer), self._token_budget)

    def _compare(self, actual: Tensor, expected: Tensor) -> None:
        difference = (actual.float() - expected.float()).abs().max() / expected.abs().max()
        if not difference <= _TOLERANCE[self.precision]:
            raise ArithmeticError(f"the engine's output differs from transformers' by {difference:.1%}")

    def _batcher(self, network: Network) -> Batcher:
        card, settings = self._card, self._settings
        max_running = min(
            settings.max_batch_size or (256 if self._device.type == "cuda" else 128), self._token_budget
        )
        if settings.cache_gib:
            budget = int(settings.cache_gib * 2**30)
        else:
            budget = memory.default_cache_bytes(self._device, self._resources.gpu_share)
        most_useful = (
            max(max_running, MAX_BEAMS)
            * (blocks_for(card.context_length) + 1)
            * (2 if network.encoder else 1)
        )
        num_blocks = min(budget // bytes_per_block(network), most_useful)
        if num_blocks < 2:
            raise ConfigError(
                f"Model '{card.name}' has no memory left for its KV cache; see cache_gib and num_gpus"
            )
        longest_draft = settings.speculative_tokens
        if longest_draft is None:
            longest_draft = 0 if self._device.type == "cuda" else 8
        return Batcher(network, num_blocks, self._token_budget, max_running, longest_draft)


class _Probe(Row):
    needs_every_state = True


def _states(network: Network, row: Row) -> Tensor:
    """The row's hidden states, by way of a prefill, a later chunk and a decode step."""
    length, needed = len(row.tokens), blocks_for(len(row.tokens))
    row.blocks, row.source_blocks = list(range(needed)), list(range(needed, 2 * needed))
    runner = Runner(network, 2 * needed, 1)
    chunks = [Chunk(row, 0, length // 2), Chunk(row, length // 2, length - 1), Chunk(row, length - 1, length)]
    return torch.cat([runner.run([chunk])[0][: chunk.end - chunk.start] for chunk in chunks])
