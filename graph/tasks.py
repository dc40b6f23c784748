"""Which task a checkpoint is for, and with which head it is loaded."""

from typing import Any

from transformers.models.auto import modeling_auto

from deployments.shared.cards import AUTO_CLASSES, Head
from deployments.shared.tasks import TASKS

_CLASSES = {
    Head.SEQUENCE: modeling_auto.MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES,
    Head.TOKEN: modeling_auto.MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING_NAMES,
    Head.SPAN: modeling_auto.MODEL_FOR_QUESTION_ANSWERING_MAPPING_NAMES,
    Head.SEQ2SEQ: modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    Head.MASK: modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    Head.CAUSAL: modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    Head.HIDDEN: modeling_auto.MODEL_MAPPING_NAMES,
}
_HEADS = {name: task.heads for name, task in TASKS.items()} | {
    "text-generation": (Head.CAUSAL,),
    **dict.fromkeys(("text2text-generation", "summarization", "translation"), (Head.SEQ2SEQ,)),
}
_OTHER_NAMES = {"ner": "token-classification", "sentiment-analysis": "text-classification"}


def choose_task(config: Any, asked: str | None, sentence_model: str | None) -> tuple[str, Head]:
    """`sentence_model` is the class that sentence-transformers saved the checkpoint from, if it did."""
    saved = _saved_head(config, sentence_model)
    task = _OTHER_NAMES.get(asked or "", asked) or _usual_task(config, saved)
    family = "translation" if task.startswith("translation_") else task
    if family not in _HEADS:
        raise ValueError(f"there is no task '{task}'; the tasks are {', '.join(_HEADS)}")
    if saved and saved in _HEADS[family]:
        head = saved
    # Any body gives vectors. An encoder has a causal class too, but its checkpoints were not trained as one.
    elif (head := _HEADS[family][0]) not in (Head.POOLED, Head.HIDDEN) and not (
        saved in (None, Head.HIDDEN) and config.model_type in _CLASSES[head]
    ):
        raise ValueError(f"its task is {_usual_task(config, saved)}, not {task}")
    return _translation(config, task) if family == "translation" else task, head


def _saved_head(config: Any, sentence_model: str | None) -> Head | None:
    if sentence_model not in (None, "SentenceTransformer", "CrossEncoder"):
        raise ValueError(f"it is a {sentence_model}, which is not supported")
    saved_as, remote = set(config.architectures or ()), getattr(config, "auto_map", {})
    for head, classes in _CLASSES.items():
        if head is not Head.SEQUENCE and sentence_model == "SentenceTransformer":
            return Head.POOLED
        names = classes.get(config.model_type) or remote.get(AUTO_CLASSES[head], "").rpartition(".")[2]
        if saved_as.intersection([names] if isinstance(names, str) else names):
            return head
    if config.is_encoder_decoder and config.model_type in _CLASSES[Head.SEQ2SEQ]:
        return Head.SEQ2SEQ
    return None


def _usual_task(config: Any, head: Head | None) -> str:
    if head is None:
        raise ValueError(
            f"the task of a {', '.join(config.architectures or [config.model_type])} is not known; set `task`"
        )
    if head is Head.SEQUENCE:
        if any(label.lower().startswith("entail") for label in config.id2label.values()):
            return "zero-shot-classification"
        return (
            "rerank"
            if config.num_labels == 1 and config.problem_type != "regression"
            else "text-classification"
        )
    if head is Head.SEQ2SEQ:
        prepared = list(getattr(config, "task_specific_params", None) or ())
        if config.model_type == "marian":
            return "translation"
        if len(prepared) == 1 and prepared[0].startswith(("summarization", "translation")):
            return prepared[0] if prepared[0].startswith("translation") else "summarization"
    return next(name for name, heads in _HEADS.items() if heads == (head,))


def _translation(config: Any, task: str) -> str:
    """A checkpoint such as T5 keeps a prefix for each pair of languages."""
    pairs = [
        name
        for name in getattr(config, "task_specific_params", None) or ()
        if name.startswith("translation_")
    ]
    if task == "translation" and len(pairs) == 1:
        return pairs[0]
    if pairs and task not in pairs:
        raise ValueError(f"set its task to one of {', '.join(pairs)}")
    if not pairs and config.model_type in ("m2m_100", "mbart", "nllb-moe"):
        raise ValueError(
            "its languages are chosen by tokens: use text2text-generation, with forced_bos_token_id"
        )
    return task
