"""Counts each request by protocol, model and outcome. Ray exports the count to Prometheus."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache

from ray.util.metrics import Counter

from deployments.shared.errors import HeadraceError, public

_labels: ContextVar[dict[str, str]] = ContextVar("labels")


@cache
def _requests() -> Counter:
    return Counter("headrace_requests", "Requests that ended.", ("protocol", "model", "outcome"))


@contextmanager
def counted(protocol: str) -> Iterator[None]:
    """Around one request, in a task of its own."""
    _labels.set(labels := {"protocol": protocol, "model": "none", "outcome": "ok"})
    try:
        yield
    except BaseException:
        labels["outcome"] = "Cancelled"
        raise
    finally:
        _requests().inc(tags=labels)


def note_model(name: str) -> None:
    _labels.get({})["model"] = name


def failed(error: Exception) -> HeadraceError:
    """Notes that the request failed, and returns the error as its caller may see it."""
    shown = public(error)
    _labels.get({})["outcome"] = type(shown).__name__
    return shown
