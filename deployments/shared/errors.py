"""The failures that a caller or an operator may see. Their text is safe to show."""

import logging

from pydantic import ValidationError

logger = logging.getLogger("ray.serve")


class ConfigError(Exception):
    """The settings cannot be served as they stand."""


class HeadraceError(Exception):
    """A request failed. Each protocol maps the subclass to its own status."""


class InvalidRequest(HeadraceError):
    """The request can never succeed as it is."""


class ModelNotFound(HeadraceError):
    """No model has this name or version."""


class TooLarge(HeadraceError):
    """A body or a reply is past a size limit."""


class UnsupportedMediaType(HeadraceError):
    """The body's type or encoding, or the one asked for, is not one that the route has."""


class Unavailable(HeadraceError):
    """A passing failure: the same request may succeed later."""


class ReplicaDied(Unavailable):
    """The replica that held the request is gone. The request may be the cause."""


class InferenceFailed(HeadraceError):
    """The server could not produce a result for a valid request."""


def public(error: Exception) -> HeadraceError:
    """The error as a caller may see it. An unexpected one is logged, and its text is kept back."""
    if isinstance(error, HeadraceError):
        return error
    logger.error("A request failed unexpectedly", exc_info=error)
    return InferenceFailed(f"Internal error ({type(error).__name__}); the server's log has the details")


def quoted(value: object) -> str:
    """A caller's value for use in a message: escaped, and short however long it was."""
    text = repr(value[:100] if isinstance(value, str | bytes) else value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def describe(error: ValidationError) -> str:
    """Pydantic's report as one line that gives the path of each fault, and none of the input."""
    faults = []
    for fault in error.errors(include_url=False, include_input=False)[:5]:
        path = ".".join(str(part)[:80] for part in fault["loc"])
        reason = "unknown key" if fault["type"] == "extra_forbidden" else fault["msg"]
        reason = reason.removeprefix("Value error, ")
        faults.append(f"{path}: {reason}" if path else reason)
    return "; ".join(faults)
