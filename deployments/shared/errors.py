"""The failures that a caller or an operator may see. Their text is safe to show."""

import logging
import traceback
from typing import TypeVar

from pydantic import ValidationError

logger = logging.getLogger("ray.serve")
T = TypeVar("T")


class ConfigError(Exception):
    """The settings cannot be served as they stand."""


class HeadraceError(Exception):
    """A request failed. Each protocol maps the subclass to its own status."""


class InvalidRequest(HeadraceError):
    """The request can never succeed as it is."""


class SchemaViolation(InvalidRequest):
    """For protocols that tell a body of the wrong form from a wrong value."""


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


class OtherRevision(Unavailable):
    """The work was prepared for another revision of the model than the replica has."""


class Overloaded(Unavailable):
    """The model's queue is full."""


class DeadlineExceeded(HeadraceError):
    """The request ran out of time."""


class Unauthenticated(HeadraceError):
    """The API key is missing or wrong."""


class Forbidden(HeadraceError):
    """The server does not take calls from where this one came."""


class InferenceFailed(HeadraceError):
    """The server could not produce a result for a valid request."""


def public(error: Exception) -> HeadraceError:
    """The error as a caller may see it. An unexpected one is logged, and its text is kept back."""
    if isinstance(error, HeadraceError):
        return error
    # The log gets the place and not the text either, which may quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error(f"A request failed unexpectedly, with {type(error).__name__}:\n{frames}")
    logger.debug("The error in full", exc_info=error)
    return InferenceFailed(f"Internal error ({type(error).__name__}); the server's log has the details")


def unwrap(answer: T | HeadraceError) -> T:
    """Deployments return a caller's errors, because Serve logs a traceback for each one that is raised."""
    if isinstance(answer, HeadraceError):
        raise answer
    return answer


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
