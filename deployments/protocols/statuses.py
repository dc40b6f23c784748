"""The status of each kind of error, in each protocol."""

from typing import NamedTuple

from deployments.shared import errors


class Status(NamedTuple):
    http: int
    grpc: str
    djl: int  # DJL answers 424 to whatever its handler raises
    openai_type: str
    openai_code: str | None = None


_STATUSES: dict[type, Status] = {
    errors.InvalidRequest: Status(400, "INVALID_ARGUMENT", 424, "invalid_request_error"),
    errors.Unauthenticated: Status(401, "UNAUTHENTICATED", 401, "invalid_request_error", "invalid_api_key"),
    errors.Forbidden: Status(403, "PERMISSION_DENIED", 403, "invalid_request_error"),
    errors.ModelNotFound: Status(404, "NOT_FOUND", 404, "invalid_request_error", "model_not_found"),
    errors.TooLarge: Status(413, "RESOURCE_EXHAUSTED", 413, "invalid_request_error"),
    errors.UnsupportedMediaType: Status(415, "INVALID_ARGUMENT", 415, "invalid_request_error"),
    errors.SchemaViolation: Status(422, "INVALID_ARGUMENT", 424, "invalid_request_error"),
    errors.Overloaded: Status(429, "RESOURCE_EXHAUSTED", 429, "rate_limit_error", "rate_limit_exceeded"),
    errors.InferenceFailed: Status(500, "INTERNAL", 424, "server_error"),
    errors.Unavailable: Status(503, "UNAVAILABLE", 503, "server_error"),
    errors.DeadlineExceeded: Status(504, "DEADLINE_EXCEEDED", 504, "server_error", "timeout"),
}


def status_of(error: errors.HeadraceError) -> Status:
    return next(_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
