"""`/v1/completions`."""

from itertools import accumulate

from deployments.protocols.call import Json
from deployments.protocols.openai.common import ChoicesCall, texts_or_ids
from deployments.protocols.pipelines import flag
from deployments.shared import options
from deployments.shared.catalog import Catalog
from deployments.shared.messages import Completion, Generated, Token


class CompletionCall(ChoicesCall):
    id_prefix = "cmpl"
    reply_object = chunk_object = "text_completion"

    def __init__(self, given: Json, catalog: Catalog) -> None:
        super().__init__(given, catalog)
        prompts = texts_or_ids(given.pop("prompt", None), "prompt")
        self._echo = flag(given.pop("echo", None), "echo")
        options.require_neutral("suffix", given.pop("suffix", None), "")
        options.require_neutral("best_of", given.pop("best_of", None), given.get("n") or 1)
        reported = options.validate({"logprobs": given.pop("logprobs", None)})
        self._logprobs = bool(reported)
        # Only the model can turn a prompt of ids back into text.
        if self._echo and (self._logprobs or isinstance(prompts[0], list)):
            reported["prompt_logprobs"] = True
        self._ask(prompts, given, reported, max_tokens=16)
        self._offsets: dict[int, int] = {}

    def _choice(self, completion: Completion, result: Generated) -> Json:
        prompt = self.request.inputs[completion.index // result.generation.options.num_return_sequences]
        if not isinstance(prompt, str):
            prompt = "".join(token.text for token in completion.prompt_tokens)
        echoed = prompt if self._echo and completion.index not in self._offsets else ""
        tokens = completion.prompt_tokens + completion.tokens
        start = self._offsets.get(completion.index, 0 if self._echo else len(prompt))
        *offsets, self._offsets[completion.index] = accumulate(
            (len(token.text) for token in tokens), initial=start
        )
        logprobs = {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [token.logprob for token in tokens],
            "top_logprobs": list(map(_top_logprobs, tokens)),
            "text_offset": offsets,
        }
        return {"text": echoed + completion.text, "logprobs": logprobs if self._logprobs else None}


def _top_logprobs(token: Token) -> dict[str, float | None] | None:
    if token.logprob is None:
        return None
    top: dict[str, float | None] = {}
    for candidate in (*token.alternatives, token):
        top.setdefault(candidate.text, candidate.logprob)
    return top
