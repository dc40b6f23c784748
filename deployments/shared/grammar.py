"""JSON schemas as llguidance's grammars."""

from functools import lru_cache

from llguidance import LLMatcher

from deployments.shared.errors import InvalidRequest
from deployments.shared.serialization import loads_object


@lru_cache(maxsize=64)
def grammar_of(schema: str) -> str:
    # Given a free hand with white space, a small model may write nothing else.
    return LLMatcher.grammar_from_json_schema(
        loads_object(schema, "The JSON schema"),
        defaults={"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "},
        overrides={"lenient": False},
    )


@lru_cache(maxsize=64)
def check_schema(schema: str) -> None:
    try:
        problem = LLMatcher.validate_grammar(grammar_of(schema))
    except ValueError as error:
        problem = str(error)
    if problem:
        raise InvalidRequest(f"The JSON schema cannot be enforced: {problem[:300]}")
