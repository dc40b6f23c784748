"""`/v1/chat/completions`."""

from deployments.protocols.call import Json
from deployments.protocols.openai.common import ChoicesCall
from deployments.protocols.pipelines import flag
from deployments.shared import options
from deployments.shared.catalog import Catalog
from deployments.shared.errors import InvalidRequest, quoted
from deployments.shared.messages import Chat, Completion, Generated, Token
from deployments.shared.serialization import as_list, as_object, as_text

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
_NEUTRAL: Json = {"tools": [], "functions": [], "tool_choice": "none", "modalities": ["text"], "store": False}


class ChatCall(ChoicesCall):
    id_prefix, reply_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, given: Json, catalog: Catalog) -> None:
        super().__init__(given, catalog)
        if not (messages := list(map(_message, as_list(given.pop("messages", None), "'messages'")))):
            raise InvalidRequest("'messages' is empty")
        given.pop("parallel_tool_calls", None)
        if given.get("tool_choice") == "auto":  # among no tools
            del given["tool_choice"]
        for name, neutral in _NEUTRAL.items():
            options.require_neutral(name, given.pop(name, None), neutral)
        self._logprobs, alternatives = (
            flag(given.pop("logprobs", None), "logprobs"),
            given.pop("top_logprobs", None),
        )
        if alternatives and not self._logprobs:
            raise InvalidRequest("'top_logprobs' needs 'logprobs'")
        reported = options.validate({"top_logprobs": alternatives or 0}, {"top_logprobs": "logprobs"})
        self._ask([Chat(messages)], given, reported if self._logprobs else {}, self.card.context_length)
        self._begun: set[int] = set()

    def _choice(self, completion: Completion, result: Generated) -> Json:
        message = {"content": completion.text} | (
            {} if completion.index in self._begun else {"role": "assistant"}
        )
        self._begun.add(completion.index)
        tokens = [
            _token(token) | {"top_logprobs": list(map(_token, token.alternatives))}
            for token in completion.tokens
        ]
        return {
            "delta" if self.stream else "message": message,
            "logprobs": {"content": tokens} if self._logprobs else None,
        }


def _message(given: object) -> Json:
    message = as_object(given, "Each message")
    if (role := as_text(message.get("role"), "A message's 'role'")) not in _ROLES:
        raise InvalidRequest(f"Role {quoted(role)} is not supported; use one of {', '.join(_ROLES)}")
    for name in ("tool_calls", "function_call", "audio"):
        options.require_neutral(name, message.get(name) or None, None)
    content = message.get("content")
    if isinstance(content, list):
        if any(as_object(part, "Each part of 'content'").get("type") != "text" for part in content):
            raise InvalidRequest("Only parts of type 'text' are supported")
        content = "\n".join(as_text(part.get("text"), "A part's 'text'") for part in content)
    named = {"name": as_text(message["name"], "A message's 'name'")} if message.get("name") else {}
    return {"role": _ROLES[role], "content": as_text(content, "A message's 'content'"), **named}


def _token(token: Token) -> Json:
    return {"token": token.text, "logprob": token.logprob, "bytes": list(token.text.encode())}
