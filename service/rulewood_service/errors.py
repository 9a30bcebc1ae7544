"""Errors that the server reports and the clients raise, by gRPC status code."""

from grpc import StatusCode

from rulewood.errors import RulewoodError


class ServiceError(RulewoodError):
    """The base class for a failed call to the model server.

    It is raised directly for a status code that has no subclass, such as INTERNAL or DATA_LOSS.

    Attributes:
        code: The gRPC status code.
    """

    code: StatusCode = StatusCode.UNKNOWN

    @staticmethod
    def from_status(code: StatusCode, message: str) -> "ServiceError":
        """Create the error for a gRPC status.

        Args:
            code: The status code.
            message: The error message.

        Returns:
            An instance of the subclass for `code`, or of `ServiceError` if there is none.
        """
        error = _ERROR_CLASSES.get(code, ServiceError)(message)
        error.code = code
        return error


class InvalidRequestError(ServiceError, ValueError):
    """The request is malformed, or a field is absent or invalid (INVALID_ARGUMENT, HTTP 400)."""

    code = StatusCode.INVALID_ARGUMENT


class ModelNotFoundError(ServiceError, LookupError):
    """The model, version or alias does not exist in the store (NOT_FOUND, HTTP 404)."""

    code = StatusCode.NOT_FOUND


class UnauthenticatedError(ServiceError):
    """The bearer token is missing or invalid (UNAUTHENTICATED, HTTP 401)."""

    code = StatusCode.UNAUTHENTICATED


class ForbiddenError(ServiceError):
    """The caller has no permission for this model or method (PERMISSION_DENIED, HTTP 403)."""

    code = StatusCode.PERMISSION_DENIED


class OverloadedError(ServiceError):
    """The call exceeds a size or concurrency limit of the server (RESOURCE_EXHAUSTED, HTTP 429)."""

    code = StatusCode.RESOURCE_EXHAUSTED


class UnavailableError(ServiceError):
    """The server, a database or the journal is unavailable (UNAVAILABLE, HTTP 503). A retry may succeed."""

    code = StatusCode.UNAVAILABLE


class DeadlineError(ServiceError):
    """The timeout expired before the response arrived (DEADLINE_EXCEEDED)."""

    code = StatusCode.DEADLINE_EXCEEDED


class PreconditionError(ServiceError):
    """The server's configuration, the model or the stored data does not support the call.

    The status is FAILED_PRECONDITION (HTTP 409). A retry will not succeed.
    """

    code = StatusCode.FAILED_PRECONDITION


class KeyNotFoundError(ServiceError, LookupError):
    """The customer table has no row with the lookup key (NOT_FOUND)."""

    code = StatusCode.NOT_FOUND


# As the status of an entire call, NOT_FOUND always refers to a model. Key errors are reported per key.
_ERROR_CLASSES = {
    error_class.code: error_class
    for error_class in ServiceError.__subclasses__()
    if error_class is not KeyNotFoundError
}
