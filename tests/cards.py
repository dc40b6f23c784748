from deployments.shared.cards import Checkpoint, Head, ModelCard


def card(name="gen", **changes):
    """A model card with no checkpoint behind it."""
    fields = {
        "aliases": (),
        "version": None,
        "checkpoint": Checkpoint(name),
        "task": "text-generation",
        "head": Head.CAUSAL,
        "vocab_size": 100,
        "context_length": 64,
        "defaults": {},
        "task_specific_params": {},
        "generation_config": {},
    }
    return ModelCard(name=name, **fields | changes)
