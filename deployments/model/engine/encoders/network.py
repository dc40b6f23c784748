"""From segments to what the checkpoint's head gives for each. The heads are the libraries' own."""

from itertools import accumulate, groupby
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions

from deployments.model.engine.encoders.architectures import adopt
from deployments.model.engine.kernels.reference import Kernels
from deployments.model.engine.runner import EncoderRunner
from deployments.shared.cards import Head
from deployments.shared.messages import Segment


class StockEncoder:
    """transformers' own forward pass, on one segment at a time."""

    def __init__(self, model: Any, head: Head, mask_id: int | None, pooling: list[Any]) -> None:
        """`pooling` holds the sentence-transformers modules that follow the model."""
        self.model, self.head, self.mask_id, self.pooling = model, head, mask_id, pooling

    def __call__(self, segments: list[Segment]) -> list[Tensor]:
        """For each: [dim] or [labels] if the head reads the whole text, else a row for each token or mask."""
        outputs = []
        for segment in segments:
            ids = {"input_ids": segment.token_ids, "token_type_ids": segment.type_ids}
            inputs = {
                name: torch.tensor([values], device=self.model.device)
                for name, values in ids.items()
                if values
            }
            output = self._read(self.model(**inputs, attention_mask=torch.ones_like(inputs["input_ids"])))[0]
            outputs.append(
                output[inputs["input_ids"][0] == self.mask_id] if self.head is Head.MASK else output
            )
        return self._pool(torch.cat(outputs), segments) if self.head is Head.POOLED else outputs

    def _read(self, output: Any) -> Tensor:
        if self.head is Head.SPAN:
            return torch.stack((output.start_logits, output.end_logits), -1)
        return output[0]

    def _pool(self, hidden: Tensor, segments: list[Segment]) -> list[Tensor]:
        vectors, start = [], 0
        for num_prefix_tokens, group in groupby(segments, lambda segment: segment.num_prefix_tokens):
            bounds = list(accumulate((len(segment.token_ids) for segment in group), initial=0))
            features = {
                "token_embeddings": hidden[None, start : start + bounds[-1]].float(),
                "cu_seq_lens_q": torch.tensor(bounds, device=hidden.device),
                "prompt_length": num_prefix_tokens,
            }
            for module in self.pooling:
                features = module(features)
            vectors += features["sentence_embedding"].unbind()
            start += bounds[-1]
        return vectors


class PackedEncoder(StockEncoder):
    """Our stack on all segments at once, without padding. The head is handed its states."""

    def __init__(self, stock: StockEncoder, kernels: Kernels) -> None:
        super().__init__(stock.model, stock.head, stock.mask_id, stock.pooling)
        self._body = self.model.base_model
        self._runner = EncoderRunner(adopt(self._body, kernels), kernels)

    def __call__(self, segments: list[Segment]) -> list[Tensor]:
        """Segments of one token must come first."""
        token_ids = [segment.token_ids for segment in segments]
        sizes = list(map(len, token_ids))
        types = [segment.type_ids or [0] * size for segment, size in zip(segments, sizes, strict=True)]
        hidden = self._runner.run(token_ids, types)[: sum(sizes)]
        if self.head is Head.POOLED:
            return self._pool(hidden, segments)
        if self.head is Head.SEQUENCE:  # these heads read only the first token
            return list(self._apply_head(hidden[list(accumulate(sizes[:-1], initial=0))][:, None]))
        if self.head is Head.MASK:
            hidden = hidden[torch.tensor([token == self.mask_id for tokens in token_ids for token in tokens])]
            sizes = [tokens.count(self.mask_id or 0) for tokens in token_ids]
        return list((hidden if self.head is Head.HIDDEN else self._apply_head(hidden[None])[0]).split(sizes))

    def _apply_head(self, hidden: Tensor) -> Tensor:
        hidden, pooler = (
            hidden.to(self._body.embeddings.word_embeddings.weight.dtype),
            getattr(self._body, "pooler", None),
        )
        states = BaseModelOutputWithPoolingAndCrossAttentions(hidden, pooler(hidden) if pooler else None)
        self._body.forward = lambda *_, **__: states
        return self._read(self.model())
