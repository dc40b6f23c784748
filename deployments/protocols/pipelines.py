"""The arguments and results of transformers' pipelines, which several protocols pass through."""

from collections.abc import Mapping, Sequence
from typing import Any

from deployments.shared import options
from deployments.shared.cards import ModelCard
from deployments.shared.errors import InvalidRequest
from deployments.shared.messages import Analysed, Generated, GenerationRequest, TaskRequest, join
from deployments.shared.serialization import as_object, as_text
from deployments.shared.tasks import TASKS, find_task

SPELLINGS = {"stop": "stop_strings", "stop_sequence": "stop_strings", "stop_sequences": "stop_strings"}
_GENERATION_NAMES = (
    options.OPTION_NAMES | options.NEUTRAL_ONLY.keys() | SPELLINGS.keys() | {"return_full_text"}
)


def is_option(name: str, card: ModelCard) -> bool:
    """Also true of a near miss, so that it is passed on to be refused."""
    if card.generates:
        return name in _GENERATION_NAMES or bool(options.closest_option(name))
    fields = (
        field.alias or key for task in TASKS.values() for key, field in task.options_type.model_fields.items()
    )
    return name == "task" or name in fields


def pipeline_call(
    card: ModelCard,
    inputs: Any,
    arguments: Mapping[str, Any],
    full_text: bool = True,
    defaults: Mapping[str, Any] | None = None,
) -> "GenerationPipeline | TaskPipeline":
    """As `pipeline(inputs, **arguments)`: a list is a batch, and None leaves the inputs to the keywords."""
    if card.generates:
        return generation_call(card, inputs, arguments, full_text, defaults)
    return TaskPipeline(card, inputs, dict(arguments))


def generation_call(
    card: ModelCard,
    inputs: Any,
    arguments: Mapping[str, Any],
    full_text: bool,
    defaults: Mapping[str, Any] | None,
) -> "GenerationPipeline":
    given = dict(arguments)
    given |= as_object(given.pop("generate_kwargs", None) or {}, "'generate_kwargs'")
    full_text = flag(given.pop("return_full_text", None), "return_full_text", full_text)
    asked = options.validate(given, SPELLINGS)
    options.refuse_unreported(asked)
    prompts = [as_text(text, "Each prompt") for text in (inputs if isinstance(inputs, list) else [inputs])]
    layer = options.merge(defaults or {}, card.task_specific_params, transformers_defaults(card))
    return GenerationPipeline(
        GenerationRequest(card, prompts, asked, layer), full_text, isinstance(inputs, list)
    )


def transformers_defaults(card: ModelCard) -> dict[str, Any]:
    """`generate` samples from the 50 likeliest tokens, unless the checkpoint says otherwise."""
    return {} if "top_k" in card.generation_config else {"top_k": 50}


class GenerationPipeline:
    def __init__(self, request: GenerationRequest, full_text: bool, is_batch: bool = True) -> None:
        self.request, self.is_batch = request, is_batch
        returned: Sequence[Any] = request.inputs if full_text and not request.card.is_encoder_decoder else []
        self._unsent_prompts = dict(enumerate(returned))

    def texts(self, result: Generated) -> list[list[str]]:
        """The new text of each sequence of each prompt. The prompt leads it once, if it is to be returned."""
        count = result.generation.options.num_return_sequences
        prompts, self._unsent_prompts = self._unsent_prompts, {}
        texts = [[prompts.get(index, "")] * count for index in range(len(self.request.inputs))]
        for completion in join(result.completions):
            texts[completion.index // count][completion.index % count] += completion.text
        return texts

    def results(self, result: Generated) -> Any:
        """What the pipeline would return: for a list of prompts, a list for each."""
        card = self.request.card
        key = {"summarization": "summary_text", "translation": "translation_text"}.get(
            card.task.split("_")[0], "generated_text"
        )
        results = [[{key: text} for text in texts] for texts in self.texts(result)]
        # The encoder-decoder pipelines do not nest single sequences.
        if not self.is_batch or (card.is_encoder_decoder and len(results[0]) == 1):
            return [item for items in results for item in items]
        return results


class TaskPipeline:
    def __init__(self, card: ModelCard, inputs: Any, given: dict[str, Any]) -> None:
        name = given.pop("task", None) or card.task
        task, self.is_batch = find_task(name, card), isinstance(inputs, list)
        if inputs is None and task.fields:
            inputs, self.is_batch = task.from_keywords(given)
        elif not self.is_batch:
            inputs = [inputs]
        self.request = TaskRequest(card, name, inputs, given)

    def results(self, result: Analysed) -> Any:
        first = result.results[0]
        # Alone among the pipelines, this one puts a single text's best label in a list.
        is_listed = self.request.task == "text-classification" and isinstance(first, dict)
        return result.results if self.is_batch or is_listed else first


def flag(value: object, name: str, default: bool = False) -> bool:
    if value is not None and not isinstance(value, bool):
        raise InvalidRequest(f"Option '{name}' must be true or false")
    return default if value is None else value
