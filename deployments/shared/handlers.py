"""A user's own code around a model. docs/tasks.md says what the hooks are given."""

import asyncio
import pkgutil
from collections.abc import Callable
from copy import deepcopy
from dataclasses import replace
from typing import Any

from deployments.shared import options
from deployments.shared.errors import ConfigError, HeadraceError, InferenceFailed, InvalidRequest
from deployments.shared.messages import Analysed, GenerationRequest, Request, Result


def find_handler(path: str) -> type:
    try:
        kind = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"Handler '{path}' cannot be imported: {error}") from None
    if not hasattr(kind, "before") and not hasattr(kind, "after"):
        raise ConfigError(f"Handler '{path}' has neither a `before` nor an `after` method")
    return kind


class Hooks:
    def __init__(self, path: str | None) -> None:
        handler = find_handler(path)() if path else None
        self._before, self._after = getattr(handler, "before", None), getattr(handler, "after", None)
        self.reads_results = self._after is not None

    async def before(self, request: Request) -> Request:
        if not self._before:
            return request
        inputs, given = deepcopy((list(request.inputs), dict(request.options)))
        inputs, given = await _call(self._before, inputs, given) or (inputs, given)
        _require_as_many(inputs, request.inputs, "before")
        if isinstance(request, GenerationRequest):
            given = options.validate(given)
        return replace(request, inputs=inputs, options=given)

    async def after(self, result: Result) -> Result:
        if not self._after:
            return result
        given = result.results if isinstance(result, Analysed) else [part.text for part in result.completions]
        outputs = await _call(self._after, given) or given
        _require_as_many(outputs, given, "after")
        if isinstance(result, Analysed):
            return replace(result, results=outputs)
        # A changed text loses its tokens, which would give away what the hook took out.
        completions = [
            part
            if text == part.text
            else replace(part, text=text, tokens=[], token_ids=[-1] * len(part.token_ids))
            for part, text in zip(result.completions, outputs, strict=True)
        ]
        return replace(result, completions=completions)


async def _call(hook: Callable[..., Any], *arguments: object) -> Any:
    """On a thread unless it is async, so that a slow hook holds up no other request."""
    try:
        return await (
            hook(*arguments) if asyncio.iscoroutinefunction(hook) else asyncio.to_thread(hook, *arguments)
        )
    except HeadraceError:
        raise
    except Exception as error:
        raise InvalidRequest(str(error) or type(error).__name__) from None


def _require_as_many(returned: Any, given: Any, hook: str) -> None:
    if not isinstance(returned, list) or len(returned) != len(given):
        raise InferenceFailed(f"The handler's `{hook}` must return a list as long as the one it was given")
