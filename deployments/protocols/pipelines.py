"""The options and results of transformers' generation pipelines, which several protocols pass through."""

from collections.abc import Mapping, Sequence
from typing import Any

from deployments.shared import options
from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import Generated, GenerationRequest, join

SPELLINGS = {"stop": "stop_strings", "stop_sequence": "stop_strings", "stop_sequences": "stop_strings"}
OPTION_NAMES = options.OPTION_NAMES | options.NEUTRAL_ONLY.keys() | SPELLINGS.keys() | {"return_full_text"}


def pipeline_request(
    card: ModelCard, prompts: Sequence[str], arguments: Mapping[str, Any], full_text: bool = True
) -> "PipelineRequest":
    """From a pipeline's keyword arguments."""
    given = dict(arguments)
    full_text = flag(given.pop("return_full_text", None), "return_full_text", full_text)
    asked = options.validate(given, SPELLINGS)
    options.refuse_unreported(asked)
    defaults = transformers_defaults(card) | dict(card.task_specific_params)
    return PipelineRequest(GenerationRequest(card, prompts, asked, defaults), full_text)


def transformers_defaults(card: ModelCard) -> dict[str, Any]:
    """`generate` samples from the 50 likeliest tokens, unless the checkpoint says otherwise."""
    return {} if "top_k" in card.generation_config else {"top_k": 50}


class PipelineRequest:
    def __init__(self, request: GenerationRequest, full_text: bool) -> None:
        self.request = request
        returned = request.prompts if full_text and not request.card.is_encoder_decoder else []
        self._unsent_prompts = dict(enumerate(map(str, returned)))

    def texts(self, result: Generated) -> list[list[str]]:
        """The new text of each sequence of each prompt. The prompt leads it once, if it is to be returned."""
        count = result.generation.options.num_return_sequences
        prompts, self._unsent_prompts = self._unsent_prompts, {}
        texts = [[prompts.get(index, "")] * count for index in range(len(self.request.prompts))]
        for completion in join(result.completions):
            texts[completion.index // count][completion.index % count] += completion.text
        return texts

    def results(self, result: Generated, batched: bool) -> list[Any]:
        """What the pipeline would return: for a list of prompts, a list for each."""
        results = [[{"generated_text": text} for text in texts] for texts in self.texts(result)]
        # The encoder-decoder pipelines do not nest single sequences.
        if not batched or (self.request.card.is_encoder_decoder and len(results[0]) == 1):
            return [item for items in results for item in items]
        return results


def flag(value: object, name: str, default: bool = False) -> bool:
    if value is not None and not isinstance(value, bool):
        raise InvalidRequest(f"Option '{name}' must be true or false")
    return default if value is None else value
