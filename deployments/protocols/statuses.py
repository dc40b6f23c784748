"""The status of each kind of error, in each protocol."""

from typing import NamedTuple

from deployments.shared import errors


class Status(NamedTuple):
    http: int
    openai_type: str
    openai_code: str | None


_STATUSES: dict[type, Status] = {
    errors.InvalidRequest: Status(400, "invalid_request_error", None),
    errors.ModelNotFound: Status(404, "invalid_request_error", "model_not_found"),
    errors.TooLarge: Status(413, "invalid_request_error", None),
    errors.UnsupportedMediaType: Status(415, "invalid_request_error", None),
    errors.InferenceFailed: Status(500, "server_error", None),
    errors.Unavailable: Status(503, "server_error", None),
}


def status_of(error: errors.HeadraceError) -> Status:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
