"""Maps exceptions to gRPC and HTTP status codes, for all transports."""

import logging
import traceback

from google.protobuf.message import DecodeError
from grpc import StatusCode

from rulewood.errors import ModelError, RulewoodError
from rulewood_service.errors import ServiceError
from rulewood_service.security.access import current_grant
from rulewood_store import NoModelError, NotFoundError, StoreError, StoreUnavailableError, TamperedError

_log = logging.getLogger(__name__)

# The first match wins. A message in this table replaces one that must not be exposed to callers.
_ERROR_STATUSES: tuple[tuple[type[Exception], StatusCode, str | None], ...] = (
    (NotFoundError, StatusCode.NOT_FOUND, None),
    (TamperedError, StatusCode.DATA_LOSS, None),
    (StoreUnavailableError, StatusCode.UNAVAILABLE, "The model store cannot be reached."),
    (StoreError, StatusCode.FAILED_PRECONDITION, "The model store cannot be read."),
    (ModelError, StatusCode.FAILED_PRECONDITION, None),
    (RulewoodError, StatusCode.INVALID_ARGUMENT, None),
    (DecodeError, StatusCode.INVALID_ARGUMENT, "The request is not a valid message for this method."),
)
_HTTP_STATUSES = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.FAILED_PRECONDITION: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.UNAVAILABLE: 503,
}
_MAX_MESSAGE_LENGTH = 600  # gRPC sends it in a header of at most 8 KiB, at up to 12 bytes per character.


def get_error_status(error: Exception) -> tuple[StatusCode, str]:
    """Return the status code and caller-facing message for `error`, truncated to `_MAX_MESSAGE_LENGTH`."""
    code, message = _classify_error(error)
    # A traceback's frames hold both `error` and its group's requests, which only a collection would free.
    error.__traceback__ = error.__context__ = error.__cause__ = None
    return code, message if len(message) <= _MAX_MESSAGE_LENGTH else f"{message[:_MAX_MESSAGE_LENGTH]}…"


def to_http_status(code: StatusCode) -> int:
    """Return the HTTP status for a gRPC status `code`, or 500 if it has no mapping."""
    return _HTTP_STATUSES.get(code, 500)


def _classify_error(error: Exception) -> tuple[StatusCode, str]:
    """Return the status code and full message for `error`. Log an unexpected error and report INTERNAL."""
    if isinstance(error, ServiceError):
        return error.code, str(error)
    if isinstance(error, NoModelError):
        return StatusCode.NOT_FOUND, error.format_filtered_message(current_grant.get().allows_model)
    for error_class, code, public_message in _ERROR_STATUSES:
        if isinstance(error, error_class):
            return code, public_message or str(error)
    # Log the traceback but not the message, which can contain record values.
    _log.error(
        "A call failed with %s:\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__))
    )
    return StatusCode.INTERNAL, "Internal server error. See the server log for the traceback."
