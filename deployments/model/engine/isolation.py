"""Keeps one request's failure from the others in its batch."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from deployments.model.engine.job import Job
from deployments.shared.errors import public


@contextmanager
def isolated(job: Job) -> Iterator[None]:
    """A failure inside ends this job and no other."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        job.error = public(error)
